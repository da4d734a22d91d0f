"""Patched models train as stock ones do, on padded and on packed batches."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening

import tileops
from benchmarks.architectures import tiny
from tileops import UnsupportedError
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

FAMILIES = ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "gpt_oss"]
KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
# Of the sequences in the three rows of `tokens`.
LENGTHS = [9, 1, 4, 14, 2, 12]
FORMS = ["position_ids", "position_ids with a cache", "position_ids with ones", "cu_seq_lens"]


def outcome(model, logits):
    """The logits, and each parameter's gradient under a loss that weighs all of them."""
    targets = torch.arange(len(logits), device=logits.device)
    F.cross_entropy(logits.float(), targets).backward()
    found = {name: weight.grad for name, weight in model.named_parameters()} | {"logits": logits}
    model.zero_grad()
    return {name: value.detach().float().cpu() for name, value in found.items()}


def separately(model, tokens, lengths=LENGTHS):
    sequences = tokens.to(model.device).flatten().split(lengths)
    return outcome(model, torch.cat([model(each[None]).logits[0] for each in sequences]))


def packed(model, tokens, form, lengths=LENGTHS):
    positions = torch.cat([torch.arange(length) for length in lengths]).view_as(tokens)
    inputs = {"input_ids": tokens, "position_ids": positions}
    if form == "position_ids with ones":
        inputs["attention_mask"] = torch.ones_like(tokens)
    if form == "cu_seq_lens":
        # These positions never restart, so only the bounds can part the sequences.
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        inputs = {"input_ids": tokens.view(1, -1), "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return outcome(model, model(**inputs, use_cache=form != "position_ids").logits.flatten(0, 1))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def compiled(model):
    torch.compiler.reset()
    if hasattr(model.config, "num_local_experts"):  # The eager experts do not compile.
        model.set_experts_implementation("batched_mm")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    return model


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "compiled"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_padded_batch(tiny_model, tokens, family, mode):
    mask = torch.tensor([[1] * 14, [0] * 3 + [1] * 11, [1] * 8 + [0] * 6])

    def run(model):
        logits = model.train()(tokens, attention_mask=mask, use_cache=False).logits
        return outcome(model, logits[mask.bool()])

    model = patch(tiny_model(family))
    if mode == "checkpointed":
        model.gradient_checkpointing_enable()
    assert_same(run(compiled(model) if mode == "compiled" else model), run(tiny_model(family)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_stay_apart(tiny_model, tokens, family, form):
    expected = separately(tiny_model(family), tokens)
    assert_same(packed(patch(tiny_model(family)).train(), tokens, form), expected)


def test_the_flattening_collator(tiny_model, tokens):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": each.tolist()} for each in tokens.flatten().split(LENGTHS)])
    model = patch(tiny_model("llama")).train()
    assert_same(outcome(model, model(**batch).logits[0]), separately(tiny_model("llama"), tokens))


def test_packing_with_checkpoints(tiny_model, tokens):
    model = patch(tiny_model("gemma2")).train()
    model.gradient_checkpointing_enable()
    assert_same(packed(model, tokens, "position_ids"), separately(tiny_model("gemma2"), tokens))


@pytest.mark.parametrize("use_cache", [False, True])
def test_one_row_of_positions_packs_every_row(tiny_model, tokens, use_cache):
    model = patch(tiny_model("llama"))
    positions = torch.tensor([[*range(11), *range(3)]])
    logits = model(tokens, position_ids=positions, use_cache=use_cache).logits.flatten(0, 1)
    assert_same(outcome(model, logits), separately(tiny_model("llama"), tokens, [11, 3] * 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [("gemma2", "position_ids"), ("llama", "position_ids with ones"), ("llama", "cu_seq_lens")],
)
def test_packing_compiles_as_one_graph(tiny_model, tokens, family, form):
    model = compiled(patch(tiny_model(family)).train())
    for lengths in (LENGTHS, [14] * 3):
        expected = separately(tiny_model(family), tokens, lengths)
        assert_same(packed(model, tokens, form, lengths), expected)


def test_a_captured_graph_finds_sequences_without_counting(tiny_model, tokens, monkeypatch):
    model = patch(tiny_model("llama"), strict=True)
    expected = separately(tiny_model("llama"), tokens)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.Tensor, "nonzero", None)
    assert_same(packed(model, tokens, "position_ids"), expected)


@pytest.mark.parametrize("previous", ["eager", "sdpa"])
@pytest.mark.parametrize("form", FORMS)
def test_packed_sequences_stay_apart_on_the_models_own_code(tiny_model, tokens, form, previous):
    model = tiny_model("mistral", head_dim=516)
    expected = separately(model, tokens)
    model.set_attn_implementation(previous)
    with pytest.warns(UserWarning, match="head size"):
        assert_same(packed(patch(model), tokens, form), expected)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_packed_row_may_be_padded_too(tiny_model, tokens, family):
    mask = torch.tensor([[0] * 2 + [1] * 9 + [0] * 3])
    positions = torch.tensor([[0, 0, *range(6), *range(3), 0, 0, 0]])
    model = patch(tiny_model(family), strict=True)
    logits = model(tokens[:1], attention_mask=mask, position_ids=positions).logits[mask.bool()]
    assert_same(outcome(model, logits), separately(tiny_model(family), tokens[0, 2:11], [6, 3]))


@pytest.mark.parametrize("form", FORMS)
def test_a_recurrent_model_refuses_packing(tokens, form):
    # Qwen3-Next's recurrent layers are told of bounds, but not of positions.
    family = "olmo_hybrid" if form == "cu_seq_lens" else "qwen3_next"
    model = patch(tiny.tiny_model(tiny.tiny_config(family)))
    # Later versions of transformers refuse `cu_seq_lens_q` themselves.
    with pytest.raises((UnsupportedError, ValueError), match="packed sequence"):
        packed(model, tokens, form)


@pytest.mark.parametrize(
    ("family", "form"), [("llama", "position_ids"), ("mistral", "cu_seq_lens")]
)
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_packed_training_on_kernels(tiny_model, tokens, on_kernels, backend, device, family, form):
    expected = separately(tiny_model(family), tokens)
    model = tiny_model(family, torch.bfloat16, device).train()
    eager = separately(model, tokens)
    with on_kernels(model, backend, "attention_varlen", training=True):
        actual = packed(patch(model), tokens, form)
    for name, exact in expected.items():
        assert (actual[name] - exact).norm() <= 2 * (eager[name] - exact).norm(), name


def loss_curve(model):
    """Learns to count in threes. The optimiser keeps float32 weights, as in mixed precision."""
    weights = list(model.train().parameters())
    masters = [weight.detach().float().clone() for weight in weights]
    optimiser = torch.optim.AdamW(masters, lr=1e-3)
    generator, losses = torch.Generator().manual_seed(2), []
    for _ in range(50):
        firsts = torch.randint(96, (2, 1), generator=generator)
        tokens = ((firsts + 3 * torch.arange(24)) % 96).to(model.device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        optimiser.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_the_loss_curve_follows_stock(tiny_model, on_kernels, backend, device):
    def llama(*arguments):
        return tiny_model("llama", *arguments, tie_word_embeddings=False)

    expected = loss_curve(llama())
    assert expected[-1] < expected[0] / 2
    eager = loss_curve(llama(torch.bfloat16, device))
    model = llama(torch.bfloat16, device)
    with on_kernels(model, backend, training=True):
        actual = loss_curve(patch(model))
    assert (actual - expected).norm() <= 2 * (eager - expected).norm()


@pytest.mark.filterwarnings("ignore:TileOPs leaves this")
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_gemma_4s_heads_of_512_train_packed_and_generate_on_kernels(tokens, backend, device):
    def results(model, train):
        prompt, options = tokens.to(model.device), {"max_new_tokens": 2, "output_logits": True}
        options["prefix_allowed_tokens_fn"] = lambda row, so_far: [3 + row]
        steps = model.generate(prompt, **options, return_dict_in_generate=True).logits
        found = train(model, tokens)
        logits = found.pop("logits")
        return logits, torch.cat([x.flatten() for x in found.values()]), torch.cat(steps).cpu()

    stock = tiny.tiny_model(tiny.tiny_config("gemma4_text")).bfloat16().float()
    assert 512 in [layer.self_attn.head_dim for layer in stock.model.layers]
    for layer in stock.model.layers:  # Its scores have no scale, and a near tie magnifies rounding.
        layer.self_attn.q_norm.weight.data /= 8
    exact = results(stock, separately)
    usual = results(stock.to(device, torch.bfloat16), separately)
    with tileops.use_backend(backend), record_calls() as calls:
        model = patch(stock, strict=True)
        ours = results(model, partial(packed, form="position_ids"))
    for found, plain, right in zip(ours, usual, exact, strict=True):
        assert (found - right).norm() <= 2 * (plain - right).norm() < 0.5 * right.norm()
    assert {call.op for call in calls} >= {"attention", "attention_varlen_backward", "rms_norm"}
    assert all(call.backend == backend and call.kernel != "reference" for call in calls)
