"""The meta device, partial state dicts and bad arguments, for every layer."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tileops import layers

HIDDEN = 128
MOE = partial(layers.MoE, HIDDEN, 128, 4, 2, scoring="sigmoid", num_shared_experts=1)
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32}
LAYERS = {
    "linear": partial(layers.Linear, HIDDEN, HIDDEN),
    "rms_norm": partial(layers.RMSNorm, HIDDEN),
    "layer_norm": partial(layers.LayerNorm, HIDDEN),
    "mlp": partial(layers.GatedMLP, HIDDEN, 16),
    "moe": MOE,
    "fp8_moe": partial(MOE, fp8=True, num_shared_experts=0),
    "gqa": partial(layers.GroupedQueryAttention, HIDDEN, 4, 2),
    "mla": partial(layers.MultiHeadLatentAttention, HIDDEN, 2, **LATENT),
    "dsa": partial(layers.DeepSeekSparseAttention, HIDDEN, 2, **LATENT),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_made_on_the_meta_device_can_be_initialised(name):
    layer, x = LAYERS[name](device="meta"), torch.empty(2, 3, HIDDEN, device="meta")
    with torch.autocast("cpu"):
        assert layer(x).shape == x.shape
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(1)
    for module in layer.modules():  # As FSDP does.
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            module.reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), LAYERS[name]().state_dict(), rtol=0, atol=0)


def test_moe_resets_all_of_its_parts():
    layer = MOE(device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), MOE().state_dict(), rtol=0, atol=0)


def test_a_cache_made_on_the_meta_device_serves(new_model, kind):
    model = new_model(kind)
    model.cache = new_model(kind, device="meta").cache.to_empty(device="cpu")
    x = model.tokens(3)
    model.assert_continues(model.serve(x, {model.cache.allocate(): 3}), x)


@pytest.mark.parametrize("part", ["experts", "shared_experts"])
def test_fp8_codes_do_not_load_without_their_scales(part):
    state, fresh = getattr(MOE().quantize_fp8_(), part).state_dict(), getattr(MOE(), part)
    with pytest.raises(TypeError, match=r"is quantised .* no place for its scales"):
        fresh.load_state_dict({name: state[name] for name in fresh.state_dict()})


@pytest.mark.parametrize("name", LAYERS)
def test_a_list_is_no_input(name):
    with pytest.raises(TypeError, match=r"(x|input) must be a tensor, got list"):
        LAYERS[name]()([[[0.0] * HIDDEN]])


@pytest.mark.parametrize("name", ["kv_len", "kv_start", "cu_seqlens", "rotary"])
def test_a_list_is_no_tensor(new_model, kind, name):
    with pytest.raises(TypeError, match=rf"{name} must be a (tensor|pair of tensors).*, got list"):
        new_model(kind).layers[0](torch.randn(2, 3, HIDDEN), **{name: [0, 3]})


def test_attend_takes_tensors():
    cache, k = layers.PagedKVCache(1, 4, 1, 8), torch.ones(1, 1, 8)
    with pytest.raises(TypeError, match="q must be a tensor, got list"):
        cache.append({cache.allocate(): 1}).attend(0, k.tolist(), k, k)


BAD_VALUES = [
    ("kv_len", [3, 4]),
    ("kv_len", [-1, 3]),
    ("kv_start", [0, 4]),
    ("kv_start", [-1, 0]),
    ("cu_seqlens", [0, 5, 3]),
    ("cu_seqlens", [0, 3, 7]),
    ("cu_seqlens", [-1, 3, 6]),
]


@pytest.mark.parametrize(("name", "values"), BAD_VALUES)
def test_a_length_out_of_range_is_an_error(new_model, kind, name, values):
    with pytest.raises(ValueError, match=rf"^{name}\[\d\] must be within"):
        new_model(kind).layers[0](torch.randn(2, 3, HIDDEN), **{name: torch.tensor(values)})


@pytest.mark.parametrize(("name", "good"), [("kv_len", [3, 2]), ("cu_seqlens", [0, 2, 6])])
@torch.no_grad()
def test_a_compiled_sparse_layer_checks_its_lengths(new_model, name, good):
    layer, x, good = new_model("dsa").layers[0], torch.randn(2, 3, HIDDEN), torch.tensor(good)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, **{name: good}), layer(x, **{name: good}))
    with pytest.raises(RuntimeError, match=f"{name} has a value out of range"):
        compiled(x, **{name: good + 1})
