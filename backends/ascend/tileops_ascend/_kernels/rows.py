"""The kernels that work row by row, on the vector cores."""

import math
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_ascend._kernels.operands import (
    ACTIVATIONS,
    FLOATS,
    LOWEST,
    AscendKernel,
    as_matrix,
    dense,
    dtype_name,
    in_rows,
    matrix,
)


def _tiling(dtype: torch.dtype, width: int) -> dict[str, Any]:
    """Tiles of 8192 values, five of which fill UB. A reduction needs at least 8 rows."""
    tile_width = 128 if width <= 256 else 1024
    return {"dtype": dtype_name(dtype), "tile_rows": 8192 // tile_width, "tile_width": tile_width}


class RMSNorm(AscendKernel):
    name = "vector_rms_norm"
    arguments = ("x", "weight", "eps", "weight_offset")
    dtypes = FLOATS

    def launcher(self, call: Call, config: Config) -> Launcher:
        meta = call.tensors["x"]
        width = meta.shape[-1]
        weight_dtype = dtype_name(call.tensors.get("weight", meta).dtype)
        library = self.target.load(
            "rms_norm", weight_dtype=weight_dtype, **_tiling(meta.dtype, width)
        )

        def launch(x: Tensor, weight: Tensor | None, out: Tensor) -> None:
            self.target.launch(
                library,
                call.device,
                **as_matrix("x", x, width),
                **as_matrix("out", out, width),
                weight=dense(weight),
                weighted=weight is not None,
                count=x.numel() // width,
                width=width,
                inverse_width=1 / width,
                eps=call.options["eps"],
                weight_offset=call.options["weight_offset"],
            )

        return launch


class Softmax(AscendKernel):
    name = "vector_softmax"
    arguments = ("x", "dim")
    dtypes = FLOATS

    def launcher(self, call: Call, config: Config) -> Launcher:
        meta, dim = call.tensors["x"], call.options["dim"]
        width = (meta.shape or (1,))[dim]
        library = self.target.load("softmax", **_tiling(meta.dtype, width))

        def launch(x: Tensor, out: Tensor) -> None:
            # Along any dimension but the last, the tensors are transposed on the way.
            x, out = x.movedim(dim, -1), out.movedim(dim, -1)
            result = out if out.is_contiguous() else out.new_empty(out.shape)
            self.target.launch(
                library,
                call.device,
                **as_matrix("x", x, width),
                **as_matrix("out", result, width),
                count=x.numel() // width,
                width=width,
                lowest=LOWEST,
            )
            if result is not out:
                out.copy_(result)

        return launch


class GatedActivation(AscendKernel):
    name = "vector_gated_activation"
    arguments = ("gate", "up", "activation")
    dtypes = FLOATS

    def launcher(self, call: Call, config: Config) -> Launcher:
        meta = call.tensors["gate"]
        width = (meta.shape or (1,))[-1]
        library = self.target.load("gated_activation", **_tiling(meta.dtype, width))

        def launch(gate: Tensor, up: Tensor, out: Tensor) -> None:
            self.target.launch(
                library,
                call.device,
                **as_matrix("gate", gate, width),
                **as_matrix("up", up, width),
                **as_matrix("out", out, width),
                count=gate.numel() // width,
                width=width,
                activation=ACTIVATIONS.index(call.options["activation"]),
            )

        return launch


class Rope(AscendKernel):
    name = "vector_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")
    dtypes = FLOATS

    def launcher(self, call: Call, config: Config) -> Launcher:
        meta, table = call.tensors["x"], call.tensors["cos"]
        library = self.target.load(
            "rope",
            dtype=dtype_name(meta.dtype),
            table_dtype=dtype_name(table.dtype),
            interleaved=call.options["interleaved"],
        )
        (*tokens, heads, dim), pairs = meta.shape, table.shape[-1]
        batch, length = math.prod(tokens[:-1]), math.prod(tokens[-1:])

        def by_token(angles: Tensor) -> Tensor:
            angles = angles.detach() if angles.stride(-1) == 1 else angles.detach().contiguous()
            return angles.expand(*tokens, pairs).reshape(batch, length, pairs)

        def launch(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
            x = in_rows(x.detach().reshape(batch, length, heads, dim))
            tensors = {"x": x, "cos": by_token(cos), "sin": by_token(sin)}
            self.target.launch(
                library,
                call.device,
                **(tensors | matrix("x", x) | matrix("out", out)),
                **{f"{name}_batch": tensor.stride(0) for name, tensor in tensors.items()},
                **{f"{name}_token": tensor.stride(1) for name, tensor in tensors.items()},
                batch=batch,
                length=length,
                heads=heads,
                dim=dim,
                pairs=pairs,
                direction=-1.0 if call.options["inverse"] else 1.0,
            )

        return launch
