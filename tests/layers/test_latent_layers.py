"""The MLA and DSA layers, with transformers' DeepSeek modules in float64 as the yardstick."""

import copy
import re
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import DeepseekV3Config, DeepseekV32Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

import tileops
from tileops.layers import (
    DeepSeekSparseAttention,
    MultiHeadLatentAttention,
    PagedKVCache,
    PagedLatentCache,
    _latent_attention,
    _sparse_attention,
)
from tileops_conformance import tolerance
from tileops_core.plan import record_calls

HIDDEN, HEADS, THETA = 128, 4, 500.0
SIZES = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
SIZES |= {"qk_nope_head_dim": 24, "v_head_dim": 72}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}
# Prefill, decode across a page's end, prefill beside decode, an idle sequence, and a draft.
SCHEDULE = [(30, 30), (1, 1), (1, 1), (1, 1), (19, 1), (0, 18), (3, 3), (1, 1)]
LENGTH, PHASES = 56, [30, 3, 19, 4]
DENSE_OPS = {"gemm", "rms_norm", "rope"}
SPARSE_OPS = DENSE_OPS | {"layer_norm", "index_scores", "topk_indices", "sparse_mla"}

both_layers = pytest.mark.parametrize("sparse", [False, True], ids=["mla", "dsa"])


class DeepSeek(torch.nn.Module):
    """`[B, S, hidden]` through the eager attention of V3, or of V3.2 if `sparse`."""

    def __init__(self, sparse, rope=None, **config):
        super().__init__()
        self.sparse, self.sizes = sparse, SIZES | (INDEXER if sparse else {})
        self.sizes |= {name: config.pop(name) for name in self.sizes if name in config}
        config = (DeepseekV32Config if sparse else DeepseekV3Config)(
            hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            rope_parameters={"rope_type": "default", "rope_theta": THETA, **(rope or {})},
            attn_implementation="eager",
            **self.sizes,
            **config,
        )
        self.attention = (v32.DeepseekV32Attention if sparse else v3.DeepseekV3Attention)(config, 0)
        for name, parameter in self.attention.named_parameters():
            if "norm" in name:
                parameter.data += 0.3 * torch.randn_like(parameter)
            elif name.startswith(("q_", "kv_")):
                parameter.data *= 2  # Sharp enough that a wrong position shows.
        rotary = v3.DeepseekV3RotaryEmbedding(config)
        self.tables = lambda x: rotary(x, torch.arange(x.shape[1], device=x.device)[None])

    def forward(self, x):
        batch, length, _ = x.shape
        mask = x.new_full((length, length), -torch.inf).triu(1)[None, None]
        if self.sparse and hasattr(v32, "create_compression_mask"):
            # Later releases of transformers give V3.2 a running count of the real tokens.
            mask = torch.arange(length + 1, dtype=torch.int32, device=x.device).repeat(batch, 1)
        return self.attention(x, self.tables(x), mask)[0]

    def ours(self, **options):
        kind = DeepSeekSparseAttention if self.sparse else MultiHeadLatentAttention
        layer = kind(HIDDEN, HEADS, **{"rope_theta": THETA, **self.sizes, **options})
        layer.load_state_dict(self.attention.state_dict())
        return layer.to(self.attention.o_proj.weight)

    def clear_choices(self, x, margin):
        """The tokens whose last pick leads the next best by more than rounding could undo."""
        if not self.sparse:
            return torch.ones_like(x[..., 0], dtype=torch.bool)
        spy = mock.Mock(wraps=torch.topk)  # The indexer does not return its scores.
        with mock.patch.object(torch.Tensor, "topk", lambda *args, **kwargs: spy(*args, **kwargs)):
            copy.deepcopy(self).double()(x.double())
        scores, k = spy.call_args.args
        last, following = scores.topk(k + 1).values[..., -2:].unbind(-1)
        clear = following.isinf() | (last - following > margin * scores[scores.isfinite()].std())
        assert clear[:, k:].float().mean() > 0.25
        return clear


