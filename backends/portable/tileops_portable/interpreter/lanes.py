"""Lanes are what runs at once: the iterations of a `T.Parallel` nest, or else a block's threads.

A value that differs between lanes is an array, with an axis for each parallel loop. In a program
that uses its threads' indices, the last axis is theirs. Lanes move in step, one statement at a
time, and a branch switches some of them off.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

Array = Any
Node = Any
Scope = dict[int, Array]
"""A running program's values, each in a numbered slot."""
Evaluator = Callable[[Scope], Array]
Runner = Callable[[Scope], object]

# The interpreter's own slots: the lanes that are on, the threads' indices, what the running
# `T.Parallel` nest has done to registers, and the assertions that have failed.
ACTIVE, THREADS, NEST, FAILURES = range(-4, 0)

ALL, NONE = np.True_, np.False_


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"the interpreter does not run {what}")


def varies(value: Array) -> bool:
    return getattr(value, "ndim", 0) > 0


@lru_cache(1024)
def loop_index(first: int, turns: int, later_axes: int) -> Array:
    """Each nested index gets an axis of its own, so that indices broadcast to the nest."""
    index = np.arange(first, first + turns).reshape((-1,) + (1,) * later_axes)
    index.flags.writeable = False
    return index


class Leave(BaseException):
    """The active lanes skip the rest of a loop's body, as at `break` or `continue`."""


def run_on(lanes: Array, body: Runner, scope: Scope) -> Array:
    """Run statements on these lanes only. Gives those that left at a `break` or `continue`."""
    if lanes is not ALL and not lanes.any():
        return NONE
    before, scope[ACTIVE] = scope[ACTIVE], lanes
    try:
        body(scope)
        return NONE if scope[ACTIVE] is lanes else lanes & ~scope[ACTIVE]
    except Leave:
        return lanes
    finally:
        scope[ACTIVE] = before


def choose(scope: Scope, condition: Evaluator, first: Evaluator, second: Evaluator) -> Array:
    """`T.if_then_else`: a lane may read out of bounds on the side that it does not take."""
    holds = condition(scope)
    if not varies(holds):
        return (first if holds else second)(scope)
    active = scope[ACTIVE]
    scope[ACTIVE] = np.logical_and(active, holds)
    taken = first(scope)
    scope[ACTIVE] = np.logical_and(active, np.logical_not(holds))
    other = second(scope)
    scope[ACTIVE] = active
    return np.where(holds, taken, other)
