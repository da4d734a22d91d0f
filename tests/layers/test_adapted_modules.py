"""A fused path gives what calling the module gives, whatever has been done to the module."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from torch.testing import assert_close

import tileops
from tileops import layers
from tileops.layers import FP8Linear, Int4Linear, _latent_attention, _sparse_attention
from tileops_core.plan import record_calls

HIDDEN = 128
SCHEDULE = [(18, 18), (1, 1), (3, 3), (1, 17), (17, 1)]
sees_new_hooks = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="its compiler cannot guard on a module's hooks"
)
latent_kinds = pytest.mark.parametrize("kind", ["mla", "dsa"])


class Adapter(nn.Module):
    """Like a LoRA wrapper, it shows its base's weight. Unlike one, it is not even linear."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, None
        self.extra = nn.Linear(base.in_features, base.out_features).to(base.weight)

    def forward(self, x):
        return self.base(x) + self.extra(x).tanh()


class Doubling(torch.Tensor):
    """Redefines a layer's function, as quantised weights do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function not in (F.linear, F.rms_norm, F.layer_norm):
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * function(*args, **kwargs or {})


def double_weight(module):
    module.weight = nn.Parameter(module.weight.data.as_subclass(Doubling))


def squash(module, inputs, out):
    return (2 * out).tanh()


CHANGES = {
    "hook": lambda layer, up: up.register_forward_hook(squash),
    "pre_hook": lambda layer, up: up.register_forward_pre_hook(lambda _, inputs: inputs[0].relu()),
    "global_hook": lambda layer, up: register_module_forward_hook(
        lambda module, *rest: squash(module, *rest) if module is up else None
    ),
    "adapter": lambda layer, up: setattr(layer, "kv_b_proj", Adapter(up)),
    "bias": lambda layer, up: setattr(up, "bias", nn.Parameter(torch.randn(len(up.weight)))),
    "forward": lambda layer, up: setattr(up, "forward", lambda x: F.linear(x, up.weight).sin()),
    "parametrisation": lambda layer, up: parametrize.register_parametrization(
        up, "weight", nn.ReLU()
    ),
    "subclass": lambda layer, up: double_weight(up),
    "fp8": lambda layer, up: setattr(layer, "kv_b_proj", FP8Linear.from_linear(up)),
    "int4": lambda layer, up: setattr(layer, "kv_b_proj", Int4Linear.from_linear(up, 16)),
}


def by_the_formula(layer, x):
    """Dense latent attention in PyTorch, which calls every module. It leaves out the rotation."""
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).unflatten(-1, (4, -1))
    latent, place = layer.kv_a_proj_with_mqa(x).split([32, 16], -1)
    k, v = layer.kv_b_proj(layer.kv_a_layernorm(latent)).unflatten(-1, (4, -1)).split([24, 72], -1)
    k = torch.cat([k, place[:, :, None].expand(-1, -1, 4, -1)], -1)
    out = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
    return layer.o_proj(out.transpose(1, 2).flatten(2))


def unrotated(layer, **factory):
    rotary = torch.ones(8, **factory), torch.zeros(8, **factory)
    return lambda x, step=None: layer(x, step, rotary=rotary)


@latent_kinds
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_kv_b_proj_is_called_once_it_is_more_than_a_matrix(
    new_model, serve, monkeypatch, request, kind, change
):
    monkeypatch.setattr(_latent_attention, "_EXPANDED_ROWS", 42)
    monkeypatch.setattr(_sparse_attention, "_CHUNK_EXPANDED_ROWS", 200)
    model, x = new_model(kind, indices=[0], pages=12), torch.randn(2, 40, HIDDEN)
    layer, run = model.layers[0], unrotated(model.layers[0])
    before = serve(run, x, SCHEDULE, model.cache)
    handle = CHANGES[change](layer, layer.kv_b_proj)
    if change == "global_hook":
        request.addfinalizer(handle.remove)
    expected = by_the_formula(layer, x)
    assert (expected - before).norm() > 0.01 * before.norm()
    assert_close([run(x), serve(run, x, SCHEDULE, model.cache)], [expected] * 2)


@pytest.mark.slow
@latent_kinds
@pytest.mark.parametrize("change", ["adapter", "fp8"])
@torch.no_grad()
def test_a_changed_kv_b_proj_on_kernels(on_kernels, new_model, serve, kind, change):
    device, ops = on_kernels
    factory = {"device": device, "dtype": torch.bfloat16}
    model, x = new_model(kind, indices=[0], **factory), torch.randn(2, 4, HIDDEN, **factory)
    layer, run = model.layers[0], unrotated(model.layers[0], device=device)
    CHANGES[change](layer, layer.kv_b_proj)
    found = run(x), serve(run, x, [(3, 3), (1, 1)], model.cache)
    assert "mla_decode" not in ops() and ops() >= {"attention", "write_cache_"}
    expected = by_the_formula(layer, x)
    assert all((each - expected).norm() < 0.02 * expected.norm() for each in found)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_hook_changes_nothing_else_about_sparse_attention(serve, fp8):
    sizes = {"q_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 72}
    layer = layers.DeepSeekSparseAttention(HIDDEN, 2, index_topk=6, index_n_heads=16, **sizes)
    cache, x = layers.PagedLatentCache(12, 16, index_head_dim=128, fp8=fp8), torch.randn(2, 40, 128)
    twin = copy.deepcopy(layer)
    twin.kv_b_proj.weight.data *= 2
    layer.kv_b_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert_close(*([each(x), serve(each, x, SCHEDULE, cache)] for each in (layer, twin)))


@latent_kinds
def test_an_adapter_trains_and_a_backward_hook_runs(new_model, kind):
    layer, x = new_model(kind, indices=[0]).layers[0], torch.randn(2, 9, HIDDEN)

    def assert_gradient_is_the_formulas(weight):
        runs = unrotated(layer)(x), by_the_formula(layer, x)
        assert_close(*(torch.autograd.grad(out.sin().sum(), weight) for out in runs))

    with layer.kv_b_proj.register_full_backward_hook(lambda module, grads, _: (3 * grads[0],)):
        assert_gradient_is_the_formulas(layer.kv_a_layernorm.weight)
    layer.kv_b_proj = Adapter(layer.kv_b_proj)
    assert_gradient_is_the_formulas(layer.kv_b_proj.extra.weight)


@latent_kinds
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_decode_with_an_adapter_can_be_captured(new_model, captured, device, kind):
    model = new_model(kind, indices=[0], device=device, dtype=torch.bfloat16)
    model.layers[0].kv_b_proj = Adapter(model.layers[0].kv_b_proj)
    tokens, counts = model.tokens(3), {model.cache.allocate(): 1}
    with tileops.use_backend("cuda" if device == "cuda" else "reference"):
        x, step = tokens[:1].clone(), model.cache.append(counts, max_length=32)
        replay = captured(lambda: model(x, step), device)
        for end in (2, 3):
            x.copy_(tokens[end - 1])
            step.copy_(model.cache.append(counts, max_length=32))
            model.assert_continues(replay(), tokens[:end])


@pytest.mark.slow
@latent_kinds
@pytest.mark.parametrize(
    "change", [pytest.param("hook", marks=sees_new_hooks), "adapter", "subclass"]
)
@torch.no_grad()
def test_a_change_after_compiling_counts(new_model, serve, kind, change):
    model, x = new_model(kind, indices=[0]), torch.randn(2, 3, HIDDEN)
    layer = model.layers[0]
    run = torch.compile(unrotated(layer), backend="eager", fullgraph=True)
    serve(run, x, [(1, 1)] * 3, model.cache)
    CHANGES[change](layer, layer.kv_b_proj)
    assert_close(serve(run, x, [(1, 1)] * 3, model.cache), by_the_formula(layer, x))


@pytest.mark.parametrize("name", ["Linear", "RMSNorm", "LayerNorm"])
def test_a_weights_subclass_does_what_it_would_in_torch_nn(name):
    sizes, x = (8, 8) if name == "Linear" else (8,), torch.randn(3, 8)
    ours, theirs = getattr(layers, name)(*sizes), getattr(nn, name)(*sizes)
    ours.load_state_dict(theirs.state_dict())
    double_weight(ours)
    assert_close(ours(x), 2 * theirs(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_that_only_has_a_new_class_stays_on_gemm(compiled):
    layer, x = layers.Linear(8, 8), torch.randn(3, 8)
    layer.weight = type("Tagged", (nn.Parameter,), {})(layer.weight.data)
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    with record_calls() as served:
        assert_close(run(x), F.linear(x, layer.weight, layer.bias))
    assert [call.op for call in served] == ["gemm"]


def test_a_routers_weight_may_be_a_subclass():
    gate, x = layers.MoE(8, 8, 4, 2).gate, torch.randn(3, 8)
    logits = x @ gate.weight.T
    double_weight(gate)
    assert_close(gate(x)[0], 2 * logits)


@pytest.mark.parametrize("kind", ["gqa", "mla", "dsa", "moe"])
def test_every_module_of_a_layer_is_called(new_model, kind):
    if kind == "moe":
        layer = layers.MoE(HIDDEN, 16, 4, 2, num_shared_experts=1)
    else:
        layer = new_model(kind).layers[0]
    called = set()
    with register_module_forward_hook(lambda module, *rest: called.add(module)):
        layer(torch.randn(1, 3, HIDDEN))
    names = {name for name, module in layer.named_modules() if module not in called}
    assert not names


@pytest.mark.parametrize("change", ["hook", "parametrisation", "subclass"])
def test_quantising_does_not_drop_a_change_to_a_shared_expert(change):
    layer = layers.MoE(128, 128, 4, 2, num_shared_experts=1)
    CHANGES[change](layer, layer.shared_experts.down_proj)
    with pytest.raises(ValueError, match=r"shared_experts\.down_proj has a hook"):
        layer.quantize_fp8_()
    assert all(tensor.dtype == torch.float32 for tensor in layer.state_dict().values())
