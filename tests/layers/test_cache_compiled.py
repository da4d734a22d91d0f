"""Cached layers inside `torch.compile(fullgraph=True)`."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import tileops
from tileops.functional import attention, write_cache_
from tileops.layers import PagedKVCache

pytestmark = pytest.mark.slow
HIDDEN = 128
# With one sequence or several, a token or more for each, and idle sequences.
CORNERS = [(3,), (1,), (20,), (1, 1), (2, 2, 2), (17, 17), (0, 1), (1, 0, 1), (5, 1)]


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_any_mix_of_counts_fits_the_default_recompile_limit(new_model, kind, dynamic):
    model, draw = new_model(kind, indices=[0], pages=80), random.Random(0)
    model.layers[0].index_topk = 2048
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=dynamic)
    mixes = [[draw.choice((1, 20)) for _ in range(4)] for _ in range(12)]
    tokens = {model.cache.allocate(): model.tokens(0) for _ in range(4)}
    for counts in CORNERS + mixes:
        counts = dict(zip(tokens, counts, strict=False))
        x = model.tokens(sum(counts.values()))
        out = compiled(x, model.cache.append(counts))
        sizes = [*counts.values()]
        for sequence, new, found in zip(counts, x.split(sizes), out.split(sizes), strict=True):
            tokens[sequence] = torch.cat([tokens[sequence], new])
            model.assert_continues(found, tokens[sequence])


@torch.no_grad()
def test_later_steps_reruns_and_copies_need_no_new_graph(new_model, kind):
    model, counter = new_model(kind, cache_layers=3), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    x, counts = torch.randn(2, 5, HIDDEN), {model.cache.allocate(): 1 for _ in range(2)}
    tokens = [token.contiguous() for token in x.unbind(1)]
    step = model.cache.append(counts)
    outs = [compiled(tokens[0], step), compiled(tokens[0], step)][1:]
    outs.append(compiled(tokens[1], model.cache.append(counts)))
    ahead = [model.cache.append(counts) for _ in range(2)]
    outs += [compiled(*pair) for pair in zip(tokens[2:4], ahead, strict=True)]
    outs.append(compiled(tokens[4], step.copy_(model.cache.append(counts))))
    assert_close(torch.stack(outs, 1), model(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("misuse", ["never stored", "no longer valid"])
@torch.no_grad()
def test_a_compiled_layer_checks_its_step(used_model, misuse):
    model, b = used_model("gqa")
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), model.tokens(2)
    compiled(x, model.cache.append({b: 2}))
    if misuse == "never stored":
        model.cache.append({b: 2})
    step = model.cache.append({b: 2})
    if misuse == "no longer valid":
        model.cache.free(b)
    with pytest.raises(Exception, match=misuse):  # Inside one of the compiler's own.
        compiled(x, step)


@pytest.mark.parametrize("kind", ["mla", "dsa"])
def test_a_compiled_prefill_refuses_backward(used_model, kind):
    model, b = used_model(kind)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    out = compiled(model.tokens(20), model.cache.append({b: 20}))
    with pytest.raises(tileops.UnsupportedError, match="no backward"):
        out.sum().backward()


@torch.no_grad()
def test_inductor_serves_on_kernels(new_model, on_kernels, kind):
    device, ops = on_kernels
    model = new_model(kind, indices=[0], device=device, dtype=torch.bfloat16)
    compiled, x, a = torch.compile(model, fullgraph=True), model.tokens(22), model.cache.allocate()
    outs = [compiled(part, model.cache.append({a: len(part)})) for part in x.split([20, 1, 1])]
    writing = "write_rotated_" if kind == "gqa" else "write_cache_"
    assert ops() >= {writing, "sparse_mla" if kind == "dsa" else "attention"}
    model.assert_continues(torch.cat(outs), x)


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_layer_of_ones_own_compiles_once(dynamic):
    cache, counter = PagedKVCache(4, 4, 1, 8, num_layers=2), CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=dynamic)
    def both_ways(qkv, step):
        q, k, v = qkv + step.positions[:, None, None]
        pools = (
            write_cache_(step.keys[1], k, step.slots),
            write_cache_(step.values[1], v, step.slots),
        )
        own = attention(q[None], *pools, kv_len=step.kv_len, block_table=step.block_table)
        return torch.cat([own[0], step.attend(0, q, k, v)])

    a, qkv = cache.allocate(), torch.randn(6, 3, 1, 1, 8)
    found = torch.stack([both_ways(token.clone(), cache.append({a: 1})) for token in qkv], 1)
    q, k, v = (qkv[:, :, 0] + torch.arange(6)[:, None, None, None]).transpose(0, 1)[:, None]
    assert_close(found, attention(q, k, v, causal=True).expand(2, -1, -1, -1))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", ["mla", "dsa"])
@torch.no_grad()
def test_a_compiled_prefill_follows_autocast(new_model, kind):
    model = new_model(kind, indices=[0])
    layer, cache, x = model.layers[0], model.cache.bfloat16(), model.tokens(20)
    with torch.autocast("cpu"):
        runs = layer, torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert_close(*(run(x, cache.append({cache.allocate(): 20})) for run in runs))
