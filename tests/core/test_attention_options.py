"""`out=`, `bias` and FP8 through the public functions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import tileops
from tileops.backend import INTERFACE_VERSION, Backend, Kernel
from tileops.functional import attention, attention_varlen, write_cache_
from tileops_core.registry import registry

FP8 = torch.float8_e4m3fn


@pytest.fixture
def qkv():
    return torch.randn(3, 2, 5, 2, 64, generator=torch.Generator().manual_seed(0)).unbind()


def sdpa(q, k, v, bias=None):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, bias).transpose(1, 2)


@pytest.mark.parametrize("shape", [(2, 2, 5, 5), (2, 1, 1, 5), (5, 5)])
@pytest.mark.parametrize("boolean", [False, True])
def test_a_bias_means_what_it_does_in_pytorch(qkv, shape, boolean):
    bias = torch.randn(shape).index_fill(-1, torch.tensor(0), 1)
    bias = bias > 0 if boolean else bias
    leaves = [x.requires_grad_() for x in qkv]
    results = attention(*leaves, bias=bias), sdpa(*leaves, bias)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in results))


def test_a_value_is_its_code_times_its_scale(qkv):
    codes, scales = [x.to(FP8) for x in qkv], [0.5, torch.tensor([1.0, 2.0]), torch.rand(2, 2)]
    values = [
        x.float() * torch.as_tensor(scale).expand(2, 2)[:, None, :, None]
        for x, scale in zip(codes, scales, strict=True)
    ]
    found = attention(*codes, **dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)))
    assert found.dtype == torch.bfloat16
    assert_close(found.float(), sdpa(*values), atol=0.03, rtol=0.02)


def test_a_cache_saturates():
    cache = torch.zeros(1, 1, 4, dtype=FP8)
    write_cache_(cache, torch.tensor([[1.0, 1e6, -1e6, 0.0]]), torch.tensor([0]), scale=0.5)
    assert cache.float().flatten().tolist() == [2, 448, -448, 0]


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@pytest.mark.parametrize("width", [64, 100])
def test_out_is_filled_and_returned(qkv, backend, width):
    q, k, v = (x.bfloat16() for x in qkv)
    buffer, cu = torch.full((2, 5, 2, width), 7.0, dtype=torch.bfloat16), torch.tensor([0, 5, 10])
    out = buffer[..., :64]
    with tileops.use_backend(backend):
        assert attention(q, k, v, out=out) is out
        assert_close(out.float(), sdpa(*qkv), atol=0.03, rtol=0.02)
        rows = out.zero_().flatten(0, 1)
        packed = (x.flatten(0, 1) for x in (q, k, v))
        found, lse = attention_varlen(*packed, cu, cu, 5, 5, out=rows, return_lse=True)
    assert found is rows and lse.shape == (2, 10)
    assert_close(out.float(), sdpa(*qkv), atol=0.03, rtol=0.02)
    assert (buffer[..., 64:] == 7).all()


def test_out_is_filled_in_a_compiled_graph(qkv):
    out = torch.zeros(2, 5, 2, 64)
    torch.compile(lambda *x: attention(*x, out=out), backend="aot_eager", fullgraph=True)(*qkv)
    assert_close(out, sdpa(*qkv))


def test_a_graph_that_saved_out_sees_that_it_changed(qkv):
    out = torch.zeros(2, 5, 2, 64)
    loss = (out * torch.ones((), requires_grad=True)).sum()
    attention(*qkv, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(*[st.integers(0, 3)] * 2, *[st.integers(0, 16)] * 2)
def test_out_is_refused_just_where_it_overlaps(row, out_row, column, out_column):
    buffer, keys = torch.randn(1, 5, 1, 24), torch.randn(1, 3, 1, 8)
    q = buffer[:, row : row + 2, :, column : column + 8]
    out = buffer[:, out_row : out_row + 2, :, out_column : out_column + 8]
    expected = sdpa(q, keys, keys)
    if abs(row - out_row) < 2 and abs(column - out_column) < 8:
        with pytest.raises(ValueError, match="out overlaps q"):
            attention(q, keys, keys, out=out)
    else:
        assert_close(attention(q, keys, keys, out=out), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": torch.zeros(2, 5, 2, 8)}, ValueError, r"out must have shape \[2, 5, 2, 64\]"),
        ({"out": torch.zeros(2, 5, 2, 64).half()}, TypeError, "out must have dtype torch.float32"),
        ({"out": torch.zeros(64).expand(2, 5, 2, 64)}, ValueError, "expanded view"),
        ({"out": torch.zeros(2, 5, 2, 64, device="meta")}, ValueError, "out is on meta"),
        ({"out": torch.zeros(2, 5, 2, 64).requires_grad_()}, ValueError, "gives no gradients"),
        ({"bias": torch.zeros(3, 5)}, ValueError, r"bias must broadcast to \[2, 2, 5, 5\]"),
        ({"bias": torch.zeros(5).long()}, TypeError, "bias must have dtype"),
        ({"k_scale": 2.0}, ValueError, "k_scale is for a k of torch.float8_e4m3fn"),
    ],
)
def test_bad_options(qkv, options, error, message):
    with pytest.raises(error, match=message):
        attention(*qkv, **options)


def test_a_scale_of_the_wrong_shape(qkv):
    q, k, v = qkv
    with pytest.raises(ValueError, match=r"v_scale must be a scalar, \[2\]"):
        attention(q, k.to(FP8), v.to(FP8), v_scale=torch.ones(3))


def test_a_bias_gets_no_gradient_in_silence(qkv):
    with pytest.raises(RuntimeError, match="a bias that needs a gradient"):
        attention(*qkv, bias=torch.zeros(5, requires_grad=True)).sum().backward()


class Released(Kernel):
    """A plugin's kernel, which knows none of the later arguments and checks nothing."""

    name = "released"
    arguments = ("q", "k", "v")

    def launcher(self, call, config):
        return lambda q, k, v, out, lse: out.copy_(sdpa(q, k, v))


def test_an_older_kernel_gets_no_call_that_it_could_misread(qkv):
    options = {"interface_version": INTERFACE_VERSION, "device_type": "cpu", "auto": False}
    registry().add(Backend(name="older", kernels={"attention": [Released()]}, **options))
    q, k, v = qkv
    with tileops.use_backend("older"):
        assert_close(attention(q, k, v), sdpa(q, k, v))
        with pytest.raises(tileops.UnsupportedError, match="it does not take FP8"):
            attention(q, k.to(FP8), v.to(FP8))
        with pytest.raises(tileops.UnsupportedError, match="no multiple of 8"):
            attention(q, k, v[..., :5])
        with pytest.raises(tileops.UnsupportedError, match="heads over 256"):
            attention(q, k, v.new_ones(*v.shape[:3], 264))
