"""What the checks share. Every rank has the same seed, and so draws the same whole tensors."""

import itertools
import random
from contextlib import contextmanager
from unittest.mock import patch

import plain
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import tileops
from tileops import functional, layers
from tileops_core.plan import Plan, record_calls


@contextmanager
def launches():
    """Collects `(op, the shapes of its first two tensors)` from the calls that reach kernels."""
    seen, launch = set(), Plan.run

    def recording(plan, tensors):
        with record_calls() as served:
            outputs = launch(plan, tensors)
        (call,) = served
        assert call.backend == "interpreter" and call.kernel not in ("reference", "empty")
        seen.add((call.op, *(tuple(x.shape) for x in tensors[:2] if x is not None)))
        return outputs

    with patch.object(Plan, "run", recording):
        yield seen


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_near(found, expected, what, tolerance=0.03):
    found = whole(found).detach()
    assert found.shape == expected.shape, what
    error = (found.double() - expected).norm() / expected.norm()
    assert error < tolerance, f"{what} is off by {error:.1e}"


def spread(x, mesh, placements):
    """A DTensor that stands for `x`. The terms of a partial one differ between ranks."""
    whole_or_shard = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(x.detach(), mesh, whole_or_shard, src_data_rank=None).to_local()
    for index, placement in enumerate(placements):
        if placement.is_partial():
            local = local * (2 if mesh.get_local_rank(index) == 0 else -1 / (mesh.size(index) - 1))
    spread = DTensor.from_local(local.clone(), mesh, placements, shape=x.shape, stride=x.stride())
    return spread.requires_grad_(x.requires_grad)


def compare(op, mesh, tensors, placements, tolerance=0.03, run=None, **options):
    """Check an op's outputs and gradients, and return the outputs and the inputs' gradients."""

    def call(function, given):
        outputs = function(**given, **options)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    trained = [n for n, x in tensors.items() if x.is_floating_point()]
    trained = [] if "block_table" in tensors else trained
    exact = {n: x.double() if x.is_floating_point() else x for n, x in tensors.items()}
    exact |= {n: exact[n].detach().requires_grad_() for n in trained}
    given = {
        n: spread(x, mesh, placements[n]) if n in placements else x for n, x in tensors.items()
    }
    given |= {n: given[n].detach().requires_grad_() for n in trained}
    found, expected = call(run or getattr(functional, op), given), call(getattr(plain, op), exact)
    what = f"{op} with {placements} and {options}"
    for x, y in zip(found, expected, strict=True):
        assert_near(x, y, what, tolerance)
    if trained:
        grads = [torch.randn(x.shape).to(x.dtype) for x in found]
        torch.autograd.backward([x.full_tensor() for x in found], grads)
        torch.autograd.backward(expected, [grad.double() for grad in grads])
    for name in trained:
        assert_near(given[name].grad, exact[name].grad, f"d{name} of {what}", tolerance)
    return found, {name: given[name].grad for name in trained}


def normal(dtype=torch.bfloat16, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def calls():
    """Odd sizes make uneven shards, and a size of 1 makes empty ones."""

    def wide(**shapes):
        return normal(torch.float64, **shapes)

    def qkv(heads, kv_heads):
        keys = (3, 7, kv_heads, 8)
        return wide(q=(3, 5, heads, 8), k=keys, v=keys, sinks=(heads,))

    lse, rows = {"return_lse": True}, (3, 5, 7)
    kv_len, q_len = {"kv_len": torch.tensor([7, 5, 6])}, {"q_len": torch.tensor([2, 5, 4])}
    yield "gemm", wide(a=rows, b=(5, 7), bias=(5,)), {}
    yield "gemm", wide(a=rows, b=(4, 7), residual=(3, 5, 4)), {}
    yield "gemm", wide(a=rows, b=(5, 7), bias=(5,)), {"activation": "silu"}
    yield "gemm", wide(a=(3, 7, 5), b=(3, 7, 4), bias=(4,)), {"trans_a": True, "trans_b": False}
    yield "gemm", wide(a=(1, 1), b=(1, 1), bias=(1,)), {}
    yield "rms_norm", wide(x=(1, 5, 7), weight=(7,)), {}
    yield "add_rms_norm", wide(x=rows, residual=rows, weight=(7,)), {}
    yield "gated_rms_norm", wide(x=rows, gate=rows, weight=(7,)), {}
    yield "causal_conv1d", wide(x=rows, weight=(7, 3), bias=(7,), state=(3, 2, 7)), {}
    yield "layer_norm", wide(x=rows, weight=(7,), bias=(7,)), {}
    yield "gated_activation", wide(gate=rows, up=rows), {}
    yield "activation", wide(x=rows), {"kind": "gelu"}
    yield "add", wide(a=(3, 1, 7), b=(5, 7)), {}
    yield "mul", wide(a=(5, 1), b=rows), {}
    yield "mul", wide(a=rows, b=()), {}
    yield "softmax", wide(x=rows), {"dim": -1}
    yield "log_softmax", wide(x=rows), {"dim": 1}
    yield "rope", wide(x=(3, 5, 4, 8), cos=(5, 4), sin=(5, 4)), {}
    yield "rope", wide(x=(3, 5, 3, 8), cos=(3, 1, 4), sin=(3, 1, 4)), {}
    for heads in ((8, 4), (4, 2), (6, 3), (4, 1), (1, 1)):
        yield "attention", qkv(*heads) | kv_len, lse
    yield "attention", qkv(4, 2) | kv_len | q_len, lse
    yield "attention", qkv(4, 2), {"causal": True}
    yield "attention", qkv(4, 2), {"window": (1, 1)}
    yield "attention", qkv(4, 2) | kv_len | {"block_table": torch.tensor([[2], [0], [1]])}, lse
    packed = wide(q=(7, 4, 8), k=(7, 2, 8), v=(7, 2, 8), sinks=(4,))
    packed |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 2, 7]))
    yield "attention_varlen", packed, {"max_seqlen_q": 5, "max_seqlen_k": 5, **lse}
    for out, lse in (((3, 5, 4, 8), (3, 4, 5)), ((5, 4, 8), (4, 5))):
        lses = normal(torch.float32, lse_a=lse, lse_b=lse)
        yield "merge_attention", wide(out_a=out, out_b=out) | lses, {}


