"""What a server needs of the DeepSeek layers: captured decode steps, and bounded scratch memory."""

import copy

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops.layers import (
    DeepSeekSparseAttention,
    MultiHeadLatentAttention,
    PagedLatentCache,
    _sparse_attention,
)

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
NARROW = {"q_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 72}


@on_both
@pytest.mark.parametrize("kind", ["mla", "dsa", "dsa_fp8"])
@torch.no_grad()
def test_a_captured_decode_step_follows_new_lengths(captured, device, kind):
    factory = {"device": device, "dtype": torch.bfloat16}
    if kind == "mla":
        layer = MultiHeadLatentAttention(128, 4, **NARROW, **factory)
    else:
        layer = DeepSeekSparseAttention(128, 4, index_topk=24, **NARROW, **factory)
    cache = PagedLatentCache(16, 64, index_head_dim=128, fp8=kind == "dsa_fp8", **factory)
    for pool in cache.buffers():
        pool.view(torch.uint8).fill_(255)

    def prefilled(*lengths):
        counts = {cache.allocate(): length for length in lengths}
        layer(torch.randn(sum(lengths), 128, **factory), cache.append(counts))
        return dict.fromkeys(counts, 1)

    with tileops.use_backend("cuda" if device == "cuda" else "reference"):
        x = torch.randn(3, 1, 128, **factory)
        step = cache.append(prefilled(5, 5, 5), max_length=320)
        replay = captured(lambda: layer(x, step), device)
        others = prefilled(300, 0, 62)
        for _ in range(3):  # The last sequence takes a new page.
            twin = copy.deepcopy(cache)
            step.copy_(cache.append(others, max_length=320))
            expected = layer(x.normal_(), twin.append(others, max_length=320))
            assert_close(replay(), expected, rtol=0, atol=0)


@on_both
@torch.no_grad()
def test_a_long_prefill_needs_little_scratch(device, monkeypatch):
    factory = {"device": device, "dtype": torch.bfloat16}
    if device == "cuda":  # DeepSeek-V3.2.
        tokens, hidden, layer = 131072, 7168, DeepSeekSparseAttention(7168, 128, **factory)
    else:
        monkeypatch.setattr(_sparse_attention, "_CHUNK_SCORES", 50 * 192)
        tokens, hidden = 192, 128
        layer = DeepSeekSparseAttention(hidden, 4, index_topk=24, **NARROW, **factory)
    cache = PagedLatentCache(tokens // 64, 64, index_head_dim=128, **factory)
    x, sequence = torch.randn(tokens, hidden, **factory), cache.allocate()
    with tileops.use_backend("cuda" if device == "cuda" else "reference"):
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        out = layer(x, cache.append({sequence: tokens}))
        if device == "cuda":
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 4 << 30
        assert out.isfinite().all()
        # Decode takes other kernels to the same tokens. Rounding may change a few of the picks.
        for position in (tokens - 1, tokens // 2, 5):
            cache.truncate(sequence, position)
            again = layer(x[position, None], cache.append({sequence: 1}))[0].float()
            assert (again - out[position]).norm() < 0.2 * again.norm()


def test_a_step_takes_over_only_one_of_its_own_shape():
    cache = PagedLatentCache(20, 4, 8)
    a, b = cache.allocate(), cache.allocate()
    step = cache.append({a: 1, b: 2}, max_length=12)
    assert step.copy_(cache.append({b: 1, a: 2}, max_length=12)).positions.tolist() == [2, 1, 2]
    with pytest.raises(ValueError, match=r"got counts \[2, 1\] .* for counts \[1, 2\]"):
        step.copy_(cache.append({a: 2, b: 1}, max_length=12))
    with pytest.raises(ValueError, match=r"block_table of \[2, 2\] for .* \[2, 3\]"):
        step.copy_(cache.append({a: 1, b: 2}))
    with pytest.raises(ValueError, match="max_length must be at least 13, got 12"):
        cache.append({a: 7}, max_length=12)
    assert cache.length(a) == 6
    with pytest.raises(ValueError, match="needs decode steps"):
        cache.append({a: 17}, max_length=40).copy_(cache.append({a: 17}, max_length=40))
