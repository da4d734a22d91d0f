"""Two-dimensional convolution."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops_core.checks import (
    FLOATS,
    check_axes,
    check_choice,
    check_dtype,
    check_pair,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Options, Output, Spec, Tensors

_WEIGHT_AXES = ("out_channels", "in_channels", "height", "width")


class Conv2d(Spec):
    """PyTorch's `conv2d` with one group. The output is channels_last, whatever the inputs are."""

    name = "conv2d"
    autocast = ("x", "weight", "bias")

    def infer(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: tuple[int, int] = (1, 1),
        padding: tuple[int, int] = (0, 0),
        dilation: tuple[int, int] = (1, 1),
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_axes("x", x, ("batch", "channel", "height", "width"))
        check_same_dtype("weight", weight, "x", x)
        check_axes("weight", weight, _WEIGHT_AXES)
        filters, _, *taps = weight.shape
        check_shape("weight", weight, (filters, x.shape[1], *taps), "x's channels")
        if bias is not None:
            check_same_dtype("bias", bias, "x", x)
            check_shape("bias", bias, (filters,), "weight's out_channels")
        check_pair("stride", stride, 1)
        check_pair("padding", padding, 0)
        check_pair("dilation", dilation, 1)
        size = _out_size(x, weight, stride, padding, dilation)
        if any(extent < 1 for extent in (*size, *taps)):
            raise ValueError(
                f"weight's window must be at least 1 by 1 and fit in the padded image, got {taps} "
                f"with dilation {dilation} for an image of {list(x.shape[2:])}, padded by {padding}"
            )
        return (Output((x.shape[0], filters, *size), x.dtype, torch.channels_last),)

    def split(self, arguments: Mapping[str, Any]) -> tuple[Tensors, Options]:
        tensors, options = super().split(arguments)
        return in_pairs(*tensors, *options)

    def reference(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, **steps: Any
    ) -> tuple[Tensor, ...]:
        if 0 in (*x.shape, *weight.shape):  # PyTorch refuses some of these.
            out = x.new_zeros(len(x), len(weight), *_out_size(x, weight, **steps))
            return (out if bias is None else out + bias[:, None, None],)
        return (functional.conv2d(x, weight, bias, **steps),)

    def flops(self, x: Tensor, weight: Tensor, bias: Tensor | None, **steps: Any) -> int:
        height, width = _out_size(x, weight, **steps)
        return 2 * len(x) * height * width * weight.numel()


def in_pairs(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any
) -> tuple[Tensors, Options]:
    """Bring PyTorch's other ways to write a call to the spec's. `infer` judges what is left."""
    stride, dilation = _pair(stride), _pair(dilation)
    if isinstance(x, Tensor) and x.dim() == 3:
        x = x[None]
    if isinstance(padding, str):
        check_choice("padding", padding, ("same", "valid"))
        known = isinstance(x, Tensor) and isinstance(weight, Tensor)
        x, padding = _same(x, weight, stride, dilation) if known and padding == "same" else (x, 0)
    return (x, weight, bias), (stride, _pair(padding), dilation)


def _pair(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value, value
    return (value[0], value[0]) if len(value) == 1 else tuple(value)


def _same(
    x: Tensor, weight: Tensor, stride: tuple[int, int], dilation: tuple[int, int]
) -> tuple[Tensor, tuple[int, int]]:
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, got {stride}")
    check_axes("weight", weight, _WEIGHT_AXES)
    check_pair("dilation", dilation, 1)
    rows, columns = (dilation[axis] * (weight.shape[2 + axis] - 1) for axis in range(2))
    if rows % 2 or columns % 2:  # As in PyTorch, the odd row and column go last.
        x = functional.pad(x, (0, columns % 2, 0, rows % 2))
    return x, (rows // 2, columns // 2)


def _out_size(
    x: Tensor,
    weight: Tensor,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> list[int]:
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    return [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes
    ]
