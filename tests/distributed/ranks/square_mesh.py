"""Four ranks as a mesh of 2×2."""

from common import (
    Training,
    assert_near,
    chunk,
    compare,
    launches,
    normal,
    parallelize,
    spread,
    sweep,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

from tileops import functional

square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def check_every_placement_is_right(_):
    sweep(square, mixes=6)


def check_heads_split_only_as_far_as_they_divide(_):
    tensors = normal(q=(2, 8, 4, 64), k=(2, 16, 2, 64), v=(2, 16, 2, 64))
    for first, batch in ((Shard(0), 1), (Shard(2), 2)):
        with launches() as seen:
            compare("attention", square, tensors, dict.fromkeys("qkv", (first, Shard(2))))
        assert ("attention", (batch, 8, 2, 64), (batch, 16, 1, 64)) in seen


def check_fully_shard_over_sequence_parallel(_):
    training, data, tensor = Training(), square["data"], square["tensor"]
    block = fully_shard(parallelize(training.block, tensor, sequence=True), mesh=data)

    # At rest, FSDP interleaves its shards with the others, which must not pass for plain shards.
    x, name = training.x[0], "mlp.up_proj.weight"
    out = functional.gemm(spread(x, square, [Replicate()] * 2), block.get_parameter(name))
    assert_near(out, x.double() @ training.exact[name].T, "out")

    seen = training.step(lambda x: chunk(tensor, 1)(chunk(data, 0)(x)), replicas=2)
    assert {("gemm", (2, 16, 128), (192, 128)), ("rms_norm", (2, 8, 128), (128,))} <= seen
