"""A mixture's experts as a chain of launches, none of which waits for the host.

The pairs are sorted by expert and given their tokens' rows, the two grouped products follow, and
each token adds up its pairs. Scratch is a row of `H` and one of `I` for each pair.
"""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.experts.combine import combiner
from tileops_portable.experts.dispatch import dispatch_config, dispatcher
from tileops_portable.experts.pairs import PairKernel
from tileops_portable.fp8.quantize import QuantizeFP8
from tileops_portable.gemm.fp8_kernel import fp8_refusal
from tileops_portable.gemm.grouped_kernel import GroupedGemm
from tileops_portable.target import ceil_div

_FP8 = torch.float8_e4m3fn
_BLOCK = 128


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> TensorMeta:
    return TensorMeta((rows, columns), (columns, 1), dtype)


def _scales_of(matrix: TensorMeta) -> TensorMeta:
    return _matrix(matrix.shape[0], ceil_div(matrix.shape[1], _BLOCK), torch.float32)


def _allocator(device: torch.device, *metas: TensorMeta) -> Callable[[], list[Tensor]]:
    return lambda: [
        torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)
        for meta in metas
    ]


class Moe(PairKernel):
    name = "tiled_moe"
    arguments = (
        *("x", "w_gate_up", "w_down", "ids", "weights"),
        *("gate_up_scale", "down_scale", "activation"),
    )
    asserts_bounds = True
    pairs = "ids"
    grouped: ClassVar[type[GroupedGemm]] = GroupedGemm

    def decline(self, call: Call) -> str | None:
        refusal = fp8_refusal(self.target_of(call.device)) if "down_scale" in call.tensors else None
        return super().decline(call) or refusal

    def configs(self, call: Call) -> Sequence[Config]:
        return [dispatch_config(call.tensors["ids"])]

    def launcher(self, call: Call, config: Config) -> Launcher:
        x, w_gate_up, w_down, ids, weights, *_ = call.tensors.values()
        target, device, pairs = self.target_of(call.device), call.device, math.prod(ids.shape)
        experts, hidden, inner = w_down.shape

        def product(b: TensorMeta, scale: str, gate: str | None) -> Launcher:
            a, b_scale = _matrix(pairs, b.shape[2], b.dtype), call.tensors.get(scale)
            grouped = self.grouped(self.target_of)
            return grouped.products(device, a, b, torch.int32, gate, b_scale, out_dtype=x.dtype)

        gate_up = product(w_gate_up, "gate_up_scale", call.options["activation"])
        down = product(w_down, "down_scale", None)
        rows, middle = _matrix(pairs, hidden, x.dtype), _matrix(pairs, inner, x.dtype)
        combine = combiner(target, rows, weights, ids.shape[1], config)
        indices = (TensorMeta((size,), (1,), torch.int32) for size in (pairs, experts))
        allocate = _allocator(device, rows, middle, *indices)
        if w_down.dtype == _FP8:
            steps = self._fp8_steps(call, config, gate_up, down)
        else:
            steps = _half_steps(dispatcher(target, x, ids, config), gate_up, down)

        def launch(*tensors: Tensor) -> None:
            x, w_gate_up, w_down, ids, weights, gate_up_scale, down_scale, out = tensors
            rows, _, places, offsets = scratch = allocate()
            steps(x, w_gate_up, w_down, ids, gate_up_scale, down_scale, *scratch)
            combine(rows, places, offsets, weights, out)

        return launch

    def _fp8_steps(self, call: Call, config: Config, gate_up: Launcher, down: Launcher) -> Launcher:
        """`x` is quantised before it is copied, which is `k` times less work."""
        x, ids = call.tensors["x"], call.tensors["ids"]
        pairs, (_, hidden, inner) = math.prod(ids.shape), call.tensors["w_down"].shape
        quantize_x = self._quantizer(call.device, x)
        quantize_middle = self._quantizer(call.device, _matrix(pairs, inner, x.dtype))
        as_bytes = _matrix(x.shape[0], hidden, torch.uint8)
        dispatch = dispatcher(self.target_of(call.device), as_bytes, ids, config)
        copies = _matrix(pairs, hidden, torch.uint8)
        allocate = _allocator(call.device, copies, _scales_of(copies))

        def steps(*tensors: Tensor) -> None:
            x, w_gate_up, w_down, ids, gate_up_scale, down_scale, *scratch = tensors
            (rows, middle, places, offsets), (copies, copy_scales) = scratch, allocate()
            codes, scales = quantize_x(x)
            dispatch(codes.view(torch.uint8), ids, copies, places, offsets, scales, copy_scales)
            gate_up(copies.view(_FP8), w_gate_up, offsets, middle, copy_scales, gate_up_scale)
            codes, scales = quantize_middle(middle)
            down(codes, w_down, offsets, rows, scales, down_scale)

        return steps

    def _quantizer(self, device: torch.device, x: TensorMeta) -> Callable[[Tensor], list[Tensor]]:
        outputs = {"codes": _matrix(x.shape[0], x.shape[1], _FP8), "scales": _scales_of(x)}
        options = {"block": (1, _BLOCK), "pow2_scale": False}
        call = Call(
            op="quantize_fp8", device=device, tensors={"x": x}, options=options, outputs=outputs
        )
        kernel = QuantizeFP8(self.target_of)
        launch = kernel.launcher(call, kernel.configs(call)[0])
        allocate = _allocator(device, *outputs.values())

        def quantize(values: Tensor) -> list[Tensor]:
            results = allocate()
            launch(values, *results)
            return results

        return quantize


def _half_steps(dispatch: Launcher, gate_up: Launcher, down: Launcher) -> Launcher:
    def steps(*tensors: Tensor) -> None:
        x, w_gate_up, w_down, ids, _, _, rows, middle, places, offsets = tensors
        dispatch(x, ids, rows, places, offsets, None, None)
        gate_up(rows, w_gate_up, offsets, middle)
        down(middle, w_down, offsets, rows)

    return steps
