"""What the tests of the layers share."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tileops
from tileops_core.plan import record_calls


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
