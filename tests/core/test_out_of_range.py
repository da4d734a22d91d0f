"""Lengths and indices out of range are errors under default settings, and marks are not."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

import tileops
from tileops import functional as TF
from tileops_core import bounds
from tileops_core.plan import Plan
from tileops_core.routing import describe_call, route
from tileops_core.specs import SPECS


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


Q, POOL, ROWS = ones(1, 1, 2, 64), ones(4, 2, 2, 64), ones(8, 2, 64)
EXPERTS = ones(1, 64), ones(4, 128, 64), ones(4, 64, 64)
BAD = {
    r"target\[0\] must be within 0..7, got -1": lambda: TF.cross_entropy(ones(1, 8), tensor([-1])),
    r"target must be within 0..7, got 8": lambda: TF.cross_entropy(ones(8), tensor(8)),
    r"block_table\[0, 0\] must be within 0..3, got 9": lambda: TF.attention(
        Q, POOL, POOL, kv_len=tensor([2]), block_table=tensor([[9]])
    ),
    r"slots\[0\] must be within -1..7, got 8": lambda: TF.write_cache_(POOL, ROWS[:1], tensor([8])),
    r"ids\[0, 0\] must be within -1..4, got 7": lambda: TF.moe(*EXPERTS, tensor([[7]]), ones(1, 1)),
    r"kv_len\[0\] must be within 0..8, got 12": lambda: TF.attention(
        Q, ROWS[None], ROWS[None], kv_len=tensor([12])
    ),
    r"cu_seqlens_q\[2\] must be within 5..8, got 3": lambda: TF.attention_varlen(
        ROWS, ROWS, ROWS, tensor([0, 5, 3]), tensor([0, 5, 3]), 5, 5
    ),
    r"offsets\[1\] must be within 4..8, got 3": lambda: TF.grouped_gemm(
        ones(8, 64), ones(3, 64, 64), tensor([4, 3, 1])
    ),
}


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@pytest.mark.parametrize("message", BAD)
def test_the_error_names_the_entry(backend, message):
    with tileops.use_backend(backend), pytest.raises(ValueError, match=message):
        BAD[message]()


def test_a_compiled_call_raises_too():
    compiled = torch.compile(TF.cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="target"):
        compiled(ones(1, 8), tensor([8]))


def test_the_assertion_for_a_kernel_that_has_none_names_the_op_and_the_argument():
    spec = SPECS["grouped_gemm"]
    bounds.assert_on_device(spec.name, spec.bounds(a=ones(8, 4), offsets=tensor([0, 3, 8])))
    with pytest.raises(RuntimeError, match=r"tileops\.grouped_gemm: offsets has a value"):
        bounds.assert_on_device(spec.name, spec.bounds(a=ones(8, 4), offsets=tensor([0, 3, 2])))


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    queries=st.sampled_from([1, 3, 20]),
    lengths=st.tuples(*[st.integers(0, 40)] * 3),
    behind=st.sampled_from([-1, 0, 5, 13]),
    entry=st.integers(0, 7),
)
def test_host_and_kernel_refuse_just_the_pages_that_a_query_sees(queries, lengths, behind, entry):
    page, q_len, start, end = 5, min(lengths[0], queries), *lengths[1:]
    seen = {
        key // page
        for position in range(end - q_len, end)
        for key in range(start, end)
        if behind < 0 or key >= position - behind
    }
    table = torch.arange(8)[None]
    table[0, entry] = 8
    arguments = {
        **{"q": ones(1, queries, 1, 64), "k": ones(8, page, 1, 64), "v": ones(8, page, 1, 64)},
        **{"q_len": tensor([q_len]), "kv_start": tensor([start]), "kv_len": tensor([end])},
        **{"block_table": table, "window": (behind, -1)},
    }
    spec = SPECS["attention"]
    tensors, options = spec.split(arguments)
    plan = Plan(spec, route(spec, describe_call(spec, tensors, options), ("interpreter", None)))
    if entry not in seen:
        plan.run(tensors)
        return
    with pytest.raises(ValueError, match="block_table"):
        plan.run(tensors)
    with pytest.raises(RuntimeError, match=r"tileops\.attention: block_table"):
        plan.launch(*tensors, *plan.allocate_outputs())


REPLAY = """
import sys, torch, tileops
tileops.set_backend(sys.argv[1])
q, k = (torch.ones(1, rows, 2, 128, dtype=torch.bfloat16, device="cuda") for rows in (1, 8))
kv_len = torch.tensor([8], dtype=torch.int32, device="cuda")
tileops.functional.attention(q, k, k, kv_len=kv_len)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tileops.functional.attention(q, k, k, kv_len=kv_len)
for length in (5, 12):
    kv_len.fill_(length)
    graph.replay()
    print("replayed", length, out.mean().item(), flush=True)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "reference"])
def test_a_graph_fails_its_assertion_at_the_replay(backend):
    done = subprocess.run([sys.executable, "-c", REPLAY, backend], capture_output=True, text=True)
    assert "replayed 5 1.0" in done.stdout and "replayed 12" not in done.stdout, done.stderr
    assert "tileops.attention: kv_len has a value out of range" in done.stdout + done.stderr
