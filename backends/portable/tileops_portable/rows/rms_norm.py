"""RMSNorm. Memory is the bound, so a row waits in registers between its one read and write."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops.backend import Call, Config, Launcher
from tileops_portable.language import assume_aligned, optional, strided, window
from tileops_portable.operands import adapted, reader
from tileops_portable.rows.tiling import RowKernel, RowTile, alloc_rows, as_rows, is_aligned
from tileops_portable.target import ceil_div, dtype_name, optional_dtype


def rms_norm(dtype: str, weight_dtype: str | None, width: int, tile: RowTile) -> Any:
    count = T.dynamic("count")
    X, Out = strided("x", (count, width), dtype), strided("out", (count, width), dtype)
    Weight = optional(width, weight_dtype)
    weighted, factor_dtype = weight_dtype is not None, weight_dtype or dtype
    rows, chunk = tile.shape
    chunks = ceil_div(width, chunk)

    @T.prim_func
    def program(x: X, weight: Weight, out: Out, eps: T.float32, offset: T.float32) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=tile.threads) as block:
            # Caps the registers: with fewer rows in flight, the loads leave gaps.
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if is_aligned(width, dtype):
                assume_aligned(x, out)
            values = alloc_rows(tile, dtype)
            squares = alloc_rows(tile, "float32")
            factors = alloc_rows(tile, factor_dtype)
            total = T.alloc_fragment((rows,), "float32")

            T.clear(squares)
            for c in T.serial(chunks):
                T.copy(window(x, 0, block * rows, c * chunk, tile.shape), values)
                for i, j in T.Parallel(rows, chunk):
                    value = T.cast(values[i, j], "float32")
                    squares[i, j] += value * value
            T.reduce_sum(squares, total, dim=1)
            for i in T.Parallel(rows):
                total[i] = T.rsqrt(total[i] / width + eps)

            for c in T.serial(chunks):
                if chunks > 1:
                    T.copy(window(x, 0, block * rows, c * chunk, tile.shape), values)
                if weighted:
                    for i, j in T.Parallel(rows, chunk):
                        factors[i, j] = weight[c * chunk + j]
                for i, j in T.Parallel(rows, chunk):
                    factor = T.cast(factors[i, j], "float32") + offset if weighted else 1.0
                    values[i, j] = T.cast(values[i, j], "float32") * total[i] * factor
                T.copy(values, window(out, 0, block * rows, c * chunk, tile.shape))

    return program


class RMSNorm(RowKernel):
    name = "row_rms_norm"
    arguments = ("x", "weight", "eps", "weight_offset")

    def configs(self, call: Call) -> Sequence[Config]:
        tiles = (RowTile.fitting(call.tensors["x"], loads, 1024) for loads in (4, 2))
        return [tile._asdict() for tile in dict.fromkeys(tiles)]

    def launcher(self, call: Call, config: Config) -> Launcher:
        x = call.tensors["x"]
        program = self.target_of(call.device).load(
            rms_norm,
            dtype=dtype_name(x.dtype),
            weight_dtype=optional_dtype(call, "weight"),
            width=x.shape[-1],
            tile=RowTile(**config),
        )
        adapters = (as_rows(x), reader(call.tensors.get("weight")), as_rows(call.outputs["out"]))
        eps, offset = call.options["eps"], call.options["weight_offset"]
        return adapted(program, adapters, float(eps), float(offset))