def poisoned_cache(layer, pages=12, **options):
    if isinstance(layer, DeepSeekSparseAttention):
        options["index_head_dim"] = layer.indexer.head_dim
    width = layer.kv_lora_rank + layer.qk_rope_head_dim
    cache = PagedLatentCache(pages, 16, width, **options).to(layer.o_proj.weight)
    for pool in cache.buffers():
        pool.view(torch.uint8).fill_(255)
    return cache


def assert_as_exact_as_theirs(found, results, theirs, x):
    """`results(module, x)` lists tensors; ours may err twice as much as theirs in bfloat16."""
    exact = results(copy.deepcopy(theirs).double(), x.double())
    for index, tensors in enumerate(zip(found, exact, results(theirs, x), strict=True)):
        tolerance.assert_close(f"result {index}", *(t.detach() for t in tensors), x.dtype)


def on(device, sparse, length=LENGTH, **config):
    theirs = DeepSeek(sparse, **config).to(device, torch.bfloat16)
    return theirs, torch.randn(2, length, HIDDEN).to(device, torch.bfloat16)


@both_layers
def test_training_on_kernels(on_kernels, sparse):
    device, ops = on_kernels
    theirs, x = on(device, sparse)
    clear, upstream = theirs.clear_choices(x, 0.05), torch.randn(x.shape).to(x)

    def results(module, x):
        x = x.clone().requires_grad_()
        out = module(x)[clear]
        trained = [p for name, p in module.named_parameters() if "indexer" not in name]
        return out, *torch.autograd.grad(out, [x, *trained], upstream[clear].to(x))

    assert_as_exact_as_theirs(results(theirs.ours(), x), results, theirs, x)
    own = SPARSE_OPS | {"sparse_mla_backward"} if sparse else {"attention", "attention_backward"}
    assert ops() == DENSE_OPS | {"rms_norm_backward"} | own


@both_layers
def test_prefill_and_decode_on_kernels(on_kernels, serve, sparse):
    device, ops = on_kernels
    theirs, x = on(device, sparse)
    layer, clear = theirs.ours(), theirs.clear_choices(x, 0.05)

    def phases(out):
        return out.where(clear[..., None], 0).split(PHASES, 1)

    found = phases(serve(layer, x, SCHEDULE, poisoned_cache(layer)))
    assert_as_exact_as_theirs(found, lambda module, x: phases(module(x)), theirs, x)
    own = SPARSE_OPS if sparse else {"attention", "mla_decode"}
    assert ops() == DENSE_OPS | {"write_cache_"} | own


@pytest.mark.slow
@pytest.mark.parametrize("k", [LENGTH, 2048])
def test_with_k_at_least_the_length_dsa_is_dense_mla(on_kernels, serve, k):
    device, ops = on_kernels
    dense, x = on(device, sparse=False)
    layer = DeepSeekSparseAttention(
        HIDDEN, HEADS, rope_theta=THETA, **SIZES, **INDEXER | {"index_topk": k}
    )
    missing, unexpected = layer.to(x).load_state_dict(dense.attention.state_dict(), strict=False)
    assert not unexpected and all(name.startswith("indexer.") for name in missing)
    found = layer(x), serve(layer, x, SCHEDULE, poisoned_cache(layer))
    assert_as_exact_as_theirs(found, lambda module, x: [module(x)] * 2, dense, x)
    assert ops() == SPARSE_OPS | {"write_cache_"}


def test_an_fp8_cache_on_kernels(on_kernels, serve):
    device, ops = on_kernels
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 4}
    theirs, x = on(device, True, 24, **sizes)
    layer, clear = theirs.ours(), theirs.clear_choices(x, 0.15)
    found = serve(layer, x, [(20, 20), (1, 1), (3, 3)], poisoned_cache(layer, fp8=True))
    exact = theirs.double()(x.double())
    # An e4m3 value is off by up to 2⁻⁴, and one wrong pick of the four costs about a half.
    assert ((found - exact).norm(dim=-1) / exact.norm(dim=-1))[clear].max() < 2**-4
    assert ops() == SPARSE_OPS | {"write_cache_", "pack_mla_cache"}


