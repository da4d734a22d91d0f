"""The specs' references, which judge every backend, against PyTorch's own ops and plain loops."""

import math
import random
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tileops.functional import attention, gemm, rms_norm
from tileops_core.specs.attention import formula

randn = partial(torch.randn, dtype=torch.float64)
ACTIVATIONS = {
    None: torch.nn.Identity(),
    "relu": torch.nn.ReLU(),
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
}


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (ours, theirs)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gemm_is_linear_then_the_activation(activation):
    x, weight, bias = (randn(shape, requires_grad=True) for shape in ((2, 3, 5, 7), (4, 7), (4,)))
    expected = ACTIVATIONS[activation](F.linear(x, weight, bias))
    out = gemm(x, weight, bias, activation=activation)
    assert_same_with_gradients(out, expected, (x, weight, bias))


@pytest.mark.parametrize(
    ("a_axes", "b_axes"), list(product(["zmk", "zkm"], ["nk", "kn", "znk", "zkn"]))
)
def test_gemm_layouts_match_einsum(a_axes, b_axes):
    size = {"z": 2, "m": 3, "n": 4, "k": 5}
    a, b = (randn([size[x] for x in axes], requires_grad=True) for axes in (a_axes, b_axes))
    out = gemm(a, b, trans_a=a_axes.endswith("m"), trans_b=b_axes.endswith("k"))
    assert_same_with_gradients(out, torch.einsum(f"{a_axes},{b_axes}->zmn", a, b), (a, b))


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 3, 7)])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_matches_torch(shape, offset):
    x, weight = randn(shape, requires_grad=True), randn(7, requires_grad=True)
    out = rms_norm(x, weight, 0.1, weight_offset=offset)
    assert_same_with_gradients(out, F.rms_norm(x, [7], weight + offset, 0.1), (x, weight))
    out = rms_norm(x, weight_offset=offset)
    assert_same_with_gradients(out, F.rms_norm(x, [7], eps=1e-6), (x,))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scores_per_chunk", [500, 1 << 25])
def test_attention_matches_sdpa(monkeypatch, causal, scores_per_chunk):
    monkeypatch.setattr(formula, "_SCORES_PER_CHUNK", scores_per_chunk)
    q, k, v = randn(2, 11, 6, 16), randn(2, 13, 2, 16), randn(2, 13, 2, 8)
    expected = F.scaled_dot_product_attention(
        *(t.transpose(1, 2) for t in (q, k, v)),
        attn_mask=torch.ones(11, 13, dtype=torch.bool).tril(13 - 11) if causal else None,
        enable_gqa=True,
    )
    assert_close(attention(q, k, v, causal=causal), expected.transpose(1, 2))


def attention_by_loops(q, k, v, *, causal, scale, window, softcap, sinks, q_len, kv_start, kv_len):
    batch, queries, heads, _ = q.shape
    out = q.new_zeros(batch, queries, heads, v.shape[3])
    lse = torch.zeros(batch, heads, queries)
    for b, i, h in product(range(batch), range(queries), range(heads)):
        position = kv_len[b] - q_len[b] + i
        kv_head = h // (heads // k.shape[2])
        terms = {}
        for j in range(kv_start[b], kv_len[b]) if i < q_len[b] else ():
            too_early = window[0] != -1 and j < position - window[0]
            too_late = window[1] != -1 and j > position + window[1]
            if not (too_early or too_late or (causal and j > position)):
                score = scale * float(q[b, i, h] @ k[b, j, kv_head])
                terms[j] = math.exp(softcap * math.tanh(score / softcap) if softcap else score)
        total = sum(terms.values()) + (0 if sinks is None else math.exp(sinks[h]))
        lse[b, h, i] = math.log(total) if total else -math.inf
        for j, term in terms.items():
            out[b, i, h] += term / total * v[b, j, kv_head]
    return out, lse


@pytest.mark.parametrize("seed", range(60))
def test_attention_matches_plain_loops(seed):
    pick = random.Random(seed)
    queries, keys, kv_heads = pick.randint(1, 6), pick.randint(0, 9), pick.randint(1, 2)
    heads = kv_heads * pick.randint(1, 3)
    q, k, v = randn(2, queries, heads, 8), randn(2, keys, kv_heads, 8), randn(2, keys, kv_heads, 16)
    options = {
        "causal": pick.random() < 0.5,
        "scale": pick.choice([0.4, -0.3, 0.0]),
        "window": (pick.randint(-1, 4), pick.randint(-1, 2)),
        "softcap": pick.choice([None, 1.5]),
        "sinks": pick.choice([None, randn(heads)]),
        "q_len": torch.tensor([queries, pick.randint(0, queries)]),
        "kv_start": torch.tensor([pick.randint(0, keys // 2), pick.randint(0, keys)]),
        "kv_len": torch.tensor([pick.randint(keys // 2, keys), pick.randint(0, keys)]),
    }
    found = attention(q, k, v, return_lse=True, deterministic=seed % 2 == 0, **options)
    assert_close(found, attention_by_loops(q, k, v, **options))
