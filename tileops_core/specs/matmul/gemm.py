"""The dense matrix product, with an optional bias, activation and residual."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    check_axes,
    check_choice,
    check_dtype,
    check_flag,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Labels, Output, Run, Spec
from tileops_core.specs.rows.activation_backward import ACTIVATIONS


class Gemm(Spec):
    """`activation(op(a) @ op(b) + bias) + residual`, where `op` transposes if its flag is set.

    `b` is one matrix for all of `a`'s batches, or has the same batch dimensions.
    """

    name = "gemm"
    added = ("residual",)
    stacked = ("a", "residual")
    autocast = ("a", "b", "bias")
    saved_only_for = MappingProxyType({"residual": ()})

    def infer(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        trans_a: bool = False,
        trans_b: bool = True,
        activation: str | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> tuple[Output, ...]:
        check_dtype("a", a, FLOATS)
        check_same_dtype("b", b, "a", a)
        check_flag("trans_a", trans_a)
        check_flag("trans_b", trans_b)
        for name, matrix in (("a", a), ("b", b)):
            if matrix.dim() < 2:
                raise ValueError(
                    f"{name} must have at least 2 dimensions, got shape {list(matrix.shape)}"
                )
        m, k = (a.shape[-1], a.shape[-2]) if trans_a else a.shape[-2:]
        n, b_k = b.shape[-2:] if trans_b else (b.shape[-1], b.shape[-2])
        if k != b_k:
            raise ValueError(
                f"a and b must agree in K, got a {list(a.shape)} read as "
                f"{'[K, M]' if trans_a else '[M, K]'} (trans_a={trans_a}) and b {list(b.shape)} "
                f"read as {'[N, K]' if trans_b else '[K, N]'} (trans_b={trans_b})"
            )
        if b.dim() > 2 and b.shape[:-2] != a.shape[:-2]:
            raise ValueError(
                f"b must be one matrix or have a's batch dimensions {list(a.shape[:-2])}, "
                f"got shape {list(b.shape)}"
            )
        if bias is not None:
            check_same_dtype("bias", bias, "a", a)
            check_shape("bias", bias, (n,), "N")
        if activation is not None:
            check_choice("activation", activation, ACTIVATIONS)
        if out_dtype not in (None, *FLOATS):
            raise TypeError(f"out_dtype must be None or one of {FLOATS}, got {out_dtype!r}")
        shape = (*a.shape[:-2], m, n)
        if residual is not None:
            check_dtype(
                "residual", residual, [out_dtype] if out_dtype else [a.dtype, torch.float32]
            )
            check_shape("residual", residual, shape, "as the result")
            return (Output(shape, residual.dtype),)
        return (Output(shape, out_dtype or a.dtype),)

    def reference(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        trans_a: bool,
        trans_b: bool,
        activation: str | None,
        out_dtype: torch.dtype | None,
    ) -> tuple[Tensor, ...]:
        out = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        if bias is not None:
            out = out + bias
        if activation is not None:
            out = ACTIVATIONS[activation](out)
        return (out if residual is None else out + residual,)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        if (residual := given.pop("residual")) is None:
            return ()
        (product,) = run("gemm", **given | {"out_dtype": residual.dtype})
        return run("add", a=product, b=residual)

    def flops(self, a: Tensor, b: Tensor, trans_b: bool, **_: Any) -> int:
        return 2 * a.numel() * b.shape[-2 if trans_b else -1]

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        arguments = backward.arguments
        a, b, trans_a, trans_b = (arguments[name] for name in ("a", "b", "trans_a", "trans_b"))

        def product(x: Tensor, y: Tensor, trans_x: bool, trans_y: bool) -> Tensor:
            return backward.run("gemm", a=x, b=y, trans_a=trans_x, trans_b=trans_y)[0]

        grad = backward.grads[0].to(a.dtype)
        if arguments["activation"] is not None:
            # Recomputed, so that the forward pass writes one tensor and not two.
            (linear,) = backward.run("gemm", **{**arguments, "activation": None, "out_dtype": None})
            (grad,) = backward.run(
                "activation_backward", grad=grad, x=linear, kind=arguments["activation"]
            )
        found = {"residual": backward.grads[0]}
        if "a" in backward.needed:
            da = product(grad, b, False, not trans_b)
            found["a"] = da.mT if trans_a else da
        if "b" in backward.needed:
            rows, grad_rows = a.mT if trans_a else a, grad
            if b.dim() == 2:  # One b serves every batch, so the batches join the summed dimension.
                rows, grad_rows = rows.flatten(0, -2), grad.flatten(0, -2)
            left, right = (grad_rows, rows) if trans_b else (rows, grad_rows)
            found["b"] = product(left, right, True, False)
        if "bias" in backward.needed:
            found["bias"] = bias_gradient(backward.run, grad)
        return found

    def sharding(
        self, a: Tensor, trans_a: bool, trans_b: bool, activation: str | None, **_: Any
    ) -> Labels:
        batch = range(a.dim() - 2)
        k = "k" if activation is None else None  # An activation needs the finished sum.
        return {
            "a": (*batch, k, "m") if trans_a else (*batch, "m", k),
            "b": (*batch, "n", k) if trans_b else (*batch, k, "n"),
            "bias": ("n",),
            **dict.fromkeys(("residual", "out"), (*batch, "m", "n")),
        }


def first_gradient(backward: Backward, like: Tensor) -> Tensor:
    """Of an op whose `out` is unsaved. It is zeros if only the other outputs were used."""
    grad, out = backward.grads[0], backward.outputs["out"]
    return like.new_zeros(out.shape, dtype=out.dtype) if grad is None else grad


def weight_gradient(run: Run, grad: Tensor, a: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Of `b` in `a @ b.T`."""
    operands = {"a": grad.flatten(0, -2), "b": a.flatten(0, -2)}
    wider = None if dtype == a.dtype else dtype
    return run("gemm", **operands, trans_a=True, trans_b=False, out_dtype=wider)[0]


def bias_gradient(run: Run, grad: Tensor) -> Tensor:
    ones = grad.new_ones(1, math.prod(grad.shape[:-1]))
    return run("gemm", a=ones, b=grad.flatten(0, -2), trans_b=False)[0][0]


def check_linear(a: Tensor, name: str, weight: Tensor, bias: Tensor | None = None) -> Output:
    """For `a @ weight.T + bias`."""
    check_axes(name, weight, ("N", "K"))
    return Gemm().infer(a, weight, bias)[0]
