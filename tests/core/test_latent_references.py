"""The MLA and DSA references, against loops over Python numbers and PyTorch's own attention."""

import math
import struct
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tileops import functional, ops
from tileops.functional import index_scores, mla_decode, pack_mla_cache, sparse_mla, topk_indices
from tileops_core.specs.latent import index_scores as index_scores_spec
from tileops_core.specs.latent import sparse_mla as sparse_mla_spec

# Every finite e4m3 magnitude, by code: 3 bits of mantissa, and an exponent bias of 7.
E4M3 = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def attend(q, rows, scale, v_dim):
    """One token's heads over some rows."""
    out = F.scaled_dot_product_attention(q[None], rows[None], rows[None, :, :v_dim], scale=scale)
    return out[0], (q @ rows.T * scale).logsumexp(-1).float()


@pytest.mark.parametrize("causal", [False, True])
def test_mla_decode_attends_over_each_sequences_pages(causal):
    q, pool = randn(2, 3, 5, 24), randn(6, 4, 24)
    table, lengths = [[4, 0, 2], [5, -1, -1]], [10, 3]
    given = (q, pool, torch.tensor(lengths), torch.tensor(table))
    out, lse = mla_decode(*given, scale=0.3, v_dim=16, causal=causal, return_lse=True)
    for b, i in product(range(2), range(3)):
        seen = range(lengths[b] - (2 - i) * causal)
        rows = torch.stack([pool[table[b][j // 4], j % 4] for j in seen])
        assert_close((out[b, i], lse[b, :, i]), attend(q[b, i], rows, 0.3, 16))


def test_sparse_mla_and_its_gradients_follow_the_listed_rows(monkeypatch):
    monkeypatch.setattr(sparse_mla_spec, "_VALUES_PER_CHUNK", 2 * 5 * 24)
    q, kv = randn(3, 2, 24).requires_grad_(), randn(7, 24).requires_grad_()
    indices = torch.tensor([[6, -1, 0, 6, 7], [-1, -1, -5, 2, 3], [1, 2, 3, 4, 0]])
    kept = [[6, 0, 6], [2, 3], [1, 2, 3, 4, 0]]
    outs, lses = zip(*(attend(q[t], kv[kept[t]], 0.3, 16) for t in range(3)), strict=True)
    expected = torch.stack(outs), torch.stack(lses, 1)
    found = sparse_mla(q, kv, indices, scale=0.3, v_dim=16, return_lse=True)
    assert_close(found, expected)
    upstream = [torch.randn_like(result) for result in found]
    assert_close(*(torch.autograd.grad(r, (q, kv), upstream) for r in (found, expected)))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_index_scores_sum_rectified_products(monkeypatch, paged, dtype):
    monkeypatch.setattr(index_scores_spec, "_VALUES_PER_CHUNK", 2 * 6 * 16)
    q, k = torch.randn(3, 4, 16).to(dtype), torch.randn(6, 16).to(dtype)
    weights, scales = torch.randn(3, 4), torch.randn(6)
    start, end, table = [0, 2, 5], [6, 5, 1], [[2, 0, 1], [-1, 2, 0], [-1, -1, -1]]
    expected = torch.full((3, 6), -torch.inf)
    for t in range(3):
        for s in range(start[t], end[t]):
            row = table[t][s // 2] * 2 + s % 2 if paged else s
            dots = [float(q[t, h].float() @ k[row].float()) for h in range(4)]
            expected[t, s] = scales[row] * sum(weights[t, h] * max(dots[h], 0) for h in range(4))
    options = {"k_scale": scales}
    if paged:
        k, options = k.view(3, 2, 16), {"k_scale": scales.view(3, 2)}
        options["block_table"] = torch.tensor(table)
    bounds = torch.tensor([start, end])
    assert_close(index_scores(q, k, weights, *bounds, **options), expected)


@pytest.mark.parametrize("k", [1, 9, 22, 50])
def test_topk_indices_picks_as_a_python_sort_does(k):
    kinds = torch.tensor([0.0, -0.0, 1.5, -2.0, 1e-45, math.inf, -math.inf, math.nan])
    scores = kinds[torch.randint(len(kinds), (20, 40))]
    table = torch.randint(9, (20, 14))
    columns, slots = (
        topk_indices(scores, k),
        topk_indices(scores, k, block_table=table, page_size=3),
    )
    for t, (row, pages) in enumerate(zip(scores.tolist(), table.tolist(), strict=True)):
        ranked = sorted((-score, s) for s, score in enumerate(row) if score > -math.inf)
        picked = sorted(s for _, s in ranked[:k])
        unfilled = [-1] * (k - len(picked))
        assert columns[t].tolist() == picked + unfilled
        placed = [pages[s // 3] * 3 + s % 3 for s in picked]
        assert slots[t].tolist() == placed + unfilled


def decoded(row):
    """A packed row's 576 values, and its scales."""
    data = bytes(row.tolist())
    scales = struct.unpack_from("<4f", data, 512)
    latent = [(-1) ** (c >> 7) * E4M3[c & 127] * scales[i // 128] for i, c in enumerate(data[:512])]
    rotary = [struct.unpack("<f", b"\0\0" + data[i : i + 2])[0] for i in range(528, 656, 2)]
    return torch.tensor(latent + rotary, dtype=torch.float64), scales


def test_a_packed_row_holds_the_nearest_codes():
    kv = (
        randn(576) * torch.tensor([1e-7, 0.3, 1.7, 900, 1]).repeat_interleave(128)[:576]
    ).bfloat16()
    values, scales = decoded(pack_mla_cache(kv))
    groups = kv[:512].double().view(4, 128)
    assert scales == pytest.approx([max(float(g.abs().max()), 1e-4) / 448 for g in groups])
    steps = torch.tensor(scales, dtype=torch.float64)[:, None, None] * torch.tensor(E4M3)
    least = (groups.abs()[..., None] - steps).abs().amin(-1)
    assert_close((values[:512].view(4, 128) - groups).abs(), least, rtol=1e-5, atol=0)
    assert values[512:].tolist() == kv[512:].tolist()


def test_sparse_mla_reads_packed_rows():
    q, packed = randn(1, 2, 576), pack_mla_cache(randn(4, 576))
    rows = torch.stack([decoded(packed[i])[0] for i in (3, 1)])
    out = sparse_mla(q.requires_grad_(), packed, torch.tensor([[3, 1]]), scale=0.05)
    assert_close(out[0], attend(q[0], rows, 0.05, 512)[0])
    with pytest.raises(NotImplementedError, match="on a packed kv has no backward"):
        out.sum().backward()


def test_ops_pass_on_their_options_and_count_only_the_work_done():
    q, pool = randn(2, 3, 5, 24), randn(6, 4, 24)
    lengths, table = torch.tensor([10, 3]), torch.tensor([[4, 0, 2], [5, 1, 3]])
    indices = torch.tensor([[1, 2, -1], [2, 2, 24]])
    options = {"scale": 0.3, "v_dim": 16, "return_lse": True}
    weights, paged = torch.randn(2, 5), {"block_table": table}
    keys = (q[:, 0, :, :16], pool[..., :16], weights, lengths - 2, lengths)
    scores = torch.randn(2, 12)

    def flops(kind, name, tensors, bound, **given):
        op = kind(**bound)
        assert_close(op(*tensors, **given), getattr(functional, name)(*tensors, **bound, **given))
        return op.eval_roofline()[0]

    dense, sparse = (q, pool, lengths, table), (q[:, 0], pool.flatten(0, 1), indices)
    assert flops(ops.MLADecodeOp, "mla_decode", dense, options | {"causal": False}) == 30 * 13 * 40
    assert flops(ops.SparseMLAOp, "sparse_mla", sparse, options) == 10 * 4 * 40
    scaled = paged | {"k_scale": torch.randn(6, 4)}
    assert flops(ops.IndexScoresOp, "index_scores", keys, {}, **scaled) == 10 * 4 * 16
    assert flops(ops.TopKIndicesOp, "topk_indices", [scores], {"k": 3, "page_size": 4}, **paged)
    assert flops(ops.PackMLACacheOp, "pack_mla_cache", [randn(576)], {})
    assert flops(ops.SoftmaxOp, "softmax", [scores], {"dim": 0})
    assert flops(ops.GatedActivationOp, "gated_activation", (q, -q), {"activation": "gelu"})


def test_mla_decodes_traffic_leaves_out_unowned_rows():
    op = ops.MLADecodeOp(scale=1.0, v_dim=8)
    op(torch.ones(2, 1, 3, 16), torch.ones(2, 100, 16), torch.tensor([7, 100]).int())
    assert op.eval_roofline()[1] == 4 * (6 * 16 + 107 * 16 + 2 + 6 * 8 + 6)
