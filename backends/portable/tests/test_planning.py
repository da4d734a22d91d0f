"""Choosing a kernel needs no compiler, shows every step, and is not repeated for each new token."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tileops
from tileops import functional
from tileops_core import dispatch
from tileops_core.routing import describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_core.steps.steps import Launch
from tileops_cuda.kernels import EVERY
from tileops_cuda.target import CudaTarget
from tileops_hip.kernels import CDNA
from tileops_hip.target import EMULATED

EVERY_KERNELS_STEPS = """
import sys, torch, tileops
from tileops_core.steps.recipe import RecipeKernel
from tileops_ascend.kernels import KERNELS
from tileops_core.cases import Inputs
from tileops_core.routing import decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_cuda.kernels import EVERY
from tileops_cuda.target import CudaTarget
from tileops_hip.kernels import CDNA
from tileops_hip.target import EMULATED

def has_steps(kernel, spec):
    for case in spec.cases():
        if case.kind in ("basic", "ragged") and not case.hardware:
            arguments = case.arguments(Inputs(case.dtypes[0], torch.device("cpu")))
            call = describe_call(spec, *spec.split(arguments))
            if decline_reason(kernel, spec, call) is None:
                return kernel.steps(call, kernel.configs(call)[0]).programs

for recipes, target in (EVERY, CudaTarget(132, 227 << 10, (9, 0))), (CDNA, EMULATED), (KERNELS, 0):
    for op, listed in recipes.items():
        for kernel in (RecipeKernel(op, recipe, lambda device: target) for recipe in listed):
            assert has_steps(kernel, SPECS[op]), kernel.name
with tileops.use_backend("interpreter"):
    print(tileops.explain(tileops.functional.softmax, torch.ones(8)))
