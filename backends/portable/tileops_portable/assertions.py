"""Device-side assertions on lengths and indices.

A failed one does not stop the other threads at once, so a program must still clamp what it reads.
"""

from collections.abc import Callable

import tilelang.language as T

from tileops.backend import out_of_range
from tileops_portable.language import Expr

FAIL = "__assert_fail"
"""What C's `assert` calls, under CUDA and HIP alike. A kernel that calls any function loses
Hopper's overlap of WGMMAs and its trading of registers, so those assert in another launch."""


def within(value: Expr, low: Expr, high: Expr) -> Expr:
    """Whether `low <= value <= high`, compared in the value's own type."""
    return T.And(value >= T.cast(low, value.dtype), value <= T.cast(high, value.dtype))


@T.macro
def require(condition: Expr, op: str, argument: str, or_else: str = "") -> None:
    if T.Not(condition):
        T.call_extern("handle", FAIL, out_of_range(op, argument) + or_else, "tileops", 0, op)


@T.macro
def require_each(holds: Callable[[Expr], Expr], op: str, argument: str) -> None:
    """Each thread of the block requires what `holds` gives for its own number."""
    # Without a fragment in it, every thread would run the whole of a parallel loop.
    met = T.alloc_fragment((T.get_thread_extent(),), "int32")
    for thread in T.Parallel(met.shape[0]):
        met[thread] = T.cast(holds(thread), "int32")
    for thread in T.Parallel(met.shape[0]):
        require(met[thread] != 0, op, argument)


def require_once(condition: Expr, op: str, argument: str) -> None:
    """For a condition that the whole block shares, so that only one thread reports it."""
    require_each(lambda thread: T.Or(thread > 0, condition), op, argument)
