"""The row and elementwise functions against PyTorch's own, and what they say of bad calls."""

import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tileops import ops
from tileops.functional import (
    activation,
    add,
    add_rms_norm,
    cross_entropy,
    layer_norm,
    log_softmax,
    mul,
    reduce,
)

randn = partial(torch.randn, dtype=torch.float64, requires_grad=True)
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
A, TARGET = torch.ones(2, 8), torch.tensor([0, 7])


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs, equal_nan=True)
    upstream = torch.randn_like(ours)
    found, expected = (
        torch.autograd.grad(out, inputs, upstream, retain_graph=True) for out in (ours, theirs)
    )
    assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(7,), (2, 3, 7)])
@pytest.mark.parametrize("names", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_layer_norm_matches_torch(shape, names):
    x, vectors = randn(shape), {name: randn(7) for name in names}
    expected = F.layer_norm(x, [7], **vectors)
    assert_same_with_gradients(layer_norm(x, **vectors), expected, (x, *vectors.values()))


def test_add_rms_norm_is_a_sum_and_then_a_norm():
    inputs = x, residual, weight = randn(3, 7), randn(3, 7), randn(7)
    normed, total = add_rms_norm(x, residual, weight, 0.1)
    expected = F.rms_norm(x + residual, [7], weight, 0.1)
    assert_same_with_gradients(normed, expected, inputs)
    assert_same_with_gradients(total, x + residual, (x, residual))
    assert_same_with_gradients(normed * total, expected * (x + residual), inputs)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_log_softmax_matches_its_definition(dim):
    x = randn(2, 3, 4)
    assert_same_with_gradients(log_softmax(x, dim), x - x.exp().sum(dim, True).log(), x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "target"),
    [((5,), 3), ((3, 5), [4, 2, 0]), ((2, 5), [2, 2]), ((0, 5), []), ((2, 5, 2), [[1, 2], [4, 0]])],
)
def test_cross_entropy_matches_torch(shape, target, reduction):
    logits, target = randn(shape), torch.tensor(target, dtype=torch.int64)
    options = {"ignore_index": 2, "reduction": reduction}
    expected = F.cross_entropy(logits, target, **options)
    assert_same_with_gradients(cross_entropy(logits, target, **options), expected, logits)


def test_the_loss_has_torchs_dtype():
    assert cross_entropy(A.bfloat16(), TARGET).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert_close(cross_entropy(A.bfloat16(), TARGET), torch.tensor(math.log(8)))


@pytest.mark.parametrize(
    ("kind", "module"),
    [
        ("relu", torch.nn.ReLU()),
        ("silu", torch.nn.SiLU()),
        ("gelu", torch.nn.GELU()),
        ("gelu_tanh", torch.nn.GELU("tanh")),
    ],
)
def test_activation_matches_torch(kind, module):
    x = randn(3, 7)
    assert_same_with_gradients(activation(x, kind), module(x), x)


@pytest.mark.parametrize(("ours", "theirs"), [(add, torch.add), (mul, torch.mul)])
@pytest.mark.parametrize(
    "shapes", [((2, 3), (2, 3)), ((4, 1, 3), (2, 1)), ((), (2, 3)), ((1, 1), ()), ((0, 3), (1, 1))]
)
def test_arithmetic_broadcasts_as_torch_does(ours, theirs, shapes):
    a, b = map(randn, shapes)
    assert_same_with_gradients(ours(a, b), theirs(a, b), (a, b))
    assert_same_with_gradients(ours(a, b.detach()), theirs(a, b), a)
    assert_same_with_gradients(ours(a.detach(), b), theirs(a, b), b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_python_number_is_not_rounded_to_the_tensors_dtype(dtype):
    x = torch.arange(200.0).to(dtype)
    assert_close(mul(x, 1 / 3), x * (1 / 3), rtol=0, atol=0)
    assert_close(add(2, x), 2 + x, rtol=0, atol=0)
    assert_close(add(x[3], 0.5), x[3] + 0.5, rtol=0, atol=0)


@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.parametrize(("dim", "keepdim"), [(0, False), (-2, True), (2, False)])
def test_reduce_matches_torch_with_ties_and_nan(kind, dim, keepdim):
    x = torch.arange(60.0).remainder(4).view(3, 4, 5)
    x[0, 0, 0] = torch.nan
    x.requires_grad_()
    expected = REDUCTIONS[kind](x, dim, keepdim)
    assert_same_with_gradients(reduce(x, kind, dim, keepdim), expected, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cross_entropy(x, TARGET),
        lambda x: reduce(x, "mean"),
        lambda x: add(x, x),
        lambda x: add_rms_norm(x, x, None)[0],
    ],
)
def test_a_result_may_be_scaled_in_place(function):
    x = randn(2, 8)
    scaled = function(x)
    scaled /= 4
    assert_same_with_gradients(scaled, function(x) / 4, x)


