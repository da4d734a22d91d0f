"""Every position's logits are stock's, whatever the mask, and padding stays on kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    CompileConfig,
    DynamicCache,
    StaticCache,
)

import tileops
from benchmarks.architectures import tiny
from tileops.integrations.transformers import _attention, patch, report
from tileops_core.plan import record_calls

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
MASKS = {
    "left": [[1] * 14, [0] * 3 + [1] * 11, [0] * 9 + [1] * 5],
    "right": [[1] * 14, [1] * 13 + [0], [1] * 2 + [0] * 12],
    "holes": [[1] * 14, [1, 1, 0, 0] + [1] * 10, [0, 1, 0] + [1] * 8 + [0] * 3],
}


def pair(tiny_model, family, previous="sdpa", **changes):
    """A stock model, and one that must never leave TileOPs."""
    stock, model = tiny_model(family, **changes), tiny_model(family, **changes)
    for each in (stock, model):
        each.set_attn_implementation(previous)
    return stock, patch(model, strict=True)


def loss_and_gradients(model, tokens, mask):
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    out = model(tokens, attention_mask=mask, labels=tokens, use_cache=False)
    gradients = torch.autograd.grad(out.loss, list(model.parameters()))
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    return [x.detach().float().cpu() for x in (out.logits, flat, out.loss)]


@pytest.mark.parametrize("previous", ["eager", "sdpa"])
@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_loss_over_padding_is_stocks(tiny_model, tokens, family, padding, previous):
    stock, model = pair(tiny_model, family, previous)
    mask = torch.tensor(MASKS[padding])
    actual, expected = (loss_and_gradients(each, tokens, mask) for each in (model, stock))
    assert_close(actual[::2], expected[::2], **CLOSE)
    # Eager attention also passes a gradient through scores that its mask has swamped.
    if previous == "sdpa":
        assert_close(actual[1], expected[1], **CLOSE)


@pytest.mark.parametrize("padding", ["right", "holes"])
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_a_loss_over_padding_on_kernels(tiny_model, tokens, on_kernels, backend, device, padding):
    # Every query sees a key, since SDPA's kernels disagree about those that see none.
    mask = torch.tensor(MASKS[padding]).index_fill(1, torch.tensor(0), 1)
    exact = loss_and_gradients(tiny_model("llama"), tokens, mask)
    model = tiny_model("llama", torch.bfloat16, device)
    eager = loss_and_gradients(model, tokens, mask)
    with on_kernels(model, backend, training=True):
        actual = loss_and_gradients(patch(model, strict=True), tokens, mask)
    for ours, theirs, right in list(zip(actual, eager, exact, strict=True))[:2]:
        assert (ours - right).norm() <= 2 * (theirs - right).norm()


@pytest.mark.parametrize("previous", ["eager", "sdpa"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_any_mask_with_any_cache(tiny_model, tokens, family, causal, previous):
    stock, model = pair(tiny_model, family, previous, is_causal=causal, num_hidden_layers=1)
    runs = st.tuples(st.integers(0, 14), st.integers(0, 14))
    span = runs.map(lambda ends: [int(min(ends) <= i < max(ends)) for i in range(14)])
    row = span | st.lists(st.integers(0, 1), min_size=14, max_size=14)
    caches = st.sampled_from([None, "dynamic", "static"] if causal else [None])

    @settings(derandomize=True, database=None, deadline=None, max_examples=25)
    @given(st.lists(row, min_size=3, max_size=3), caches, st.integers(2, 12))
    @torch.no_grad()
    def check(rows, kind, cut):
        def logits(model):
            mask = torch.tensor(rows)
            if kind is None:
                return model(tokens, attention_mask=mask, use_cache=False).logits
            static = StaticCache(config=model.config, max_cache_len=16)
            cache = static if kind == "static" else DynamicCache(config=model.config)
            first = model(tokens[:, :cut], attention_mask=mask[:, :cut], past_key_values=cache)
            rest = model(tokens[:, cut:], attention_mask=mask, past_key_values=cache)
            return torch.cat([first.logits, rest.logits], 1)

        assert_close(logits(model), logits(stock), **CLOSE)

    check()


@pytest.mark.parametrize("cache", [None, "static"])
def test_generating_from_a_right_padded_batch(tiny_model, tokens, cache):
    options = {"attention_mask": torch.tensor(MASKS["right"]), "cache_implementation": cache}
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    stock, model = pair(tiny_model, "llama")
    assert_close(*(each.generate(tokens, **options).logits for each in (model, stock)), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 32})]
)
def test_a_compiled_generate_stays_on_the_plain_kernel(tiny_model, tokens, family, changes):
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiling = CompileConfig(fullgraph=True, backend=keep, mode=None)
    compiling._compile_all_devices = True
    options = {"attention_mask": torch.tensor(MASKS["left"]), "max_new_tokens": 5}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    stock, model = pair(tiny_model, family, num_hidden_layers=1, **changes)
    actual = model.generate(
        tokens, cache_implementation="static", compile_config=compiling, **options
    )
    assert_close(actual.logits, stock.generate(tokens, **options).logits, **CLOSE)
    assert 1 <= len(graphs) <= (1 if family == "llama" else 2)  # A window's cache counts in Python.
    for graph in graphs:
        (call,) = graph.graph.find_nodes(
            op="call_function", target=torch.ops.tileops.attention.default
        )
        assert call.args[0].meta["example_value"].shape[-1] == 64


@torch.no_grad()
def test_an_exported_model_serves_every_mask(tiny_model, tokens):
    stock, model = pair(tiny_model, "llama", num_hidden_layers=1)
    inputs = {"attention_mask": torch.ones_like(tokens), "use_cache": False}
    program = torch.export.export(model, (tokens,), inputs)
    assert "tileops.attention" in str(program.graph)
    inputs["attention_mask"] = torch.tensor(MASKS["holes"])
    assert_close(program.module()(tokens, **inputs).logits, stock(tokens, **inputs).logits, **CLOSE)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_mask(tiny_model, tokens):
    torch.compiler.reset()
    stock, model = pair(tiny_model, "mistral", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for mask in map(torch.tensor, MASKS.values()):
            actual, expected = (m(tokens, attention_mask=mask).logits for m in (compiled, stock))
            assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("previous", ["eager", "sdpa"])
def test_is_causal_on_the_module_counts_as_before(tiny_model, tokens, previous, padding):
    stock, model = pair(tiny_model, "llama", previous)
    mask = padding and torch.tensor(MASKS[padding])
    causal = stock(tokens, attention_mask=mask).logits
    for layer in (*stock.model.layers, *model.model.layers):
        layer.self_attn.is_causal = False
    expected = stock(tokens, attention_mask=mask).logits
    assert torch.equal(expected, causal) != (previous == "sdpa" and padding is None)
    assert_close(model(tokens, attention_mask=mask).logits, expected, **CLOSE)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_after_flash_attention_is_causal_counts_with_padding_too(tiny_model, tokens, padding):
    model, mask = tiny_model("llama"), torch.tensor(MASKS[padding])
    model.config._attn_implementation = "flash_attention_2"
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    expected = tiny_model("llama", is_causal=False)(tokens, attention_mask=mask).logits
    assert_close(patch(model, strict=True)(tokens, attention_mask=mask).logits, expected, **CLOSE)


def test_after_flash_attention_positions_part_an_encoder(tiny_model, tokens):
    stock, model = (tiny_model("llama", is_causal=False) for _ in range(2))
    model.config._attn_implementation = "flash_attention_2"
    expected = torch.cat([stock(part).logits for part in tokens.split([9, 5], 1)], 1)
    positions = torch.tensor([[*range(9), *range(5)]])
    assert_close(patch(model)(tokens, position_ids=positions).logits, expected, **CLOSE)


def test_deterministic_is_passed_on(tokens, monkeypatch):
    seen, attention = [], _attention.attention

    def spy(*tensors, **options):
        seen.append(options.get("deterministic"))
        return attention(*tensors, **options)

    monkeypatch.setattr(_attention, "attention", spy)
    config = tiny.tiny_config("modernbert", deterministic_flash_attn=True)
    with torch.no_grad():
        patch(tiny.tiny_model(config, AutoModel))(tokens)
    assert seen == [True, True]


def test_a_packed_encoder_runs_on_attention_varlen(tokens):
    stock = tiny.tiny_model(tiny.tiny_config("bert", is_decoder=False), AutoModel)
    first, second = tokens[:1, :9], tokens[:1, 9:]
    bounds = torch.tensor([0, 9, 14], dtype=torch.int32)
    packing = {"position_ids": torch.tensor([[*range(9), *range(5)]])}
    packing |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "seq_idx": torch.zeros(1, 14)}
    with torch.no_grad():
        expected = torch.cat([stock(each).last_hidden_state for each in (first, second)], 1)
        model = patch(stock, strict=True).half()
        with tileops.use_backend("interpreter"), record_calls() as calls:
            actual = model(tokens[:1], **packing).last_hidden_state
    assert sum(n for served, n in calls.items() if served.op == "attention_varlen") == 2
    assert (actual - expected).norm() < 0.005 * expected.norm()


@torch.no_grad()
def test_the_texts_bounds_do_not_cut_an_image():
    config = tiny.tiny_config("llava")
    stock = tiny.tiny_model(config, AutoModelForImageTextToText)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(2, 3, 32, 32, generator=generator)
    tokens = torch.randint(8, 96, (2, 20), generator=generator)
    tokens[:, 1:17] = config.image_token_id
    expected = stock(tokens, pixel_values=images).logits.flatten(0, 1)
    bounds = torch.tensor([0, 20, 40], dtype=torch.int32)
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    packing["position_ids"] = torch.arange(20).repeat(1, 2)
    model = patch(stock)
    actual = model(tokens.view(1, -1), pixel_values=images, **packing).logits[0]
    assert_close(actual, expected, **CLOSE)
    assert not [why for why in report(model).left.values() if "Attention" in why]


_RANDOM = torch.randn(3, 1, 14, 14, generator=torch.Generator().manual_seed(0))
_HOLES = torch.tensor([[1] * 14, [1, 0, 0] + [1] * 11, [0] * 5 + [1, 0] * 4 + [1]])


@pytest.mark.parametrize("previous", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        ("llama", {"attention_mask": _RANDOM}),
        ("llama", {"attention_mask": _RANDOM > -0.5}),
        ("llama", {"position_bias": _RANDOM}),
        ("llama", {"position_bias": _RANDOM, "attention_mask": _HOLES}),
        ("llama", {"position_bias": _RANDOM, "attention_mask": _HOLES.sort().values}),
        ("llama", {"attention_mask": _HOLES}),
        ("mistral", {"attention_mask": _HOLES}),
    ],
)
@torch.no_grad()
def test_masks_that_need_a_bias(tiny_model, tokens, on_kernels, family, inputs, previous):
    exact, model = tiny_model(family), tiny_model(family, torch.float16)
    for each in (exact, model):
        each.set_attn_implementation(previous)
    expected = exact(tokens, **inputs).logits
    assert_close(patch(exact, strict=True)(tokens, **inputs).logits, expected, atol=1e-4, rtol=1e-4)
    with on_kernels(patch(model, strict=True), "interpreter"):
        assert_close(model(tokens, **inputs).logits.float(), expected, atol=0.03, rtol=0.03)