def sweep(mesh, mixes):
    """Random placements of the inputs; on a line, also each one's beside replicas of the rest."""
    choose = random.Random(0).choice
    for op, tensors, options in calls():
        choices = {}
        for name, x in tensors.items():
            one = [Replicate(), *map(Shard, range(x.dim())), *[Partial()] * x.is_floating_point()]
            choices[name] = list(itertools.product(one, repeat=mesh.ndim))
        trials = [{n: choose(own) for n, own in choices.items()} for _ in range(mixes)]
        if mesh.ndim == 1:
            replicas = {name: own[0] for name, own in choices.items()}
            trials += [replicas | {name: p} for name, own in choices.items() for p in own[1:]]
        with tileops.use_backend("reference"):
            for placements in trials:
                compare(op, mesh, tensors, placements, 1e-5, **options)


class Block(nn.Module):
    def __init__(self, heads=4, kv_heads=2):
        super().__init__()
        self.norm, self.mlp_norm = layers.RMSNorm(128, 1e-6), layers.LayerNorm(128)
        options = {"head_dim": 64, "bias": True}
        self.attention = (
            layers.MultiHeadAttention(128, heads, **options)
            if heads == kv_heads
            else layers.GroupedQueryAttention(128, heads, kv_heads, **options)
        )
        self.mlp = layers.GatedMLP(128, 384, bias=True)
        for name, weight in self.named_parameters():
            # Large enough that a bias added twice, or a poor attention, shows.
            spread = weight.shape[-1] ** -0.5 if weight.dim() == 2 else 0.5
            nn.init.normal_(weight, "norm.weight" in name, spread)
        self.bfloat16()

    def forward(self, x, *cache):
        x = x + self.attention(self.norm(x), *cache)
        return x + self.mlp(self.mlp_norm(x))


def parallelize(block, mesh, sequence=False, local=True):
    """Megatron's plan. Without `local`, DTensors flow between the projections."""
    edge = Shard(1) if sequence else Replicate()
    columns = ColwiseParallel(input_layouts=edge, use_local_output=local)
    rows = RowwiseParallel(output_layouts=edge, use_local_output=local or not sequence)
    plan = {"attention.[qkv]_proj": columns, "attention.o_proj": rows, "mlp.down_proj": rows}
    plan |= {"mlp.gate_proj": columns, "mlp.up_proj": columns}
    if sequence:
        plan["*norm"] = SequenceParallel(use_local_output=local)
    return parallelize_module(block, mesh, plan)


class Training:
    """A block, and the plain result and gradients of a batch of `[4, 16, 128]`."""

    def __init__(self, **heads):
        self.block = Block(**heads)
        self.x, self.grad = torch.randn(2, 4, 16, 128).bfloat16()
        self.exact = {n: x.double().requires_grad_() for n, x in self.block.state_dict().items()}
        x = self.x.double().requires_grad_()
        self.out = plain.block(x, self.exact)
        self.out.backward(self.grad.double())
        self.dx = x.grad

    def step(self, own=lambda x: x, run=None, replicas=1):
        """`own` takes this rank's part of a batch. FSDP averages over its `replicas`."""
        x = own(self.x).detach().requires_grad_()
        with launches() as seen:
            out = (self.block if run is None else run)(x)
            out.backward(own(self.grad))
        assert_near(out, whole(own(self.out.detach())), "out")
        assert_near(x.grad, whole(own(self.dx)), "dx")
        for name, weight in self.block.named_parameters():
            assert_near(weight.grad, self.exact[name].grad / replicas, name)
        return seen


def chunk(mesh, dim):
    return lambda x: x.chunk(mesh.size(), dim)[mesh.get_local_rank()]
