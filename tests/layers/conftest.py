"""What the tests of the layers share."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tileops
from tileops.layers import (
    DeepSeekSparseAttention,
    GroupedQueryAttention,
    MultiHeadLatentAttention,
    PagedKVCache,
    PagedLatentCache,
)
from tileops_core.plan import record_calls

HIDDEN = 128
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
LATENT |= {"qk_nope_head_dim": 24, "v_head_dim": 72}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 64}
KINDS = {
    "gqa": (
        partial(GroupedQueryAttention, HIDDEN, 4, 2, head_dim=128),
        partial(PagedKVCache, num_kv_heads=2, head_dim=128),
    ),
    "mla": (
        partial(MultiHeadLatentAttention, HIDDEN, 4, **LATENT),
        partial(PagedLatentCache, width=48),
    ),
    "dsa": (
        partial(DeepSeekSparseAttention, HIDDEN, 4, **LATENT, **INDEXER),
        partial(PagedLatentCache, width=48, index_head_dim=32),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_kernels(request):
    """Gives the device, and a function that names the ops that have reached kernels."""
    with tileops.use_backend(request.param), record_calls() as served:

        def ops():
            assert {call.backend for call in served} == {request.param}
            assert {"reference", "empty"}.isdisjoint(call.kernel for call in served)
            return {call.op for call in served}

        yield ("cuda" if request.param == "cuda" else "cpu"), ops


@pytest.fixture
def captured():
    return _captured


def _captured(run, device):
    """A function that repeats `run` on the tensors that it used, and returns its result.

    On a CPU, a traced graph stands in for the CUDA graph. Like it, that keeps the host's decisions.
    """
    run()
    if device == "cpu":
        return make_fx(run)()  # Raises if the host reads a tensor's value.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    return lambda: (graph.replay(), out)[1]


@pytest.fixture
def serve():
    return _serve


@torch.no_grad()
def _serve(layer, x, schedule, cache):
    """Feed `x [B, S, hidden]` in steps of so many tokens for each sequence."""
    ids, outs = [cache.allocate() for _ in x], [[] for _ in x]
    for counts in schedule:
        starts = map(cache.length, ids)
        new = [row[at : at + n] for row, at, n in zip(x, starts, counts, strict=True)]
        tokens = torch.stack(new) if len(set(counts)) == 1 else torch.cat(new)
        out = layer(tokens, cache.append(dict(zip(ids, counts, strict=True))))
        assert out.shape == tokens.shape
        for own, part in zip(outs, out.flatten(0, -2).split(counts), strict=True):
            own.append(part)
    return torch.stack([torch.cat(parts) for parts in outs])


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def new_model():
    return Model


@pytest.fixture
def used_model():
    return _used_model


class Model(torch.nn.Module):
    """Attention layers of one kind, and their cache."""

    def __init__(self, kind, indices=(0, 1), pages=8, cache_layers=2, **factory):
        super().__init__()
        layer, cache = KINDS[kind]
        self.layers = torch.nn.ModuleList(layer(layer_idx=i, **factory) for i in indices)
        self.cache, self.factory = cache(pages, 16, num_layers=cache_layers, **factory), factory

    def forward(self, x, step=None):
        for layer in self.layers:
            x = x + layer(x, step)
        return x

    def serve(self, x, counts):
        return self(x, self.cache.append(counts))

    def tokens(self, count):
        return torch.randn(count, HIDDEN, **self.factory)

    def assert_continues(self, found, x):
        """`found` is the result for the last tokens of `x`."""
        expected = self(x[None])[0, len(x) - len(found) :]
        if x.dtype == torch.float32:
            assert_close(found, expected)
        else:  # What attention adds, to within a few roundings of bfloat16.
            added = expected - x[len(x) - len(found) :]
            assert (found - expected).norm() < 0.05 * added.norm()


def _used_model(kind, **options):
    """A model whose every page has held another sequence's tokens, and a new sequence."""
    model = Model(kind, pages=2, **options)
    other = model.cache.allocate()
    model.serve(model.tokens(32), {other: 32})
    model.cache.free(other)
    return model, model.cache.allocate()
