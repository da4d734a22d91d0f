"""DeepSeek's models attend to their latents, and give stock's results."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops.integrations.transformers import patch, report
from tileops.layers import FP8Linear, Int4Linear
from tileops_core.plan import record_calls

KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 48, "head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2}
# With few heads, many scores would tie at 0.
INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 6}
FAMILIES = {
    "deepseek_v3": {},
    "deepseek_v32": INDEXER,
    "glm_moe_dsa": INDEXER | {"indexer_types": ["full", "shared"]},
}
SPARSE = {"index_scores", "topk_indices", "sparse_mla"}


@pytest.fixture
def make(tiny_model):
    def model(family, *args, **changes):
        made = tiny_model(family, *args, **LATENT | FAMILIES[family] | changes)
        made.set_attn_implementation("sdpa")
        return made

    return model


def mask_of(tokens, padding):
    mask = torch.ones_like(tokens)
    if padding:
        mask[0, :5] = mask[1, :2] = 0
        mask[2, 4:7] = padding != "holes"
    return mask


def generated(model, tokens, padding=None, **options):
    inputs = {"inputs": tokens, "attention_mask": mask_of(tokens, padding)}
    options |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(**{name: x.to(model.device) for name, x in inputs.items()}, **options)
    return torch.stack(out.logits).cpu()


def count(calls, op):
    return sum(n for call, n in calls.items() if call.op == op)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left", "holes"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(make, tokens, family, padding, cache):
    stock = make(family)
    with record_calls() as calls:
        ours = generated(
            patch(deepcopy(stock), strict=True), tokens, padding, cache_implementation=cache
        )
    assert_close(ours, generated(stock, tokens, padding), **CLOSE)
    counts = [
        count(calls, op) for op in ("mla_decode", "sparse_mla", "index_scores", "topk_indices")
    ]
    expected = {"deepseek_v3": [4, 0, 0, 0], "deepseek_v32": [0, 6, 6, 6]}
    assert counts == expected.get(family, [0, 6, 3, 3])


@pytest.mark.filterwarnings(
    "ignore:TileOPs leaves"
)  # Eager attention's mask, on transformers 5.17.
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_training_at_padded_positions_too(make, tokens, family, implementation):
    def step(model):
        mask = mask_of(tokens, "holes")
        labels = tokens.where(mask * mask.roll(1, 1) == 1, -100)
        out = model.train()(tokens, attention_mask=mask, labels=labels)
        out.loss.backward()
        return {"logits": out.logits} | {name: x.grad for name, x in model.named_parameters()}

    stock = make(family)
    stock.set_attn_implementation(implementation)
    model = patch(deepcopy(stock))
    assert_close(step(model), step(stock), **CLOSE)
    if implementation == "sdpa":
        replaced, attention = report(model).replaced, "model.layers.0.self_attn"
        assert (replaced[attention], replaced[f"{attention}.indexer"]) == (
            "sparse_mla",
            "index_scores",
        )


@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(make, tokens):
    edges = torch.tensor([0, 9, 14], dtype=torch.int32)
    packed = {"position_ids": torch.tensor([[*range(9), *range(5)]]), "use_cache": False}
    packed |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
    stock = make("deepseek_v32")
    logits = patch(deepcopy(stock), strict=True)(tokens[:1], **packed).logits
    assert_close(logits[:, 9:], stock(tokens[:1, 9:]).logits, **CLOSE)


@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
@pytest.mark.parametrize(
    ("family", "ops"), [("deepseek_v3", {"mla_decode"}), ("deepseek_v32", SPARSE)]
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_on_kernels(make, tokens, backend, device, family, ops):
    def decoded(model):
        ids, mask = tokens.to(model.device), mask_of(tokens, "left").to(model.device)
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        return model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits.float().cpu()

    # Every key is chosen, so that rounding cannot change the choice.
    sizes = {"num_hidden_layers": 1} | ({"index_topk": 16} if ops is SPARSE else {})
    exact, model = decoded(make(family, **sizes)), make(family, torch.bfloat16, device, **sizes)
    stock = decoded(model)
    with tileops.use_backend(backend), record_calls() as calls:
        ours = decoded(patch(model, strict=True))
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()
    assert {call.op for call in calls if call.backend == backend} >= ops


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_glms_sparse_attention_trains_and_generates_on_kernels(make, tokens, backend, device):
    def results(model):
        logits = model.train()(tokens.to(model.device), use_cache=False).logits.float()
        logits.logsumexp(-1).sum().backward()
        grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        model.zero_grad()
        # The same tokens for every model, whichever it finds the likeliest.
        forced = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row]}
        found = logits, torch.cat(grads), generated(model.eval(), tokens, "left", **forced)
        return [x.detach().float().cpu() for x in found]

    exact = results(make("glm_moe_dsa", index_topk=32))  # Every key, as above.
    model = make("glm_moe_dsa", torch.bfloat16, device, index_topk=32)
    stock = results(model)
    with tileops.use_backend(backend), record_calls() as calls:
        ours = results(patch(model, strict=True))
    for actual, usual, right in zip(ours, stock, exact, strict=True):
        assert (actual - right).norm() <= 2 * (usual - right).norm() < 0.2 * right.norm()
    assert {call.op for call in calls} >= SPARSE | {"sparse_mla_backward"}
    assert {call.backend for call in calls} == {backend}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.filterwarnings("ignore:TileOPs leaves")
def test_a_hook_on_kv_b_proj_runs(make, tokens, family):
    def hooked(model):
        for layer in model.model.layers:
            layer.self_attn.kv_b_proj.register_forward_hook(lambda module, x, out: out.flip(-1))
        return generated(model, tokens, "left")

    stock = make(family)
    assert_close(hooked(patch(deepcopy(stock))), hooked(stock), **CLOSE)


@pytest.mark.parametrize("kind", [FP8Linear, Int4Linear])
@torch.no_grad()
def test_a_quantised_kv_b_proj_is_absorbed(make, tokens, kind):
    stock = make("deepseek_v32")
    model = deepcopy(stock)
    for name, dense in stock.named_modules():
        if name.endswith("kv_b_proj"):
            model.set_submodule(name, kind.from_linear(dense))
            dense.weight.copy_(model.get_submodule(name).dequantize())
    assert_close(generated(patch(model, strict=True), tokens), generated(stock, tokens), **CLOSE)


@pytest.mark.parametrize(
    ("family", "op"), [("deepseek_v3", "mla_decode"), ("deepseek_v32", "topk_indices")]
)
def test_decoding_compiles(make, tokens, family, op):
    stock = make(family, num_hidden_layers=1)
    model = patch(deepcopy(stock), strict=True)
    torch.compiler.reset()
    compiled, eager = (
        torch.compile(model.forward, fullgraph=True, backend="aot_eager"),
        model.forward,
    )

    def forward(input_ids, attention_mask=None, position_ids=None, **inputs):
        run = compiled if input_ids.shape[1] == 1 else eager
        return run(input_ids, attention_mask=attention_mask, position_ids=position_ids, **inputs)

    model.forward = forward
    with record_calls() as calls:
        ours = generated(model, tokens, "left", cache_implementation="static")
    assert_close(ours, generated(stock, tokens, "left"), **CLOSE)
    assert count(calls, op) >= 2
