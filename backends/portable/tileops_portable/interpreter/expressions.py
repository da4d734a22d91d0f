"""Turn TileLang's expressions into Python closures over a scope of values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tileops_portable.interpreter.memory import Array, Region, convert, gather, numpy_dtype

Node = Any
Scope = dict[int, Array]
Evaluator = Callable[[Scope], Array]

_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    # As on a GPU, these two prefer a number to a NaN.
    "Min": np.fmin,
    "Max": np.fmax,
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "And": np.logical_and,
    "Or": np.logical_or,
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "tirx.bitwise_and": operator.and_,
    "tirx.bitwise_not": operator.invert,
    "tirx.bitwise_or": operator.or_,
    "tirx.bitwise_xor": operator.xor,
    "tirx.erf": lambda x: torch.erf(torch.tensor(x)).numpy(),
    "tirx.exp2": np.exp2,
    "tirx.fabs": np.abs,
    "tirx.if_then_else": np.where,
    "tirx.log2": np.log2,
    "tirx.popcount": lambda x: sum((x >> bit) & 1 for bit in range(8 * x.itemsize)),
    "tirx.rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "tirx.shift_left": operator.lshift,
    "tirx.shift_right": operator.rshift,
    "tirx.tanh": np.tanh,
    "tl.any_sync": lambda lanes, vote: np.int32(np.any(vote)),
}
_ON_BITS = ("tirx.bitwise", "tirx.popcount", "tirx.shift")


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"the interpreter does not run {what}")


class Expressions:
    """Compiles the expressions of one program, and numbers its variables."""

    def __init__(self) -> None:
        self._slots: dict[Node, int] = {}

    def slot(self, variable: Node) -> int:
        return self._slots.setdefault(variable, len(self._slots))

    def compile(self, node: Node) -> Evaluator:
        kind = type(node).__name__
        if kind in ("IntImm", "FloatImm"):
            constant = node.value if kind == "IntImm" else numpy_dtype(node.dtype).type(node.value)
            return lambda scope: constant
        if kind in ("Var", "SizeVar"):
            return operator.itemgetter(self.slot(node))
        if kind in _BINARY or (kind == "Div" and "float" in str(node.dtype)):
            apply = _BINARY.get(kind, operator.truediv)
            left, right = self.compile(node.a), self.compile(node.b)
            return lambda scope: apply(left(scope), right(scope))
        if kind == "Not":
            operand = self.compile(node.a)
            return lambda scope: np.logical_not(operand(scope))
        if kind == "Select":
            parts = [self.compile(x) for x in (node.condition, node.true_value, node.false_value)]
            return lambda scope: np.where(*[part(scope) for part in parts])
        if kind == "Cast":
            value, dtype = self.compile(node.value), numpy_dtype(node.dtype)
            return lambda scope: convert(value(scope), dtype)
        if kind == "BufferLoad":
            return self._load(node)
        if kind == "Call":
            return self._call(node)
        raise unsupported(f"{kind} expressions")

    def indices(self, node: Node) -> Callable[[Scope], tuple[Array, ...]]:
        indices = [self.compile(index) for index in node.indices]
        return lambda scope: tuple(index(scope) for index in indices)

    def region(self, node: Node) -> Callable[[Scope], Region]:
        """A tile operator's operand: a corner, an access mode, and then the extents."""
        slot, corner = self.slot(node.args[0].buffer.data), self.indices(node.args[0])
        extents = [self.compile(extent) for extent in node.args[2:]]
        return lambda scope: Region(
            scope[slot], [*map(int, corner(scope))], [int(extent(scope)) for extent in extents]
        )

    def _load(self, node: Node) -> Evaluator:
        slot, indices = self.slot(node.buffer.data), self.indices(node)
        if node.buffer.scope() == "global":
            return lambda scope: gather(scope[slot], indices(scope))
        return lambda scope: scope[slot][indices(scope)]

    def _call(self, node: Node) -> Evaluator:
        name = node.op.name
        if name == "tl.infinity":
            infinity = numpy_dtype(node.dtype).type(np.inf)
            return lambda scope: infinity
        if name == "tl.launch_thread_idx":
            return lambda scope: None  # Every launch binds these; using one is then an error.
        if name == "tirx.reinterpret":
            bits, dtype = self._typed(node.args[0]), numpy_dtype(node.dtype)
            return lambda scope: bits(scope).view(dtype)
        if name not in _FUNCTIONS:
            raise unsupported(name)
        operand = self._typed if name.startswith(_ON_BITS) else self.compile
        function, arguments = _FUNCTIONS[name], [operand(argument) for argument in node.args]
        return lambda scope: function(*[argument(scope) for argument in arguments])

    def _typed(self, node: Node) -> Evaluator:
        """For work on bits. Elsewhere, an integer may be held in a wider type than its own."""
        value, dtype = self.compile(node), numpy_dtype(node.dtype)
        return lambda scope: np.asarray(value(scope)).astype(dtype, copy=False)
