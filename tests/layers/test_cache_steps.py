"""Steps that fail, are dropped or are misused. The yardstick is the same layers with no cache."""

import copy
import re
import time
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops.functional import attention, write_cache_
from tileops.layers import PagedKVCache, PagedLatentCache

HIDDEN = 128
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@contextmanager
def out_of_memory(module):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    with module.register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        yield


@pytest.mark.parametrize("past", [0, 5])
@pytest.mark.parametrize("where", ["layers.0", "layers.0.o_proj", "layers.1.o_proj"])
def test_a_forward_pass_that_raised_can_be_called_again(used_model, kind, past, where):
    model, b = used_model(kind)
    x = model.tokens(past + 9)
    model.serve(x[:past], {b: past})
    with out_of_memory(model.get_submodule(where)):
        model.serve(x[past:-1], {b: 8})
    model.assert_continues(model.serve(x[past:-1], {b: 8}), x[:-1])
    model.assert_continues(model.serve(x[-1:], {b: 1}), x)
    assert model.cache.length(b) == len(x)


def test_a_second_try_on_kernels(used_model, on_kernels, kind):
    device, ops = on_kernels
    model, b = used_model(kind, device=device, dtype=torch.bfloat16)
    x = model.tokens(8)
    with out_of_memory(model.layers[0]):
        model.serve(x, {b: 8})
    model.assert_continues(model.serve(x, {b: 8}), x)
    assert ops() >= {
        "write_rotated_" if kind == "gqa" else "write_cache_",
        {"gqa": "attention", "mla": "mla_decode"}.get(kind, "sparse_mla"),
    }


def test_a_second_try_inside_the_handler(used_model):
    (model, b), x = used_model("gqa"), torch.randn(8, HIDDEN)
    hook = model.layers[0].register_forward_pre_hook(lambda *arguments: 1 / 0)
    try:
        model.serve(x, {b: 8})
    except ZeroDivisionError:
        hook.remove()
        found = model.serve(x, {b: 8})
    model.assert_continues(found, x)


@pytest.mark.slow
def test_a_second_try_does_not_wait_for_the_garbage_collector(used_model):
    (model, b), x = used_model("gqa"), torch.randn(8, HIDDEN)
    cycle = [model.cache.append({b: 8})]
    cycle.append(cycle)
    del cycle
    model.assert_continues(model.serve(x, {b: 8}), x)


def test_a_second_try_may_be_smaller_and_needs_no_spare_page(used_model):
    (model, b), x = used_model("gqa"), torch.randn(32, HIDDEN)
    with out_of_memory(model.layers[1].q_proj):
        model.serve(x, {b: 32})
    model.assert_continues(model.serve(x[:20], {b: 20}), x[:20])


@pytest.mark.parametrize("doubt", ["between_layers", "other_count", "length_was_read"])
def test_where_a_second_try_is_in_doubt_the_error_says_how_to_recover(used_model, kind, doubt):
    model, b = used_model(kind)
    x = model.tokens(13)
    model.serve(x[:5], {b: 5})
    where = {"between_layers": "layers.1", "other_count": "layers.0"}.get(doubt, "layers.0.o_proj")
    with out_of_memory(model.get_submodule(where)):
        model.serve(*((x[5:7], {b: 2}) if doubt == "other_count" else (x[5:], {b: 8})))
    if doubt == "length_was_read":
        assert model.cache.length(b) == 13
    for _ in range(2):
        with pytest.raises(ValueError, match=re.escape(f"Call truncate({b}, 5)")):
            model.serve(x[5:], {b: 8})
    model.cache.truncate(b, 5)
    model.assert_continues(model.serve(x[5:], {b: 8}), x)


@pytest.mark.parametrize("layers_run", [0, 1, 2])
def test_a_with_block_takes_the_tokens_back_wherever_it_raises(used_model, layers_run):
    (model, b), x = used_model("gqa"), torch.randn(25, HIDDEN)
    with model.cache.append({b: 5}) as step:
        model(x[:5], step)
    with pytest.raises(ZeroDivisionError), model.cache.append({b: 20}) as step:
        for layer in model.layers[:layers_run]:
            layer(x[5:], step)
        raise ZeroDivisionError
    assert (model.cache.length(b), model.cache.free_pages) == (5, 1)
    model.assert_continues(model.serve(x[5:], {b: 20}), x)


def test_the_same_step_can_run_again(used_model, kind):
    model, b = used_model(kind)
    x, step = model.tokens(9), model.cache.append({b: 8})
    with out_of_memory(model.layers[1].o_proj):
        model(x[:8], step)
    for _ in range(2):
        model.assert_continues(model(x[:8], step), x[:8])
    model.assert_continues(model.serve(x[8:], {b: 1}), x)


