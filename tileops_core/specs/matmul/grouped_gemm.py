"""Products of consecutive groups of rows, each with a matrix of its own."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound, ascending
from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_axes,
    check_dtype,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Output, Spec, total_bytes


class GroupedGemm(Spec):
    """`out[t] = a[t] @ b[e].T` for `offsets[e - 1] <= t < offsets[e]`; later rows are 0."""

    name = "grouped_gemm"
    autocast = ("a", "b")
    checked = ("offsets",)

    def infer(self, a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Output, ...]:
        _check_groups(a, offsets)
        check_same_dtype("b", b, "a", a)
        check_axes("b", b, ("E", "N", "K"))
        check_shape("b", b, (*b.shape[:2], a.shape[1]), "a's K")
        check_shape("offsets", offsets, (b.shape[0],), "an end for each of b's matrices")
        return (Output((a.shape[0], b.shape[1]), a.dtype),)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield ascending("offsets", given["offsets"], len(given["a"]))

    def reference(self, a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        if 0 in (*a.shape, *b.shape):  # Zeros, without a wait for the offsets.
            return (a[:, :0] @ b[..., :0].sum(0).T,)
        *groups, unused = a.split(_counts(offsets, len(a)))
        products = [rows @ matrix.T for rows, matrix in zip(groups, b.unbind(), strict=True)]
        return (torch.cat([*products, a.new_zeros(len(unused), b.shape[1])]),)

    def flops(self, a: Tensor, b: Tensor, offsets: Tensor) -> int:
        return 2 * _used_rows(offsets, len(a)) * b.shape[1] * b.shape[2]

    def input_bytes(self, **arguments: Any) -> int:
        """Rows past the last group, and an empty group's matrix, do not count."""
        a, b, offsets = (arguments[name] for name in self.tensor_names)
        if offsets.is_meta:
            return total_bytes(a, b, offsets)
        counts = _counts(offsets, len(a))[:-1]
        return total_bytes(a[: sum(counts)], b[: sum(map(bool, counts))], offsets)

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        a, b, offsets = (backward.arguments[name] for name in self.tensor_names)
        (grad,), found = backward.grads, {}
        if "a" in backward.needed:
            (found["a"],) = backward.run("grouped_gemm", a=grad, b=b.mT, offsets=offsets)
        if "b" in backward.needed:
            (found["b"],) = backward.run("grouped_gemm_backward", grad=grad, a=a, offsets=offsets)
        return found


class GroupedGemmBackward(Spec):
    """The gradient of `grouped_gemm`'s `b`: `grad.T @ a` over each group's rows."""

    name = "grouped_gemm_backward"
    checked = ("offsets",)

    def infer(self, grad: Tensor, a: Tensor, offsets: Tensor) -> tuple[Output, ...]:
        _check_groups(a, offsets)
        check_same_dtype("grad", grad, "a", a)
        check_axes("grad", grad, ("T", "N"))
        check_shape("grad", grad, (a.shape[0], grad.shape[1]), "a's rows")
        return (Output((offsets.shape[0], grad.shape[1], a.shape[1]), a.dtype),)

    def reference(self, grad: Tensor, a: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        if 0 in (*grad.shape, *a.shape, *offsets.shape):
            return (a.new_zeros(len(offsets), grad.shape[1], a.shape[1]),)
        counts = _counts(offsets, len(a))
        groups = zip(grad.split(counts)[:-1], a.split(counts)[:-1], strict=True)
        return (torch.stack([left.T @ right for left, right in groups]),)

    def flops(self, grad: Tensor, a: Tensor, offsets: Tensor) -> int:
        return 2 * _used_rows(offsets, len(a)) * grad.shape[1] * a.shape[1]


def _check_groups(a: Tensor, offsets: Tensor) -> None:
    check_dtype("a", a, FLOATS)
    check_axes("a", a, ("T", "K"))
    check_dtype("offsets", offsets, INDICES)
    check_axes("offsets", offsets, ("E",))


def _counts(offsets: Tensor, rows: int) -> list[int]:
    """The rows in each group, and then those in none. It waits for the device, once."""
    ends = offsets.clamp(0, rows).cummax(0).values.tolist()
    return [end - start for start, end in pairwise([0, *ends, rows])]


def _used_rows(offsets: Tensor, rows: int) -> int:
    return rows if offsets.is_meta else sum(_counts(offsets, rows)[:-1])
