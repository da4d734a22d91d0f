"""`parallelize_module` and `fully_shard` on the layers, on two ranks."""

import pytest
import torch
from common import Block, Training, assert_near, chunk, launches, parallelize, spread
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tileops.layers import PagedKVCache

HALVED = {
    ("gemm", (4, 16, 128), (192, 128)),
    ("gemm", (4, 16, 192), (128, 192)),
    ("gated_activation", (4, 16, 192), (4, 16, 192)),
    ("attention_backward", (4, 16, 2, 64), (4, 16, 2, 64)),
}


def check_tensor_parallel(mesh):
    for kv_heads, local in ((2, True), (2, False), (4, True)):
        training = Training(kv_heads=kv_heads)
        parallelize(training.block, mesh, local=local)
        attention = ("attention", (4, 16, 2, 64), (4, 16, kv_heads // 2, 64))
        rotation = ("rope_qk", *attention[1:]) if local else ("rope", attention[1], (16, 32))
        assert training.step() >= {attention, rotation, *HALVED}


def check_sequence_parallel(mesh):
    norms = {(op, (4, 8, 128), (128,)) for op in ("rms_norm", "layer_norm")}
    for local, own in ((True, chunk(mesh, 1)), (False, lambda x: spread(x, mesh, [Shard(1)]))):
        training = Training()
        parallelize(training.block, mesh, sequence=True, local=local)
        assert training.step(own) >= norms | HALVED


def check_fully_shard(mesh):
    training, policy = Training(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    block = training.block.float()
    for module in (*block.children(), block):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    for _ in range(2):  # The second step finds its weights freed, and gathered again.
        block.zero_grad()
        assert ("gemm", (2, 16, 128), (384, 128)) in training.step(chunk(mesh, 0), replicas=2)


@torch.no_grad()
def check_each_rank_caches_its_own_heads(mesh):
    with torch.enable_grad():
        training = Training()
    block = parallelize(training.block, mesh)
    cache = PagedKVCache(4, 16, 1, 64, dtype=torch.bfloat16)
    sequences = [cache.allocate() for _ in training.x]
    with launches() as seen:
        outs = [
            block(x, cache.append(dict.fromkeys(sequences, x.shape[1])))
            for x in training.x.split([15, 1], dim=1)
        ]
    assert_near(outs[0], training.out[:, :15], "prefill")
    assert_near(outs[1], training.out[:, 15:], "decode")
    assert ("attention", (4, 1, 2, 64), (4, 16, 1, 64)) in seen


def check_heads_that_do_not_divide(mesh):
    x = torch.randn(4, 16, 128).bfloat16()
    for block in (
        parallelize(Block(6, 3), mesh),
        parallelize_module(Block(), mesh, {"attention.q_proj": ColwiseParallel()}),
    ):
        with pytest.raises(ValueError, match="ranks that divides num_kv_heads"):
            block(x)
    with pytest.raises(RuntimeError, match=r"unevenly sharded|split the sharded"):  # PyTorch's.
        parallelize(Block(6, 3), mesh, local=False)(x)

    training = Training(heads=6, kv_heads=3)
    plan = {
        "[qkv]_proj": ColwiseParallel(output_layouts=Replicate()),
        "o_proj": RowwiseParallel(input_layouts=Replicate()),
    }
    parallelize_module(training.block.attention, mesh, plan)
    assert ("gemm", (4, 16, 128), (96, 128)) in training.step()
