"""`gemm`: choose the tile, and show each operand as batches of rows."""

import math
from typing import Any

from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_ascend._kernels.operands import (
    ACTIVATIONS,
    FLOATS,
    L1_PITCH,
    AscendKernel,
    dense,
    dtype_name,
    in_rows,
    matrix,
)

_FEW_ROWS = 32


def _lies_transposed(meta: TensorMeta) -> bool:
    """Such an operand is read in place, with its flag turned over."""
    return meta.stride[-2] == 1 and meta.stride[-1] >= meta.shape[-2] > 1


class Gemm(AscendKernel):
    name = "cube_gemm"
    arguments = ("a", "b", "bias", "trans_a", "trans_b", "activation", "out_dtype")

    def decline(self, call: Call) -> str | None:
        for name in "ab":
            meta = call.tensors[name]
            if meta.shape[-2 if _lies_transposed(meta) else -1] > L1_PITCH:
                return f"the rows of {name} are longer than a load into L1 can step, {L1_PITCH}"
        if call.outputs["out"].dtype not in FLOATS:
            return "the 910B has no float64"
        return super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        flipped = {name: _lies_transposed(call.tensors[name]) for name in "ab"}
        trans_a, trans_b = (call.options[f"trans_{name}"] != flipped[name] for name in "ab")
        result, activation = call.outputs["out"], call.options["activation"]
        *outer, m, n = result.shape
        batches = math.prod(outer)
        if len(call.tensors["b"].shape) == 2 and not trans_a:  # Then the batches are more rows.
            batches, m = 1, batches * m
        # Narrow tiles give few rows more cores to read `b` with.
        tile_m, tile_n = (_FEW_ROWS, 128) if m <= _FEW_ROWS else (128, 256)
        epilogue = "bias" in call.tensors or activation is not None
        library = self.target.load(
            "gemm",
            dtype=dtype_name(call.tensors["a"].dtype),
            out_dtype=dtype_name(result.dtype),
            trans_a=trans_a,
            trans_b=trans_b,
            tile_m=tile_m,
            tile_n=tile_n,
            epilogue=epilogue,
        )

        def operand(name: str, tensor: Tensor) -> dict[str, Any]:
            tensor = tensor.detach().mT if flipped[name] else tensor.detach()
            count = 1 if tensor.dim() == 2 else batches
            tensor = in_rows(tensor.reshape(count, -1, tensor.shape[-1]), longest=L1_PITCH)
            return {**matrix(name, tensor), f"{name}_batch": tensor.stride(0) if count > 1 else 0}

        def launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
            values = operand("a", a) | operand("b", b)
            if epilogue:
                values |= {"bias": dense(bias), "biased": bias is not None}
                values["activation"] = ACTIVATIONS.index(activation)
            k = values["a"].shape[1 if trans_a else 2]
            self.target.launch(
                library, call.device, **values, out=out, out_pitch=n, batches=batches, m=m, n=n, k=k
            )

        return launch
