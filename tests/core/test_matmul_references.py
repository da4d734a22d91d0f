"""The references of the FP8, grouped and convolving products, and the forms their calls take."""

import itertools
import math

import pytest
import torch

import tileops
from tileops import functional as F
from tileops import ops

FP8 = torch.float8_e4m3fn


def codes(*shape):
    return torch.randint(-8, 9, shape).to(FP8)


@pytest.mark.parametrize("pow2_scale", [False, True])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), [3, 50], (1, 10**6)])
def test_quantize_fp8_block_by_block(block, pow2_scale):
    x = torch.randn(2, 130, 200)
    x[0, 0] = 0
    found, scales = F.quantize_fp8(x, block, pow2_scale=pow2_scale)
    rows, columns = block
    assert scales.shape == (2, math.ceil(130 / rows), math.ceil(200 / columns))
    for b, i, j in itertools.product(*map(range, scales.shape)):
        part = b, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scale = max(x[part].abs().max().item(), 1e-4) / 448
        scale = 2 ** math.ceil(math.log2(scale)) if pow2_scale else scale
        assert scales[b, i, j].item() == pytest.approx(scale, rel=2e-7)
        assert torch.equal(found[part].float(), (x[part] / scales[b, i, j]).to(FP8).float())


@pytest.mark.parametrize("a_shape", [(), (1,), (3, 1), (3, 2)])
@pytest.mark.parametrize("b_shape", [(1, 1), (130, 1), (2, 2)])
def test_gemm_fp8_gives_each_code_its_scale(a_shape, b_shape):
    a, b = codes(3, 200), codes(130, 200)
    a_scale, b_scale = torch.rand(a_shape) + 0.5, torch.rand(b_shape) + 0.5

    def scale_at(scale, row, k):
        if scale.numel() == 1:
            return scale.item()
        return scale[row // 128 if scale.shape == (2, 2) else row, k // 128 % scale.shape[1]].item()

    out = F.gemm_fp8(a, b, a_scale, b_scale, out_dtype=torch.float32)
    for m, n in itertools.product(range(3), (0, 1, 127, 128, 129)):
        terms = enumerate((a[m].float() * b[n].float()).tolist())
        exact = sum(x * scale_at(a_scale, m, k) * scale_at(b_scale, n, k) for k, x in terms)
        assert out[m, n].item() == pytest.approx(exact, abs=2e-3)


def test_gemm_fp8_takes_python_numbers_at_every_level():
    a, b = codes(3, 32), codes(5, 32)
    expected = (a.float() @ b.float().T * 0.51).bfloat16()
    op = ops.GemmFP8Op()
    compiled = torch.compile(F.gemm_fp8, backend="aot_eager", fullgraph=True, dynamic=True)
    for function in (F.gemm_fp8, op, compiled):
        torch.testing.assert_close(function(a, b, 0.3, 1.7), expected)
    assert op.eval_roofline() == (2 * 3 * 5 * 32, 8 * 32 + 2 * 4 + 2 * 15)
    assert tileops.explain(F.gemm_fp8, a, b, 0.3, 1.7).kernel == "reference"


def test_grouped_gemm_row_by_row():
    a, b = (torch.randn(shape, dtype=torch.float64) for shape in ((14, 5), (4, 3, 5)))
    offsets = torch.tensor([0, 1, 9, 12])
    groups = [1] + [2] * 8 + [3] * 3
    expected = torch.zeros(14, 3, dtype=torch.float64)
    expected[:12] = torch.einsum("tk,tnk->tn", a[:12], b[groups])
    op = ops.GroupedGemmOp()
    torch.testing.assert_close(op(a, b, offsets), expected)
    assert op.eval_roofline() == (2 * 12 * 3 * 5, 8 * (12 * 5 + 3 * 3 * 5 + 4 + 14 * 3))
    assert torch.autograd.gradcheck(
        F.grouped_gemm, (a.requires_grad_(), b.requires_grad_(), offsets)
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"stride": 2, "padding": 1},
        {"stride": [2, 1], "padding": (0, 3), "dilation": [2]},
        {"padding": "valid"},
        {"padding": "same"},
        {"padding": "same", "dilation": (2, 3)},
    ],
)
def test_conv2d_takes_the_arguments_of_pytorchs(batch, steps):
    x, weight, bias = torch.randn(*batch, 4, 7, 9), torch.randn(6, 4, 2, 3), torch.randn(6)
    expected = torch.nn.functional.conv2d(x, weight, bias, **steps)
    op = ops.Conv2dOp(**steps)
    out = op(x, weight, bias)
    torch.testing.assert_close(out, expected)
    assert out.movedim(-3, -1).is_contiguous()
    assert op.eval_roofline()[0] == 2 * expected.numel() * 4 * 2 * 3
    assert tileops.explain(op, x, weight, bias).kernel == "reference"


