"""Tuning on request."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tileops_core.dispatch import OPERATORS
from tileops_core.tuning.choice import DEFAULT_BUDGET, requested_budgets


@contextmanager
def autotune(*, budget: float = DEFAULT_BUDGET) -> Iterator[None]:
    """Tune the calls that run inside the block, on any thread, unless they are tuned already.

    The choices are stored, and later calls and processes use them.

    Args:
        budget: the most seconds to spend on building the candidates of one call.
    """
    if isinstance(budget, bool) or not isinstance(budget, int | float):
        raise TypeError(f"budget must be a number of seconds, got {type(budget).__name__}")
    if math.isnan(budget) or budget <= 0:
        raise ValueError(f"budget must be above 0, got {budget}")
    requested_budgets.append(budget)
    try:
        for operator in OPERATORS.values():
            operator.plans.clear()
        yield
    finally:
        requested_budgets.remove(budget)
