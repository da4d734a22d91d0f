"""The functions under PyTorch's transforms, with torch.nn.functional as the yardstick."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tileops
from tileops import layers
from tileops.functional import attention, gemm, rms_norm
from tileops_core.plan import record_calls

pytestmark = pytest.mark.filterwarnings("ignore:.*batching rule", "ignore:`torch.jit.script`")
compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
both_modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def inputs():
    return torch.randn(3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)


def ours(x, weight):
    return gemm(rms_norm(x), weight, activation="silu")


def theirs(x, weight):
    return F.silu(F.linear(F.rms_norm(x, [8], eps=1e-6), weight))


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).sum(), inputs)


@both_modes
def test_backward_runs_on_the_forwards_backend(add_backend, inputs, mode):
    add_backend("forwards")
    with tileops.use_backend("forwards"):
        loss = mode(ours)(*inputs).sum()
    with record_calls() as served:
        assert_close(torch.autograd.grad(loss, inputs), gradients(theirs, inputs))
    assert {entry.backend for entry in served} == {"forwards"}


def test_compiled_code_follows_a_change_of_backend(add_backend):
    add_backend("process")
    add_backend("thread")
    function, x = compiled(lambda x: rms_norm(x)), torch.ones(2, 8)
    with record_calls() as served:
        function(x)
        tileops.set_backend("process")
        function(x)
        with tileops.use_backend("thread"):
            function(x)
        function(x)
    counts = {entry.backend: count for entry, count in served.items()}
    assert counts == {"reference": 1, "process": 2, "thread": 1}


def test_one_dynamic_graph_serves_every_length():
    graphs = []

    def function(q):
        return attention(rms_norm(q), q, q, causal=True)

    def keep(graph, _):
        graphs.append(graph)
        return graph

    dynamic = torch.compile(function, backend=keep, fullgraph=True, dynamic=True)
    for length in (5, 9, 17):
        q = torch.randn(2, length, 3, 8)
        assert_close(dynamic(q), function(q))
    assert len(graphs) == 1


def test_options_may_be_symbolic():
    def function(q, scale, left):
        q = rms_norm(q, eps=scale)
        return attention(q, q, q, scale=scale * q.shape[-1] ** -0.5, window=[left, q.shape[1] // 4])

    dynamic = compiled(function, dynamic=True)
    for length, scale, left in ((5, 0.3, 2), (9, 0.7, 3)):
        q = torch.randn(2, length, 3, 8)
        assert_close(dynamic(q, scale, left), function(q, scale, left))


def paged(q, **options):
    lengths = {"kv_len": torch.tensor([3]), "block_table": torch.tensor([[0]])}
    return attention(q, q, q, **lengths, **options)


@both_modes
def test_a_missing_backward_raises_only_when_it_runs(mode):
    q = torch.randn(1, 3, 1, 8, requires_grad=True)
    out = mode(paged)(q)
    with pytest.raises(
        tileops.UnsupportedError, match="attention with a block_table has no backward"
    ):
        out.sum().backward()


@both_modes
def test_autocast_lowers_products_as_torch_does(inputs, mode):
    with torch.autocast("cpu"):
        out, expected = mode(lambda x, w: gemm(x, w))(*inputs), F.linear(*inputs)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(result.sum(), inputs) for result in (out, expected)))


def test_autocast_leaves_norms_sinks_and_float64_alone():
    q = torch.randn(1, 3, 2, 8)
    with torch.autocast("cpu", torch.float16):
        normed = rms_norm(q)
        assert gemm(q.double(), q.double()).dtype == torch.float64
        out, lse = attention(q, q.bfloat16(), q, sinks=torch.full((2,), 1e6), return_lse=True)
    assert_close(normed, F.rms_norm(q, [8], eps=1e-6))
    assert (out.dtype, float(lse.max())) == (torch.float16, 1e6)


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_make_fx_records_the_ops(inputs, tracing_mode):
    graph = make_fx(ours, tracing_mode=tracing_mode)(*map(torch.zeros_like, inputs))
    assert "tileops.gemm" in graph.code
    assert_close(graph(*inputs), theirs(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_saves_and_loads(tmp_path, strict):
    model = torch.nn.Sequential(layers.RMSNorm(8), layers.Linear(8, 4))
    sizes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(model, (torch.ones(3, 8),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(7, 8)
    expected = F.linear(F.rms_norm(x, [8]), model[1].weight, model[1].bias)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), expected)


@pytest.mark.parametrize("place", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_data_give_shapes(place):
    with place():
        q, k, v = torch.empty(2, 3, 4, 8), torch.empty(2, 5, 2, 8), torch.empty(2, 5, 2, 16)
        out, lse = attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 3, 4, 16), (2, 4, 3))


def test_forward_mode_is_refused_not_dropped():
    x = torch.ones(2, 8)
    with forward_ad.dual_level():
        rms_norm(x)
        with pytest.raises(tileops.UnsupportedError, match="forward-mode"):
            rms_norm(forward_ad.make_dual(x, x))
    with pytest.raises(tileops.UnsupportedError, match="forward-mode"):
        torch.func.jvp(rms_norm, (x,), (x,))


def test_func_grad(inputs):
    def grad(function):
        return torch.func.grad(lambda *xs: function(*xs).sum(), argnums=(0, 1))(*inputs)

    assert_close(grad(ours), grad(theirs))


def test_func_vjp_and_jacrev(inputs):
    upstream = torch.randn(3, 5)
    assert_close(*(torch.func.vjp(f, *inputs)[1](upstream) for f in (ours, theirs)))
    assert_close(*(torch.func.jacrev(f)(*inputs) for f in (ours, theirs)))


def test_func_on_an_op_that_saves_its_outputs():
    q = torch.randn(4, 1, 3, 2, 8, requires_grad=True)

    def function(q):
        return attention(q, q, q, window=(1, 0), return_lse=True)

    assert_close([t[:, 0] for t in torch.vmap(function)(q)], function(q[:, 0]))
    (expected,) = gradients(lambda q: function(q[:, 0])[0], [q])
    assert_close(torch.vmap(torch.func.grad(lambda q: function(q)[0].sum()))(q), expected)
    with pytest.raises(tileops.UnsupportedError, match="block_table has no backward"):
        torch.func.grad(lambda q: paged(q).sum())(q[0])


def test_func_vmap(inputs):
    batch, weight = torch.randn(4, 3, 8), inputs[1]
    assert_close(torch.vmap(ours, (0, None))(batch, weight), theirs(batch, weight))
    assert_close(
        *(
            gradients(torch.vmap(f, (0, None)), (batch.requires_grad_(), weight))
            for f in (ours, theirs)
        )
    )


def test_per_sample_gradients(inputs):
    batch = torch.randn(4, 3, 8)

    def per_sample(function):
        grad = torch.func.grad(lambda x, weight: function(x, weight).sum(), argnums=(0, 1))
        return torch.vmap(grad, (0, None))(batch, inputs[1])

    assert_close(per_sample(ours), per_sample(theirs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(inputs, reentrant):
    checkpoint(ours, *inputs, use_reentrant=reentrant).sum().backward()
    assert_close([x.grad for x in inputs], gradients(theirs, inputs))


def test_gemm_has_second_derivatives(inputs):
    assert torch.autograd.gradgradcheck(gemm, [x.double() for x in inputs])


def test_a_missing_second_derivative_raises(inputs):
    x = inputs[0]
    (dx,) = torch.autograd.grad(rms_norm(x).sum(), x, create_graph=True)
    with pytest.raises(tileops.UnsupportedError, match="rms_norm_backward has no backward"):
        dx.sum().backward()


def test_a_saved_input_that_changes_is_noticed(inputs):
    x = inputs[0] * 1
    out = gemm(x, inputs[1])
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_subclass_keeps_its_type(inputs):
    class Tagged(torch.Tensor):
        pass

    out = ours(inputs[0].as_subclass(Tagged), inputs[1])
    assert type(out) is Tagged
    assert_close(out.as_subclass(torch.Tensor), theirs(*inputs))
