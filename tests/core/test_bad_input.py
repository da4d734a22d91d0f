"""Errors name the argument, what came and what is needed, on every route."""

from contextlib import nullcontext

import pytest
import torch

from tileops.functional import (
    attention,
    gated_activation,
    gemm,
    index_scores,
    mla_decode,
    pack_mla_cache,
    rms_norm,
    softmax,
    sparse_mla,
    topk_indices,
)

A = torch.ones(2, 8)
Q = torch.ones(2, 3, 4, 8)
ROWS, W = torch.ones(2, 3, 16), torch.ones(2, 3)
N, TABLE = torch.ones(2).int(), torch.ones(2, 1).int()
MLA = {"scale": 1.0, "v_dim": 8}

BAD_CALLS = [
    (lambda: gemm(A, [[1.0]]), TypeError, "b must be a torch.Tensor, got list"),
    (lambda: gemm(None, A), TypeError, "a must be a torch.Tensor, got NoneType"),
    (lambda: gemm(A.to_sparse(), A), TypeError, "a must be a dense tensor"),
    (lambda: gemm(A, A.to("meta")), ValueError, "b is on meta and a is on cpu"),
    (lambda: gemm(A.int(), A.int()), TypeError, "a must have dtype .* got torch.int32"),
    (lambda: gemm(A, A.half()), TypeError, "b must have a's dtype, torch.float32, got .*16"),
    (lambda: gemm(A[0], A), ValueError, r"a must have at least 2 dimensions, got shape \[8\]"),
    (lambda: gemm(A, A.T), ValueError, r"agree in K, got a \[2, 8\] .* b \[8, 2\]"),
    (lambda: gemm(Q, Q[0]), ValueError, r"a's batch dimensions \[2, 3\]"),
    (lambda: gemm(A, A, A[0]), ValueError, r"bias must have shape \[2\]"),
    (lambda: gemm(A, A, trans_a="no"), TypeError, "trans_a must be True or False"),
    (lambda: gemm(A, A, activation="tanh"), ValueError, "'gelu_tanh', got 'tanh'"),
    (lambda: gemm(A, A, activation=["relu"]), ValueError, "activation must be one of"),
    (lambda: gemm(A, A, out_dtype=torch.int8), TypeError, "out_dtype .* got torch.int8"),
    (lambda: rms_norm(A[0, 0]), ValueError, "x must have at least one dimension"),
    (lambda: rms_norm(A, A), ValueError, r"weight must have shape \[8\]"),
    (lambda: rms_norm(A, 1e-5), TypeError, "weight must be a torch.Tensor, got float"),
    (lambda: rms_norm(A.half(), A[0].bfloat16()), TypeError, "weight must have dtype"),
    (lambda: rms_norm(A, eps=-1.0), ValueError, "eps must be at least 0"),
    (lambda: rms_norm(A, eps=None), TypeError, "eps must be a Python number"),
    (lambda: attention(Q[0], Q, Q), ValueError, r"q must be \[batch, sequence, head, channel\]"),
    (lambda: attention(Q, Q, Q.repeat(1, 1, 1, 65)), ValueError, "v's head size .* got 520"),
    (lambda: attention(Q, Q[:1], Q[:1]), ValueError, "k must have shape .*q's batch"),
    (lambda: attention(Q, Q, Q[:, :2]), ValueError, "v must have shape"),
    (lambda: attention(Q, Q[:, :, :3], Q[:, :, :3]), ValueError, "multiple of k's, got 4 and 3"),
    (lambda: attention(Q, Q, Q, kv_len=A[:, 0]), TypeError, "kv_len must have dtype torch.int32"),
    (lambda: attention(Q, Q, Q, q_len=A[0].int()), ValueError, r"q_len must have shape \[2\]"),
    (lambda: attention(Q, Q, Q, sinks=A[0]), ValueError, r"sinks must have shape \[4\]"),
    (lambda: attention(Q, Q, Q, scale=A[0, 0]), TypeError, "scale must be a Python number"),
    (lambda: attention(Q, Q, Q, scale=float("nan")), ValueError, "scale must be finite"),
    (lambda: attention(Q, Q, Q, softcap=0.0), ValueError, "softcap must be above 0"),
    (lambda: attention(Q, Q, Q, window=4), TypeError, "window must be a pair"),
    (lambda: attention(Q, Q, Q, window=(-2, 0)), ValueError, "-1 for no limit"),
    (lambda: mla_decode(Q, Q[:, 0], N, scale=1.0), ValueError, "up to q's width, 8, got 512"),
    (lambda: mla_decode(Q[..., :4], Q[:, 0], N, **MLA), ValueError, "multiple of 8, got 4"),
    (lambda: mla_decode(Q, Q, N, **MLA), ValueError, r"cache must be \[batch, sequence, channel"),
    (lambda: mla_decode(Q, ROWS, N, TABLE, **MLA), ValueError, r"\[2, 3, 8\] \(q's width"),
    (lambda: mla_decode(Q, Q[:, 0], None, **MLA), TypeError, "kv_len must be a torch.Tensor"),
    (lambda: sparse_mla(Q[0], A, TABLE, **MLA), ValueError, r"indices must have shape \[3, 1\]"),
    (lambda: sparse_mla(Q[:, 0], A, W, **MLA), TypeError, "indices must have dtype"),
    (lambda: sparse_mla(Q[:, 0], A.byte(), TABLE, **MLA), ValueError, "from pack_mla_cache"),
    (lambda: sparse_mla(Q[:, 0], A.half(), TABLE, **MLA), TypeError, "kv must have dtype .*uint8"),
    (lambda: index_scores(Q[:, 0], A, W, N, N), ValueError, "multiple of 16, got 8"),
    (lambda: index_scores(ROWS, ROWS, W, N, N), ValueError, r"k must be \[key, channel\]"),
    (lambda: index_scores(ROWS, ROWS[0], W.half(), N, N), TypeError, "weights must have dtype"),
    (lambda: index_scores(ROWS, ROWS[0], W, N, N[:1]), ValueError, "end must .* for each token"),
    (lambda: topk_indices(A.half(), 1), TypeError, "scores must have dtype torch.float32"),
    (lambda: topk_indices(A, 0), ValueError, "k must be at least 1, got 0"),
    (lambda: topk_indices(A, 1, block_table=TABLE), ValueError, "got only block_table"),
    (lambda: topk_indices(A, 1, block_table=TABLE, page_size=4), ValueError, "cover the 8 col"),
    (lambda: pack_mla_cache(A), ValueError, r"kv must be \[..., 576\]"),
    (lambda: softmax(A, 2), ValueError, r"dim must be within -2..1 for x of shape \[2, 8\]"),
    (lambda: softmax(A, None), TypeError, "dim must be a Python int"),
    (lambda: gated_activation(A, A[0]), ValueError, r"up must have shape \[2, 8\]"),
    (lambda: gated_activation(A, A, "swish"), ValueError, "activation must be one of 'relu'"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
@pytest.mark.parametrize("mode", [nullcontext, lambda: torch.device("cpu")], ids=["eager", "mode"])
def test_a_bad_call_is_explained(mode, call, error, message):
    with mode(), pytest.raises(error, match=message):
        call()
