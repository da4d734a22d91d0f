"""The calls that the benchmark times. PyTorch has none of these ops, so the rival is the softmax
attention that they stand in for."""

from collections.abc import Iterator
from functools import partial

from torch.nn.attention import SDPBackend

from tileops_core.cases import Workload
from tileops_core.specs.attention.workloads import sdpa_on
from tileops_core.specs.subquadratic.inputs import recurrent, selected

_DENSE = {"cuDNN causal attention": partial(sdpa_on(SDPBackend.CUDNN_ATTENTION), causal=True)}


def linear_attention_workloads() -> Iterator[Workload]:
    prefill = partial(recurrent, heads=32, dim=128, state=False)
    yield Workload("4x8192 32 D128", prefill(4, 8192), floor=4.0, rivals=_DENSE)
    # Ten times the length should take ten times as long.
    yield Workload("4x2048 32 D128", prefill(4, 2048), rivals=_DENSE)
    yield Workload("4x20480 32 D128", prefill(4, 20480))
    yield Workload("1x8192 32 D128", prefill(1, 8192), rivals=_DENSE)
    yield Workload("backward 4x2048 32 D128", prefill(4, 2048), backward=True)
    yield Workload("decode 128 32 D128", recurrent(128, 1, 32, 128))


def gated_delta_rule_workloads() -> Iterator[Workload]:
    prefill = recurrent(4, 8192, 32, 128, delta=True, state=False)
    yield Workload("4x8192 32 D128", prefill, rivals=_DENSE)
    yield Workload("decode 128 32 D128", recurrent(128, 1, 32, 128, delta=True))


def block_sparse_workloads() -> Iterator[Workload]:
    prefill = selected(1, 32768, 32768, 16, 64, (64, 4), 128)
    yield Workload("1x32768 64/4 D128, 16 blocks of 64", prefill, rivals=_DENSE)
    decode = selected(128, 1, 8192, 16, 64, (64, 4), 128)
    yield Workload("decode 128x8192 64/4 D128, 16 blocks of 64", decode)
