"""Rotary position embedding, and the gradients of its tables."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    check_count,
    check_dtype,
    check_flag,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import HEAD, Backward, Labels, Output, Spec


class Rope(Spec):
    """Turns each pair `(a, b)` of the first `2 * cos.shape[-1]` channels into
    `(a·cos - b·sin, b·cos + a·sin)`, and keeps the rest.

    Pair `i` is channels `(i, i + pairs)`, or `(2i, 2i + 1)` if `interleaved`. The tables
    broadcast over `x`'s leading dimensions. `inverse` negates `sin`, for the backward pass.
    """

    name = "rope"
    saved_only_for = MappingProxyType({"x": ("cos", "sin")})
    may_be_plain = ("cos", "sin")

    def infer(
        self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inverse: bool = False
    ) -> tuple[Output, ...]:
        check_dtype("cos", cos, (x.dtype, torch.float32))
        check_same_dtype("sin", sin, "cos", cos)
        check_shape("sin", sin, tuple(cos.shape), "as cos")
        if cos.dim() == 0:
            raise ValueError("cos must be [..., pairs], got a scalar")
        _check(x, cos.shape[-1], interleaved)
        tokens, given = x.shape[:-2], cos.shape[:-1]
        aligned = zip(reversed(given), reversed(tokens), strict=False)
        if len(given) > len(tokens) or any(own != size and own != 1 for own, size in aligned):
            raise ValueError(
                f"cos's leading dimensions must broadcast to {list(tokens)}, those of x before "
                f"its head and channel, got shape {list(cos.shape)}"
            )
        check_flag("inverse", inverse)
        return (Output(x.shape, x.dtype),)

    def reference(
        self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool
    ) -> tuple[Tensor, ...]:
        pairs = cos.shape[-1]
        a, b = _members(x, pairs, interleaved)
        cos, sin = cos[..., None, :], (-sin if inverse else sin)[..., None, :]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
        return (torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1),)

    def flops(self, x: Tensor, cos: Tensor, **_: Any) -> int:
        return 6 * x.shape[:-1].numel() * cos.shape[-1]

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (grad,), given = backward.grads, backward.arguments
        found = {}
        if "x" in backward.needed:
            undoing = {**given, "x": grad, "inverse": not given["inverse"]}
            (found["x"],) = backward.run("rope", **undoing)
        if backward.needed & {"cos", "sin"}:
            cos = given["cos"]
            dcos, dsin = backward.run(
                "rope_table_backward", grad=grad, pairs=cos.shape[-1], **given
            )
            for name, per_token in (("cos", dcos), ("sin", -dsin if given["inverse"] else dsin)):
                found[name] = per_token.sum_to_size(cos.shape).to(cos.dtype)
        return found

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        tokens = range(x.dim() - 2)
        return {
            **dict.fromkeys(("x", "out"), (*tokens, HEAD, None)),
            **dict.fromkeys(("cos", "sin"), (*tokens, None)),
        }


class RopeTableBackward(Spec):
    """The gradients of `rope`'s `cos` and `sin` for each token of `x`, in at least float32."""

    name = "rope_table_backward"
    outputs = ("dcos", "dsin")

    def infer(
        self, grad: Tensor, x: Tensor, pairs: int, interleaved: bool = False
    ) -> tuple[Output, ...]:
        check_count("pairs", pairs)
        _check(x, pairs, interleaved)
        check_same_dtype("grad", grad, "x", x)
        check_shape("grad", grad, tuple(x.shape), "as x")
        return (Output((*x.shape[:-2], pairs), torch.promote_types(x.dtype, torch.float32)),) * 2

    def reference(
        self, grad: Tensor, x: Tensor, pairs: int, interleaved: bool
    ) -> tuple[Tensor, ...]:
        wide = torch.promote_types(x.dtype, torch.float32)
        (da, db), (a, b) = (_members(t.to(wide), pairs, interleaved) for t in (grad, x))
        return (da * a + db * b).sum(-2), (db * a - da * b).sum(-2)

    def flops(self, x: Tensor, pairs: int, **_: Any) -> int:
        return 8 * x.shape[:-1].numel() * pairs


def _check(x: Tensor, pairs: int, interleaved: bool) -> None:
    check_dtype("x", x, FLOATS)
    if x.dim() < 2:
        raise ValueError(f"x must be [..., head, channel], got shape {list(x.shape)}")
    if 2 * pairs > x.shape[-1]:
        raise ValueError(
            f"cos and sin hold one value for each pair of channels, so at most {x.shape[-1] // 2} "
            f"for x's {x.shape[-1]}, got {pairs}; of a table that repeats itself, pass one half"
        )
    check_flag("interleaved", interleaved)


def _members(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]
