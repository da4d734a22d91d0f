"""The simulator notices what would break on a chip, and runs what conformance does not reach."""

import re
from itertools import count

import pytest
import torch
import torch.nn.functional as F

import tileops
from tileops import functional
from tileops.backend import Program
from tileops_ascend.simulator import compiler, cycles, target
from tileops_ascend.target import Library

pytestmark = pytest.mark.compile

NEW_DEPTHS = count(50)
WRITE_CACHE = Program("tileops_ascend.attention.programs.write_cache:write_cache", ())


@pytest.fixture(autouse=True)
def on_the_simulator(toolchain):
    torch.manual_seed(0)
    with tileops.use_backend("ascend-sim"):
        yield


def randn(*shape):
    return torch.randn(shape).bfloat16()


def assert_attention(out, q, k, v):
    """For queries that see every key."""
    q, k, v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    exact = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(out.double(), exact, atol=2**-8, rtol=2**-7)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (None, None, None),
        (r".*_flag_pipeline<PIPE_MTE2, PIPE_MTE1>.*", "", "TEXTRACT on MTE1 races with TLOAD"),
        (r"pipe_barrier\(PIPE_V\);", "", "on V races with .* on V"),
        # The signal leaves before the sums have, which only a chip would show.
        (r"set_cross_flag<PIPE_FIX>", "set_cross_flag<PIPE_M>", "TLOAD .* TSTORE on FIX of core 0"),
        (r".*set_cross_flag<PIPE_FIX>.*", "", "wait for each other|flag is still set"),
        (r"\(out_handle \+ ", "(out_handle + 1 + ", "reaches outside its tensor"),
    ],
)
def test_a_damaged_kernel_is_caught(lowered, tmp_path, monkeypatch, pattern, replacement, fault):
    def library(program):
        source = lowered(program.path, **dict(program.static))
        target.build(re.sub(pattern, replacement, source) if pattern else source, tmp_path / "k.so")
        return Library(tmp_path / "k.so")

    monkeypatch.setattr(target.SIMULATOR, "library", library)
    depth = next(NEW_DEPTHS)  # A launcher is kept for each shape.
    a, b, bias = randn(3, depth), randn(40, depth), randn(40)
    if fault is None:
        exact = F.linear(a.double(), b.double(), bias.double())
        torch.testing.assert_close(functional.gemm(a, b, bias), exact.bfloat16())
    else:
        with pytest.raises(RuntimeError, match=f"gemm is faulty: .*({fault})"):
            functional.gemm(a, b, bias)


@pytest.mark.parametrize(
    ("before", "call", "fault"),
    [
        ("TSELS", (functional.moe_route, torch.ones(1, 7), 2), "TSELS on S races"),
        ("float t", (functional.topk_indices, torch.ones(1, 7), 2), "a scalar load on S races"),
    ],
)
def test_the_scalar_unit_must_wait_for_the_vector_unit(
    lowered, tmp_path, monkeypatch, before, call, fault
):
    def library(program):
        flags, tiles = r"(.*_flag_pipeline<PIPE_V, PIPE_S>.*\n){2}", r"(.*(Tile|TASSIGN).*\n)*"
        source = re.sub(rf"{flags}(?={tiles} *{before})", "", lowered(program.path))
        target.build(source, tmp_path / "k.so")
        return Library(tmp_path / "k.so")

    monkeypatch.setattr(target.SIMULATOR, "library", library)
    with pytest.raises(RuntimeError, match=f"is faulty: {fault}"):
        call[0](*call[1:])


def test_the_cost_model_counts_a_products_cycles():
    """A cube takes 16×16×16 in a cycle, and each of 24 has one tile here."""
    a, b = torch.zeros(24 * 128, 1024).bfloat16(), torch.zeros(256, 1024).bfloat16()
    with cycles.modelled() as launches:
        functional.gemm(a, b)
    ((name, pipes),) = launches
    assert name == "gemm" and pipes["M"] == pytest.approx(128 * 256 * 1024 / 16**3, rel=0.05)
    assert pipes.keys() == {"cube MTE2", "MTE1", "M", "FIX"}


def test_the_24_cores_of_a_real_chip(monkeypatch):
    monkeypatch.setattr(target.SIMULATOR, "_cores", 24)
    q, k, v = randn(5, 1, 14, 128), randn(5, 150, 7, 128), randn(5, 150, 7, 128)
    assert_attention(functional.attention(q, k, v), q, k, v)


def test_keys_too_far_apart_for_a_load_into_l1():
    q, k = randn(1, 1, 2, 128), randn(1, 140, 513, 128)[:, :, 3:4]
    assert_attention(functional.attention(q, k, k), q, k, k)


def test_offsets_past_32_bits():
    """The pool is never touched but for its last page, so it takes no memory."""
    pool = torch.empty(2**32 // (128 * 128) + 2, 128, 1, 128, dtype=torch.bfloat16)
    q, rows, last = randn(1, 1, 2, 128), randn(100, 1, 128), len(pool) - 1
    functional.write_cache_(pool, rows, last * 128 + torch.arange(100))
    assert torch.equal(pool[last, :100], rows)
    table, kv_len = torch.tensor([[last]]), torch.tensor([100])
    out = functional.attention(q, pool, pool, kv_len=kv_len, block_table=table)
    assert_attention(out, q, rows[None], rows[None])


def test_a_cached_kernel_needs_no_compiler(monkeypatch):
    target.Simulator().library(WRITE_CACHE)
    monkeypatch.setattr(target, "lower", None)
    before = tileops.cache_info()
    assert "slots_bits" in target.Simulator().library(WRITE_CACHE).parameters
    assert tileops.cache_info().disk_hits == before.disk_hits + 1


def test_a_dead_compiler_is_replaced(lowered):
    lowered(WRITE_CACHE.path)
    compiler._worker._process.kill()
    compiler._worker._process.wait()
    assert compiler.lower(WRITE_CACHE.path, {}) == lowered(WRITE_CACHE.path)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ((functional.gemm, torch.ones(2, 8), torch.ones(2, 8)), "float16 or bfloat16, not float32"),
        ((functional.gemm, *[randn(1, 1).expand(65536, 65536)] * 2), "longer than a load into L1"),
        ((functional.softmax, torch.ones(2).double()), "not float64"),
        ((functional.moe_route, torch.ones(2, 513), 2), "up to 512 experts, not 513"),
        ((functional.conv2d, randn(1, 8, 4, 4), randn(8, 8, 1, 1)), "no conv2d kernel"),
    ],
)
def test_other_calls_are_declined_with_a_reason(call, reason):
    with pytest.raises(tileops.UnsupportedError, match=reason):
        call[0](*call[1:])
