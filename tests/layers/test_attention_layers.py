"""The attention layers, with Hugging Face's LlamaAttention in float64 as the yardstick."""

import copy
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

import tileops
from tileops.layers import GroupedQueryAttention, MultiHeadAttention, PagedKVCache
from tileops_conformance import tolerance
from tileops_core.plan import record_calls

HIDDEN, HEADS, DIM, THETA = 128, 4, 128, 500.0


class Llama(torch.nn.Module):
    """One sequence, `[S, hidden]`, through eager LlamaAttention."""

    def __init__(self, kv_heads=2, behind=None, causal=True, rope=None, **config):
        super().__init__()
        config = LlamaConfig(
            hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_key_value_heads=kv_heads,
            head_dim=DIM,
            rope_parameters={"rope_type": "default", "rope_theta": THETA, **(rope or {})},
            attn_implementation="eager",
            **config,
        )
        self.attention = LlamaAttention(config, 0)
        for projection in (self.attention.q_proj, self.attention.k_proj):
            projection.weight.data *= 2  # Sharp enough that a wrong position shows.
        rotary = LlamaRotaryEmbedding(config)
        self.tables = lambda x: rotary(x, torch.arange(len(x), device=x.device)[None])
        self.behind, self.causal = behind, causal

    def forward(self, x):
        seen = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device)
        seen = seen.tril() if self.causal else seen
        seen = seen if self.behind is None else seen.triu(-self.behind)
        mask = x.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)
        return self.attention(x[None], self.tables(x), mask[None, None])[0][0]


def like(llama, kind=GroupedQueryAttention, sizes=(2,), **options):
    layer = kind(HIDDEN, HEADS, *sizes, head_dim=DIM, **{"rope_theta": THETA, **options})
    layer.load_state_dict(llama.attention.state_dict())
    return layer.to(llama.attention.q_proj.weight)


def assert_as_exact_as_llama(found, results, llama, x):
    """`results(module, x)` lists tensors; ours may err twice as much as bfloat16 Llama's."""
    exact = results(copy.deepcopy(llama).double(), x.double())
    for index, tensors in enumerate(zip(found, exact, results(llama, x), strict=True)):
        tolerance.assert_close(f"result {index}", *(t.detach() for t in tensors), x.dtype)


def test_training_on_kernels(on_kernels):
    device, ops = on_kernels
    llama = Llama().to(device, torch.bfloat16)
    x, upstream = torch.randn(2, 2, 70, HIDDEN).to(device, torch.bfloat16)

    def results(module, x):
        x = x.clone().requires_grad_()
        out = torch.stack([*map(module, x)]) if isinstance(module, Llama) else module(x)
        return out, *torch.autograd.grad(out, [x, *module.parameters()], upstream.to(x))

    assert_as_exact_as_llama(results(like(llama), x), results, llama, x)
    assert ops() == {"joined_gemm", "rope_qk", "attention", "attention_backward", "gemm"}


def poisoned_cache(x, layers=1):
    cache = PagedKVCache(8, 16, 2, DIM, num_layers=layers).to(x)
    for pool in (*cache.keys, *cache.values):
        pool.fill_(torch.nan)
    return cache


# Prefill, decode across a page's end, prefill mixed with decode, and a draft of three.
SCHEDULE = [(14, 14), (1, 1), (1, 1), (1, 1), (19, 1), (0, 18), (3, 3), (1, 1)]


def test_prefill_and_decode_on_kernels(on_kernels, serve):
    device, ops = on_kernels
    llama = Llama().to(device, torch.bfloat16)
    x = torch.randn(2, 40, HIDDEN).to(device, torch.bfloat16)
    found = serve(like(llama), x, SCHEDULE, poisoned_cache(x))

    def results(module, x):
        return torch.stack([*map(module, x)]).split([14, 3, 19, 4], 1)

    assert_as_exact_as_llama(found.split([14, 3, 19, 4], 1), results, llama, x)
    assert ops() == {
        "joined_gemm",
        "rope",
        "write_rotated_",
        "attention",
        "attention_varlen",
        "gemm",
    }


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_layers_share_one_cache(compiled, serve):
    llamas = [Llama(), Llama(behind=5)]
    first, second = like(llamas[0]), like(llamas[1], window=(5, 0), layer_idx=1)

    def model(x, step):
        return second(first(x, step), step)

    if compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(2, 40, HIDDEN)
    expected = torch.stack([llamas[1](llamas[0](row)) for row in x])
    assert_close(serve(model, x, SCHEDULE, poisoned_cache(x, 2)), expected)


