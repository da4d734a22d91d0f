"""What the attention family needs of the core: saved tensors, in-place ops, lengths."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops import ops
from tileops.functional import attention, attention_varlen, merge_attention, rope, write_cache_

compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
both_modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])
SLOTS = torch.tensor([5, 0])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@both_modes
@pytest.mark.parametrize("used", [1, 2])
def test_an_unused_lse_sends_no_gradient(add_backend, right_kernel, mode, used):
    seen = []
    spy = right_kernel("attention_backward", decline=lambda call: seen.append(call.tensors))
    add_backend("spy", {"attention": [right_kernel("attention")], "attention_backward": [spy]})
    tileops.set_backend("spy")
    loss = mode(lambda q: sum(t.sum() for t in attention(q, q, q, return_lse=True)[:used]))
    loss(torch.randn(1, 3, 1, 8, requires_grad=True)).backward()
    assert ["grad_lse" in tensors for tensors in seen] == [used == 2]


def test_rope_keeps_x_only_for_the_tables_gradients():
    def saved_sizes(table):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.dim()), id):
            rope(torch.ones(2, 3, 8, requires_grad=True), table, table)
        return sizes

    assert saved_sizes(torch.ones(4)) == [1, 1]
    assert saved_sizes(torch.ones(4, requires_grad=True)) == [3, 1, 1]


def test_one_graph_serves_every_max_seqlen():
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def function(q, ends, longest):
        return attention_varlen(q, q, q, ends, ends, longest, longest, causal=True)

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep, bw_compiler=keep)
    dynamic = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for longest in (5, 9, 17):
        q, ends = (
            torch.randn(longest + 2, 4, 8, requires_grad=True),
            torch.tensor([0, 2, longest + 2]),
        )
        assert_close(
            *(torch.autograd.grad(f(q, ends, longest).sum(), q) for f in (dynamic, function))
        )
    assert len(graphs) == 2  # Forward and backward.


def test_packed_tensors_without_data_give_shapes():
    with torch.device("meta"):
        q, ends = torch.empty(5, 4, 8), torch.empty(3, dtype=torch.int32)
        assert attention_varlen(q, q, q, ends, ends, 5, 5, return_lse=True)[1].shape == (4, 5)


@both_modes
def test_autograd_notices_a_write_by_a_kernel(mode):
    weight, cache = torch.ones((), requires_grad=True), torch.zeros(2, 4, 8)
    loss = (weight * cache).sum()
    with tileops.use_backend("interpreter"):
        mode(write_cache_)(cache, torch.ones(2, 8), SLOTS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_write_is_ordered_with_reads(backend):
    def function(pool, values):
        before = pool.sum()
        write_cache_(pool[1], values, SLOTS)
        return before, pool.sum()

    pool = torch.zeros(2, 2, 4, 8)
    assert compiled(function, backend=backend)(pool, torch.ones(2, 8)) == (0, 16)
    assert pool.flatten(0, 2).any(1).nonzero().flatten().tolist() == [8, 13]


@both_modes
def test_a_write_raises_only_when_a_gradient_reaches_it(mode):
    values = torch.ones(2, 8, requires_grad=True)
    total = mode(lambda v: write_cache_(torch.zeros(2, 4, 8), v, SLOTS).sum())(values)
    assert total == 16
    with pytest.raises(tileops.UnsupportedError, match="write_cache_ has no backward"):
        total.backward()


def test_a_write_works_in_inference_mode():
    with torch.inference_mode():
        assert write_cache_(torch.zeros(2, 4, 8), torch.ones(2, 8), SLOTS).sum() == 16


def test_rooflines_count_only_what_the_lengths_cover():
    op, pool = ops.AttentionOp(), torch.ones(50, 4, 2, 8)
    table, kv_len = torch.zeros(2, 9, dtype=torch.int32), torch.tensor([7, 3], dtype=torch.int32)
    op(torch.ones(2, 1, 4, 8), pool, pool, kv_len=kv_len, block_table=table)
    q_out_lse, k_v, indices = 2 * 4 * (8 + 8 + 1), 10 * 2 * (8 + 8), 18 + 2
    assert op.eval_roofline() == (2 * 4 * 10 * 16, 4 * (q_out_lse + k_v + indices))
    op, tokens, ends = (
        ops.AttentionVarlenOp(causal=True),
        pool.flatten(0, 1),
        torch.tensor([0, 6, 16]),
    )
    op(tokens, tokens, tokens, ends, ends, 10, 10)
    assert op.eval_roofline()[0] == 2 * (6 * 6 + 10 * 10) * 16


def test_ops_pass_on_every_argument():
    q, k, v = torch.randn(3, 6, 2, 2, 8)
    options = {"causal": True, "scale": 0.5, "window": [2, 1], "softcap": 2.0, "return_lse": True}
    given = {"sinks": torch.randn(2), "kv_len": SLOTS, "block_table": torch.tensor([[3, 1, 4]] * 2)}
    packed = (q[:, 0], k, v, torch.tensor([0, 4, 6]), None, 4, 5)
    side = ops.AttentionVarlenOp(**options)(*packed, **given)
    assert_close(side, attention_varlen(*packed, **given, **options))
    sides = (*side, k[:, 0], side[1] + 1)
    assert_close(ops.MergeAttentionOp()(*sides), merge_attention(*sides))
    tables = torch.randn(2, 4)
    assert_close(ops.RopeOp(interleaved=True)(q, *tables), rope(q, *tables, interleaved=True))
    op, cache = ops.WriteCacheOp(), torch.zeros(2, 4, 8)
    assert op(cache, torch.ones(2, 8), SLOTS).sum() == 16
    assert op.eval_roofline() == (0, 2 * 16 * 4 + 2 * 8)


T, POOL = torch.ones(6, 2, 8), torch.ones(4, 3, 2, 8)
ENDS, LSE = torch.tensor([0, 2, 6]), torch.ones(2, 6)
TABLE, LENGTHS = torch.tensor([[0, -1], [1, 4]]), torch.tensor([3, 4])


def varlen(q=T, cu_q=ENDS, cu_k=ENDS, longest=4, **given):
    kv = POOL if "block_table" in given else T
    return attention_varlen(q, kv, kv, cu_q, cu_k, longest, 4, **given)


def paged(table=TABLE, kv_len=LENGTHS, **given):
    return attention(POOL[:2], POOL, POOL, block_table=table, kv_len=kv_len, **given)


BAD_CALLS = [
    (lambda: paged(kv_len=None), ValueError, "kv_len is required with block_table"),
    (lambda: paged(TABLE[:1]), ValueError, r"block_table must have shape \[2, max_pages\]"),
    (lambda: paged(TABLE.float()), TypeError, "block_table must have dtype"),
    (lambda: varlen(T[None]), ValueError, r"q must be \[token, head, channel\]"),
    (lambda: varlen(cu_k=None), ValueError, "got neither"),
    (lambda: varlen(block_table=TABLE, kv_len=LENGTHS), ValueError, "got both"),
    (lambda: varlen(cu_q=ENDS[:0]), ValueError, r"cu_seqlens_q must have shape \[batch \+ 1\]"),
    (lambda: varlen(cu_k=ENDS[:2]), ValueError, r"cu_seqlens_k must have shape \[3\]"),
    (lambda: varlen(kv_len=ENDS), ValueError, r"kv_len must have shape \[2\]"),
    (lambda: varlen(longest=ENDS[1]), TypeError, "max_seqlen_q must be a Python int, got Tensor"),
    (lambda: merge_attention(T, LSE.T, T, LSE), ValueError, r"lse_a must have shape \[2, 6\]"),
    (lambda: merge_attention(T, LSE, T, LSE.half()), TypeError, "lse_b must have dtype"),
    (lambda: merge_attention(T, LSE, T[:1], LSE), ValueError, "out_b must have shape"),
    (lambda: write_cache_(POOL, T, ENDS), ValueError, r"values must have shape \[3, 2, 8\]"),
    (lambda: write_cache_(POOL, T.half(), ENDS), TypeError, "values must have cache's dtype"),
    (lambda: write_cache_(POOL, T, TABLE), ValueError, "slots must have one dimension"),
    (lambda: write_cache_(POOL[0].expand_as(POOL), T[:3], ENDS), ValueError, "expanded view"),
    (lambda: rope(T, T[:, 0], T[:, 0]), ValueError, "at most 4 for x's 8, got 8"),
    (lambda: rope(T, LSE[:, :4], LSE[:, :4]), ValueError, r"must broadcast to \[6\]"),
    (lambda: rope(T, LSE[0, :4], LSE[0, :3]), ValueError, "sin must have shape"),
]
BAD_VALUES = [
    (paged, r"block_table\[1, 1\] must be within 0..3, got 4"),
    (lambda: paged(kv_len=LENGTHS + 3), r"kv_len\[1\] must be within 0..6, got 7"),
    (lambda: varlen(cu_k=ENDS.flip(0)), r"cu_seqlens_k\[1\] must be within 6..6, got 2"),
    (lambda: varlen(kv_len=LENGTHS), r"kv_len\[0\] must be within 0..2, got 3"),
    (lambda: write_cache_(POOL, T[:2], LENGTHS * 3), r"slots\[1\] must be within -1..11, got 12"),
    (lambda: write_cache_(POOL, T[:2], LENGTHS * 0), "slots must not repeat, got 0"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("call", "message"), BAD_VALUES, ids=[c[1] for c in BAD_VALUES])
def test_bad_values_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_wrong_hint_raises_only_on_request(monkeypatch):
    assert_close(varlen(longest=3), varlen())
    monkeypatch.setenv("TILEOPS_CHECK", "1")
    with pytest.raises(ValueError, match="max_seqlen_q must be at least 4"):
        varlen(longest=3)


def test_table_entries_that_hold_no_owned_key_pass_the_check(monkeypatch):
    monkeypatch.setenv("TILEOPS_CHECK", "1")
    table = torch.tensor([[0, -1], [99, 1]])
    assert_close(paged(table, kv_start=torch.tensor([0, 3]))[:, -1], torch.ones(2, 2, 8))
