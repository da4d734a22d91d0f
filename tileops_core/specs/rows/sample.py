"""Draw each row's next token from its logits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_axes,
    check_count,
    check_dtype,
    check_number,
    check_shape,
)
from tileops_core.spec import Output, Spec

OPTIONS = ("temperature", "top_k", "top_p", "min_p")
_NEARLY = 1 - 2**-20
"""This share of `top_p` or `min_p` counts as reaching it, so that rounding does not decide."""
_FLOAT32 = torch.finfo(torch.float32)


class Sample(Spec):
    """The probabilities are the softmax of `logits / temperature`. Of the `top_k` largest, the
    fewest are kept whose renormalised sum reaches `top_p`, and of those the ones with `min_p` times
    the largest probability. Ties at an edge are kept.

    The result is the first kept column at which their renormalised running sum passes `uniform`,
    or else the last that is possible. A temperature of 0 gives the first largest logit. A row with
    a NaN, or with nothing above -inf, gives -1. Each `row_` tensor takes the place of its option.
    """

    name = "sample"
    outputs = ("tokens",)
    checked = ("uniform", *(f"row_{name}" for name in OPTIONS))

    def infer(
        self,
        logits: Tensor,
        uniform: Tensor,
        row_temperature: Tensor | None = None,
        row_top_k: Tensor | None = None,
        row_top_p: Tensor | None = None,
        row_min_p: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
    ) -> tuple[Output, ...]:
        check_dtype("logits", logits, FLOATS)
        check_axes("logits", logits, ("token", "vocabulary"))
        if logits.shape[1] == 0:
            raise ValueError(f"logits must have a column, got shape {list(logits.shape)}")
        check_dtype("uniform", uniform, (torch.float32,))
        tensors = (uniform, row_temperature, row_top_k, row_top_p, row_min_p)
        for name, tensor in zip(("uniform", *OPTIONS), tensors, strict=True):
            if tensor is not None:
                check_dtype(name, tensor, INDICES if name == "top_k" else FLOATS)
                check_shape(name, tensor, (logits.shape[0],), "one for each row")
        check_number("temperature", temperature)
        if not 0 <= temperature <= _FLOAT32.max:
            raise ValueError(f"temperature must be at least 0 and fit float32, got {temperature}")
        if top_k is not None:
            check_count("top_k", top_k)
        if top_p is not None:
            check_number("top_p", top_p)
            if not 0 < top_p <= 1:
                raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        if min_p is not None:
            check_number("min_p", min_p)
            if not 0 <= min_p <= 1:
                raise ValueError(f"min_p must be within 0..1, got {min_p}")
        return (Output((logits.shape[0],), torch.int64),)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        ranges = ((0, 1), (0, _FLOAT32.max), (0, 2**63 - 1), (_FLOAT32.tiny, 1), (0, 1))
        for name, (low, high) in zip(self.checked, ranges, strict=True):
            yield Bound(name, given[name], low, high)

    def reference(self, logits: Tensor, uniform: Tensor, **given: Any) -> tuple[Tensor, ...]:
        x = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
        columns = x.shape[1]

        def option(name: str, absent: float, dtype: torch.dtype) -> Tensor:
            if (each := given[f"row_{name}"]) is not None:
                return each.detach().to(dtype)[:, None]
            number = absent if given[name] is None else given[name]
            return x.new_full((x.shape[0], 1), number, dtype=dtype)

        given["top_k"] = min(given["top_k"] or 0, columns)
        temperature, top_k = option("temperature", 1, x.dtype), option("top_k", 0, torch.long)
        top_p, min_p = option("top_p", 1, x.dtype), option("min_p", 0, x.dtype)
        ranked, order = x.sort(descending=True)
        peak = ranked[:, :1]
        weights = ((x - peak) / temperature).exp().where(x != peak, 1)
        last = top_k.where(top_k > 0, columns).clamp(max=columns) - 1
        weights = weights.where(x >= ranked.gather(1, last), 0)
        reached = weights.gather(1, order).cumsum(1)
        last = (reached < top_p * _NEARLY * reached[:, -1:]).sum(1, True).clamp(max=columns - 1)
        kept = (x >= ranked.gather(1, last)) | (top_p >= 1)
        weights = weights.where(kept & (weights >= min_p * _NEARLY), 0)

        running, column = weights.cumsum(1), torch.arange(columns, device=x.device)
        target = uniform[:, None].where(temperature > 0, 0) * running[:, -1:]
        first = column.where((running > target) & (weights > 0), columns).amin(1)
        tokens = first.minimum(column.where(weights > 0, -1).amax(1))
        return (tokens.where(peak[:, 0] > -torch.inf, -1),)

    def flops(self, logits: Tensor, **_: Any) -> int:
        return 4 * logits.numel()
