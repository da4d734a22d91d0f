"""Timed calls of `gemm_int4`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Workload
from tileops_core.specs.int4.inputs import product
from tileops_core.specs.int4.packing import unpack_codes


def _for_pytorch(arguments: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's weight is `(code - 8) * scale + offset`, with the even column's nibble high."""
    a, words = arguments["a"], arguments["scales"]
    values = unpack_codes(arguments["codes"], arguments["n"], arguments["k"])
    pairs = (values[:, ::2] << 4 | values[:, 1::2]).contiguous()
    scale = (words & -16).view(torch.float32)
    return {
        "a": a,
        "packed": torch._convert_weight_to_int4pack(pairs, 8),
        "group_size": arguments["group_size"],
        "groups": torch.stack([scale, (8 - (words & 15)) * scale], -1).to(a.dtype),
    }


def _pytorch(a: Tensor, packed: Tensor, group_size: int, groups: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(a, packed, group_size, groups)


def gemm_int4_workloads() -> Iterator[Workload]:
    peers = {"_weight_int4pack_mm": _pytorch}
    for m, n, k, floor in (
        (1, 28672, 8192, 1.15),
        (16, 28672, 8192, 4.0),
        (1, 4096, 4096, None),
        (2048, 4096, 4096, None),
    ):
        yield Workload(f"{m}x{n}x{k}", product(m, n, k), peers, floor, for_peers=_for_pytorch)
