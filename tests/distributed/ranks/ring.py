"""`examples/context_parallel.py`."""

import runpy
from pathlib import Path

import plain
import torch
from common import assert_near, launches, normal

example = runpy.run_path(str(Path(__file__).parents[3] / "examples/context_parallel.py"))


def check_the_ring_is_causal_attention(mesh):
    own, length = example["own_tokens"], 16 * mesh.size()
    queries, keys = (2, length, 2, 64), (2, length, 1, 64)
    *given, grad = normal(q=queries, k=keys, v=keys, grad=queries).values()
    parts = [own(x).requires_grad_() for x in given]
    with launches() as seen:
        out = example["ring_attention"](*parts)
        out.backward(own(grad))
    exact = [x.double().requires_grad_() for x in given]
    expected = plain.attention(*exact, causal=True)
    expected.backward(grad.double())
    assert_near(out, own(expected), "out", 0.01)
    for name, part, x in zip("qkv", parts, exact, strict=True):
        assert_near(part.grad, own(x.grad), f"d{name}", 0.01)
    assert "merge_attention_backward" in {call[0] for call in seen}
    assert max(call[2][1] for call in seen if call[0] == "attention") == 16


def check_its_own_comparison(mesh):
    assert max(example["compare"](torch.device("cpu")).values()) < 0.01
