"""The cache's bookkeeping, against plain lists of each sequence's tokens."""

import random

import pytest
import torch
from torch.testing import assert_close

from tileops.layers import CacheFullError, PagedKVCache


def push(cache, tokens):
    """Append each sequence's numbers as values. With equal scores, a query gives their mean."""
    step = cache.append({sequence: len(new) for sequence, new in tokens.items()})
    v = torch.tensor([x for new in tokens.values() for x in new])[:, None, None].expand(-1, 1, 16)
    zeros = torch.zeros(len(v), 1, 8)
    return step, step.attend(0, zeros, zeros, v, causal=True)[:, 0, 0]


@pytest.mark.parametrize("page", [1, 4, 7])
def test_random_traffic_loses_no_token_and_no_page(monkeypatch, page):
    monkeypatch.setenv("TILEOPS_CHECK", "1")
    pick, pages = random.Random(page), 40 // page
    cache = PagedKVCache(pages, page, 1, 8, v_head_dim=16)
    held, refusals = {cache.allocate(): [] for _ in range(4)}, 0

    def pages_for(sequences):
        return sum(-(-len(tokens) // page) for tokens in sequences.values())

    for _ in range(150):
        chosen = pick.sample(list(held), pick.randint(1, 3))
        new = {sequence: [pick.random() for _ in range(pick.randint(0, 6))] for sequence in chosen}
        grown = {sequence: tokens + new.get(sequence, []) for sequence, tokens in held.items()}
        if pages_for(grown) > pages:
            with pytest.raises(CacheFullError):
                push(cache, new)
            refusals += 1
            if pick.random() < 0.5:
                cache.free(chosen[0])
                del held[chosen[0]]
                held[cache.allocate()] = []
            else:
                del held[chosen[0]][pick.randint(0, len(held[chosen[0]])) :]
                cache.truncate(chosen[0], len(held[chosen[0]]))
        else:
            step, means = push(cache, new)
            places = [(s, i) for s in chosen for i in range(len(held[s]), len(grown[s]))]
            assert step.positions.tolist() == [i for _, i in places]
            assert_close(means, torch.tensor([sum(grown[s][: i + 1]) / (i + 1) for s, i in places]))
            held = grown
        assert cache.free_pages == pages - pages_for(held)
        assert [cache.length(sequence) for sequence in held] == [*map(len, held.values())]
    assert refusals > 10


def test_a_full_cache_says_what_it_lacks_and_still_fills_its_last_page():
    cache = PagedKVCache(2, 4, 1, 8, v_head_dim=16)
    a, b = cache.allocate(), cache.allocate()
    push(cache, {a: [1.0, 2.0, 3.0]})
    with pytest.raises(CacheFullError, match="needs 2 more pages of 4 tokens, and 1 of 2 are free"):
        cache.append({b: 1, a: 2})
    assert push(cache, {a: [6.0], b: [5.0] * 4})[1].tolist() == pytest.approx([3, 5, 5, 5, 5])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda cache: cache.free(1), ValueError, "sequence 1 .* has been freed"),
        (lambda cache: cache.append({0: 2, 7: 1}), ValueError, "sequence 7 was never allocated"),
        (lambda cache: cache.append({0: -1}), ValueError, "sequence 0 must be at least 0"),
        (lambda cache: cache.append({0: 1.5}), TypeError, "must be a Python int, got float"),
        (lambda cache: cache.append([0]), TypeError, "counts must map sequences"),
        (lambda cache: cache.truncate(0, 4), ValueError, "at most the sequence's 3, got 4"),
        (lambda cache: PagedKVCache(2, 0, 1, 8), ValueError, "page_size must be at least 1"),
    ],
)
def test_a_bad_call_changes_nothing(call, error, message):
    cache = PagedKVCache(2, 4, 1, 8)
    cache.append({cache.allocate(): 3})
    cache.free(cache.allocate())
    with pytest.raises(error, match=message):
        call(cache)
    assert (cache.length(0), cache.free_pages) == (3, 1)


def test_the_pool_follows_the_module_and_stays_out_of_checkpoints():
    cache = PagedKVCache(2, 4, 1, 8).to("meta", torch.bfloat16)
    step = cache.append({cache.allocate(): 1})
    assert (step.keys[0].dtype, step.slots.device.type) == (torch.bfloat16, "meta")
    assert not cache.state_dict()
