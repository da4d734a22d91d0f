"""The drop-in against attention written out one sequence at a time."""

import inspect

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops.integrations import flash_attn as fa
from tileops_core.plan import record_calls

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.01])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(q, k, v, scale=None, causal=False, window=(-1, -1), cap=0, slopes=None, sinks=None):
    """For one sequence, `[S, H, D]`. Gives `out` and `lse`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if cap:
        scores = cap * (scores / cap).tanh()
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (side if side >= 0 else 999 for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


def batched(q, k, v, **options):
    results = [plain(*each, **options) for each in zip(q, k, v, strict=True)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def test_positional_arguments_are_in_version_2s_order():
    def names(function):
        found = inspect.signature(function).parameters.values()
        return " ".join(p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD)

    options = "softmax_scale causal window_size softcap"
    rest = f"dropout_p {options} alibi_slopes deterministic return_attn_probs"
    assert names(fa.flash_attn_func) == f"q k v {rest}"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    assert names(fa.flash_attn_varlen_func) == f"q k v {lengths} {rest} block_table"
    assert names(fa.flash_attn_with_kvcache) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        f"block_table {options} rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )


@pytest.mark.parametrize("slopes", [None, SLOPES])
@pytest.mark.parametrize("causal", [False, True])
def test_dense(causal, slopes):
    q, kv = torch.randn(2, 5, 4, 20), torch.randn(2, 9, 2, 2, 20)
    options = {"scale": 0.3, "causal": causal, "window": (4, 2), "cap": 2.0, "slopes": slopes}
    expected = batched(q, *kv.unbind(2), **options)
    out, lse, weights = fa.flash_attn_kvpacked_func(q, kv, 0.0, *options.values(), False, True)
    assert_close((out, lse, weights.numel()), (*expected, 0))
    assert_close(fa.flash_attn_func(q, *kv.unbind(2), 0.0, *options.values()), expected[0])


@pytest.mark.parametrize("name", ["s_aux", "learnable_sink"])
def test_sinks_and_gradients(name):
    qkv, sinks = torch.randn(2, 5, 3, 4, 8, requires_grad=True), torch.randn(4, requires_grad=True)
    found = fa.flash_attn_qkvpacked_func(qkv, num_splits=3, pack_gqa=True, **{name: sinks})
    results = found, batched(*qkv.unbind(2), sinks=sinks)[0]
    assert_close(*(torch.autograd.grad(out.square().sum(), (qkv, sinks)) for out in results))


def test_packed_sequences():
    qkv, cu = torch.randn(9, 3, 4, 8), torch.tensor([0, 2, 9], dtype=torch.int32)
    outs, lses = zip(*(plain(*x.unbind(1), causal=True) for x in qkv.split([2, 7])), strict=True)
    found = fa.flash_attn_varlen_qkvpacked_func(
        qkv, cu, torch.tensor(7), causal=True, return_attn_probs=True
    )
    assert_close(found[:2], (torch.cat(outs), torch.cat(lses, 1)))
    found = fa.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], cu, cu, 7, 7, causal=True)
    assert_close(found, torch.cat(outs))


@pytest.mark.parametrize("version", [2, 3])
def test_packed_queries_on_pages(version):
    q, (k, v), table = (
        torch.randn(4, 4, 8),
        torch.randn(2, 4, 4, 2, 8),
        torch.tensor([[3, 1], [0, 2]]),
    )
    cu_q, cu_k = torch.tensor([0, 1, 4]), torch.tensor([0, 7, 12])
    given = (
        {"block_table": table} if version == 2 else {"page_table": table, "seqused_k": cu_k.diff()}
    )
    found = fa.flash_attn_varlen_func(q, k, v, cu_q, cu_k if version == 2 else None, 3, 7, **given)
    for own, rows, pages, length in zip(
        found.split([1, 3]), q.split([1, 3]), table, (7, 5), strict=True
    ):
        assert_close(own, plain(rows, *(x[pages].flatten(0, 1)[:length] for x in (k, v)))[0])


def rotated(x, positions, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(cos, sin)[positions, None]).flatten(-2)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", ["rows", "chosen rows", "pages", "packed", "padded"])
def test_the_cache_grows_in_place(layout, causal):
    lengths, counts = [5, 2], [1, 3] if layout == "packed" else [2, 2]
    paged, starts = layout in ("pages", "packed"), [3, 1] if layout == "padded" else [0, 0]
    caches = torch.randn(2, 4, 4 if paged else 8, 2, 8)
    table = torch.tensor(
        [[3, 1], [0, 2]] if paged else [[3], [1]] if "chosen" in layout else [[0], [1]]
    )
    cos, sin = torch.randn(2, 8, 4)
    q, k, v = (torch.randn(4, heads, 8) for heads in (4, 2, 2))
    cu = torch.tensor([0, 1, 4])
    given = {
        "rows": {"alibi_slopes": SLOPES},
        "chosen rows": {"cache_batch_idx": table[:, 0]},
        "pages": {"block_table": table},
        "packed": {"page_table": table, "cu_seqlens_q": cu, "cu_seqlens_k_new": cu},
        "padded": {"cache_leftpad": torch.tensor(starts)},
    }[layout]
    after, outs = caches.clone(), []
    for b, (rows, keys, values) in enumerate(
        zip(*(x.split(counts) for x in (q, k, v)), strict=True)
    ):
        positions, held = lengths[b] + torch.arange(counts[b]), after[:, table[b]].flatten(1, 2)
        held[:, positions] = torch.stack([rotated(keys, positions, cos, sin), values])
        after[:, table[b]] = held.unflatten(1, (table.shape[1], -1))
        rows = rotated(rows, positions if causal else positions[:1], cos, sin)
        seen = held[:, starts[b] : positions[-1] + 1]
        outs.append(plain(rows, *seen, causal=causal, slopes=given.get("alibi_slopes"))[0])
    if layout != "packed":
        q, k, v = (x.unflatten(0, (2, 2)) for x in (q, k, v))
    found = fa.flash_attn_with_kvcache(
        q, *caches, k, v, cos, sin, torch.tensor(lengths), causal=causal, **given
    )
    assert_close(found, torch.cat(outs).view_as(q))
    assert_close(caches, after)


def test_decoding_compiles_as_one_graph():
    caches, (q, k, v) = torch.zeros(2, 2, 4, 1, 8), torch.randn(3, 2, 1, 1, 8)
    compiled = torch.compile(fa.flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)
    assert_close(compiled(q, *caches, k, v, cache_seqlens=torch.tensor([0, 0])), v)
    assert_close(caches[0, :, :1], k)


def test_a_sequence_that_overflows_spoils_no_other():
    caches, new = torch.zeros(2, 2, 4, 1, 8), torch.ones(2, 1, 1, 8)
    with pytest.raises(ValueError, match=r"must be within 0\.\.4, got 5"):
        fa.flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=torch.tensor([4, 3]))
    assert not caches[:, 1, :3].any()


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_decoding_reaches_kernels(backend, dtype):
    device = "cuda" if backend == "cuda" else "cpu"
    q, new = torch.randn(2, 1, 8, 128).bfloat16(), torch.randn(2, 2, 1, 2, 128).to(dtype)
    caches, table = torch.randn(2, 2, 16, 2, 128).to(dtype), torch.tensor([[0], [1]]).int()
    scale = 1.0 if dtype == torch.bfloat16 else 0.5  # A descale is only for FP8.
    expected = batched(q.float(), *torch.cat([caches[:, :, :9].float(), new.float()], 2) * scale)
    descale = torch.tensor(0.5, device=device).expand(2, 2)
    with tileops.use_backend(backend), record_calls() as calls:
        found = fa.flash_attn_with_kvcache(
            *(x.to(device) for x in (q, *caches, *new)),
            cache_seqlens=9,
            page_table=table.to(device),
            k_descale=descale,
            v_descale=descale,
            return_softmax_lse=True,
        )
    assert {(call.backend, call.op) for call in calls} == {
        (backend, op) for op in ("attention", "write_cache_")
    }
    assert_close([x.float().cpu() for x in found], expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", ["dropout_p", "attention_chunk", "qv"])
def test_what_cannot_be_served_raises(name):
    x = torch.zeros(1, 2, 1, 8)
    with pytest.raises(tileops.UnsupportedError, match=f"takes no {name}"):
        fa.flash_attn_func(x, x, x, **{name: x if name == "qv" else 1})
