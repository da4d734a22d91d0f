"""The functions on DTensors, on two ranks."""

import pytest
import torch
from common import assert_near, compare, launches, normal, spread, sweep
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

import tileops
from tileops import functional

R, P, S0, S1, S2 = (Replicate(),), (Partial(),), (Shard(0),), (Shard(1),), (Shard(2),)


def check_every_placement_is_right(mesh):
    sweep(mesh, mixes=8)


def check_gemm_runs_on_shards(mesh):
    tensors = normal(a=(2, 16, 128), b=(256, 128), bias=(256,))
    for (a, b, bias), options, placed, shapes in (
        ((R, S0, S0), {}, S2, ((2, 16, 128), (128, 128))),
        ((S1, R, R), {}, S1, ((2, 8, 128), (256, 128))),
        ((S2, S1, R), {}, P, ((2, 16, 64), (256, 64))),
        ((S2, S1, R), {"activation": "silu"}, R, ((2, 16, 128), (256, 128))),
        ((S1, S0, S0), {}, S2, ((2, 16, 128), (128, 128))),  # The smaller one is gathered.
    ):
        with launches() as seen:
            (out,), grads = compare(
                "gemm", mesh, tensors, {"a": a, "b": b, "bias": bias}, **options
            )
        assert out.placements == placed and ("gemm", *shapes) in seen
        assert grads["bias"].placements == (P if b == R else bias)


def check_a_bias_is_added_exactly_once(mesh):
    zeros, bias = spread(torch.zeros(8, 128).bfloat16(), mesh, S1), torch.randn(8).bfloat16()
    bias[0] = -torch.inf
    out = functional.gemm(zeros, zeros, spread(bias, mesh, R))
    assert torch.equal(out.full_tensor(), bias.expand(8, 8))


def check_norms_run_on_uneven_shards(mesh):
    rows, own = (2, 5, 128), (2, 3 - mesh.get_local_rank(), 128)
    for op, tensors in (
        ("rms_norm", normal(x=rows, weight=(128,))),
        ("add_rms_norm", normal(x=rows, residual=rows, weight=(128,))),
        ("layer_norm", normal(x=rows, weight=(128,), bias=(128,))),
    ):
        placements = {name: R if x.dim() == 1 else S1 for name, x in tensors.items()}
        with launches() as seen:
            outputs, grads = compare(op, mesh, tensors, placements)
        assert {call[:2] for call in seen} == {(op, own), (f"{op}_backward", own)}
        assert outputs[0].placements == S1 and grads["weight"].placements == P


def check_attention_runs_on_shards(mesh):
    lengths = {"kv_len": torch.tensor([16, 9], dtype=torch.int32)}
    for heads, kv_heads, placed, q, k in (
        (4, 2, S2, (2, 8, 2, 64), (2, 16, 1, 64)),
        (4, 2, S0, (1, 8, 4, 64), (1, 16, 2, 64)),
        (4, 1, S2, (2, 8, 2, 64), (2, 16, 1, 64)),  # The one key head serves both ranks.
        (6, 3, S2, (2, 8, 6, 64), (2, 16, 3, 64)),  # A split would cut a group in two.
    ):
        keys = (2, 16, kv_heads, 64)
        tensors = normal(q=(2, 8, heads, 64), k=keys, v=keys, sinks=(heads,)) | lengths
        placements = {"q": placed, "k": placed, "v": placed, "sinks": R}
        with launches() as seen:
            compare("attention", mesh, tensors, placements, causal=True, return_lse=True)
        assert seen == {("attention", q, k), ("attention_backward", q, q)}


def check_fitting_placements_need_no_collective(mesh):
    q, a = (spread(x, mesh, S2) for x in normal(q=(2, 8, 2, 64), a=(2, 16, 128)).values())
    b, bias = spread(torch.randn(256, 128).bfloat16(), mesh, S1), torch.ones(256).bfloat16()
    bias = spread(bias, mesh, R)
    with CommDebugMode() as collectives:
        functional.attention(q, q, q, causal=True), functional.gemm(a, b, bias)
        assert collectives.get_total_counts() == 0
        functional.gemm(a, b, activation="silu")
        assert collectives.get_total_counts() == 2


def check_autocast_and_inference_mode(mesh):
    a, b = torch.randn(16, 128), torch.randn(256, 128)
    with torch.inference_mode(), torch.autocast("cpu"):
        out = tileops.ops.GemmOp()(spread(a, mesh, S1), spread(b, mesh, S1))
        assert out.dtype == torch.bfloat16
    assert_near(out, a.double() @ b.double().T, "out")


def check_errors_name_the_cause(mesh):
    plain = torch.randn(4, 8).bfloat16()
    x = spread(plain, mesh, S0)
    with pytest.raises(tileops.UnsupportedError, match=r"reduce has no sharding rule.*to_local"):
        functional.reduce(x, "sum")
    with pytest.raises(tileops.UnsupportedError, match="write_cache_ has no sharding rule"):
        functional.write_cache_(x.view(4, 2, 4), plain[:1, :4], torch.tensor([0]))
    with pytest.raises(TypeError, match="b is a DTensor and a is not"):
        functional.gemm(plain, x)
    with pytest.raises(ValueError, match=r"must agree in K, got a \[4, 8\]"):
        functional.gemm(x, x, trans_b=False)
    with pytest.raises(ValueError, match="must be on one mesh"):
        functional.gemm(x, DTensor.from_local(plain, DeviceMesh("cpu", [[0, 1]])))
    alone = DTensor.from_local(plain, DeviceMesh("cpu", [0]))
    if mesh.get_local_rank() == 1:
        with pytest.raises(ValueError, match="this rank is not part of"):
            functional.rms_norm(alone)
