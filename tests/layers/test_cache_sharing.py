"""Forked sequences, FP8 pools, and graphs of mixed steps."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tileops.layers import CacheFullError, GroupedQueryAttention, PagedKVCache

FP8 = torch.float8_e4m3fn


def means(cache, new):
    """With equal scores, each new token gives the mean of its sequence's values so far."""
    step = cache.append({sequence: len(values) for sequence, values in new.items()})
    v = torch.tensor([x for values in new.values() for x in values], dtype=torch.float32)
    v = v[:, None, None].expand(-1, 1, 8)
    return step.attend(0, v * 0, v * 0, v, causal=True)[:, 0, 0].tolist()


def forked(pages):
    cache = PagedKVCache(pages, 16, 1, 8)
    means(cache, {(parent := cache.allocate()): [1] * 20})
    return cache, parent, cache.fork(parent)


def test_each_fork_sees_only_its_own_token():
    cache, parent, child = forked(3)
    assert (cache.free_pages, cache.length(child)) == (1, 20)
    assert means(cache, {parent: [22], child: [43]}) == pytest.approx([2, 3])
    assert cache.free_pages == 0
    cache.free(parent)
    assert cache.free_pages == 1
    assert means(cache, {child: [3]}) == pytest.approx([3])
    cache.free(child)
    assert cache.free_pages == 3


def test_a_full_cache_loses_nothing():
    cache, parent, child = forked(2)
    with pytest.raises(CacheFullError, match="needs 1 more"):
        cache.append({parent: 1, child: 1})
    cache.free(parent)
    assert means(cache, {child: [22]}) == pytest.approx([2])


def test_a_fork_that_is_truncated_leaves_the_other_alone():
    cache, parent, child = forked(4)
    cache.truncate(child, 3)
    assert means(cache, {child: [9]}) == pytest.approx([3])
    assert means(cache, {parent: [22]}) == pytest.approx([2])


def test_a_step_cannot_write_in_pages_that_are_now_shared():
    cache = PagedKVCache(4, 16, 1, 8)
    step, x = cache.append({(parent := cache.allocate()): 2}), torch.ones(2, 1, 8)
    with pytest.raises(ValueError, match="has yet to run"):
        cache.fork(parent)
    step.attend(0, x, x, x)
    cache.fork(parent)
    with pytest.raises(ValueError, match="was forked"):
        step.attend(0, x, x, x)


def test_a_fork_lacks_the_layers_that_its_parent_lacks():
    cache = PagedKVCache(4, 16, 1, 8, num_layers=2)
    means(cache, {(parent := cache.allocate()): [1, 2]})
    step, x = cache.append({cache.fork(parent): 1}), torch.ones(1, 1, 8)
    with pytest.raises(ValueError, match="never stored its tokens in layer 1"):
        step.attend(1, x, x, x)


@torch.no_grad()
def test_forks_of_any_layer_match_whole_sequences(kind, new_model):
    model = new_model(kind)
    prompt, ends = model.tokens(20), model.tokens(6)
    model.serve(prompt, {(parent := model.cache.allocate()): 20})
    found = model.serve(ends, {parent: 3, model.cache.fork(parent): 3})
    for own, end in zip(found.split(3), ends.split(3), strict=True):
        model.assert_continues(own, torch.cat([prompt, end]))


@torch.no_grad()
def test_an_fp8_cache_holds_values_over_their_scales(on_kernels):
    device, ops = on_kernels
    k_scale = torch.tensor([[1.0, 1.0], [0.25, 4.0]])
    cache = PagedKVCache(8, 16, 2, 128, num_layers=2, dtype=FP8, k_scale=k_scale, v_scale=8.0)
    cache = cache.to(device, torch.bfloat16)
    assert cache.keys[1].dtype == FP8
    q, k, v = (torch.randn(31, heads, 128).bfloat16() for heads in (8, 2, 2))
    v *= 1024  # Past what a code holds unscaled.
    sequence, other, found = cache.allocate(), cache.allocate(), []
    for counts, rows in (({sequence: 30, other: 0}, slice(30)), ({sequence: 1}, slice(30, 31))):
        tensors = (x[rows].to(device) for x in (q, k, v))
        found.append(cache.append(counts).attend(1, *tensors, causal=True).cpu())
    k, v = (
        (x.float() / scale).clamp(-448, 448).to(FP8).float() * scale
        for x, scale in ((k, k_scale[1, :, None]), (v, 8))
    )
    heads_first = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    expected = sdpa(*heads_first, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    assert_close(torch.cat(found).float(), expected, atol=16, rtol=0.01)
    assert ops() == {"write_cache_", "attention", "attention_varlen"}


@torch.no_grad()
@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_serves_from_an_fp8_cache(compiled):
    layer, x = GroupedQueryAttention(64, 4, 2), torch.randn(1, 9, 64)
    cache = copy.deepcopy(PagedKVCache(2, 16, 2, 16, dtype=FP8, k_scale=0.01, v_scale=0.01))
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    found = run(x, cache=cache.append({cache.allocate(): 9}))
    assert 0 < (found - layer(x)).norm() < 0.06 * found.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_scale": 2.0}, "k_scale is for a cache of torch.float8_e4m3fn"),
        ({"dtype": FP8, "v_scale": torch.ones(3)}, r"v_scale must broadcast to \[1, 2\]"),
        ({"dtype": FP8, "k_scale": 0.0}, "k_scale must be finite and above 0"),
    ],
)
def test_bad_scales(options, message):
    with pytest.raises(ValueError, match=message):
        PagedKVCache(2, 16, 2, 8, **options)


@torch.no_grad()
def test_one_graph_serves_any_mix(on_kernels, captured):
    device, _ = on_kernels
    layer = GroupedQueryAttention(128, 4, 2, head_dim=128).to(device, torch.bfloat16)
    cache = PagedKVCache(16, 16, 2, 128, device=device, dtype=torch.bfloat16)
    texts = {cache.allocate(): torch.randn(64, 128).to(device, torch.bfloat16) for _ in range(3)}
    expected = {sequence: layer(text[None])[0] for sequence, text in texts.items()}
    mixes = [dict(enumerate(mix)) for mix in ((20, 4, 0), (1, 1, 22), (8, 8, 8), (0, 24, 0))]
    x, step = torch.zeros_like(texts[0][:24]), cache.append(mixes[0], max_length=64)
    replay = captured(lambda: layer(x, cache=step), device)
    for mix in mixes:
        if mix is not mixes[0]:
            step.copy_(cache.append(mix, max_length=64))
        rows = {s: slice(cache.length(s) - n, cache.length(s)) for s, n in mix.items()}
        x.copy_(torch.cat([texts[s][own] for s, own in rows.items()]))
        right = torch.cat([expected[s][own] for s, own in rows.items()])
        assert_close(replay(), right, atol=0.02, rtol=0.02)
