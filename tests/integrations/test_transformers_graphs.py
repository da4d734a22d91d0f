"""Patched models in CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from transformers.generation.utils import DeferredStopCheck

from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls

pytestmark = pytest.mark.gpu

FIRST_CALL = """
import sys

import torch
from torch._dynamo.utils import counters

from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

model, inputs = torch.load(sys.argv[1], weights_only=False)
with record_calls() as calls:
    found = patch(model, strict=True).generate(**inputs, cache_implementation="static")
graphs, skips = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
torch.save((found, [tuple(served) for served in calls], graphs, skips), sys.argv[2])
"""


@torch.no_grad()
def clear_cut_prompts(model, steps):
    """The prompts whose greedy tokens lead by the most, so that rounding cannot change them."""
    # Long enough for the tuned kernels, which leave a few rows to the portable ones.
    tokens = torch.randint(1, 96, (512, 40), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[::2, :3] = 0
    options = {"max_new_tokens": steps, "do_sample": False}
    found = model.generate(
        tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )
    best = torch.stack(found.logits).topk(2).values
    lead = (best[..., 0] - best[..., 1]).amin(0).view(-1, 2).max(0)
    assert lead.values.min() > 0.25
    rows = 2 * lead.indices + torch.arange(2)  # One with padding, and one without.
    return {"inputs": tokens[rows].cuda(), "attention_mask": mask[rows].cuda(), **options}


def test_the_first_call_may_be_a_compiled_generate(tiny_model, tmp_path):
    untied = {"tie_word_embeddings": False}
    inputs = clear_cut_prompts(tiny_model("llama", **untied), steps=5)
    model = tiny_model("llama", torch.bfloat16, "cuda", **untied)
    model.set_attn_implementation("sdpa")
    torch.save((model, inputs), tmp_path / "given.pt")
    command = [sys.executable, "-c", FIRST_CALL, tmp_path / "given.pt", tmp_path / "found.pt"]
    subprocess.run(command, check=True, timeout=500)
    found, calls, graphs, skips = torch.load(tmp_path / "found.pt")

    assert torch.equal(found, model.generate(**inputs))
    assert graphs >= 1 and skips == 0
    fused = {"joined_gemm", "gated_gemm", "rope_qk", "add_rms_norm"}
    assert {op for op, _, _ in calls} == {"attention", "gemm", "rms_norm", *fused}
    assert {backend for _, backend, _ in calls} == {"cuda"}
    if torch.cuda.get_device_capability()[0] == 9:
        assert {kernel for _, _, kernel in calls} >= {"hopper_gemm", "hopper_attention"}


def test_a_loop_that_learns_of_its_end_late_gives_the_same_tokens(tiny_model, monkeypatch):
    untied = {"tie_word_embeddings": False}
    inputs = clear_cut_prompts(tiny_model("llama", **untied), steps=5)
    model, undone = tiny_model("llama", torch.bfloat16, "cuda", **untied), []
    inputs |= {"eos_token_id": model.generate(**inputs)[:, -3].tolist(), "pad_token_id": 0}
    expected, finish = model.generate(**inputs), DeferredStopCheck.finish
    monkeypatch.setattr(
        DeferredStopCheck, "finish", lambda x: undone.append(finish(x)) or undone[0]
    )
    found = patch(model).generate(**inputs, cache_implementation="static", disable_compile=True)
    assert torch.equal(found, expected) and found.shape[1] < 45 and undone == [1]


@torch.no_grad()
def test_a_captured_graph_serves_any_mask(tiny_model, tokens):
    ones = torch.ones_like(tokens)
    holes = ones.index_fill(1, torch.tensor([3, 4, 12, 13]), 0)
    exact, stock = tiny_model("llama"), tiny_model("llama", torch.bfloat16, "cuda")
    model = tiny_model("llama", torch.bfloat16, "cuda")
    model.set_attn_implementation("sdpa")
    patch(model, strict=True)
    inputs = {"input_ids": tokens.cuda(), "attention_mask": holes.cuda(), "use_cache": False}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(**inputs)
    with torch.cuda.graph(graph, stream=stream):
        logits = model(**inputs).logits
    for mask in (ones, holes):
        inputs["attention_mask"].copy_(mask)
        graph.replay()
        right = exact(tokens, attention_mask=mask).logits
        assert (logits.cpu() - right).norm() <= 2 * (stock(**inputs).logits.cpu() - right).norm()


@torch.no_grad()
def test_float32_on_a_gpu_runs_on_the_models_own_code(tiny_model, tokens):
    model = tiny_model("llama", device="cuda")
    expected = model(tokens.cuda()).logits
    with record_calls() as calls, pytest.warns(UserWarning, match="not torch.float32"):
        actual = patch(model)(tokens.cuda()).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert {"attention", "lm_head"} <= report(model).left.keys()
    assert not {"attention", "gemm"} & {served.op for served in calls}
