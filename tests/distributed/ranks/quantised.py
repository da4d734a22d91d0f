"""`tileops.parallel` on two ranks, against the same layers in one process."""

import shutil
import tempfile
from copy import deepcopy
from functools import partial

import pytest
import torch
from common import Block, assert_near, chunk, launches
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import tileops
from tileops.integrations.transformers import patch
from tileops.layers import FP8Linear, Int4Linear, MoE, PagedKVCache
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import PackedExperts
from tileops.parallel import ColwiseParallel, ExpertParallel, ExpertTensorParallel, RowwiseParallel
from tileops_core.specs.experts.gate import Gate


def shuffled(linear):
    n, k = linear.weight.shape
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32)
    tensors = words((k // 8, n)), words((k // 64, n // 8)), torch.rand(k // 64, n) / 64
    return Int4Linear.from_gptq(*tensors, torch.randperm(k) // 64, linear.bias.data, version=2)


def uneven(n, k):
    """Rows and blocks differ in size, so that a scale from another rank's part shows."""
    linear = nn.Linear(k, n, dtype=torch.bfloat16)
    linear.weight.data *= torch.linspace(1, 3, n)[:, None] * torch.linspace(1, 3, k)
    nn.init.normal_(linear.bias)
    return linear


def results(module, x, grad):
    module.zero_grad()
    x = x.clone().requires_grad_()
    out = module(x)
    out.backward(grad)
    return {"out": out, "dx": x.grad} | {name: p.grad for name, p in module.named_parameters()}


def compare(whole, mesh, plan, width, tolerance=0.01):
    """Only the first rank's copy has the weights, as PyTorch's styles allow."""
    split, (x, grad) = deepcopy(whole), torch.randn(2, 2, 4, width).bfloat16()
    if mesh.get_local_rank():
        for name, tensor in split.state_dict().items():
            if not name.endswith("order") and not name.startswith("gate."):
                tensor.zero_()
    with tileops.use_backend("reference"):
        expected = results(whole, x, grad)
    with launches() as seen:
        found = results(parallelize_module(split, mesh, plan), x, grad)
    by_width = isinstance(plan.get("experts"), ExpertTensorParallel)
    paired = ["experts.gate_up_proj"] if by_width and isinstance(whole.experts, Experts) else []
    for name, tensor in expected.items():
        if name in paired:
            tensor = tensor.unflatten(1, (2, -1))
        assert_near(found[name], tensor.detach().double(), name, tolerance)
    return {(op, second) for op, _, second in (each for each in seen if len(each) == 3)}


def check_linear_layers(mesh):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    int4, fp8 = {("gemm_int4", (12, 256)), ("gemm_int4", (8, 384))}, {("gemm_fp8", (128, 128))}
    for convert, width, halved, tolerance in (
        (Int4Linear.from_linear, 384, int4, 0.01),  # The cut goes through a group.
        (partial(Int4Linear.from_linear, group_size=-1), 384, int4, 0.01),
        (shuffled, 384, int4, 0.01),
        (FP8Linear.from_linear, 256, fp8, 0.02),
        # Each rank rounds its part of a token by a scale of its own.
        (partial(FP8Linear.from_linear, per_channel=True), 256, fp8, 0.04),
    ):
        with tileops.use_backend("reference"):
            whole = nn.Sequential(convert(uneven(width, 128)), convert(uneven(128, width)))
        assert compare(whole, mesh, plan, 128, tolerance) >= halved


@torch.no_grad()
def check_a_block_decodes_with_its_sequence_split(mesh):
    whole, x = Block(), torch.randn(1, 16, 128).bfloat16()
    for name in ("attention.k_proj", "attention.v_proj", "attention.o_proj", "mlp.up_proj"):
        whole.set_submodule(name, Int4Linear.from_linear(whole.get_submodule(name)))
    columns, rows = (
        ColwiseParallel(input_layouts=Shard(1)),
        RowwiseParallel(output_layouts=Shard(1)),
    )
    plan = {"attention.[qkv]_proj": columns, "attention.o_proj": rows}
    plan |= {"mlp.[gu]*_proj": columns, "mlp.down_proj": rows}
    block, cache = deepcopy(whole), PagedKVCache(4, 16, 1, 64, dtype=torch.bfloat16)
    out = parallelize_module(block, mesh, plan)(
        chunk(mesh, 1)(x), cache.append({cache.allocate(): 16})
    )
    with tileops.use_backend("reference"):
        assert_near(out, chunk(mesh, 1)(whole(x)).double(), "the block")


def patched_experts(family, **sizes):
    sizes |= {"hidden_size": 128, "num_experts_per_tok": 2, "vocab_size": 8, "head_dim": 8}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    return next(m for m in patch(model).modules() if type(m).__name__.endswith("Experts"))


def packed_experts(gate, group_sizes=None):
    experts = PackedExperts((4, 128, 256), gate, group_sizes, bias=not group_sizes, device="cpu")
    for name, buffer in experts.named_buffers():
        if "blocks" in name:
            buffer.random_()
        elif group_sizes:
            buffer.copy_((torch.rand(buffer.shape) / 64).view(torch.int32))
        else:
            buffer.random_(120, 123)
    return experts


def check_experts(mesh):
    fp8 = MoE(128, 256, 4, 2, dtype=torch.bfloat16)
    fp8.experts.down_proj.data *= torch.linspace(1, 3, 256)  # So that another block's scale shows.
    layers = {"num_hidden_layers": 1, "intermediate_size": 256, "num_local_experts": 4}
    ungated = {"layers_block_type": ["moe"], "moe_intermediate_size": 256, "n_routed_experts": 4}
    for experts, tolerance in (
        (MoE(128, 256, 4, 2).experts, 0.02),
        (fp8.quantize_fp8_().experts, 0.04),
        (patched_experts("gpt_oss", **layers), 0.02),
        (patched_experts("nemotron_h", **ungated), 0.02),
        (packed_experts(Gate(interleaved=True, limit=7.0)), 0.02),
        (packed_experts(Gate(), (32, 32)), 0.02),
        (packed_experts(Gate(), (-1, -1)), 0.02),
    ):
        whole = MoE(128, 256, 4, 2)
        whole.experts = experts
        for parameter in experts.parameters():
            nn.init.normal_(parameter, std=0.1)
        shapes = [
            next(shape for op, shape in seen if op == "moe")
            for style in (ExpertParallel(), ExpertTensorParallel())
            for seen in [compare(whole.bfloat16(), mesh, {"experts": style}, 128, tolerance)]
        ]
        assert shapes[1][:2] == (2 * shapes[0][0], shapes[0][1] // 2) and shapes[0][0] == 2


def check_split_experts_are_saved_whole(mesh):
    whole, folder = MoE(16, 32, 4, 2), [tempfile.mkdtemp() if mesh.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(folder)
    split = parallelize_module(deepcopy(whole), mesh, {"experts": ExpertTensorParallel()})
    checkpoint.save(split.state_dict(), checkpoint_id=folder[0])
    loaded = {name: torch.zeros(x.shape) for name, x in split.state_dict().items()}
    checkpoint.load(loaded, checkpoint_id=folder[0])
    torch.distributed.barrier()
    shutil.rmtree(folder[0], ignore_errors=True)
    for name, expected in whole.state_dict().items():
        assert torch.equal(loaded[name].flatten(), expected.flatten()), name


@torch.no_grad()
def check_a_patched_model(mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 96}
    config = AutoConfig.for_model("mixtral", **sizes, initializer_range=0.25, head_dim=8)
    stock, tokens = AutoModelForCausalLM.from_config(config), torch.randint(96, (2, 8))
    plan = {"mlp.experts": ExpertParallel(), "self_attn.o_proj": RowwiseParallel()}
    plan["self_attn.[qkv]_proj"] = ColwiseParallel()
    with pytest.raises(TypeError, match="does not run on `moe`"):
        parallelize_module(stock.model.layers[0], mesh, plan)
    model = patch(deepcopy(stock))
    block = model.model.layers[0]
    for name, dense in stock.model.layers[0].self_attn.named_children():
        setattr(block.self_attn, name, Int4Linear.from_linear(dense))
        dense.weight.copy_(getattr(block.self_attn, name).dequantize())
    parallelize_module(block, mesh, plan)
    with tileops.use_backend("reference"):
        assert_near(model(tokens).logits, stock(tokens).logits.double(), "logits", 1e-5)
        assert model.generate(tokens, max_new_tokens=2).equal(
            stock.generate(tokens, max_new_tokens=2)
        )
        with pytest.raises(ValueError, match="ids"):
            block.mlp.experts(torch.ones(1, 32), torch.tensor([[9]]), torch.ones(1, 1))


def check_sizes_that_do_not_divide(mesh):
    for layer, style, message in (
        (FP8Linear(128, 384), ColwiseParallel(), "out_features must be a multiple of 256"),
        (Int4Linear(48, 16), RowwiseParallel(), "in_features must be a multiple of 32"),
        (MoE(8, 8, 3, 1).experts, ExpertParallel(), "experts must be a multiple of 2"),
        (MoE(8, 128, 2, 1, fp8=True).experts, ExpertTensorParallel(), "must be a multiple of 256"),
    ):
        with pytest.raises(ValueError, match=message):
            parallelize_module(layer, mesh, style)
