"""Turn TileLang's statements and tile operators into Python closures."""

from collections.abc import Callable
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
from tilelang import tvm

from tileops_portable.assertions import FAIL
from tileops_portable.interpreter.expressions import (
    Evaluator,
    Expressions,
    Node,
    Scope,
    unsupported,
)
from tileops_portable.interpreter.memory import Array, numpy_dtype, scatter, uninitialised

Runner = Callable[[Scope], object]

FAILURES = -1
"""The slot of a scope that lists its failed assertions."""

_REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "absmax": np.fmax,
}


class Statements:
    """A `T.Parallel` loop runs at once, with an array for its index; other loops run in order."""

    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._value = expressions.compile
        self._parallel_depth = 0
        self._guards: list[Evaluator] = []

    def compile(self, node: Node) -> Runner:
        handlers: dict[str, Callable[[Node], Runner]] = {
            "AttrStmt": self._attribute,
            "Bind": self._bind,
            "BufferStore": self._store,
            "Evaluate": self._evaluate,
            "For": self._loop,
            "IfThenElse": self._branch,
            "SBlockRealize": self._block,
            "SeqStmt": self._sequence,
            "While": self._while,
        }
        kind = type(node).__name__
        if kind not in handlers:
            raise unsupported(f"{kind} statements")
        return handlers[kind](node)

    def _attribute(self, node: Node) -> Runner:
        return self.compile(node.body)

    def _sequence(self, node: Node) -> Runner:
        steps = [self.compile(step) for step in node.seq]
        return lambda scope: [step(scope) for step in steps]

    def _bind(self, node: Node) -> Runner:
        slot, value = self._expressions.slot(node.var), self._value(node.value)
        return lambda scope: scope.update({slot: value(scope)})

    def _block(self, node: Node) -> Runner:
        buffers = {
            self._expressions.slot(buffer.data): (
                [*map(int, buffer.shape)],
                numpy_dtype(buffer.dtype),
            )
            for buffer in node.block.alloc_buffers
        }
        body = self.compile(node.block.body)

        def run(scope: Scope) -> None:
            scope.update({slot: uninitialised(*form) for slot, form in buffers.items()})
            body(scope)

        return run

    def _while(self, node: Node) -> Runner:
        condition, body = self._value(node.condition), self.compile(node.body)

        def run(scope: Scope) -> None:
            while condition(scope):
                body(scope)

        return run

    def _guarded(self, node: Node) -> Runner:
        """In a parallel loop, a branch runs for every index, and its condition masks the stores."""
        if node.else_case is not None:
            raise unsupported("else inside T.Parallel")
        slot, condition = self._expressions.slot(node), self._value(node.condition)
        self._guards.append(itemgetter(slot))
        body = self.compile(node.then_case)
        self._guards.pop()
        return lambda scope: (scope.update({slot: condition(scope)}), body(scope))

    def _branch(self, node: Node) -> Runner:
        if self._parallel_depth:
            return self._guarded(node)
        condition, taken = self._value(node.condition), self.compile(node.then_case)
        other = (lambda scope: None) if node.else_case is None else self.compile(node.else_case)
        return lambda scope: (taken if condition(scope) else other)(scope)

    def _loop(self, node: Node) -> Runner:
        if node.step is not None:
            raise unsupported("loops with a step")
        slot = self._expressions.slot(node.loop_var)
        start, extent = self._value(node.min), self._value(node.extent)
        parallel = node.kind == tvm.tirx.ForKind.PARALLEL
        if self._parallel_depth and not parallel:
            # Each parallel index may have an extent of its own.
            self._guards.append(lambda scope: scope[slot] < start(scope) + extent(scope))
        # Each nested index gets an axis of its own, so that indices broadcast to the whole nest.
        axis = (-1,) + (1,) * self._parallel_depth
        self._parallel_depth += parallel
        body = self.compile(node.body)
        self._parallel_depth -= parallel
        if self._parallel_depth and not parallel:
            self._guards.pop()

        def run(scope: Scope) -> None:
            indices = range(start(scope), start(scope) + np.max(extent(scope)))
            for index in [np.array(indices).reshape(axis)] if parallel else indices:
                scope[slot] = index
                body(scope)

        return run

    def _store(self, node: Node) -> Runner:
        return self._write(node, node.value, add=False)

    def _atomic_add(self, pointer: Node, value: Node) -> Runner:
        return self._write(pointer.args[0], value, add=True)

    def _write(self, place: Node, source: Node, add: bool) -> Runner:
        slot, indices = self._expressions.slot(place.buffer.data), self._expressions.indices(place)
        value = self._value(source)
        guards = [*self._guards]
        if not guards and not add and place.buffer.scope() != "global":
            return lambda scope: scope[slot].__setitem__(indices(scope), value(scope))
        return lambda scope: scatter(
            scope[slot], indices(scope), value(scope), [guard(scope) for guard in guards], add
        )

    def _evaluate(self, node: Node) -> Runner:
        handlers: dict[str, Any] = {
            "tirx.assume": self._assume,
            "tirx.call_extern": self._call_extern,
            "tirx.ptx_commit_group": _already_done,
            "tirx.ptx_wait_group": _already_done,
            "tirx.tvm_storage_sync": _already_done,
            "tl.atomic_add_elem_op": self._atomic_add,
            "tl.prefetch_l2": _already_done,
            "tl.tileop.copy": self._copy,
            "tl.tileop.cumsum": self._cumsum,
            "tl.tileop.fill": self._fill,
            "tl.tileop.gemm": self._gemm,
            "tl.tileop.gemm_sp": self._sparse_gemm,
            "tl.tileop.reduce": self._reduce,
        }
        name = node.value.op.name
        if name not in handlers:
            raise unsupported(name)
        runner: Runner = handlers[name](*node.value.args)
        return runner

    def _call_extern(self, function: Node, *arguments: Node) -> Runner:
        """The program goes on after a failed assertion, as a GPU's other threads would."""
        if function.value != FAIL:
            raise unsupported(f"the function {function.value}")
        message, guards = str(arguments[0].value), [*self._guards]

        def run(scope: Scope) -> None:
            if np.any(reduce(np.logical_and, [guard(scope) for guard in guards], True)):
                scope[FAILURES].append(message)

        return run

    def _assume(self, condition: Node) -> Runner:
        holds = self._value(condition)

        def run(scope: Scope) -> None:
            if not np.all(holds(scope)):
                raise AssertionError(f"the program assumes {condition}, which is false")

        return run

    def _copy(self, source: Node, destination: Node) -> Runner:
        read, write = map(self._expressions.region, (source, destination))
        return lambda scope: write(scope).write(read(scope).read())

    def _cumsum(self, source: Node, destination: Node, dim: Node, reverse: Node) -> Runner:
        read, write = map(self._expressions.region, (source, destination))
        axis = dim.value
        flip = (axis,) if reverse.value else ()
        return lambda scope: write(scope).write(
            np.flip(np.flip(read(scope).read(), flip).cumsum(axis), flip)
        )

    def _fill(self, destination: Node, value: Node) -> Runner:
        region, filler = self._expressions.region(destination), self._value(value)
        return lambda scope: region(scope).write(filler(scope))

    def _gemm(self, a: Node, b: Node, c: Node, trans_a: Node, trans_b: Node, *rest: Node) -> Runner:
        left, right, accumulator = map(self._expressions.region, (a, b, c))
        flips = bool(trans_a.value), bool(trans_b.value)
        clear = self._value(rest[4])  # After M, N, K and the warp policy.

        def run(scope: Scope) -> None:
            x, y = map(_matrix, (left(scope).read(), right(scope).read()), flips)
            region = accumulator(scope)
            product = x @ y
            region.write(product if clear(scope) else product + region.read())

        return run

    def _sparse_gemm(self, a: Node, e: Node, b: Node, c: Node, *rest: Node) -> Runner:
        kept, places, right, accumulator = map(self._expressions.region, (a, e, b, c))
        trans_a, trans_e, trans_b = (bool(flag.value) for flag in rest[:3])
        if trans_a or trans_e:
            raise unsupported("a transposed sparse operand")
        clear = self._value(rest[7])  # After the flags, M, N, K and the warp policy.

        def run(scope: Scope) -> None:
            x = _expanded(_matrix(kept(scope).read(), False), places(scope).read())
            region = accumulator(scope)
            product = x @ _matrix(right(scope).read(), trans_b)
            region.write(product if clear(scope) else product + region.read())

        return run

    def _reduce(
        self, source: Node, destination: Node, kind: Node, dim: Node, clear: Node
    ) -> Runner:
        read, write = map(self._expressions.region, (source, destination))
        combine, axis, keep = _REDUCTIONS[kind.value], dim.value, not clear.value
        prepare = np.abs if kind.value == "absmax" else np.asarray

        def run(scope: Scope) -> None:
            region = write(scope)
            result = combine.reduce(prepare(read(scope).read()), axis=axis).reshape(region.shape)
            region.write(combine(result, region.read()) if keep else result)

        return run


def _already_done(*arguments: Node) -> Runner:
    """Copies land at once here, and a block has one thread."""
    return lambda scope: None


def _matrix(tile: Array, transposed: bool) -> Array:
    """In float64, so that a product has the same bits in any tile and transposed, as on a GPU."""
    matrix = tile.astype(np.float64).reshape(tile.shape[-2:])
    return matrix.T if transposed else matrix


def _expanded(kept: Array, words: Array) -> Array:
    """A 2:4 matrix, from two values of every four and their 2-bit places, lowest bits first."""
    rows, count = kept.shape
    places = words[..., None] >> np.arange(0, 8 * words.itemsize, 2) & 3
    dense = np.zeros((rows, 2 * count), kept.dtype)
    np.put_along_axis(dense, np.arange(count) // 2 * 4 + places.reshape(rows, count), kept, 1)
    return dense
