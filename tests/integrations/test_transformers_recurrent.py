"""Hybrid models run their recurrent layers on TileOPs, and give stock's results."""

import pickle
from contextlib import nullcontext
from functools import cache
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import tileops
from benchmarks.architectures import tiny
from tileops import UnsupportedError
from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls

KERNEL_BACKENDS = [("interpreter", "cpu"), pytest.param("cuda", "cuda", marks=pytest.mark.gpu)]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
DELTA = ["qwen3_next", "qwen3_5_text", "kimi_linear"]
MAMBA = ["nemotron_h", "mamba2", "granitemoehybrid"]
OLD_RELEASE = transformers.__version__.startswith("5.17.")  # Its Mamba-2 cannot pack.
PACKING_MAMBA = [family for family in MAMBA if family != "mamba2" or not OLD_RELEASE]
LENGTHS = [9, 1, 4, 14, 2, 12]
pytestmark = pytest.mark.filterwarnings("ignore:TileOPs leaves this", "ignore::FutureWarning")


@cache
def _stock(family, all_experts):
    return pickle.dumps(tiny.tiny_model(tiny.tiny_config(family, all_experts)))


def make(family, all_experts=False):
    return pickle.loads(_stock(family, all_experts))


def ops_of(family):
    scan = "gated_delta_rule" if family in DELTA else "linear_attention"
    return {"causal_conv1d", scan, "gated_rms_norm"}


def test_nemotrons_experts_have_no_gate(tokens):
    with record_calls() as calls:
        model = patch(make("nemotron_h"))
        assert_close(model(tokens).logits, make("nemotron_h")(tokens).logits, **CLOSE)
    assert count(calls, "moe") == count(calls, "moe_route") > 0


def layers_of(model):
    return [module for module in model.modules() if hasattr(module, "conv1d")]


def count(calls, op):
    return sum(n for call, n in calls.items() if call.op == op)


def padded(tokens, model):
    mask = torch.ones_like(tokens)
    mask[0, :5] = mask[1, :2] = 0
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def generated(model, tokens):
    """The logits of a padded prompt's last token, and of two more, which are the same for all."""
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(**padded(tokens, model), **options, prefix_allowed_tokens_fn=_next_token)
    return torch.stack(out.logits).float().cpu()


def _next_token(row, so_far):
    return [row + len(so_far)]


def outcome(model, logits):
    F.cross_entropy(logits.float(), torch.arange(len(logits), device=logits.device)).backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {name: x.detach().float().cpu() for name, x in (found | {"logits": logits}).items()}


def trained(model, tokens):
    inputs = padded(tokens, model)
    logits = model.train()(**inputs, use_cache=False).logits
    return outcome(model, logits[inputs["attention_mask"].bool()])


def separately(model, tokens):
    return torch.cat([model(each[None]).logits[0] for each in tokens.flatten().split(LENGTHS)])


def packed(model, tokens, **options):
    bounds = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32, device=model.device)
    inputs = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "use_cache": False, **options}
    return model(tokens.view(1, -1).to(model.device), **inputs).logits[0]


@pytest.mark.parametrize("family", DELTA + MAMBA)
def test_generation(tokens, family):
    model = patch(make(family))
    with record_calls() as calls:
        assert_close(generated(model, tokens), generated(make(family), tokens), **CLOSE)
    for op in ops_of(family):
        assert count(calls, op) == 3 * len(layers_of(model)) > 0
    assert ops_of(family) <= set(report(model).replaced.values())


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
@torch.no_grad()
def test_a_prompt_continues_a_cache(tokens, family):
    model, expected = patch(make(family)), make(family)(tokens).logits
    out = model(tokens[:, :2], use_cache=True)
    cache = out.past_key_values
    rest = [model(part, past_key_values=cache).logits for part in tokens[:, 2:].split([7, 1, 4], 1)]
    assert_close(torch.cat([out.logits, *rest], 1), expected, **CLOSE)


