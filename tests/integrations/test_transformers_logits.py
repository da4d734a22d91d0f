"""Patched models give the logits of transformers' eager attention."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache

import tileops
from tileops.integrations.transformers import patch

FAMILIES = ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "qwen2_moe"]
# These share most of their kernels, each of which a GPU has to compile.
SHARED_CASES = [
    ("llama", torch.bfloat16, "left", "dynamic"),
    ("mistral", torch.bfloat16, "left", "static"),
    ("qwen3", torch.bfloat16, "right", None),
    ("gemma2", torch.bfloat16, "left", None),
    ("gemma3_text", torch.bfloat16, "left", "static"),
    ("gpt_oss", torch.bfloat16, "left", None),
]
FURTHER_CASES = [
    ("llama", torch.bfloat16, "none", "dynamic"),
    ("llama", torch.float16, "right", None),
    ("gemma2", torch.bfloat16, "left", "dynamic"),
    ("gemma3_text", torch.bfloat16, "none", "static"),
    ("gpt_oss", torch.bfloat16, "left", "dynamic"),
]
KERNEL_CASES = [("interpreter", "cpu", *case) for case in SHARED_CASES + FURTHER_CASES] + [
    pytest.param(backend, "cuda", *case, marks=pytest.mark.gpu)
    for backend in ("cuda", "cuda-sm80")
    for case in SHARED_CASES
]
# Two prefills and two decode steps. Only the first stays within the window.
CHUNKS = (4, 8, 1, 1)


def padding_mask(padding):
    spans = {
        "none": [(0, 14)] * 3,
        "left": [(0, 14), (3, 14), (9, 14)],
        "right": [(0, 14), (0, 13), (0, 2)],
        "both": [(2, 11), (0, 0), (13, 14)],
    }[padding]
    return torch.tensor([[int(start <= i < stop) for i in range(14)] for start, stop in spans])


@torch.no_grad()
def token_logits(model, tokens, mask, cache):
    """The logits at every position that is not padding, fed in chunks if there is a cache."""
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    if cache is None:
        return model(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()].cpu()
    past = {
        "dynamic": lambda: DynamicCache(config=model.config),
        "unbounded": DynamicCache,  # It keeps the keys that have left the window.
        "static": lambda: StaticCache(config=model.config, max_cache_len=20),
    }[cache]()
    logits, seen = [], 0
    for chunk in tokens.split(CHUNKS, dim=1):
        seen += chunk.shape[1]
        logits.append(model(chunk, attention_mask=mask[:, :seen], past_key_values=past).logits)
    return torch.cat(logits, 1)[mask.bool()].cpu()


@pytest.mark.parametrize("cache", [None, "dynamic", "unbounded", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right", "both"])
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_on_the_reference(tiny_model, tokens, family, padding, cache):
    mask = padding_mask(padding)
    expected = token_logits(tiny_model(family), tokens, mask, None)
    with tileops.use_backend("reference"):
        actual = token_logits(patch(tiny_model(family)), tokens, mask, cache)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("backend", "device", "family", "dtype", "padding", "cache"), KERNEL_CASES, ids=str
)
def test_every_call_reaches_a_kernel(
    tiny_model, tokens, on_kernels, backend, device, family, dtype, padding, cache
):
    mask = padding_mask(padding)
    expected = token_logits(tiny_model(family), tokens, mask, None)
    model = tiny_model(family, dtype, device)
    eager = token_logits(model, tokens, mask, cache)
    with on_kernels(model, backend):
        actual = token_logits(patch(model), tokens, mask, cache)

    assert (actual - expected).norm() <= 2 * (eager - expected).norm()
    assert (actual - expected).abs().max() <= 3 * (eager - expected).abs().max()


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate(tiny_model, tokens, family, options):
    def logits(model):
        found = model.generate(
            tokens,
            attention_mask=padding_mask("left"),
            max_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.stack(found.logits)

    expected = logits(tiny_model(family))
    torch.testing.assert_close(logits(patch(tiny_model(family))), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "padding", "cache"),
    [
        ("llama", "none", "dynamic"),
        ("llama", "none", "static"),
        ("gemma2", "left", "static"),
        ("mistral", "right", None),
    ],
)
def test_compiles_as_one_graph(tiny_model, tokens, family, padding, cache):
    torch.compiler.reset()
    mask = padding_mask(padding)
    expected = token_logits(tiny_model(family), tokens, mask, None)
    model = patch(tiny_model(family))
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    actual = token_logits(model, tokens, mask, cache)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_bidirectional_models(tiny_model, tokens, family, padding):
    mask = padding_mask(padding)
    expected = token_logits(tiny_model(family, is_causal=False), tokens, mask, None)
    actual = token_logits(patch(tiny_model(family, is_causal=False)), tokens, mask, None)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_autocast(tiny_model, tokens, family):
    mask = padding_mask("left")
    expected = token_logits(tiny_model(family), tokens, mask, None)
    with torch.autocast("cpu", torch.bfloat16):
        eager = token_logits(tiny_model(family), tokens, mask, "dynamic")
        actual = token_logits(patch(tiny_model(family)), tokens, mask, "dynamic")
    assert actual.dtype == eager.dtype
    assert (actual - expected).norm() <= 2 * (eager - expected).norm()


@pytest.mark.slow
def test_a_trained_model_gives_the_same_tokens_and_loss(missing_toolchain):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        missing_toolchain(f"cannot load {name}: {error}")
    prompts = ["Water boils at", "The three largest cities of Japan, from north to south, are", "A"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {**inputs, "max_new_tokens": 16, "do_sample": False}
    expected = model.generate(**options)
    on_the_right = tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt")
    on_the_right["labels"] = on_the_right["input_ids"]
    loss = model(**on_the_right).loss
    assert torch.equal(patch(model).generate(**options), expected)
    assert torch.equal(model.generate(**options, cache_implementation="static"), expected)
    torch.testing.assert_close(model(**on_the_right).loss, loss, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("hidden", "reads"), [([0], 1), ([0, 1, 2], 1), ([0, 5], 4), ([13], 4)])
def test_a_static_step_reads_its_mask_only_if_that_has_holes(
    tiny_model, tokens, monkeypatch, hidden, reads
):
    """Each read makes the host wait for the device."""
    model, mask, found = tiny_model("llama", eos_token_id=None), torch.ones_like(tokens), []
    mask[1, hidden] = 0
    options = {"inputs": tokens, "attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected, tolist = model.generate(**options).logits, torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: found.append(x.dtype) or tolist(x))
    actual = patch(model).generate(**options, cache_implementation="static").logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert found.count(torch.bool) == reads