print(*(m for m in sys.modules if m.startswith(("tilelang", "tvm")) or ".programs" in m))
"""


def test_no_kernel_needs_a_compiler_to_list_its_steps():
    printed = subprocess.check_output([sys.executable, "-c", EVERY_KERNELS_STEPS], text=True)
    assert printed.endswith("program   row_program\n\n")


def test_explain_shows_scratch_and_hidden_copies():
    a, b = torch.ones(2, 8194).half()[:, ::2], torch.ones(5, 4104).half()[:, :4097]
    with tileops.use_backend("interpreter"):
        plain = tileops.explain(functional.gemm, torch.ones(4, 8).half(), torch.ones(8, 8).half())
        awkward = tileops.explain(functional.gemm, a, b)
    assert plain.steps == (("program", "tiled_gemm"),)
    assert str(awkward).splitlines()[3:] == [
        "scratch   a_copy: float16 [2, 4104]",
        "zero      the padding of a_copy",
        "copy      a to a_copy",
        "scratch   b_copy: float16 [5, 4104]",
        "zero      the padding of b_copy",
        "copy      b to b_copy",
        "scratch   out_copy: float16 [2, 8]",
        "scratch   partials: float32 [4, 2, 8]",
        "program   tiled_gemm",
        "copy      out_copy to out",
    ]


@pytest.fixture
def planned(monkeypatch):
    """The calls that have been routed, on the interpreter."""
    calls, route = [], dispatch.route
    monkeypatch.setattr(dispatch, "route", lambda *given: calls.append(given[1]) or route(*given))
    for op in ("attention", "mla_decode"):
        dispatch.OPERATORS[op].plans.clear()
    torch.manual_seed(0)
    with tileops.use_backend("interpreter"):
        yield calls


def assert_attention(out, q, k, v, scale=None):
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = F.scaled_dot_product_attention(*heads_first, scale=scale, enable_gqa=True)
    torch.testing.assert_close(out, exact.transpose(1, 2).half(), atol=2e-3, rtol=2e-3)


GROWTH = {
    "a slice of a buffer": lambda cache, length: cache[:, :length],
    "concatenated by heads": lambda cache, n: cache[:, :n].movedim(1, 2).contiguous().movedim(2, 1),
}


@pytest.mark.parametrize("grow", GROWTH.values(), ids=GROWTH)
def test_a_growing_cache_is_planned_once_in_128_steps(planned, grow):
    q, keys, values = torch.randn(2, 1, 4, 32).half(), *torch.randn(2, 2, 260, 2, 32).half()
    for length in (*range(1, 36), *range(120, 135), *range(250, 261)):
        k, v = grow(keys, length), grow(values, length)
        assert_attention(functional.attention(q, k, v, causal=True), q, k, v)
    assert [call.tensors["k"].shape[1] for call in planned] == [1, 129, 257]


def test_so_is_a_latent_cache(planned):
    q, cache = torch.randn(1, 1, 4, 64).half(), torch.randn(1, 136, 64).half()
    for length in range(124, 137):
        k = cache[:, :length]
        out = functional.mla_decode(q, k, torch.tensor([length]), scale=0.1, v_dim=32)
        assert_attention(out, q, k[:, :, None], k[:, :, None, :32], scale=0.1)
    assert [call.tensors["cache"].shape[1] for call in planned] == [124, 129]


def test_a_bias_must_fit_each_length_of_a_shared_plan(planned, monkeypatch):
    monkeypatch.setattr(dispatch, "_serves_similar_lengths", lambda *_: True)
    q, k, bias = torch.randn(1, 1, 2, 32).half(), torch.randn(1, 11, 1, 32).half(), torch.zeros(10)
    functional.attention(q, k[:, :10], k[:, :10], bias=bias)
    with pytest.raises(ValueError, match="bias"):
        functional.attention(q, k, k, bias=bias)


def test_a_shared_plan_still_checks_the_call_and_suits_only_plain_caches(planned):
    q, wide = torch.randn(1, 1, 2, 32).half(), torch.randn(1, 20, 1, 72).half()
    k = wide[..., :32]
    functional.attention(q, k[:, :10], k[:, :10], kv_len=torch.tensor([10]))
    with pytest.raises(ValueError, match="kv_len"):
        functional.attention(q, k[:, :9], k[:, :9], kv_len=torch.tensor([10]))
    with pytest.raises(ValueError, match=r"\bv\b"):
        functional.attention(q, k[:, :11], k[:, :12], kv_len=torch.tensor([10]))
    assert len(planned) == 1
    for odd in (wide[..., 1:33], wide[..., :64:2], k[:, :1].expand_as(k)):
        for length in (12, 13):
            cache = odd[:, :length]
            out = functional.attention(q, cache, cache, kv_len=torch.tensor([length]))
            assert_attention(out, q, cache, cache)
    assert len(planned) == 7


def without_cache(steps):
    return [
        (item.program, {n: x for n, x in item.arguments.items() if n not in ("k", "v", "cache")})
        if isinstance(item, Launch)
        else item
        for item in steps.items
    ]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    machine=st.sampled_from([(EVERY, CudaTarget(132, 227 << 10, (9, 0))), (CDNA, EMULATED)]),
    op=st.sampled_from(["attention", "mla_decode"]),
    batch=st.integers(1, 200),
    queries=st.integers(1, 16),
    steps=st.integers(0, 8) | st.integers(0, 5000),
    extra=st.integers(2, 32),
    window=st.none() | st.tuples(st.integers(-1, 300), st.integers(-1, 300)),
)
def test_lengths_that_share_a_plan_have_the_same_steps(
    machine, op, batch, queries, steps, extra, window
):
    recipes, target = machine
    spec, kernel = SPECS[op], RecipeKernel(op, recipes[op][0], lambda device: target)

    def answers(length):
        def tensor(*shape):
            return torch.empty(batch, *shape, dtype=torch.bfloat16, device="meta")

        k = tensor(length, 2, 64)
        given = {"q": tensor(queries, 8, 64), "k": k, "v": k, "window": window}
        if op == "mla_decode":
            given = {"q": tensor(queries, 16, 576), "cache": tensor(length, 576), "v_dim": 512}
            given |= {"kv_len": torch.empty(batch, dtype=torch.int32, device="meta"), "scale": 0.1}
        call = describe_call(spec, *spec.split(given))
        if reason := kernel.decline(call):  # Then it must for each length, or a plan would cross.
            return reason
        configs = kernel.configs(call)
        assert kernel.serves_similar_lengths(call, configs[0])
        return [without_cache(kernel.steps(call, config)) for config in configs]

    assert answers(32 * steps + 1) == answers(32 * steps + extra)