@pytest.mark.parametrize("cache_layers", [2, 3])
def test_steps_appended_ahead_run_in_order(used_model, kind, cache_layers):
    model, b = used_model(kind, cache_layers=cache_layers)
    x, steps = model.tokens(12), [model.cache.append({b: 4}) for _ in range(3)]
    with pytest.raises(ValueError, match="has yet to run"):
        model(x[4:8], steps[1])
    parts = x.split(4)
    for layer in model.layers:  # A pipeline may take them all through one layer first.
        parts = [part + layer(part, step) for part, step in zip(parts, steps, strict=True)]
    model.assert_continues(torch.cat(parts), x)


def test_a_draft_may_use_only_the_first_layers(used_model):
    (model, b), x = used_model("gqa"), torch.randn(8, HIDDEN)
    model.serve(x[:5], {b: 5})
    drafts = [model.layers[0](token, model.cache.append({b: 1})) for token in x[5:].split(1)]
    assert_close(torch.cat(drafts), model.layers[0](x[None])[0, 5:])
    model.cache.truncate(b, 5)
    model.assert_continues(model.serve(x[5:], {b: 3}), x)


def test_append_alone_keeps_the_books(used_model):
    model, b = used_model("gqa")
    assert [model.cache.append({b: 2}).positions[0] for _ in range(10)] == [*range(0, 20, 2)]
    assert (model.cache.length(b), model.cache.free_pages) == (20, 0)


def test_a_layer_that_uses_the_steps_tensors():
    cache = PagedKVCache(1, 16, 1, 8)

    def forward(sequence, qkv):
        step = cache.append({sequence: qkv.shape[1]})
        pools = write_cache_(step.keys[0], qkv[1], step.slots), cache.values[0]
        write_cache_(pools[1], qkv[2], step.slots)
        paged = {"kv_len": step.kv_len, "block_table": step.block_table}
        return attention(qkv[:1], *pools, causal=True, **paged)

    a, b, qkv = cache.allocate(), cache.allocate(), torch.randn(3, 8, 1, 8)
    found = [forward(a, part) for part in qkv[:, :6].split(3, 1)]
    found.append(cache.append({a: 2}).attend(0, *qkv[:, 6:], causal=True)[None])
    assert_close(torch.cat(found, 1), attention(*qkv.split(1), causal=True))
    cache.free(a)
    cache.append({b: 4})  # No check is on this path, but a's keys are gone.
    assert forward(b, qkv[:, :1]).isnan().all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache, a: cache.free(a), "truncated or freed"),
        (lambda cache, a: cache.truncate(a, 2), "truncated or freed"),
        (lambda cache, a: cache.to(torch.float64).float(), "moved or cast"),
    ],
    ids=["free", "truncate", "to"],
)
def test_a_stale_step_is_refused(new_model, kind, misuse, message):
    model = new_model(kind)
    a = model.cache.allocate()
    step = model.cache.append({a: 3})
    misuse(model.cache, a)
    with pytest.raises(ValueError, match=message):
        model(model.tokens(3), step)
    with pytest.raises(ValueError, match=message):
        _ = step.slots


def test_a_move_between_steps_keeps_the_tokens(used_model):
    (model, b), x = used_model("gqa"), torch.randn(8, HIDDEN)
    step = model.cache.append({b: 5})
    model.cpu()(x[:5], step)  # Nothing moves.
    model.assert_continues(model.double().float().serve(x[5:], {b: 3}), x)


