"""Cases and workloads for `log_softmax` and its backward."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tileops_core.cases import Case, Workload
from tileops_core.specs.rows.common_cases import both_passes
from tileops_core.specs.rows.softmax_cases import sizes, softmax_backward_cases, softmax_cases


def log_softmax_cases() -> Iterator[Case]:
    for case in softmax_cases():
        known = [
            part._replace(value=float(torch.tensor(part.value, dtype=torch.float64).log()))
            for part in case.known
        ]
        yield replace(case, known=known, constant_sum=False)


def log_softmax_backward_cases() -> Iterator[Case]:
    return softmax_backward_cases(Tensor.log_softmax)


def log_softmax_workloads() -> Iterator[Workload]:
    return both_passes("16384x4096", sizes(16384, 4096), _torch_log_softmax)


def _torch_log_softmax(x: Tensor, dim: int) -> Tensor:
    return x.log_softmax(dim)
