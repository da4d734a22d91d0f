"""Continuous batching gives `generate`'s tokens."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import tileops
from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls

NEW = 5


@pytest.fixture
def process_backend():
    """The manager has a thread of its own, which `use_backend` would not reach."""
    before = tileops.get_backend()
    yield tileops.set_backend
    tileops.set_backend(before)


@pytest.fixture
def prompts():
    generator = torch.Generator().manual_seed(2)
    return [torch.randint(1, 96, (n,), generator=generator).tolist() for n in (3, 40, 17, 1, 9)]


def generate_batch(model, prompts, **options):
    """Batches are small, so that prompts are cut up and share steps with decoding."""
    found = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32, **options),
        progress_bar=False,
    )
    return [each.generated_tokens for each in found.values()]


def one_by_one(model, prompts):
    rows = (torch.tensor([prompt]) for prompt in prompts)
    return [model.generate(row, max_new_tokens=NEW)[0, -NEW:].tolist() for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_it_gives_generates_tokens(family, tiny_model, prompts):
    model = tiny_model(family, **({"v_head_dim": 32} if "deepseek" in family else {}))
    expected = one_by_one(model, prompts)
    with record_calls() as calls:
        assert generate_batch(patch(model), prompts) == expected
    # Only a cache with no window and no latents has block tables.
    ops = {call.op for call in calls}
    assert "attention_varlen" in ops and ("write_cache_" in ops) == (family == "llama")
    assert model.config._attn_implementation == "tileops"
    assert report(model).replaced["attention"] == "attention"
    assert one_by_one(model, prompts) == expected


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_kernels(backend, tiny_model, prompts, process_backend):
    exact = tiny_model("llama")
    model = tiny_model("llama", torch.float16, "cuda" if backend == "cuda" else "cpu")
    process_backend(backend)
    with record_calls() as calls:
        found = generate_batch(patch(model, strict=True), prompts)
    assert {call.backend for call in calls} == {backend}
    assert {call.op for call in calls} >= {"attention", "attention_varlen", "write_cache_"}
    for prompt, tokens in zip(prompts, found, strict=True):  # Each is the best, up to rounding.
        logits = exact(torch.tensor([prompt + tokens])).logits[0, -NEW - 1 : -1]
        assert (logits.amax(1) - logits[range(NEW), tokens]).max() < 0.02


@pytest.mark.slow
def test_a_trained_model_on_kernels(missing_toolchain, process_backend):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        missing_toolchain(f"cannot load {name}: {error}")
    prompts = tokenizer(["Water boils at", "One, two, three, four,"]).input_ids
    expected = one_by_one(model, prompts)
    model.half().set_attn_implementation("tileops")  # The products would take minutes.
    process_backend("interpreter")
    with record_calls() as calls:
        assert generate_batch(model, prompts) == expected
    assert {(call.backend, call.op) for call in calls} == {
        ("interpreter", op) for op in ("attention", "attention_varlen", "write_cache_")
    }


def test_a_running_manager_is_not_disturbed(tiny_model, prompts):
    model = patch(tiny_model("llama"))
    expected, before = one_by_one(model, prompts[:1]), report(model)
    options = {"continuous_batching_config": ContinuousBatchingConfig(num_blocks=4)}
    config = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(config, **options) as manager:
        assert report(patch(model)) == before
        manager.add_request(prompts[0])
        assert [manager.get_result(timeout=60).generated_tokens] == expected


def test_what_the_backend_lacks_is_left_to_the_model(tiny_model, prompts, process_backend):
    model = tiny_model("llama")
    expected = one_by_one(model, prompts)
    process_backend("interpreter")
    with pytest.warns(UserWarning, match="own code") as warned:
        assert generate_batch(patch(model), prompts) == expected
    assert any("declines attention_varlen" in str(each.message) for each in warned)
    assert model.config._attn_implementation == "tileops"
