"""One matrix of every expert, in any of the formats that `moe` takes. Its dtype tells which.

floats   `[E, N, K]`
FP8      `[E, N, K]`, with a float32 scale for each block of 128 x 128
uint8    MXFP4, as in `mxfp4.py`
int32    INT4: each expert's `codes` and `scales` of `int4/packing.py`, stacked, with no order
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.checks import FP8, check_dtype, check_shape
from tileops_core.spec import Run
from tileops_core.specs.experts import mxfp4
from tileops_core.specs.int4 import packing
from tileops_core.specs.matmul.quantize_fp8 import QuantizeFP8

MXFP4, INT4 = FOUR_BITS = torch.uint8, torch.int32
_BLOCK = 128


class Stack(NamedTuple):
    name: str
    matrices: Tensor
    scales: Tensor | None
    bias: Tensor | None
    n: int
    k: int
    group_size: int
    """Of INT4."""

    def check(self, experts: int, meaning: str, dtype: torch.dtype) -> None:
        name, matrices, scales, bias, n, k, group_size = self
        scale = f"w_scales[{int(name == 'down')}]"
        if (scales is None) != (matrices.dtype == dtype):
            raise ValueError(
                f"w_scales goes with experts of dtype {FP8}, got "
                f"{'no' if scales is None else 'a'} scale for w_{name} of dtype {matrices.dtype}"
            )
        if matrices.dtype not in FOUR_BITS:
            check_shape(f"w_{name}", matrices, (experts, n, k), meaning)
        if scales is None:
            pass
        elif matrices.dtype == MXFP4:
            _check_multiple("MXFP4", k, mxfp4.GROUP)
            check_shape(f"w_{name}", matrices, (experts, n, k // 2), f"{meaning}, two to a byte")
            mxfp4.check_scales(scale, scales, matrices)
        elif matrices.dtype == INT4:
            _check_multiple("INT4", k, packing.TILE_ROWS)
            packing.check_group_size(group_size, k)
            codes_shape, scales_shape = packing.packed_shapes(n, k, group_size)
            check_shape(f"w_{name}", matrices, (experts, *codes_shape), f"{meaning}, packed")
            check_dtype(scale, scales, [INT4])
            check_shape(scale, scales, (experts, *scales_shape), "one for each group and row")
        else:
            blocks = ((size + _BLOCK - 1) // _BLOCK for size in (n, k))
            check_dtype(scale, scales, [torch.float32])
            meaning = f"one for each {_BLOCK} x {_BLOCK} block of w_{name}"
            check_shape(scale, scales, (experts, *blocks), meaning)
        if bias is not None:
            check_dtype(f"{name}_bias", bias, [dtype])
            check_shape(f"{name}_bias", bias, (experts, n), f"one for each row of w_{name}")

    def some(self, experts: slice) -> "Stack":
        held = (None if x is None else x[experts] for x in self[1:4])
        return self._replace(**dict(zip(self._fields[1:4], held, strict=True)))  # type: ignore

    def dense(self, run: Run, dtype: torch.dtype) -> Tensor:
        """`[E, N, K]`, by a backend's kernels. Not for FP8."""
        codes, scales = self.matrices, self.scales
        if scales is None:
            return codes
        if codes.dtype == MXFP4:
            return run("dequantize_mxfp4", codes=codes, scales=scales, dtype=dtype)[0]
        # Together the experts' rows are one taller matrix.
        tall = {"codes": codes.flatten(0, 1), "scales": scales.transpose(0, 1).flatten(1)}
        sizes = {"n": codes.shape[0] * self.n, "k": self.k, "group_size": self.group_size}
        (rows,) = run("dequantize_int4", **tall, **sizes, dtype=dtype)
        return rows.view(codes.shape[0], self.n, self.k)

    def product(self, a: Tensor, expert: int, matrix: Tensor, pow2_scale: bool) -> Tensor:
        """In plain PyTorch. `matrix` is that expert's."""
        if self.scales is None:
            out = a @ matrix.T
        elif matrix.dtype == MXFP4:
            out = a @ mxfp4.dequantize(matrix, self.scales[expert], a.dtype).T
        elif matrix.dtype == INT4:
            sizes = self.n, self.k, self.group_size
            out = a @ packing.dequantize(matrix, self.scales[expert], None, *sizes, a.dtype).T
        else:
            out = _fp8_product(a, matrix, self.scales[expert], pow2_scale)
        return out if self.bias is None else out + self.bias[expert]


def stacks_of(given: Mapping[str, Any]) -> tuple[Stack, Stack]:
    """From `moe`'s arguments."""
    hidden, halves = given["x"].shape[1], 2 if given["gated"] else 1
    inner = inner_size(given["w_gate_up"], given["w_down"], halves)
    group_sizes = given["group_sizes"] or (0, 0)

    def stack(name: str, *sizes: int) -> Stack:
        return Stack(
            name, given[f"w_{name}"], given[f"{name}_scale"], given[f"{name}_bias"], *sizes
        )

    first = stack("gate_up", halves * inner, hidden, group_sizes[0])
    return first, stack("down", hidden, inner, group_sizes[1])


def inner_size(w_gate_up: Tensor, w_down: Tensor, halves: int) -> int:
    if w_down.dtype == INT4:  # Its columns are padded, and its rows are not.
        return w_gate_up.shape[1] * packing.TILE_ROWS // halves
    return w_down.shape[2] * (2 if w_down.dtype == MXFP4 else 1)


def _check_multiple(kind: str, size: int, step: int) -> None:
    if size % step:
        raise ValueError(f"H and I must be multiples of {step} for {kind} experts, got {size}")


def _fp8_product(a: Tensor, matrix: Tensor, scales: Tensor, pow2_scale: bool) -> Tensor:
    (rows, width), wide = matrix.shape, torch.promote_types(a.dtype, torch.float32)
    codes, steps = QuantizeFP8().reference(a.float(), (1, _BLOCK), pow2_scale=pow2_scale)
    rounded = codes.to(wide) * steps.repeat_interleave(_BLOCK, 1)[:, :width]
    scale = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return (rounded @ (matrix.to(wide) * scale[:rows, :width]).T).to(a.dtype)
