"""Sampling."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_SAMPLE = OPERATORS["sample"]


def sample(
    logits: Tensor,
    uniform: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
) -> Tensor:
    """Draw a token for each row, with no sort. Each option is a number or a `[T]` tensor.

    The filters apply in the order below, and each keeps the ties at its edge.

    Args:
        logits: `[T, V]`.
        uniform: float32 `[T]` within 0..1, as `torch.rand` gives. The token is the first kept one
            at which the running sum of probabilities passes it.
        temperature: divides the logits. 0 takes the first largest.
        top_k: keep so many of the largest. 0 keeps all.
        top_p: keep the fewest most likely whose renormalised probability reaches it.
        min_p: keep those with at least this share of the largest probability.

    Returns:
        int64 `[T]`. A row with a NaN, or with nothing above -inf, gives -1.
    """
    by_row: list[Tensor | None] = [None] * 4
    numbers: list[Any] = [temperature, top_k, top_p, min_p]
    for place, given in enumerate(numbers):
        if isinstance(given, Tensor):
            by_row[place], numbers[place] = given, None if place else 1.0
    return _SAMPLE((logits, uniform, *by_row), tuple(numbers))[0]


class SampleOp(_Op):
    """`tileops.functional.sample` with its options bound."""

    def __init__(
        self,
        *,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor | None = None,
        top_p: float | Tensor | None = None,
        min_p: float | Tensor | None = None,
    ) -> None:
        super().__init__(sample, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    def __call__(self, logits: Tensor, uniform: Tensor) -> Any:
        return self._call(logits=logits, uniform=uniform)
