"""Scalars and control flow, for programs that are traced from plain Python.

Programs drive TileLang's builder directly and not through its parser, so that their parts can be
ordinary classes. `for` over `serial` and `with when` are run-time; `range` and `if` are unrolled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tilelang.language as T
from tvm import tir
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tir as builder

Expr = Any
"""A run-time scalar, or a Python number."""
Buffer = Any
"""A tile in on-chip memory."""

INF = float("inf")
emit = T.evaluate
_latch: list[Buffer] = []


@contextmanager
def scalars() -> Iterator[None]:
    """Makes `let` usable. Enter it once, inside the kernel."""
    _latch.append(IRBuilder.name("latch", T.alloc_var("int64")))
    try:
        yield
    finally:
        _latch.pop()


def variable(name: str, dtype: str = "int64") -> Buffer:
    """A scalar that can change, as `variable[0]`. It starts at 0."""
    found = IRBuilder.name(name, T.alloc_var(dtype))
    assign(found, 0)
    return found


def assign(variable: Buffer, value: Expr) -> None:
    if isinstance(value, int | float):
        value = tir.const(value, variable.dtype)
    T.buffer_store(variable, value, [0])


def integer(value: Expr) -> Expr:
    if isinstance(value, int):
        return tir.const(value, "int64")
    return value if value.dtype == "int64" else T.Cast("int64", value)


def narrow(value: Expr) -> Expr:
    return T.Cast("int32", value)


def real(value: Expr) -> Expr:
    """An integer that float32 holds exactly."""
    return T.Cast("float32", narrow(value))


def bind(value: Expr, name: str = "t") -> Expr:
    """Name a value, until the end of the enclosing block."""
    frame = builder.LetStmt(value)
    frame.add_callback(lambda: frame.__exit__(None, None, None))
    frame.__enter__()
    return IRBuilder.name(name, frame.var)


def let(value: Expr, name: str = "t") -> Expr:
    """Compute a 64-bit integer once, and hide it from the simplifier behind a variable.

    The simplifier would inline it, spend minutes on the result, and move terms into divisions,
    which are printed as C's and so are wrong below 0.
    """
    value = integer(value)
    if isinstance(value, tir.Var | tir.IntImm):
        return value
    T.buffer_store(_latch[-1], value, [0])
    return bind(_latch[-1][0], name)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Between integers. A `variable` must go through `let` first, or the source is garbled."""
    return let(tir.Select(condition, integer(yes), integer(no)))


def choose(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Between floats. It reads only the one that it gives."""
    return bind(T.if_then_else(condition, yes, no))


def least(a: Expr, b: Expr) -> Expr:
    a, b = let(a), let(b)
    return select(a < b, a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    a, b = let(a), let(b)
    return select(a > b, a, b)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    value, low, high = let(value), let(low), let(high)
    return select(value > high, high, tir.Select(value < low, low, value))


def floor_div(value: Expr, size: Expr) -> Expr:
    """Of a value that is not negative."""
    return let(let(value) // let(size))


def ceil_div(value: Expr, size: Expr) -> Expr:
    return floor_div(value + size - 1, size)


def divide(value: Expr, size: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    value = let(value)
    quotient = floor_div(value, size)
    return quotient, value - quotient * size


def serial(count: Expr, name: str = "i") -> Iterator[Expr]:
    """A run-time `range(count)`."""
    with T.serial(integer(0), let(count)) as index:
        yield IRBuilder.name(name, index)


def every(first: Expr, stop: Expr, step: Expr) -> Iterator[Expr]:
    """A run-time `range(first, stop, step)`."""
    # If `stop` is below `first`, the count is at most 0 whichever way the division rounds.
    for index in serial(ceil_div(stop - first, step)):
        yield let(first + index * step, "at")


class Run(NamedTuple):
    """Consecutive rows that lie in one unit: a page of keys, or a token's group of heads."""

    done: Expr
    """The rows in the runs before it."""
    unit: Expr
    within: Expr
    count: Expr


def runs(first: Expr, count: Expr, size: Expr) -> Iterator[Run]:
    """Cut `count` rows, from `first`, at the multiples of `size`."""
    first, end = let(first), let(first + count)
    first_unit = floor_div(first, size)
    for index in serial(select(count > 0, ceil_div(end, size) - first_unit, 0)):
        unit = first_unit + index
        start = greatest(unit * size, first)
        length = least((unit + 1) * size, end) - start
        yield Run(start - first, unit, start - unit * size, let(length))


@contextmanager
def when(*conditions: Expr) -> Iterator[None]:
    """Run the block if all hold."""
    with builder.If(tir.all(*conditions)), builder.Then():
        yield