@pytest.mark.parametrize("family", DELTA + MAMBA)
def test_gradients(tokens, family):
    model = patch(make(family))
    with record_calls() as calls:
        assert_close(trained(model, tokens), trained(make(family), tokens), **CLOSE)
    for op in ops_of(family):
        assert count(calls, f"{op}_backward") == len(layers_of(model))


def test_in_float16_the_delta_rule_trains_on_the_models_own_code_and_says_so():
    model = patch(make("qwen3_5_text").half())
    with tileops.use_backend("interpreter"):
        layers_of(model)[0](torch.ones(1, 3, model.config.hidden_size).half())
    assert "declines gated_delta_rule_backward" in " ".join(report(model).left.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "nemotron_h", "mamba2"])
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
def test_on_kernels(tokens, backend, device, family):
    def results(model):
        found = {"generated": generated(model.eval(), tokens), **trained(model, tokens)}
        gradients = [
            found.pop(name).flatten() for name, _ in model.named_parameters() if name in found
        ]
        return found | {"gradients": torch.cat(gradients)}

    # Rounding can send a token to another expert, in the stock model too, unless all are used.
    exact = results(make(family, all_experts=True))
    model = make(family, all_experts=True).to(device, torch.bfloat16)
    usual = results(model)
    with tileops.use_backend(backend), record_calls() as calls:
        actual = results(patch(model))
    for name, expected in exact.items():
        assert (actual[name] - expected).norm() <= 2 * (usual[name] - expected).norm(), name
    backward = {f"{op}_backward" for op in ops_of(family)}
    assert ops_of(family) | backward <= {call.op for call in calls}
    assert {call.backend for call in calls} == {backend}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", [*DELTA, "qwen3_5_moe_text", *PACKING_MAMBA])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(tokens, family, use_cache):
    actual = packed(patch(make(family)), tokens, use_cache=use_cache)
    assert_close(actual, separately(make(family), tokens), **CLOSE)


@pytest.mark.parametrize("family", DELTA + PACKING_MAMBA)
def test_packed_training(tokens, family):
    model, stock = patch(make(family)).train(), make(family)
    expected = outcome(stock, separately(stock, tokens))
    assert_close(outcome(model, packed(model, tokens)), expected, **CLOSE)


@torch.no_grad()
def test_sequences_may_be_marked_by_number(tokens):
    numbers = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS)).view_as(tokens)
    with pytest.raises(UnsupportedError, match="packed seq") if OLD_RELEASE else nullcontext():
        actual = patch(make("mamba2"))(tokens, seq_idx=numbers).logits.flatten(0, 1)
        assert_close(actual, separately(make("mamba2"), tokens), **CLOSE)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "granitemoehybrid"])
@pytest.mark.parametrize(("backend", "device"), KERNEL_BACKENDS)
@torch.no_grad()
def test_on_kernels_a_packed_sequence_ignores_the_one_before(tokens, backend, device, family):
    model, others = patch(make(family).to(device, torch.bfloat16)), tokens.clone()
    others[0, :9] = tokens[2, :9]
    with tileops.use_backend(backend):
        first, second = packed(model, tokens), packed(model, others)
    assert (first[:9] - second[:9]).abs().max() > 0.5
    assert_close(first[9:], second[9:], atol=0.05, rtol=0.02)


@torch.no_grad()
def test_packing_is_refused_where_a_layer_runs_its_own_code(tokens):
    with tileops.use_backend("interpreter"), pytest.raises(UnsupportedError, match="packed seq"):
        packed(patch(make("mamba2")), tokens)  # Its scans take no float32.
    model = make("granitemoehybrid")
    layer = layers_of(model)[0]
    layer.forward = layer.forward
    with pytest.raises((UnsupportedError, ValueError), match="packed sequence"):
        packed(patch(model), tokens)
    assert "forward has been replaced" in " ".join(report(model).left.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
@torch.no_grad()
def test_one_compiled_graph_and_a_pickle(tokens, family):
    torch.compiler.reset()
    model = pickle.loads(pickle.dumps(patch(make(family))))
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    with record_calls() as calls:
        assert_close(packed(model, tokens), separately(make(family), tokens), **CLOSE)
    assert ops_of(family) <= {call.op for call in calls}
