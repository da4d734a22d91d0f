"""`sample` against its definition, taken one step at a time in exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tileops
from tileops.functional import sample
from tileops.ops import SampleOp


def by_definition(weights, uniform, top_k, top_p, min_p):
    ranked = sorted(weights, reverse=True)
    if top_k:
        ranked = [w for w in ranked if w >= ranked[:top_k][-1]]
    enough = next(n for n in range(len(ranked)) if sum(ranked[: n + 1]) >= top_p * sum(ranked))
    least = max(ranked[enough], min_p * ranked[0])
    kept = [w if w >= least else 0 for w in weights]
    return next(n for n in range(len(kept)) if sum(kept[: n + 1]) > uniform * sum(kept))


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    weights=st.lists(st.integers(0, 6), min_size=1, max_size=12).filter(any),
    draw=st.integers(1, 1008),  # Over a prime, so that it falls on no edge.
    top_k=st.integers(0, 13),
    top_p=st.integers(1, 8),
    min_p=st.integers(0, 4),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
)
def test_it_matches_its_definition(backend, weights, draw, top_k, top_p, min_p, temperature):
    uniform, top_p, min_p = Fraction(draw, 1009), Fraction(top_p, 8), Fraction(min_p, 4)
    logits = (torch.tensor([weights]).double().log() * temperature).float()
    options = {"top_k": top_k, "top_p": float(top_p), "min_p": float(min_p)}
    with tileops.use_backend(backend):
        found = sample(logits, torch.tensor([float(uniform)]), temperature=temperature, **options)
    assert found.tolist() == [by_definition(weights, uniform, top_k, top_p, min_p)]


def test_even_draws_give_each_token_its_share():
    logits = torch.tensor([0.5, 0.0, 0.2, 0.3]).log().expand(1000, 4)
    tokens = sample(logits, (torch.arange(1000) + 0.5) / 1000)
    assert tokens.dtype == torch.int64 and tokens.bincount().tolist() == [500, 0, 200, 300]


def test_options_may_be_tensors():
    logits, uniform = torch.tensor([0.0, 2.0, 1.0]).expand(3, 3), torch.full((3,), 0.99)
    options = {"temperature": torch.tensor([0.0, 1.0, 1.0]), "top_k": torch.tensor([0, 0, 1])}
    op = SampleOp(**options)
    assert op(logits, uniform).tolist() == [1, 2, 1]
    assert op.eval_roofline()[0] > 0
    assert tileops.explain(op, logits, uniform).kernel == "reference"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1, got 0"),
        ({"top_p": 1.5}, ValueError, "top_p must be above 0 and at most 1"),
        ({"top_p": torch.tensor([0.5, 0.0])}, ValueError, r"top_p\[1\] must be within"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p must have shape \[2\]"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
        ({"top_k": 2.5}, TypeError, "top_k must be a Python int"),
        ({"min_p": 2}, ValueError, "min_p must be within 0..1"),
        ({"temperature": -1}, ValueError, "temperature must be at least 0"),
        ({"temperature": math.nan}, ValueError, "temperature must be finite"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        sample(torch.zeros(2, 5), torch.zeros(2), **options)
