"""Sharded layers and functions under `torch.compile`."""

import torch
from common import Training, chunk, compare, launches, normal, parallelize
from torch.distributed.tensor import Replicate, Shard

from tileops import functional


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def check_sizes_may_change(mesh):
    # First in its process, it also shows that the rules can load while Dynamo traces.
    run = compiled(functional.attention, dynamic=True)
    # Each rank gets one key head, which turns the heads' symbolic counts into constants.
    for length, keys in ((8, Shard(2)), (11, Shard(2)), (16, Replicate())):
        tensors = normal(q=(3, length, 4, 64), k=(3, 24, 2, 64), v=(3, 24, 2, 64))
        placements = {"q": [Shard(2)], "k": [keys], "v": [keys]}
        with launches() as seen:
            compare("attention", mesh, tensors, placements, run=run, window=(3, 2), scale=0.2)
        assert ("attention", (3, length, 2, 64), (3, 24, 1, 64)) in seen


def check_shards_may_be_uneven(mesh):
    run, own = compiled(functional.rms_norm, dynamic=True), (2, 3 - mesh.get_local_rank(), 128)
    tensors, placements = normal(x=(2, 5, 128), weight=(128,)), {"x": [Shard(1)]}
    with launches() as seen:
        compare("rms_norm", mesh, tensors, placements | {"weight": [Replicate()]}, run=run)
    assert ("rms_norm_backward", own, own) in seen


def check_a_block_is_one_graph(mesh):
    training = Training()
    block = parallelize(training.block, mesh, sequence=True)
    seen = training.step(chunk(mesh, 1), compiled(block))
    assert ("attention", (4, 16, 2, 64), (4, 16, 1, 64)) in seen
