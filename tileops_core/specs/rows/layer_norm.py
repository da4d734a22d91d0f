"""Layer normalisation over the last dimension, and its backward."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.cases import HALVES, Arguments, Case, Inputs, Known, Workload, viewed
from tileops_core.checks import check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Output, Spec
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)
from tileops_core.specs.rows.rms_norm import check_norm, gradient_of, inverse_rms


class LayerNorm(Spec):
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, with the biased variance."""

    name = "layer_norm"
    stacked = ("x",)

    def infer(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> tuple[Output, ...]:
        _check(x, weight, bias, eps)
        return (Output(x.shape, x.dtype),)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        centred = _centred(x)
        out = centred * inverse_rms(centred, eps)
        out = out if weight is None else out * weight
        return ((out if bias is None else out + bias).to(x.dtype),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 7 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        found = backward.run("layer_norm_backward", grad=backward.grads[0], **backward.arguments)
        return dict(zip(self.tensor_names, found, strict=True))

    def cases(self) -> Iterable[Case]:
        return _cases()

    def workloads(self) -> Iterable[Workload]:
        return both_passes("16384x4096", _sizes(16384, 4096), _torch_layer_norm)


class LayerNormBackward(Spec):
    """The gradients of `layer_norm`. That of an omitted tensor is empty."""

    name = "layer_norm_backward"
    stacked = ("grad", "x")
    outputs = ("dx", "dweight", "dbias")

    def infer(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> tuple[Output, ...]:
        _check(x, weight, bias, eps)
        check_same_dtype("grad", grad, "x", x)
        check_shape("grad", grad, tuple(x.shape), "as x")
        return Output(x.shape, x.dtype), gradient_of(weight, x), gradient_of(bias, x)

    def reference(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        centred = _centred(x)
        scale = inverse_rms(centred, eps)
        normed = centred * scale
        scaled = grad if weight is None else grad * weight.to(normed.dtype)
        dx = scale * (_centred(scaled) - normed * (scaled * normed).mean(-1, keepdim=True))
        dweight, dbias = (
            x.new_empty(0) if like is None else terms.sum_to_size(like.shape).to(like.dtype)
            for like, terms in ((weight, grad * normed), (bias, grad.to(normed.dtype)))
        )
        return dx.to(x.dtype), dweight, dbias

    def flops(self, x: Tensor, **_: Any) -> int:
        return 14 * x.numel()

    def cases(self) -> Iterable[Case]:
        def huge(make: Inputs) -> dict[str, Any]:
            x = make.randn(*HUGE)  # Shifted by a row, it serves as the gradient too.
            return {"grad": x[1:], "x": x[:-1]}

        yield from backward_cases(
            _cases(), lambda make, given: {"grad": make.randn(*given["x"].shape), **given}
        )
        yield Case("huge", "rows", huge, batched=("grad", "x"))


def _check(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    check_norm(x, weight, eps, 0.0)
    if bias is not None:
        check_dtype("bias", bias, (x.dtype, torch.float32))
        check_shape("bias", bias, (x.shape[-1],), "x's last dimension")


def _centred(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide - wide.mean(-1, keepdim=True)


def _torch_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _sizes(
    *shape: int,
    vectors: tuple[str, ...] = ("weight", "bias"),
    dtype: torch.dtype | None = None,
    **options: float,
) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape) + 0.5,
        **{name: make.randn(shape[-1], dtype=dtype) for name in vectors},
        **options,
    }


def _cases() -> Iterator[Case]:
    # With equal weights, a row's sum does not depend on x.
    for case in row_cases(_sizes, "x", "weight", "bias"):
        yield replace(case, constant_sum=case.name == "first_repeated")
    for vectors in ((), ("weight",), ("bias",)):
        name = "_".join(("only_x", *vectors))
        call = _sizes(3, 5, 128, vectors=vectors)
        yield Case("basic", name, call, TRAINING, constant_sum="weight" not in vectors)
    yield Case("basic", "float32_vectors", _sizes(9, 128, dtype=torch.float32), TRAINING)
    for eps in (0.0, 0.7):
        yield Case("basic", f"eps_{eps}", _sizes(9, 128, eps=eps), TRAINING)

    small, wide = _sizes(9, 128), _sizes(2, 70001)
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "x"), TRAINING, HALVES)
    # The mean of the squares less the square of the mean would be mostly rounding.
    far = viewed(small, lambda x: x + 1000, "x")
    yield Case("extreme", "far_from_0", far, TRAINING, (torch.float16,))
    yield Case("extreme", "far_from_0_wide", viewed(wide, lambda x: x + 200, "x"), TRAINING)
    rising = viewed(wide, lambda x: x.sort().values, "x")
    yield Case("extreme", "rising", rising, TRAINING)
    constant = viewed(_sizes(9, 111), lambda x: torch.full_like(x, 3), "x")
    yield Case("extreme", "constant", constant, known=[Known("out", lambda given: given["bias"])])
    for name, base in (("narrow", small), ("wide", wide)):
        yield Case("extreme", f"nan_rows_{name}", viewed(base, _spoilt, "x"), gives_nan=True)

    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), TRAINING)
    yield Case("huge", "rows", _sizes(*HUGE), batched=("x",))


def _spoilt(x: Tensor) -> Tensor:
    x[0, -1], x[-1, -1] = torch.inf, torch.nan
    return x