@pytest.mark.parametrize("function", [lambda x: add(x, x), lambda x: reduce(x, "sum")])
def test_a_sum_keeps_no_input_alive(function):
    x = randn(2, 8).clone()
    result, reference = function(x), weakref.ref(x)
    del x
    assert reference() is None and result.requires_grad


def test_ops_pass_on_every_argument():
    x, y, w = torch.randn(2, 8), torch.randn(2, 8), torch.randn(8)
    assert_close(ops.LayerNormOp(0.5)(x, w, y[0]), F.layer_norm(x, [8], w, y[0], 0.5))
    normed = F.rms_norm(x + y, [8], w + 1, 0.5)
    assert_close(ops.AddRMSNormOp(0.5, weight_offset=1.0)(x, y, w), (normed, x + y))
    assert_close(ops.LogSoftmaxOp(0)(x), x.log_softmax(0))
    options = {"ignore_index": 7, "reduction": "none"}
    assert_close(ops.CrossEntropyOp(**options)(x, TARGET), F.cross_entropy(x, TARGET, **options))
    assert_close(ops.ActivationOp("relu")(x), x.relu())
    assert_close(ops.ReduceOp("min", 0, True)(x), x.amin(0, True))
    assert_close(ops.MulOp()(x, w), x * w)


def test_a_broadcast_operand_is_counted_once():
    op = ops.AddOp()
    op(A.half(), A[0].half())
    assert op.eval_roofline() == (16, (16 + 8 + 16) * 2)
    op(A.half(), 1.5)
    assert op.eval_roofline() == (16, (16 + 16) * 2 + 4)


BAD_CALLS = [
    (lambda: layer_norm(A, None, A), ValueError, r"bias must have shape \[8\]"),
    (lambda: layer_norm(A.half(), None, A[0].bfloat16()), TypeError, "bias must have dtype"),
    (lambda: add_rms_norm(A, A[0], A[0]), ValueError, r"residual must have shape \[2, 8\]"),
    (lambda: add_rms_norm(A, A.half(), A[0]), TypeError, "residual must have x's dtype"),
    (lambda: cross_entropy(A, A), TypeError, "target must have dtype torch.int32"),
    (lambda: cross_entropy(A[None], TARGET[None]), ValueError, r"flatten \[B, S, C\]"),
    (lambda: cross_entropy(A[:, :0], TARGET), ValueError, "at least one class"),
    (lambda: cross_entropy(A, TARGET, reduction="all"), ValueError, "reduction must be one of"),
    (lambda: cross_entropy(A, TARGET, ignore_index=None), TypeError, "must be a Python int"),
    (lambda: cross_entropy(A, TARGET, out_dtype=torch.half), TypeError, "out_dtype must be"),
    (lambda: activation(A, "swish"), ValueError, "kind must be one of 'relu'"),
    (lambda: add(A, A.T), ValueError, "in dimension -1, neither 8 nor 2 is 1"),
    (lambda: mul(A, A.half()), TypeError, "b must have a's dtype"),
    (lambda: add(1, 2), TypeError, "a must be a torch.Tensor, got int"),
    (lambda: reduce(A, "prod"), ValueError, "kind must be one of 'sum'"),
    (lambda: reduce(A[:0], "max", 0), ValueError, "must not be empty along dim 0"),
    (lambda: reduce(A, "sum", 2), ValueError, "dim must be within -2..1"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