def test_rows_must_be_sequences(new_model, kind):
    model = new_model(kind)
    a, b, c = (model.cache.allocate() for _ in range(3))
    with pytest.raises(ValueError, match=r"2 rows of 4 tokens, but the step has counts \[3, 5\]"):
        model.serve(torch.randn(2, 4, HIDDEN), {a: 3, b: 5})
    x = torch.randn(2, 4, HIDDEN)
    assert_close(model.serve(x, {a: 4, c: 0, b: 4}), model(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_two_layers_cannot_share_an_index(new_model, kind, compiled):
    model = new_model(kind, indices=(0, 0))
    a = model.cache.allocate()
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    if compiled:  # A first step is still right, as each layer reads what it has just stored.
        run(model.tokens(3), model.cache.append({a: 3}))
    with pytest.raises(ValueError, match=r"both store in layer 0 .* its own layer_idx"):
        run(model.tokens(3), model.cache.append({a: 3}))


def test_copy_takes_only_a_valid_step_of_the_same_cache(used_model):
    model, a = used_model("gqa")
    cache, twin = model.cache, copy.deepcopy(model.cache)
    step = cache.append({a: 1})
    model(model.tokens(1), step)
    with pytest.raises(ValueError, match="same cache"):
        step.copy_(twin.append({a: 1}))
    later = cache.append({a: 1})
    cache.truncate(a, 1)
    with pytest.raises(ValueError, match="truncated or freed"):
        step.copy_(later)
    cache.append({a: 2})
    with pytest.raises(ValueError, match="never stored"):
        step.copy_(cache.append({a: 1}))
    with pytest.raises(ValueError, match="capture again"):
        step.copy_(cache.double().append({a: 1}))


def test_a_copy_of_a_cache_and_its_step_is_independent(used_model):
    model, b = used_model("mla")
    x, step = model.tokens(8), model.cache.append({b: 8})
    model(x, step)
    twin, twin_step = copy.deepcopy((model, step))
    model.cache.free(b)
    twin.assert_continues(twin(x, twin_step), x)
    twin.cache.free(b)
    with pytest.raises(ValueError, match="truncated or freed"):
        twin(x, twin_step)


@on_both
def test_a_replay_reaches_only_the_pages_of_its_live_sequences(new_model, captured, device, kind):
    model = new_model(kind, pages=2, device=device, dtype=torch.bfloat16)
    cache, backend = model.cache, "cuda" if device == "cuda" else "reference"
    a, b, c = (cache.allocate() for _ in range(3))
    x, own, secret = model.tokens(2), model.tokens(2), model.tokens(5)
    x[1] = own[0]
    with tileops.use_backend(backend):
        step = cache.append({a: 1, b: 1}, max_length=16)
        replay = captured(lambda: model(x, step), device)
        step.copy_(cache.append({a: 1, b: 1}, max_length=16))
        cache.free(a)
        model.serve(secret[:4], {c: 4})  # In a's page.
        x[1] = own[1]
        out = replay()
        assert_close(out[0], x[0], rtol=0, atol=0)  # Attention added nothing for a.
        model.assert_continues(out[1:], own)
        model.assert_continues(model.serve(secret[4:], {c: 1}), secret)


@on_both
def test_a_copy_with_no_replay_gives_nan_and_no_other_sequences_keys(
    used_model, captured, device, kind
):
    with tileops.use_backend("cuda" if device == "cuda" else "reference"):
        model, a = used_model(kind, device=device, dtype=torch.bfloat16)
        x, step = model.tokens(1), model.cache.append({a: 1}, max_length=16)
        replay = captured(lambda: model(x, step), device)
        for _ in range(2):
            step.copy_(model.cache.append({a: 1}, max_length=16))
        out = replay()
        # The sparse layer may instead leave the missing token out, as its score is NaN.
        assert out.isnan().all() or kind == "dsa"
        for pool in model.cache.buffers():
            assert pool[step.block_table[0, 0], 1].isnan().all()


@on_both
def test_pages_are_wiped_in_and_out_of_inference_mode(device):
    with torch.inference_mode():
        cache = PagedLatentCache(1, 3, index_head_dim=16, fp8=True, device=device)
        for pool in cache.buffers():
            pool.zero_()
        step = cache.append({cache.allocate(): 1})
        slots = step.slots
    cache.free(0)
    cache.append({cache.allocate(): 1})
    assert slots.tolist() == [-1] and all((pool == 255).all() for pool in cache.buffers())


@pytest.mark.parametrize("counts", [(3, 3), (2, 4)])
def test_attend_returns_the_lse(counts):
    cache, (q, k, v) = PagedKVCache(2, 4, 2, 8), torch.randn(3, 6, 2, 8)
    step = cache.append({cache.allocate(): count for count in counts})
    out, lse = step.attend(0, q, k, v, return_lse=True)
    parts = zip(q.split(counts), k.split(counts), strict=True)
    scores = [torch.einsum("qhd,khd->hqk", *part) / 8**0.5 for part in parts]
    assert_close(lse, torch.cat([each.logsumexp(-1) for each in scores], 1))
    assert_close(out, step.attend(0, q, k, v))
    for name in ("kv_len", "block_table"):
        with pytest.raises(TypeError, match=f"takes no {name}"):
            step.attend(0, q, k, v, **{name: step.kv_len})


def test_an_append_that_runs_out_of_memory_changes_nothing(used_model, monkeypatch):
    (model, b), x = used_model("gqa"), torch.randn(20, HIDDEN)
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(torch, "full", lambda *arguments, **options: 1 / 0)
        model.cache.append({b: 20})
    assert (model.cache.length(b), model.cache.free_pages) == (0, 2)
    model.assert_continues(model.serve(x, {b: 20}), x)


def test_the_host_does_not_build_a_wide_table():
    def seconds(max_length):
        cache, times = PagedKVCache(512, 16, 1, 8, device="meta"), []
        counts = {cache.allocate(): 1 for _ in range(256)}
        for _ in range(10):
            start = time.process_time()
            cache.append(counts, max_length=max_length)
            times.append(time.process_time() - start)
        return min(times)

    assert seconds(131072) < 3 * seconds(None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PagedKVCache(10**12, 16, 2, 64), r"num_pages \* page_size must be at most"),
        (lambda: PagedLatentCache(10**12, 16), r"num_pages \* page_size must be at most"),
        (lambda: PagedKVCache(1, 1, 1, 8, num_layers=10**9), "num_layers must be at most"),
        (lambda: PagedKVCache(1, 1, 1, 8).append({}, max_length=10**12), "max_length must be at"),
    ],
)
def test_absurd_sizes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
