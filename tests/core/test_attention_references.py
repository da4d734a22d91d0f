"""The references of the attention family, against autograd on formulas written another way."""

import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.testing import assert_close

from tileops.functional import attention, attention_varlen, merge_attention, rope, write_cache_
from tileops_core.specs.attention import formula

randn = partial(torch.randn, dtype=torch.float64, requires_grad=True)


def one_query(q, k, v, position, *, causal, scale, window, softcap, sinks):
    """`q [H, D]` against one sequence's keys, of which only the visible ones are ever touched."""
    left, right = (99 if side < 0 else side for side in window)
    seen = [j for j in range(len(k)) if -left <= j - position <= (0 if causal else right)]
    k, v = (t[seen].repeat_interleave(len(q) // t.shape[1], 1) for t in (k, v))
    scores = scale * (q * k).sum(-1)
    terms = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
    if sinks is None and not seen:
        return v.sum(0), torch.full((len(q),), -torch.inf, dtype=q.dtype)
    total = terms.sum(0) + (0 if sinks is None else sinks.exp())
    return ((terms / total)[..., None] * v).sum(0), total.log()


def by_queries(q, k, v, sequences, options):
    """`sequences` pairs ranges of rows of packed `q` and `k`. Other queries have no key."""
    results = [one_query(row, k[:0], v[:0], 0, **options) for row in q]
    for rows, keys in sequences:
        for i in rows:
            position = len(keys) - (rows.stop - i)
            results[i] = one_query(q[i], k[list(keys)], v[list(keys)], position, **options)
    outs, lses = zip(*results, strict=True)
    return torch.stack(outs), torch.stack(lses, 1).float()


def random_options(pick, heads):
    return {
        "causal": pick.random() < 0.5,
        "scale": pick.choice([0.4, -0.3]),
        "window": (pick.randint(-1, 4), pick.randint(-1, 2)),
        "softcap": pick.choice([None, 1.5]),
        "sinks": pick.choice([None, randn(heads)]),
    }


def assert_same_with_gradients(ours, theirs, inputs, **tolerances):
    assert_close(ours, theirs, **tolerances)
    inputs = [x for x in inputs if x is not None]
    upstream = [torch.randn_like(out) for out in ours]

    def gradients(outputs, used):
        total = sum((outputs[i].nan_to_num(neginf=0) * upstream[i]).sum() for i in used)
        total = total + 0 * sum(x.sum() for x in inputs)
        return torch.autograd.grad(total, inputs, retain_graph=True)

    for used in {(0,), (len(ours) - 1,), tuple(range(len(ours)))}:
        assert_close(gradients(ours, used), gradients(theirs, used), **tolerances)


@pytest.mark.parametrize("seed", range(25))
def test_dense_gradients(monkeypatch, seed):
    monkeypatch.setattr(formula, "_SCORES_PER_CHUNK", 200)
    pick = random.Random(seed)
    q, k, v = randn(2, 5, 4, 8), randn(2, 7, 2, 8), randn(2, 7, 2, 16)
    options = random_options(pick, 4)
    lengths = {
        "q_len": [5, pick.randint(0, 5)],
        "kv_start": [pick.randint(0, 2), pick.randint(0, 7)],
        "kv_len": [7, pick.randint(0, 7)],
    }
    sequences = [
        (range(5 * b, 5 * b + queries), range(7 * b + start, 7 * b + end))
        for b, (queries, start, end) in enumerate(zip(*lengths.values(), strict=True))
    ]
    out, lse = by_queries(*(t.flatten(0, 1) for t in (q, k, v)), sequences, options)
    expected = out.unflatten(0, (2, 5)), lse.unflatten(1, (2, 5)).transpose(0, 1)
    lengths = {name: torch.tensor(values) for name, values in lengths.items()}
    found = attention(q, k, v, return_lse=True, deterministic=seed % 2 == 0, **lengths, **options)
    assert_same_with_gradients(found, expected, (q, k, v, options["sinks"]))


@pytest.mark.parametrize("seed", range(25))
def test_packed_values_and_gradients(seed):
    pick = random.Random(seed)
    cu_q, cu_k = ([*accumulate(pick.randint(0, most) for _ in range(4))] for most in (4, 6))
    q, k, v = randn(cu_q[-1] + 2, 4, 8), randn(cu_k[-1] + 1, 2, 8), randn(cu_k[-1] + 1, 2, 16)
    kv_len = pick.choice([None, torch.tensor([pick.randint(0, b - a) for a, b in pairwise(cu_k)])])
    sequences = [
        (range(*rows), range(*keys)[: None if kv_len is None else kv_len[b]])
        for b, (rows, keys) in enumerate(zip(pairwise(cu_q), pairwise(cu_k), strict=True))
    ]
    options, ends = random_options(pick, 4), map(torch.tensor, (cu_q, cu_k))
    found = attention_varlen(q, k, v, *ends, 1, 1, kv_len=kv_len, return_lse=True, **options)
    expected = by_queries(q, k, v, sequences, options)
    assert_same_with_gradients(found, expected, (q, k, v, options["sinks"]))


@pytest.mark.parametrize("seed", range(10))
@torch.no_grad()
def test_pages_are_looked_up_row_by_row(seed):
    pick = random.Random(seed)
    page, options = pick.randint(1, 4), {**random_options(pick, 4), "return_lse": True}
    q, k, v = randn(2, 3, 4, 8), randn(5, page, 2, 8), randn(5, page, 2, 16)
    table = torch.tensor([[pick.randint(0, 4) for _ in range(3)] for _ in range(2)])
    paging = {"block_table": table, "kv_len": torch.tensor([3 * page, pick.randint(0, 3 * page)])}
    found = attention(q, k, v, **paging, **options)
    packed = attention_varlen(
        q.flatten(0, 1), k, v, torch.tensor([0, 3, 6]), None, 3, 99, **paging, **options
    )
    del options["return_lse"]
    rows = [t.flatten(0, 1) for t in (k, v)]
    for b, length in enumerate((3 * page, int(paging["kv_len"][1]))):
        slots = [int(table[b, j // page]) * page + j % page for j in range(length)]
        expected = by_queries(q[b], *rows, [(range(3), slots)], options)
        assert_close((found[0][b], found[1][b]), expected)
        assert_close((packed[0][3 * b : 3 * b + 3], packed[1][:, 3 * b : 3 * b + 3]), expected)


@pytest.mark.parametrize("cut", [0, 2, 7])
def test_merging_two_parts_gives_the_whole(cut):
    q, k, v, sinks = randn(2, 3, 4, 8), randn(2, 7, 2, 8), randn(2, 7, 2, 16), randn(4)
    part = partial(attention, q, return_lse=True)
    found = merge_attention(
        *part(k[:, :cut], v[:, :cut]), *part(k[:, cut:], v[:, cut:], sinks=sinks)
    )
    # The parts' lse is float32.
    expected, float32 = part(k, v, sinks=sinks), {"rtol": 1.3e-6, "atol": 1e-5}
    assert_same_with_gradients(found, expected, (q, k, v, sinks), **float32)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [(2, 5), (5,), (2, 1), ()])
def test_rope_multiplies_complex_numbers(interleaved, tokens):
    x, cos, sin = randn(2, 5, 3, 10), randn(*tokens, 3), randn(*tokens, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos, sin)[..., None, :]
    expected = x.clone()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    found = rope(x, cos, sin, interleaved=interleaved)
    assert_same_with_gradients([found], [expected], (x, cos, sin))


def test_write_cache_puts_each_row_in_its_slot():
    cache = torch.zeros(2, 3, 1)
    values = torch.tensor([[1.0], [2.0], [3.0], [4.0], [5.0]])
    assert write_cache_(cache, values, torch.tensor([4, -1, 0, -1, 2])) is cache
    assert cache[..., 0].tolist() == [[3, 0, 5], [0, 1, 0]]
