"""A mesh of one device, in this process: the only mesh on which the rules have met a GPU."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, SequenceParallel, parallelize_module

import tileops
from tileops.functional import attention
from tileops.layers import Linear, RMSNorm
from tileops_core.plan import record_calls


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def mesh(request, tmp_path, monkeypatch):
    group, backend = ("nccl", "cuda") if request.param == "cuda" else ("gloo", "interpreter")
    monkeypatch.setenv(f"{group.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(group, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    torch.manual_seed(0)
    with tileops.use_backend(backend):
        yield init_device_mesh(request.param, (1, 1), mesh_dim_names=("data", "tensor"))
    dist.destroy_process_group()


def assert_near(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x - y).norm() < 0.01 * y.norm()


def test_layers_under_both_kinds_of_parallelism(mesh):
    stock = nn.Sequential(nn.RMSNorm(128, 1e-6), nn.Linear(128, 128))
    ours = nn.Sequential(RMSNorm(128, 1e-6), Linear(128, 128))
    ours.load_state_dict(stock.state_dict())
    ours.to(mesh.device_type, torch.bfloat16)
    plan = {"0": SequenceParallel(), "1": RowwiseParallel(input_layouts=Shard(1))}
    fully_shard(parallelize_module(ours, mesh["tensor"], plan), mesh=mesh["data"])
    x, grad = torch.randn(2, 2, 64, 128).bfloat16()
    with record_calls() as served:
        out = ours(x.to(mesh.device_type))
        out.backward(grad.to(out))
    expected = stock(x.float())
    expected.backward(grad.float())
    assert_near(
        [out.cpu(), *(weight.grad.full_tensor().cpu() for weight in ours.parameters())],
        [expected, *(weight.grad for weight in stock.parameters())],
    )
    assert {call.op for call in served} == {"gemm", "rms_norm", "rms_norm_backward"}


def test_attention_on_dtensors(mesh):
    *qkv, grad = torch.randn(4, 2, 64, 2, 128).to(mesh.device_type, torch.bfloat16)
    sharded = [distribute_tensor(x, mesh, [Shard(0), Shard(2)]).requires_grad_() for x in qkv]
    with record_calls() as served:
        out = attention(*sharded, causal=True)
        out.full_tensor().backward(grad)
    exact = [x.double().requires_grad_() for x in qkv]
    by_head = (x.transpose(1, 2) for x in exact)
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)
    expected.backward(grad.double())
    assert out.placements == (Shard(0), Shard(2))
    assert_near(
        [x.full_tensor() for x in (out, *(x.grad for x in sharded))],
        [expected, *(x.grad for x in exact)],
    )
    assert {call.op for call in served} == {"attention", "attention_backward"}
