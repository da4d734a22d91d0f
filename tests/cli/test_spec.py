"""`tileops spec`."""

import json

import pytest

from tileops import functional
from tileops.cli import main
from tileops_core.specs import OWN_OPS


@pytest.fixture
def described(capsys):
    def run(op):
        assert main(["spec", op, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_every_op_is_described(described):
    for op in OWN_OPS:
        found = described(op)
        assert found["description"] and found["rules"][0].startswith("def infer("), op
        assert found["reference"][0].startswith("def reference("), op
        assert found["workloads"] or op not in functional.__all__, op


def test_a_product_is_bound_by_compute_and_a_backward_norm_by_memory(described):
    square = described("gemm")["workloads"][0]
    assert (square["flops"], square["bytes"]) == (2 * 4096**3, 3 * 2 * 4096**2)
    assert (square["bound"], square["least_seconds"]) == ("compute", 2 * 4096**3 / 989e12)
    (rows, *_) = described("softmax_backward")["workloads"]
    assert (rows["bound"], rows["bytes"]) == ("memory", 3 * 2 * 16384 * 4096)


def test_lengths_count_as_they_are(described):
    rows = {row["name"]: row for row in described("attention_varlen")["workloads"]}
    keys = 4 * 32768 + 128
    assert rows["4 long decodes and a prompt"]["bytes"] == pytest.approx(keys * 4096, rel=0.01)


def test_the_text_has_the_helpers_that_the_reference_calls(capsys):
    assert main(["spec", "attention"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None")
    for part in ("def check_bias(", "class Formula:", "causal 4x4096", "q=bfloat16[4, 4096, 32"):
        assert text.count(part) >= 1


def test_an_unknown_op_is_a_wrong_command(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["spec", "gem"])
    assert stopped.value.code == 2 and "unknown op 'gem'" in capsys.readouterr().err