@both_layers
def test_layers_share_one_cache(serve, sparse):
    theirs = [DeepSeek(sparse), DeepSeek(sparse)]
    first, second = theirs[0].ours(), theirs[1].ours(layer_idx=1)
    x, cache = torch.randn(2, LENGTH, HIDDEN), poisoned_cache(first, num_layers=2)
    found = serve(lambda x, step: second(first(x, step), step), x, SCHEDULE, cache)
    assert_close(found, theirs[1](theirs[0](x)))


@pytest.mark.slow
@both_layers
def test_one_compiled_graph_prefills_and_one_decodes(serve, sparse):
    theirs, x = DeepSeek(sparse), torch.randn(2, 50, HIDDEN)
    layer = theirs.ours()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=2):  # With `fullgraph`, a third would raise.
        found = serve(compiled, x, [(46, 46), *[(1, 1)] * 4], poisoned_cache(layer))
    assert_close(found, theirs(x))


@both_layers
def test_work_in_pieces_gives_the_same(monkeypatch, serve, sparse):
    monkeypatch.setattr(_latent_attention, "_EXPANDED_ROWS", 21)
    monkeypatch.setattr(_sparse_attention, "_CHUNK_SCORES", 5 * LENGTH)
    theirs, x = DeepSeek(sparse), torch.randn(2, LENGTH, HIDDEN)
    layer = theirs.ours()
    with record_calls() as served:
        assert_close(serve(layer, x, SCHEDULE, poisoned_cache(layer)), theirs(x))
    pieces = sum(n for call, n in served.items() if call.op in ("merge_attention", "sparse_mla"))
    assert pieces >= (20 if sparse else 4)
    assert_close(layer(x), theirs(x))


@both_layers
def test_padded_and_packed_sequences_are_as_alone(monkeypatch, sparse):
    monkeypatch.setattr(_sparse_attention, "_CHUNK_TOKENS", 17)
    theirs, x = DeepSeek(sparse), torch.randn(2, 24, HIDDEN)
    layer, spans = theirs.ours(), torch.tensor([[3, 24], [0, 15]])
    padded = layer(x, kv_start=spans[:, 0], kv_len=spans[:, 1])
    for b, (start, end) in enumerate(spans):
        assert_close(padded[b, start:end], theirs(x[b, None, start:end])[0])
    assert not padded[0, :3].any() and not padded[1, 15:].any()
    ends, tokens = torch.tensor([0, 5, 5, 30, 45]), x.flatten(0, 1)
    packed = layer(tokens, cu_seqlens=ends)
    for start, end in pairwise(ends.unique()):
        assert_close(packed[start:end], theirs(tokens[None, start:end])[0])
    assert not packed[45:].any()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"q_lora_rank": None}, {}),
        ({"attention_bias": True}, {"bias": True}),
        ({"rope_interleave": False}, {"rope_interleave": False}),
    ],
)
def test_options(serve, theirs, ours):
    model, x = DeepSeek(False, **theirs), torch.randn(2, LENGTH, HIDDEN)
    layer = model.ours(**ours)
    assert_close([layer(x), serve(layer, x, SCHEDULE, poisoned_cache(layer))], [model(x)] * 2)


@both_layers
def test_yarn(sparse):
    rope = {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0}
    rope["original_max_position_embeddings"] = 16
    theirs, x = DeepSeek(sparse, rope, max_position_embeddings=64), torch.randn(2, 30, HIDDEN)
    halves = tuple(table.chunk(2, -1)[0] for table in theirs.tables(x))
    assert_close(theirs.ours(scale=theirs.attention.scaling)(x, rotary=halves), theirs(x))