@pytest.mark.slow
def test_the_functions_compile_as_one_graph():
    def model(x, weight):
        rows = F.conv2d(x, weight, padding="same").flatten(1)
        a, a_scale = F.quantize_fp8(rows)
        b, b_scale = F.quantize_fp8(rows, (128, 128))
        return F.gemm_fp8(a, b, a_scale, b_scale)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in (2, 131):
        x, weight = torch.randn(batch, 4, 7, 9), torch.randn(6, 4, 3, 2)
        assert torch.equal(compiled(x, weight), model(x, weight))


A, B, ONE = codes(3, 256), codes(130, 256), torch.ones(())
ROWS, MATRICES, ENDS = torch.ones(4, 8), torch.ones(2, 3, 8), torch.tensor([1, 4])
IMAGE, WEIGHT = torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.quantize_fp8(ROWS, 128), TypeError, "block must be a pair"),
        (lambda: F.quantize_fp8(ROWS, (0, 128)), ValueError, "block must be at least 1"),
        (lambda: F.quantize_fp8(A), TypeError, "x must have dtype"),
        (lambda: F.gemm_fp8(A.float(), B, ONE, ONE), TypeError, "a must .*float8_e4m3fn"),
        (lambda: F.gemm_fp8(A, B[:, :128], ONE, ONE), ValueError, "b must .*a's K"),
        (lambda: F.gemm_fp8(A, B, torch.ones(3), ONE), ValueError, r"a_scale .*\[3, 1\].*\[3, 2\]"),
        (lambda: F.gemm_fp8(A, B, ONE, torch.ones(130, 2)), ValueError, r"b_scale .*\[2, 2\]"),
        (lambda: F.gemm_fp8(A, B, ONE.half(), ONE), TypeError, "a_scale must .*float32"),
        (lambda: F.gemm_fp8(A, B, 1.0, -1.0), ValueError, "b_scale must be positive"),
        (lambda: F.gemm_fp8(A, B, None, ONE), TypeError, "a_scale must be a torch.Tensor"),
        (lambda: F.gemm_fp8(A, B, ONE, ONE, out_dtype=FP8), TypeError, "out_dtype must"),
        (lambda: F.grouped_gemm(ROWS, MATRICES.mT, ENDS), ValueError, "b must .*a's K"),
        (lambda: F.grouped_gemm(ROWS, MATRICES, ENDS[:1]), ValueError, r"offsets must .*\[2\]"),
        (lambda: F.grouped_gemm(ROWS, MATRICES, ENDS.float()), TypeError, "offsets must"),
        (lambda: F.conv2d(IMAGE, WEIGHT[:, :2]), ValueError, "weight must .*x's channels"),
        (lambda: F.conv2d(IMAGE, WEIGHT, dilation=3), ValueError, "fit in the padded image"),
        (lambda: F.conv2d(IMAGE, WEIGHT, stride=0), ValueError, "stride must be at least 1"),
        (lambda: F.conv2d(IMAGE, WEIGHT, stride=1.5), TypeError, "stride must be a Python int"),
        (lambda: F.conv2d(IMAGE, WEIGHT, padding="full"), ValueError, "'same', 'valid'"),
        (lambda: F.conv2d(IMAGE, WEIGHT, None, 2, "same"), ValueError, "needs a stride of 1"),
    ],
)
def test_an_error_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
