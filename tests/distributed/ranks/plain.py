"""The ops and layers in plain PyTorch, for one process."""

import torch
import torch.nn.functional as F


def gemm(a, b, bias=None, trans_a=False, trans_b=True, activation=None, residual=0):
    out = (a.mT if trans_a else a) @ (b.mT if trans_b else b) + (0 if bias is None else bias)
    return (getattr(F, activation)(out) if activation else out) + residual


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def gated_rms_norm(x, gate, weight):
    return rms_norm(x, weight) * F.silu(gate)


def causal_conv1d(x, weight, bias, state):
    return F.conv1d(torch.cat([state, x], 1).mT, weight[:, None], bias, groups=len(bias)).mT


def add_rms_norm(x, residual, weight):
    return rms_norm(x + residual, weight), x + residual


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def gated_activation(gate, up):
    return F.silu(gate) * up


def activation(x, kind):
    return getattr(F, kind)(x)


def add(a, b):
    return a + b


def mul(a, b):
    return a * b


def softmax(x, dim):
    return x.softmax(dim)


def log_softmax(x, dim):
    return x.log_softmax(dim)


def rope(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., None, :], sin[..., None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(
    q, k, v, sinks=None, q_len=None, kv_len=None, block_table=None, causal=False, window=None,
    scale=None, return_lse=False, mask=True,
):  # fmt: skip
    if block_table is not None:
        k, v = k[block_table].flatten(1, 2), v[block_table].flatten(1, 2)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
    queries = len(i) if q_len is None else q_len.view(-1, 1, 1, 1)
    keys = len(j) if kv_len is None else kv_len.view(-1, 1, 1, 1)
    position = keys - queries + i
    mask = mask & (i < queries) & (j < keys)
    if causal:
        mask = mask & (j <= position)
    if window:
        mask = mask & (position - window[0] <= j) & (j <= position + window[1])
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (scale or q.shape[3] ** -0.5)
    scores = scores.where(mask, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.cat([scores, sinks[:, None, None].expand(*lse.shape, 1)], -1).logsumexp(-1)
    out = torch.einsum("bhij,bjhd->bihd", (scores - lse[..., None]).exp(), v)
    return (out, lse) if return_lse else out


def attention_varlen(q, k, v, sinks, cu_seqlens_q, **_):
    sequence = torch.bucketize(torch.arange(len(q)), cu_seqlens_q, right=True)
    mask = sequence[:, None] == sequence
    out, lse = attention(q[None], k[None], v[None], sinks, return_lse=True, mask=mask)
    return out[0], lse[0]


def merge_attention(out_a, lse_a, out_b, lse_b):
    share = torch.sigmoid(lse_a - lse_b).mT[..., None]
    return share * out_a + (1 - share) * out_b, torch.logaddexp(lse_a, lse_b)


def block(x, weights):
    """`common.Block`, from its state dict."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    normed = rms_norm(x, weights["norm.weight"])
    q, k, v = (linear(f"attention.{n}_proj", normed).unflatten(-1, (-1, 64)) for n in "qkv")
    angles = torch.outer(torch.arange(x.shape[1]), 1e4 ** -torch.arange(0, 1, 2 / 64)).to(x)
    q, k = (rope(y, angles.cos(), angles.sin()) for y in (q, k))
    x = x + linear("attention.o_proj", attention(q, k, v, causal=True).flatten(2))
    normed = layer_norm(x, weights["mlp_norm.weight"], weights["mlp_norm.bias"])
    hidden = gated_activation(linear("mlp.gate_proj", normed), linear("mlp.up_proj", normed))
    return x + linear("mlp.down_proj", hidden)
