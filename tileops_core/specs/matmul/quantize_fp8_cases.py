"""Cases and workloads for `quantize_fp8`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.matmul.quantize_fp8 import QuantizeFP8

_BLOCKS = {"tokens": (1, 128), "weights": (128, 128), "rows": (1, 4096)}


def _sizes(*shape: int, block: tuple[int, int] = (1, 128), pow2_scale: bool = False) -> Arguments:
    return lambda make: {"x": make.randn(*shape), "block": block, "pow2_scale": pow2_scale}


def _uneven(x: Tensor) -> Tensor:
    """Blocks from far below the least scale to near float16's limit."""
    return x * torch.logspace(-12, 4, x.shape[-1], device=x.device).to(x.dtype)


def _spoiled(x: Tensor) -> Tensor:
    x[2, 130] = torch.nan
    return x


def _every_quotient(make: Inputs) -> dict[str, Any]:
    """Each bfloat16 mantissa under each other one as the peak. Many fall between two codes."""
    mantissas = torch.arange(128, 256, device=make.device)
    x = (mantissas / 2).repeat(128, 1)
    return {"x": torch.cat([mantissas[:, None], x, -x / 4096], 1).to(make.dtype), "block": (1, 257)}


def _transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def _each_block(name: str, block: tuple[int, int]) -> Iterator[Case]:
    def sizes(*shape: int, pow2_scale: bool = False) -> Arguments:
        return _sizes(*shape, block=block, pow2_scale=pow2_scale)

    small, pow2 = sizes(131, 264), sizes(131, 264, pow2_scale=True)
    dtypes = (*HALVES, torch.float32) if name == "tokens" else HALVES[:1]
    yield Case("basic", name, small, Check.VALUES | Check.REPEATABILITY, dtypes)
    yield Case("basic", f"{name}_configs", small, Check.CONFIGS)
    yield Case("basic", f"{name}_pow2", pow2)
    yield Case("basic", f"{name}_batched", sizes(2, 2, 130, 136))
    yield Case("ragged", f"{name}_129x141", sizes(129, 141))
    yield Case("ragged", f"{name}_one_element", sizes(1, 1))
    yield Case("ragged", f"{name}_3x7857x7176", sizes(3, 7857, 7176), hardware=True)
    yield Case("extreme", f"{name}_uneven", viewed(sizes(5, 1032), _uneven, "x"))
    zeros = [Known("codes", 0.0), Known("scales", 1e-4 / 448)]
    yield Case("extreme", f"{name}_zeros", viewed(small, torch.zeros_like, "x"), known=zeros)
    yield Case("poison", f"{name}_nan", viewed(pow2, _spoiled, "x"), gives_nan=True)
    yield Case("poison", f"{name}_around", viewed(sizes(2, 5, 136), amid_poison, "x"))
    yield Case("huge", name, sizes(257, 2048, 4096), batched=("x",))
    yield Case("basic", f"{name}_replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [sizes(rows, 256) for rows in (2, 17, 64, 129, 300)]
    yield Case("basic", f"{name}_sweep", sizes(1, 256), Check.COMPILE_STORM, then=sweep)


def quantize_fp8_cases() -> Iterator[Case]:
    for name, block in _BLOCKS.items():
        yield from _each_block(name, block)
    for rows, columns in ((1, 32), (3, 50), (128, 1), (1, 20000), (1000, 1000)):
        shape = (2, 20008) if columns == 20000 else (131, 24) if columns == 1 else (20, 136)
        yield Case("ragged", f"blocks_of_{rows}x{columns}", _sizes(*shape, block=(rows, columns)))

    # 224 / 448 is a power of two already, and 3 / 448 lies between 1 / 256 and 1 / 128.
    for value, code, scale in ((-224, -448, 0.5), (3, 384, 1 / 128)):
        constant = viewed(_sizes(3, 136, pow2_scale=True), _filling(value), "x")
        known = [Known("codes", code), Known("scales", scale)]
        yield Case("basic", f"pow2_of_{abs(value)}", constant, known=known)
    yield Case("extreme", "largest", viewed(_sizes(3, 136), _filling(3e38), "x"))
    infinite = viewed(_sizes(3, 264), lambda x: _spoiled(x).nan_to_num(torch.inf), "x")
    yield Case("extreme", "infinite", infinite, gives_nan=True)
    yield Case("extreme", "ties", _every_quotient)
    yield Case("empty", "no_rows", _sizes(0, 256, block=(128, 128)))
    yield Case("empty", "no_columns", _sizes(3, 0))
    for view in (misaligned, every_other, _transposed):
        yield Case("views", view.__name__.strip("_"), viewed(_sizes(2, 5, 136), view, "x"))
    yield Case("basic", "sizes", _sizes(3, 264), Check.TRACING, then=[_sizes(196, 264)])


def _filling(value: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x.fill_(value)


def quantize_fp8_workloads() -> Iterator[Workload]:
    def codes(arguments: dict[str, Any], output: Tensor | tuple[Tensor, ...]) -> Tensor:
        return (output if isinstance(output, Tensor) else output[0]).float()

    peers = {"PyTorch": QuantizeFP8().reference}
    for rows, columns in ((1, 128), (128, 128), (1, 7168)):
        sizes = _sizes(16384, 7168, block=(rows, columns))
        yield Workload(f"blocks of {rows}x{columns}, 16384x7168", sizes, peers, compared=codes)
    yield Workload("host", _sizes(16, 256), peers, host=True, compared=codes)
