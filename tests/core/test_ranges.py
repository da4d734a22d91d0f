"""Kernels stay right where an intermediate is past what its dtype holds, or resolves."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tileops
from tileops import functional as TF
from tileops_core.cases import every_other, misaligned
from tileops_core.plan import Plan
from tileops_core.routing import describe_call, route
from tileops_core.specs import SPECS

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-sm80")]


@pytest.fixture(params=["interpreter", *GPUS])
def device(request):
    torch.manual_seed(0)
    with tileops.use_backend(request.param):
        yield "cpu" if request.param == "interpreter" else "cuda"


def sdpa(q, k, v, **options):
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def with_gradients(function, tensors, grad):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))


@pytest.mark.parametrize("length", [8, 70, 300])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e3, torch.bfloat16), (1e5, torch.bfloat16), (1e3, torch.float16), (1e4, torch.float16)],
)
def test_attention_with_huge_scores(device, length, size, dtype):
    q, k = (torch.randn(2, 1, length, 2, 64) * size).to(device, dtype)
    v, grad = torch.randn(2, 1, length, 2, 64).to(device, dtype)
    found = with_gradients(lambda *qkv: TF.attention(*qkv, causal=True), (q, k, v), grad)
    wide = [t.double() for t in (q, k, v)]
    exact = with_gradients(lambda *qkv: sdpa(*qkv, is_causal=True), wide, grad)
    # `dq` and `dk` are 0 but for float32's rounding of `grad·v`, times a huge `k` or `q`.
    for result, right, noise in zip(found, exact, (0, 1e-5 * size, 1e-5 * size, 0), strict=True):
        assert_close(result.double(), right, rtol=torch.finfo(dtype).eps, atol=1e-4 + noise)


def test_sparse_mla_with_huge_scores(device):
    q, kv, grad = torch.zeros(3, 16, 576), torch.randn(70, 576), torch.randn(3, 16, 512)
    q[..., 512:], kv[:, 512:] = torch.randn(3, 16, 64) * 1e3, kv[:, 512:] * 1e3
    q, kv, grad = (t.to(device, torch.bfloat16) for t in (q, kv, grad))
    indices = torch.arange(70, device=device).expand(3, -1)
    out, _, dkv = with_gradients(lambda *t: TF.sparse_mla(*t, indices, scale=0.07), (q, kv), grad)
    best = (q.double() @ kv.double().T).argmax(-1)
    assert torch.equal(out, kv[best, :512])
    dv = grad.new_zeros(70, 512).float().index_add_(0, best.flatten(), grad.flatten(0, 1).float())
    assert_close(dkv[:, :512], dv.bfloat16())


def test_linear_attention_with_a_state_past_float16(device):
    q, k = (torch.full((1, 130, 1, 32), x, device=device).half() for x in (1e-3, 32.0))
    out, state = TF.linear_attention(q, k, k, scale=1 / 8, return_state=True)
    tokens = torch.arange(1, 131, device=device)[:, None, None]
    assert_close(out[0], (tokens * q[0].float() * 32 * 32 * 32 / 8).half())
    assert_close(state, torch.full_like(state, 130 * 32 * 32))


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("function", [TF.linear_attention, TF.gated_delta_rule])
def test_a_first_decay_of_minus_inf_forgets_a_state_of_nan(device, function, length):
    q, k, v = F.normalize(torch.randn(3, 1, length, 2, 64), dim=-1).to(device, torch.bfloat16)
    gates = [-torch.rand(1, length, 2, device=device), torch.rand(1, length, 2, device=device)]
    gates[0][:, 0] = -torch.inf
    arguments = q, k, v, *gates[: 1 + (function is TF.gated_delta_rule)]
    state = torch.full((1, 2, 64, 64), torch.nan, device=device)
    found = function(*arguments, state=state, return_state=True)
    assert_close(found, function(*arguments, return_state=True), rtol=0, atol=0)


@pytest.mark.parametrize("view", [misaligned, every_other])
def test_write_cache_copies_no_cache(device, view):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not (function.is_view or result.is_meta):
                self.largest = max(self.largest, result.numel())
            return result

    cache = view(torch.zeros(64, 4, 2, 8, dtype=torch.bfloat16, device=device))
    values = torch.randn(2, 2, 8).to(cache)
    slots = torch.tensor([5, 255], device=device)
    spec, tensors = SPECS["write_cache_"], (cache, values, slots, None)
    plan = Plan(spec, route(spec, describe_call(spec, tensors, ()), (tileops.get_backend(), None)))
    with Sizes() as sizes:
        plan.launch(*tensors)
    assert sizes.largest <= values.numel()
    assert torch.equal(cache.flatten(0, 1)[[5, 255]], values)


@pytest.mark.parametrize("traced", [False, True])
def test_write_cache_moves_rows_within_one_cache(device, traced):
    cache = torch.randn(64, 16, 128).to(device, torch.bfloat16)
    expected = cache.flatten(0, 1).roll(1, 0)
    slots = torch.arange(1024, device=device).roll(-1)

    def shift(cache):
        TF.write_cache_(cache, cache.flatten(0, 1), slots)

    (torch.compile(shift, backend="aot_eager", fullgraph=True) if traced else shift)(cache)
    assert torch.equal(cache.flatten(0, 1), expected)