@pytest.mark.slow
@torch.no_grad()
def test_inductor_writes_into_the_pool_without_copying_it():
    first, second = small(), small(layer_idx=1)
    cache = PagedKVCache(777, 4, 2, 16, num_layers=2)
    model = torch.compile(lambda x, step: second(first(x, step), step), fullgraph=True)
    _, (code,) = run_and_get_code(model, X, cache.append({cache.allocate(): 3}))
    assert len(re.findall(r"write_rotated_\.default\(arg\d+_1, arg\d+_1,", code)) == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"kv_heads": HEADS}, {"kind": MultiHeadAttention, "sizes": ()}),
        ({"attention_bias": True}, {"bias": True}),
        ({"causal": False}, {"causal": False}),
    ],
)
def test_options(theirs, ours):
    llama, x = Llama(**theirs), torch.randn(9, HIDDEN)
    assert_close(like(llama, **ours)(x[None])[0], llama(x))


def test_scaled_rotary_tables_and_none():
    llama, x = Llama(rope={"rope_type": "linear", "factor": 4.0}), torch.randn(9, HIDDEN)
    halves = tuple(table[..., : DIM // 2] for table in llama.tables(x))
    assert_close(like(llama)(x[None], rotary=halves)[0], llama(x))
    llama.tables = lambda x: (torch.ones(1, 9, DIM), torch.zeros(1, 9, DIM))
    assert_close(like(llama, rope_theta=None)(x[None])[0], llama(x))


@pytest.mark.parametrize("causal", [False, True])
def test_padded_and_packed_sequences_are_as_alone(causal):
    llama, x = Llama(causal=causal), torch.randn(2, 12, HIDDEN)
    layer, spans = like(llama, causal=causal), torch.tensor([[3, 12], [0, 7]])
    padded = layer(x, kv_start=spans[:, 0], kv_len=spans[:, 1])
    for b, (start, end) in enumerate(spans):
        assert_close(padded[b, start:end], llama(x[b, start:end]))
    ends, tokens = torch.tensor([0, 5, 15, 24]), x.flatten(0, 1)
    expected = torch.cat([llama(tokens[start:end]) for start, end in pairwise(ends)])
    assert_close(layer(tokens, cu_seqlens=ends), expected)
    assert_close(layer(x, cu_seqlens=ends), expected.view(x.shape))


def test_a_cached_call_refuses_backward_and_keeps_no_graph():
    x = torch.randn(3, HIDDEN)
    layer, cache = like(Llama()), poisoned_cache(x)
    layer.q_proj.requires_grad_(False)
    out = layer(x, cache.append({cache.allocate(): 3}))
    assert not any(pool.requires_grad for pool in (*cache.keys, *cache.values))
    with pytest.raises(tileops.UnsupportedError, match="no backward"):
        out.sum().backward()


def test_a_step_with_no_tokens():
    x = torch.randn(0, HIDDEN)
    assert like(Llama())(x, poisoned_cache(x).append({})).shape == x.shape


def step(heads=2, tokens=3):
    cache = PagedKVCache(1, 4, heads, 16)
    return cache.append({cache.allocate(): tokens})


def small(**options):
    return GroupedQueryAttention(64, 4, 2, **options)


X = torch.ones(1, 3, 64)
BAD_CALLS = [
    (lambda: GroupedQueryAttention(64, 4, 3), ValueError, "multiple of num_kv_heads, got 4 and 3"),
    (lambda: MultiHeadAttention(65, 4), ValueError, "multiple of num_heads, got 65 and 4"),
    (lambda: MultiHeadAttention(64, 0), ValueError, "num_heads must be at least 1"),
    (lambda: small(head_dim=12), ValueError, "head size must be a multiple of 8"),
    (lambda: small(window=4), TypeError, "window must be a pair"),
    (lambda: small(rope_theta=0), ValueError, "rope_theta must be above 0"),
    (lambda: small()(X[0]), ValueError, r"x must be \[batch, sequence, 64\]"),
    (lambda: small()(X[..., :8]), ValueError, r"got shape \[1, 3, 8\]"),
    (lambda: small()(X, PagedKVCache(1, 4, 2, 16)), TypeError, "what PagedKVCache.append returns"),
    (lambda: small()(X, step(), kv_len=torch.ones(1)), ValueError, "only one of"),
    (lambda: small()(X, step(tokens=2)), ValueError, r"\[2, 2, 16\] .* got \[3, 2, 16\]"),
    (lambda: small()(X, step(heads=4)), ValueError, r"takes k of shape \[3, 4, 16\]"),
    (lambda: small(layer_idx=1)(X, step()), ValueError, "has layers 0..0, got layer 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained_before_any_launch(call, error, message):
    with record_calls() as served, pytest.raises(error, match=message):
        call()
    assert not served


def test_the_documented_example_runs():
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert (names["cache"].length(names["b"]), names["cache"].free_pages) == (8, 63)
