"""TileLang's operators on whole tiles. A block runs each once, whichever threads are active."""

from collections.abc import Callable

import numpy as np

from tileops_portable.interpreter.expressions import Expressions, name_of
from tileops_portable.interpreter.functions import COMBINERS
from tileops_portable.interpreter.lanes import Array, Node, Runner, Scope, unsupported
from tileops_portable.interpreter.memory import Region, convert, numpy_dtype


class TileOperators:
    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._value = expressions.compile
        self.reducers: dict[Node, str] = {}
        """How each `T.alloc_reducer` combines its updates."""
        self.handlers: dict[str, Callable[[Node], Runner]] = {
            "async_copy": self._copy,
            "atomicadd": self._atomic,
            "atomicmax": self._atomic,
            "atomicmin": self._atomic,
            "copy": self._copy,
            "cummax": self._scan,
            "cumsum": self._scan,
            "fill": self._fill,
            "finalize_reducer_v2": self._copy,
            "gemm": self._gemm,
            "gemm_sp": self._sparse_gemm,
            "reduce": self._reduce,
            "reducer_init": self._start_reducer,
            "transpose": self._transpose,
        }

    def _region(self, node: Node) -> Callable[[Scope], Region]:
        tile = self._expressions.tile(node)
        return lambda scope: tile(scope).region(scope)

    def _copy(self, call: Node) -> Runner:
        source, destination = map(self._expressions.tile, call.args)
        dtype = numpy_dtype(call.args[1].args[0].dtype)

        def run(scope: Scope) -> None:
            old, new = source(scope), destination(scope)
            if old.is_per_lane() or new.is_per_lane():
                for start, end in zip(old.places(), new.places(), strict=True):
                    new.access.store(end, convert(old.access.load(start, scope), dtype), scope)
            else:
                new.region(scope).write(convert(old.region(scope).read(), dtype))

        return run

    def _fill(self, call: Node) -> Runner:
        destination, filler = self._expressions.tile(call.args[0]), self._value(call.args[1])

        def run(scope: Scope) -> None:
            tile, value = destination(scope), filler(scope)
            if tile.is_per_lane():
                for place in tile.places():
                    tile.access.store(place, value, scope)
            else:
                tile.region(scope).write(value)

        return run

    def _transpose(self, call: Node) -> Runner:
        read, write = map(self._region, call.args)
        return lambda scope: write(scope).write(read(scope).read().swapaxes(-1, -2))

    def _atomic(self, call: Node) -> Runner:
        source, write = call.args[0], self._region(call.args[1])
        combine = COMBINERS[name_of(call).removeprefix("atomic")]
        is_tile = type(source).__name__ == "Call" and name_of(source) == "region"
        operand = self._region(source) if is_tile else self._value(source)

        def run(scope: Scope) -> None:
            region, value = write(scope), operand(scope)
            old = region.read()
            value = value.read().reshape(old.shape) if is_tile else value
            region.write(combine(old, convert(value, old.dtype)))

        return run

    def _scan(self, call: Node) -> Runner:
        source, destination, dim, reverse = call.args
        read, write = map(self._region, (source, destination))
        combine, axis = COMBINERS[name_of(call).removeprefix("cum")], dim.value
        flip = (axis,) if reverse.value else ()
        return lambda scope: write(scope).write(
            np.flip(combine.accumulate(np.flip(read(scope).read(), flip), axis), flip)
        )

    def _reduce(self, call: Node) -> Runner:
        source, destination, kind, dim, clear = call.args
        read, write = map(self._region, (source, destination))
        name, axis, keep = kind.value.removeprefix("abs"), dim.value, not clear.value
        prepare = np.asarray if name == kind.value else np.abs
        combine = COMBINERS[name]
        if call.annotations.get("nan_propagate"):
            combine = np.maximum if name == "max" else np.minimum

        def run(scope: Scope) -> None:
            region = write(scope)
            values = prepare(convert(read(scope).read(), region.dtype))
            result = combine.reduce(values, axis=axis).reshape(region.shape)
            region.write(combine(result, region.read()) if keep else result)

        return run

    def _start_reducer(self, call: Node) -> Runner:
        if len(call.args) > 1:
            return self._fill(call)
        buffer, region = call.args[0].args[0].buffer, self._region(call.args[0])
        start = _neutral(self.reducers[buffer.data], numpy_dtype(buffer.dtype))
        return lambda scope: region(scope).write(start)

    def _gemm(self, call: Node) -> Runner:
        a, b, c, trans_a, trans_b, *rest = call.args
        left, right, accumulator = map(self._region, (a, b, c))
        flips = bool(trans_a.value), bool(trans_b.value)
        clear = self._value(rest[4])  # After M, N, K and the warp policy.

        def run(scope: Scope) -> None:
            x, y = map(_matrix, (left(scope).read(), right(scope).read()), flips)
            region = accumulator(scope)
            product = x @ y
            region.write(product if clear(scope) else product + region.read())

        return run

    def _sparse_gemm(self, call: Node) -> Runner:
        a, e, b, c, *rest = call.args
        kept, places, right, accumulator = map(self._region, (a, e, b, c))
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


def _neutral(combiner: str, dtype: np.dtype[np.generic]) -> Array:
    if combiner not in ("max", "min"):
        return convert(COMBINERS[combiner].identity, dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        return limits.min if combiner == "max" else limits.max
    if dtype.kind == "b":
        return combiner == "min"
    return -np.inf if combiner == "max" else np.inf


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