@pytest.mark.slow
@both_layers
def test_compiled_training_under_autocast(sparse):
    layer = DeepSeek(sparse).ours()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)

    def results(module, x):
        with torch.autocast("cpu"):
            out = module(x)
        return out, torch.autograd.grad(out.sum(), layer.kv_b_proj.weight)

    for length in (12, 19):
        x = torch.randn(2, length, HIDDEN)
        assert_close(results(compiled, x), results(layer, x))


@both_layers
@pytest.mark.parametrize("tokens", [3, 20])
def test_a_cached_call_refuses_backward_and_keeps_no_graph(sparse, tokens):
    layer = DeepSeek(sparse).ours()
    cache = poisoned_cache(layer)
    out = layer(torch.randn(tokens, HIDDEN), cache.append({cache.allocate(): tokens}))
    assert not any(pool.requires_grad for pool in cache.buffers())
    with pytest.raises(tileops.UnsupportedError, match="no backward"):
        out.sum().backward()


@both_layers
def test_no_tokens(sparse):
    layer = DeepSeek(sparse).ours()
    assert layer(torch.randn(0, HIDDEN), poisoned_cache(layer).append({})).shape == (0, HIDDEN)
    for shape in ((0, 5, HIDDEN), (2, 0, HIDDEN)):
        assert layer(torch.randn(shape)).shape == shape


def small(kind=DeepSeekSparseAttention, **options):
    return kind(
        HIDDEN, HEADS, **SIZES | (INDEXER if kind is DeepSeekSparseAttention else {}) | options
    )


def step(width=48, tokens=3, **options):
    cache = PagedLatentCache(1, 4, width, **options)
    return cache.append({cache.allocate(): tokens})


X, MLA = torch.ones(1, 3, HIDDEN), MultiHeadLatentAttention
WIDE = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
BAD_CALLS = [
    (lambda: small(kv_lora_rank=20), ValueError, "kv_lora_rank must be a multiple of 8, got 20"),
    (lambda: small(qk_nope_head_dim=512), ValueError, "query head size .* up to 512, got 528"),
    (lambda: small(index_head_dim=24), ValueError, "index_head_dim must be a multiple of 16"),
    (lambda: small(qk_rope_head_dim=64), ValueError, "at least qk_rope_head_dim, 64, got 32"),
    (lambda: small(index_topk=0), ValueError, "index_topk must be at least 1"),
    (lambda: small()(X[0]), ValueError, r"x must be \[batch, sequence, 128\]"),
    (lambda: small()(X, kv_len=torch.ones(2).int()), ValueError, r"kv_len must have shape \[1\]"),
    (lambda: small()(X, cu_seqlens=torch.ones(0).int()), ValueError, r"must be \[batch \+ 1\]"),
    (lambda: small()(X, rotary=(X[..., :16],) * 2), ValueError, r"broadcast to \[1, 3, 8\]"),
    (lambda: small()(X, PagedKVCache(1, 4, 1, 48).append({})), TypeError, "PagedLatentCache"),
    (lambda: small(MLA)(X, step(tokens=2)), ValueError, r"\[2, 48\] .* got \[3, 48\]"),
    (lambda: small(MLA)(X, step(576)), ValueError, r"latents of shape \[3, 576\]"),
    (lambda: small(MLA, layer_idx=1)(X, step()), ValueError, "has layers 0..0, got layer 1"),
    (lambda: small()(X, step()), ValueError, "index_head_dim must be the layer's, 32, got None"),
    (lambda: step(fp8=True, index_head_dim=32), ValueError, "fp8 needs a width of 576"),
    (
        lambda: small(MLA, **WIDE)(X, step(576, fp8=True, index_head_dim=32)),
        ValueError,
        "only DeepSeekSparseAttention reads an fp8 cache",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained_before_any_launch(call, error, message):
    with record_calls() as served, pytest.raises(error, match=message):
        call()
    assert not served


def test_the_documented_example_runs():
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["step"].kv_len.tolist() == [42]
