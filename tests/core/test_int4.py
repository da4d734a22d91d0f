"""`Int4Weight` reads checkpoints as they are stored, and `gemm_int4` works under PyTorch."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tileops
from tileops.functional import gemm_int4
from tileops.ops import GemmInt4Op
from tileops.quant import Int4Weight

N, K = 24, 192
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(values, axis, order=range(8)):
    """Eight neighbours along the axis to an int32, the first of `order` lowest."""
    eights = np.moveaxis(values.numpy().astype(np.uint32), axis, -1)
    packed = sum(eights[..., source::8] << 4 * place for place, source in enumerate(order))
    return torch.from_numpy(np.moveaxis(packed, -1, axis).astype(np.uint32).view(np.int32))


def checkpoint(g_idx):
    """Codes `[K, N]`, zeros and scales, and the `[N, K]` matrix that they stand for."""
    generator, groups = torch.Generator().manual_seed(0), int(g_idx.max()) + 1
    codes = torch.randint(16, (len(g_idx), N), generator=generator)
    zeros = torch.randint(16, (groups, N), generator=generator)
    scales = torch.randn(groups, N, generator=generator).half()
    return codes, zeros, scales, ((codes - zeros[g_idx]) * scales[g_idx].float()).T


def gptq(group_size=64, version=2, shuffled=False):
    g_idx = torch.arange(K) // group_size
    if shuffled:
        g_idx = g_idx[torch.randperm(K, generator=torch.Generator().manual_seed(1))]
    codes, zeros, scales, dense = checkpoint(g_idx)
    stored = words(zeros, 1) - (0x11111111 if version == 1 else 0)
    return (words(codes, 0), stored, scales, g_idx.int()), dense


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("group_size", [32, 64, 128, K])
def test_gptq(group_size, version, shuffled):
    tensors, dense = gptq(group_size, version, shuffled)
    weight = Int4Weight.from_gptq(*tensors, version=version)
    assert (weight.shape, weight.group_size) == ((N, K), group_size)
    assert torch.equal(weight.dequantize(torch.float32), dense)
    assert torch.equal(weight.dequantize(), dense.half())
    torch.testing.assert_close(gemm_int4(torch.eye(K), weight), dense.T)


def test_gptq_without_g_idx():
    tensors, dense = gptq()
    assert torch.equal(Int4Weight.from_gptq(*tensors[:3], version=2).dequantize(), dense.half())


@pytest.mark.parametrize(("version", "stored", "value"), [(1, 7, 0), (2, 8, 0), (2, 7, 1)])
def test_the_version_decides_the_zero(version, stored, value):
    qweight, qzeros = words(torch.full((K, N), 8), 0), words(torch.full((1, N), stored), 1)
    weight = Int4Weight.from_gptq(qweight, qzeros, torch.ones(1, N), version=version)
    assert torch.equal(gemm_int4(torch.ones(2, K), weight), torch.full((2, N), value * float(K)))


@pytest.mark.parametrize(
    ("word", "options"), [(0x77777777 - 8, {}), (0x7777777F, {"carry": False})]
)
def test_a_zero_of_0_in_version_1(word, options):
    qweight, qzeros = words(torch.zeros(16, 8), 0), torch.tensor([[word]], dtype=torch.int32)
    weight = Int4Weight.from_gptq(qweight, qzeros, -torch.ones(1, 8), version=1, **options)
    assert weight.dequantize()[:, 0].tolist() == [0, 8, 8, 8, 8, 8, 8, 8]


def without_g_idx(kind, k, size):
    """A reader that takes `group_size`, and the matrix."""
    codes, zeros, scales, dense = checkpoint(torch.arange(k) // (k if size == -1 else size))
    if kind == "awq":
        tensors = words(codes, 1, AWQ_ORDER), words(zeros, 1, AWQ_ORDER), scales
        return partial(Int4Weight.from_awq, *tensors), dense
    return partial(Int4Weight.from_gptq, words(codes, 0), words(zeros, 1), scales, version=2), dense


@pytest.mark.parametrize("kind", ["gptq", "awq"])
def test_a_group_size_is_not_guessed(kind):
    read, _ = without_g_idx(kind, 192, 128)
    with pytest.raises(ValueError, match=r"96 columns each, or 128 .*pass the group_size"):
        read()
    with pytest.raises(ValueError, match="groups of 64 needs 3 rows of scales, got 2"):
        read(group_size=64)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.sampled_from(["gptq", "awq"]), st.integers(1, 80), st.sampled_from([-1, 16, 32, 64, 128]))
def test_a_checkpoint_is_read_right_or_its_group_size_is_asked_for(kind, eighths, size):
    read, dense = without_g_idx(kind, 8 * eighths, size)
    assert torch.equal(read(group_size=size).dequantize(torch.float32), dense)
    if size == -1 or 8 * eighths % size == 0 or 8 * eighths < size:
        assert torch.equal(read().dequantize(torch.float32), dense)
    else:
        with pytest.raises(ValueError, match="pass the group_size"):
            read()


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7F800001])
def test_any_nan_stays_one_as_a_scale(bits):
    scales = torch.full((1, 8), bits, dtype=torch.int32).view(torch.float32)
    tensors = words(torch.ones(16, 8), 0), words(torch.zeros(1, 8), 1), scales
    assert Int4Weight.from_gptq(*tensors, version=2).dequantize().isnan().all()


def test_awq():
    codes, zeros, scales, dense = checkpoint(torch.arange(K) // 32)
    weight = Int4Weight.from_awq(words(codes, 1, AWQ_ORDER), words(zeros, 1, AWQ_ORDER), scales)
    assert torch.equal(weight.dequantize(torch.float32), dense)


@pytest.mark.parametrize("group_size", [16, 32, 128, 1024, -1])
def test_quantize_is_within_half_a_step(group_size):
    w = torch.randn(21, 577, generator=torch.Generator().manual_seed(0))
    w[0], w[1], w[2] = 0, w[1].abs() + 5, w[2] * 1e-20
    found = Int4Weight.quantize(w, group_size).dequantize()
    width = 577 if group_size == -1 else group_size
    for group, error in zip(w.split(width, 1), (found - w).abs().split(width, 1), strict=True):
        step = (group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0)) / 15
        assert (error.amax(1) <= step * 0.5001).all()


def test_quantize_keeps_a_nan_visible():
    w = torch.ones(2, 32)
    w[0, 3] = torch.nan
    assert Int4Weight.quantize(w).dequantize().isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(0, 32), (8, 0)])
def test_quantize_an_empty_matrix(shape):
    assert Int4Weight.quantize(torch.ones(shape)).dequantize().shape == shape


def test_the_stored_form_never_changes():
    codes = torch.zeros(64, 16, dtype=torch.int64)
    codes[16 * 2 + 8 + 2 * 3 + 1, 8 + 5] = 9
    zeros = words(torch.full((1, 16), 3), 1)
    weight = Int4Weight.from_gptq(words(codes, 0), zeros, torch.ones(1, 16), version=2)
    tensors, expected = weight._tensors(), torch.zeros(1, 128, dtype=torch.int32)
    expected[0, 16 * 5 + 4 * 3 + 2] = (9 << 28) - 2**32
    assert tensors.keys() == {"codes", "scales", "layout"}
    assert torch.equal(tensors["codes"], expected)
    assert tensors["scales"].tolist() == [[0x3F800003] * 16]
    assert tensors["layout"].shape == (2, 16, 64, 64, 0)


def test_saving_and_moving():
    tensors, dense = gptq(shuffled=True)
    weight, file = Int4Weight.from_gptq(*tensors, version=2), io.BytesIO()
    torch.save(weight._tensors(), file)
    file.seek(0)
    loaded = torch.load(file)
    assert torch.equal(Int4Weight._from_tensors(loaded).dequantize(torch.float32), dense)
    assert gemm_int4(torch.empty(3, K, device="meta"), weight.to("meta")).shape == (3, N)
    with pytest.raises(ValueError, match="version"):
        Int4Weight._from_tensors(loaded | {"layout": torch.empty(3, N, K, 64, 0)})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_size": 32}, ValueError, "group_size is 32, but g_idx has groups of 64"),
        ({"version": 0}, ValueError, "version must be 1"),
        ({"scales": torch.ones(N, 3)}, ValueError, r"scales must have shape \[3, 24\]"),
        ({"qweight": torch.ones(K, N // 8).int()}, ValueError, "qweight must have shape"),
        ({"qzeros": torch.ones(3, N // 8)}, TypeError, "qzeros must have dtype torch.int32"),
        ({"g_idx": torch.arange(K) % 4}, ValueError, r"g_idx must use each of the groups 0\.\.2"),
        ({"g_idx": torch.arange(K).clamp(max=2)}, ValueError, "of 1 to 190 columns"),
        ({"g_idx": [0] * K}, TypeError, "g_idx must be a torch.Tensor"),
        ({"scales": torch.ones(3, N, device="meta")}, ValueError, "one device"),
    ],
)
def test_a_bad_checkpoint_is_named(change, error, message):
    arguments = dict(zip(("qweight", "qzeros", "scales", "g_idx"), gptq()[0], strict=True))
    with pytest.raises(error, match=message):
        Int4Weight.from_gptq(**{**arguments, "version": 2, **change})


def test_a_bad_call_is_named():
    w = torch.ones(N, K)
    with pytest.raises(ValueError, match="group_size must be a multiple of 16"):
        Int4Weight.quantize(w, 24)
    with pytest.raises(TypeError, match=r"weight must be a tileops\.quant\.Int4Weight"):
        gemm_int4(w, w)
    with pytest.raises(ValueError, match=r"a must be \[\.\.\., 192\]"):
        gemm_int4(w[:, 1:], Int4Weight.quantize(w))
    with pytest.raises(ValueError, match=r"bias must have shape \[24\]"):
        gemm_int4(w, Int4Weight.quantize(w), w[0])


@pytest.mark.parametrize("rebuilt", [False, True])
def test_compiled_with_gradients(rebuilt):
    def layer(a, weight, bias):
        return gemm_int4(a, Int4Weight._from_tensors(weight) if rebuilt else weight, bias)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, group_size in ((3, 64), (5, 128)):
        tensors, dense = gptq(group_size, shuffled=True)
        weight = Int4Weight.from_gptq(*tensors, version=2)
        a, bias = torch.randn(rows, K, requires_grad=True), torch.randn(N, requires_grad=True)
        out = compiled(a, weight._tensors() if rebuilt else weight, bias)
        out.sum().backward()
        torch.testing.assert_close(out, a @ dense.T + bias, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(a.grad, dense.sum(0).expand_as(a), atol=1e-3, rtol=1e-4)
        assert bias.grad.tolist() == [rows] * N


def test_autocast():
    weight = Int4Weight.quantize(torch.ones(N, K))
    with torch.autocast("cpu", torch.bfloat16):
        out = gemm_int4(torch.ones(2, K), weight, torch.ones(N))
    assert out.dtype == torch.bfloat16 and out.unique().tolist() == [K + 1]


def test_op_and_explain():
    a, weight = torch.ones(3, 256).half(), Int4Weight.quantize(torch.ones(32, 256))
    op = GemmInt4Op()
    assert op(a, weight).unique().tolist() == [256]
    weight_bytes = 32 * 256 // 2 + 2 * 32 * 4
    assert op.eval_roofline() == (2 * 3 * 32 * 256, 2 * 3 * (256 + 32) + weight_bytes)
    assert tileops.explain(op, a, weight).kernel == "reference"
