"""The workloads of `tileops bench --shapes`: products at the shapes of real models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tileops_core.cases import Workload
from tileops_core.specs.int4.gemm_int4 import WEIGHT
from tileops_core.specs.int4.inputs import product
from tileops_core.specs.int4.packing import dequantize
from tileops_core.specs.matmul.gemm_cases import timed_product
from tileops_core.specs.matmul.gemm_fp8_cases import timed_blocks
from tileops_core.specs.model_shapes import MODELS, Shape, grid, random_shapes

_H100, _H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
_FP8_ROWS = (16, 128, 256, 1024, 4096)
# Microseconds at those rows on each card, from its source of mid-2026 and by our method.
_DEEPGEMM = {
    "out": ((46.8, 48.3, 57.5, 199.0, 654.0), (37.6, 45.6, 56.7, 196.7, 646.9)),
    "latents": ((13.7, 13.6, 15.5, 34.9, 97.7), (13.5, 13.4, 15.2, 34.4, 96.6)),
    "queries": ((21.4, 20.7, 24.0, 63.7, 240.4), (18.2, 17.1, 21.6, 62.6, 232.3)),
    "down": ((11.1, 12.3, 14.0, 33.9, 94.6), (9.6, 11.6, 13.8, 33.1, 92.8)),
}
_MARLIN_ON_H100 = {Shape(32, 28672, 8192): 62.0, Shape(16, 4096, 14336): 21.0}


class Grid(NamedTuple):
    op: str
    name: str
    """It starts the name of each of its workloads."""
    shapes: Sequence[Shape]
    workload: Callable[[str, Shape, float], Workload]
    """From a name, a shape and a floor."""
    average_floor: float | None
    worst_floor: float

    def workloads(self) -> Iterator[Workload]:
        for shape in self.shapes:
            yield self.workload(f"{self.name} {shape}", shape, self.worst_floor)


def _fp8(name: str, shape: Shape, floor: float) -> Workload:
    (times,) = (_DEEPGEMM[key] for key, pair in MODELS["DeepSeek-V3"].items() if pair == shape[1:])
    by_card = zip((_H100, _H200), times, strict=True)
    recorded = {card: row[_FP8_ROWS.index(shape.m)] / 1e6 for card, row in by_card}
    return timed_blocks(name, shape, floor, {"DeepGEMM": recorded})


def _int4(name: str, shape: Shape, floor: float) -> Workload:
    def dense(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        a = arguments["a"]
        weight: dict[str, Any] = {key: arguments.get(key) for key in WEIGHT}
        return {"a": a, "b": dequantize(**weight, dtype=a.dtype)}

    marlin = _MARLIN_ON_H100.get(shape)
    return Workload(
        name,
        product(*shape),
        {"dense cuBLAS": lambda a, b: a @ b.T},
        floor,
        recorded={"Marlin": {_H100: marlin / 1e6}} if marlin else {},
        for_peers=dense,
    )


_DENSE = grid(
    (1, 8, 32, 64, 96, 192, 256, 384, 640, 1100, 2048),
    *(("Llama-3-8B", name) for name in ("qkv", "out", "gate_up", "down")),
    ("Llama-3-70B on 8 cards", "qkv"),
    ("Llama-3.2-1B", "out"),
)
_FP8 = grid(_FP8_ROWS, *(("DeepSeek-V3", name) for name in _DEEPGEMM))
_INT4 = grid(
    (1, 16, 32, 64, 128), ("Llama-3-70B", "gate"), ("Llama-3-8B", "down"), ("Llama-3-8B", "out")
)
GRIDS = (
    Grid("gemm", "grid", _DENSE, timed_product, 0.98, 0.88),
    Grid("gemm", "random", random_shapes(100), timed_product, 0.98, 0.88),
    Grid("gemm_fp8", "grid", _FP8, _fp8, 0.95, 0.85),
    Grid("gemm_int4", "grid", _INT4, _int4, None, 0.95),
)
