"""Turn TileLang's expressions into Python closures over a scope of values."""

from collections.abc import Callable
from operator import itemgetter, setitem

import numpy as np
from tilelang import tvm

from tileops_portable.interpreter.boxes import Indices, Side
from tileops_portable.interpreter.buffers import Access, Tile, is_private
from tileops_portable.interpreter.functions import FUNCTIONS, ON_BITS, OPERATORS
from tileops_portable.interpreter.lanes import (
    ALL,
    NONE,
    THREADS,
    Array,
    Evaluator,
    Node,
    Scope,
    choose,
    unsupported,
)
from tileops_portable.interpreter.memory import convert, numpy_dtype

_CONSTANTS = ("IntImm", "FloatImm")


def name_of(call: Node) -> str:
    """Without the dialect: `exp` for `tirx.exp`."""
    name: str = call.op.name.rpartition(".")[2]
    return name


class Expressions:
    """Compiles the expressions of one program, and numbers its variables."""

    def __init__(self) -> None:
        self.uses_threads = False
        self.parallel: list[int] = []
        """The slots of the enclosing parallel loops' indices."""
        self._slots: dict[Node, int] = {}
        self._formulas: dict[Node, Node] = {}
        self._buffers: dict[Node, Node] = {}

    def slot(self, variable: Node) -> int:
        return self._slots.setdefault(variable, len(self._slots))

    def declare(self, buffer: Node) -> int:
        if buffer.data in self._buffers:
            raise ValueError(
                f"TileLang takes {buffer.name} and an earlier parameter for one tensor, because "
                "they share an annotation; call T.Tensor once for each"
            )
        self._buffers[buffer.data] = buffer
        return self.slot(buffer.data)

    def bind(self, variable: Node, value: Node) -> Callable[[Scope], None]:
        """A thread's index, and those of `T.Persistent`, are bound before they can be known. They
        are worked out where they are used."""
        try:
            if type(value).__name__ != "Call" or name_of(value) != "launch_thread_idx":
                evaluate, slot = self.compile(value), self.slot(variable)
                return lambda scope: setitem(scope, slot, evaluate(scope))
        except NameError:
            pass
        self._formulas[variable] = value
        return lambda scope: None

    def compile(self, node: Node) -> Evaluator:
        kind = type(node).__name__
        if kind in _CONSTANTS:
            constant = node.value if kind == "IntImm" else numpy_dtype(node.dtype).type(node.value)
            return lambda scope: constant
        if kind in ("Var", "SizeVar"):
            return self._variable(node)
        if kind in ("And", "Or"):
            # As in C, the right side counts only where the left one has not decided.
            left, right = self.compile(node.a), self.compile(node.b)
            sides = (right, lambda scope: NONE) if kind == "And" else (lambda scope: ALL, right)
            return lambda scope: choose(scope, left, *sides)
        if kind in OPERATORS:
            apply, left, right = OPERATORS[kind], self.compile(node.a), self.compile(node.b)
            if type(node.b).__name__ in _CONSTANTS:
                known = right({})
                return lambda scope: apply(left(scope), known)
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
        if kind in ("Ramp", "Broadcast", "Shuffle"):
            raise unsupported("slices and vectors outside a tile operator")
        raise unsupported(f"{kind} expressions")

    def indices(self, node: Node) -> Indices:
        """Of a load or a store."""
        sides = [*map(self._side, node.indices)]
        loops = [side.loop for side in sides if side.loop is not None]
        return Indices(sides, len(set(loops)) == len(loops) and not is_private(node.buffer))

    def access(self, buffer: Node) -> Access:
        declared = self._buffers.get(buffer.data)
        if declared is None:
            raise unsupported(f"the buffer {buffer.name}, which is made from a pointer")
        whole = itemgetter(self.slot(buffer.data))
        return Access(buffer, whole if buffer.same_as(declared) else self._view(buffer, whole))

    def tile(self, node: Node) -> Callable[[Scope], Tile]:
        """A tile operator's operand: a corner, an access mode, and then the extents."""
        access, corner = self.access(node.args[0].buffer), self.indices(node.args[0]).evaluate
        extents = [self.compile(extent) for extent in node.args[2:]]
        return lambda scope: Tile(access, corner(scope), [int(size(scope)) for size in extents])

    def _load(self, node: Node) -> Evaluator:
        access, indices = self.access(node.buffer), self.indices(node)
        load, evaluate = access.load, indices.evaluate
        if not indices.may_name_a_box:
            return lambda scope: load(evaluate(scope), scope)

        def load_box(scope: Scope) -> Array:
            box = access.box(indices, scope)
            return box.read() if box else load(evaluate(scope), scope)

        return load_box

    def _side(self, index: Node) -> Side:
        offset, last = (index.a, index.b) if type(index).__name__ == "Add" else (None, index)
        if (loop := self._slots.get(last)) not in self.parallel:
            return Side(self.compile(index), None)
        return Side(None if offset is None else self.compile(offset), loop)

    def _variable(self, node: Node) -> Evaluator:
        if node in self._slots:
            return itemgetter(self._slots[node])
        if node in self._formulas:
            return self.compile(self._formulas[node])
        raise NameError(f"{node} has no value: no tensor's shape or strides give it")

    def _view(self, buffer: Node, whole: Evaluator) -> Evaluator:
        """What `T.view` and `T.reshape` make."""
        if is_private(buffer):
            raise unsupported("a view of T.alloc_local")
        dtype = numpy_dtype(buffer.dtype)
        shape, strides = ([*map(self.compile, sizes)] for sizes in (buffer.shape, buffer.strides))
        return lambda scope: np.ndarray(
            [size(scope) for size in shape],
            dtype,
            buffer=whole(scope).view(np.uint8),
            strides=[stride(scope) * dtype.itemsize for stride in strides] or None,
        )

    def _call(self, node: Node) -> Evaluator:
        name = name_of(node)
        if name == "infinity":
            infinity = numpy_dtype(node.dtype).type(np.inf)
            return lambda scope: infinity
        if name == "launch_thread_idx":
            self.uses_threads, dimension = True, node.args[0].value
            return lambda scope: scope[THREADS][dimension]
        if name == "reinterpret":
            bits, dtype = self._typed(node.args[0]), numpy_dtype(node.dtype)
            return lambda scope: bits(scope).view(dtype)
        if name == "if_then_else":
            condition, first, second = map(self.compile, node.args)
            return lambda scope: choose(scope, condition, first, second)
        if name not in FUNCTIONS and name not in ON_BITS:
            raise unknown(node)
        function = FUNCTIONS.get(name) or ON_BITS[name]
        arguments = [*map(self._typed if name in ON_BITS else self.compile, node.args)]
        return lambda scope: function(*[argument(scope) for argument in arguments])

    def _typed(self, node: Node) -> Evaluator:
        """For work on bits. Elsewhere, an integer may be held in a wider type than its own."""
        value, dtype = self.compile(node), numpy_dtype(node.dtype)
        return lambda scope: np.asarray(value(scope)).astype(dtype, copy=False)


def unknown(call: Node) -> NotImplementedError:
    name = name_of(call)
    if name.endswith("_extern") and isinstance(call.args[0], tvm.tirx.StringImm):
        return unsupported(f"the external function {call.args[0].value}")
    return unsupported(f"T.{name}")
