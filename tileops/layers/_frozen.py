"""Products with frozen FP8 weights, which pass a gradient to their inputs as dense ones would.

The forward pass rounds its input to FP8, and the backward pass ignores that. It expands the weight
until it returns: training has many rows, so that costs little beside the product.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.functional import gemm_fp8, moe, quantize_fp8
from tileops_core.dispatch import run_by_name
from tileops_core.selection import current_selection
from tileops_core.spec import Backward
from tileops_core.specs import SPECS
from tileops_core.specs.experts.gradients import gradients
from tileops_core.specs.experts.stacks import Stack

BLOCK = (128, 128)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes [..., N, K]`, with a scale for each row or for each block."""
    (n, k), (height, width) = codes.shape[-2:], BLOCK
    rows = scales if scales.shape[-2] == n else scales.repeat_interleave(height, -2)[..., :n, :]
    blocks, wide = rows.shape[-1] - 1, codes.float()  # The last block takes the remaining columns.
    wide[..., : blocks * width].unflatten(-1, (blocks, width)).mul_(rows[..., :blocks, None])
    wide[..., blocks * width : k].mul_(rows[..., blocks:])
    return wide.to(dtype)


def linear(
    x: Tensor, codes: Tensor, scales: Tensor, span: int, pow2_scale: bool, dtype: torch.dtype
) -> Tensor:
    """Each `span` columns of a row of `x [M, K]` get a scale of their own."""
    run = _Linear.apply if x.requires_grad and torch.is_grad_enabled() else _linear
    return run(x, codes, scales, span, pow2_scale, dtype)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, held: tuple[Tensor, ...], *options: Any
) -> Tensor:
    """`held` is the two stacks of codes and their scales, and `options` are `moe`'s."""
    tracked = (x.requires_grad or weights.requires_grad) and torch.is_grad_enabled()
    return (_Experts.apply if tracked else _experts)(x, ids, weights, *held, *options)


def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, span: int, pow2_scale: bool, dtype: torch.dtype
) -> Tensor:
    rounded, steps = quantize_fp8(x, (1, span), pow2_scale=pow2_scale)
    return gemm_fp8(rounded, codes, steps, scales, out_dtype=dtype)


def _experts(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    first, second, first_scales, second_scales, activation, pow2_scale = rest
    fp8: dict[str, Any] = {"w_scales": (first_scales, second_scales), "pow2_scale": pow2_scale}
    return moe(x, first, second, ids, weights, activation=activation, **fp8)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
        ctx.selection = current_selection()
        ctx.save_for_backward(codes, scales)
        return _linear(x, codes, scales, *options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        dense = dequantize(codes, scales, grads[0].dtype)
        (dx,) = run_by_name(ctx.selection, "gemm", a=grads[0], b=dense, trans_b=False)
        return dx, *[None] * 5


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.selection, ctx.activation = current_selection(), arguments[7]
        ctx.save_for_backward(*arguments[:7])
        return _experts(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights, first, second, first_scales, second_scales = ctx.saved_tensors
        dtype, run = grads[0].dtype, partial(run_by_name, ctx.selection)
        given = {"x": x.to(dtype), "w_gate_up": first, "w_down": second, "ids": ids}
        given |= {"weights": weights, "gate_up_scale": first_scales, "down_scale": second_scales}
        arguments = SPECS["moe"].named(*SPECS["moe"].split({**given, "activation": ctx.activation}))
        backward = Backward(arguments, {}, grads, frozenset(["x", "weights"]), run)
        found = gradients(backward, partial(_expanded, dtype))
        return found["x"].to(x.dtype), None, found["weights"], *[None] * 6


def _expanded(dtype: torch.dtype, stack: Stack) -> Tensor:
    assert stack.scales is not None
    return dequantize(stack.matrices, stack.scales, dtype)
