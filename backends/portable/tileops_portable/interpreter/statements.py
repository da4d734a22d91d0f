"""Turn TileLang's statements into Python closures."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import tilelang
from tilelang import tvm
from tilelang.ir import get_stmt_span

from tileops_portable.assertions import FAIL
from tileops_portable.interpreter.boxes import Indices
from tileops_portable.interpreter.buffers import allocate
from tileops_portable.interpreter.expressions import Expressions, name_of, unknown
from tileops_portable.interpreter.functions import COMBINERS
from tileops_portable.interpreter.lanes import (
    ACTIVE,
    ALL,
    FAILURES,
    NEST,
    NONE,
    THREADS,
    Array,
    Evaluator,
    Leave,
    Node,
    Runner,
    Scope,
    loop_index,
    run_on,
    unsupported,
    varies,
)
from tileops_portable.interpreter.registers import Nest
from tileops_portable.interpreter.tiles import TileOperators
from tileops_portable.language import EXCHANGE

# Copies land at once here, and threads move in step.
_NO_EFFECT = ("prefetch_l2", "ptx_commit_group", "ptx_wait_group", "sync_warp", "tvm_storage_sync")
_DEFAULT_THREADS = (128, 1, 1)


class Statements:
    """A `T.Parallel` loop runs at once, with an array for its index; other loops run in order."""

    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._value = expressions.compile
        self._tiles = TileOperators(expressions)
        self._parallel = expressions.parallel
        self._breaks: list[int | None] = []
        """For each enclosing loop that runs in order, the slot of the lanes that broke out."""
        self._statements: dict[str, Callable[[Node], Runner]] = {
            "AssertStmt": lambda node: self._assert(node.condition, str(node)),
            "AttrStmt": lambda node: self.compile(node.body),
            "Bind": self._bind,
            "BufferStore": self._store,
            "Evaluate": self._evaluate,
            "For": self._for,
            "IfThenElse": self._branch,
            "SBlockRealize": self._block,
            "SeqStmt": self._sequence,
            "While": self._while,
        }
        self._calls: dict[str, Callable[[Node], Runner]] = {
            **dict.fromkeys(_NO_EFFECT, lambda call: _nothing),
            **dict.fromkeys(("break_loop", "continue_loop", "loop_break"), self._jump),
            **{f"atomic_{how}_elem_op": self._atomic for how in ("add", "max", "min", "or")},
            "assume": self._assume,
            "call_extern": self._call_extern,
            "device_assert": lambda call: self._assert(call.args[0], str(call.args[0])),
            "device_assert_with_msg": lambda call: self._assert(call.args[0], call.args[1].value),
            "reducer_update": self._update_reducer,
        }

    def compile(self, node: Node) -> Runner:
        kind = type(node).__name__
        try:
            if kind not in self._statements:
                raise unsupported(f"{kind} statements")
            runner = self._statements[kind](node)
        except Exception as error:
            _locate(error, node)
            raise

        def run(scope: Scope) -> None:
            try:
                runner(scope)
            except Exception as error:
                _locate(error, node)
                raise

        return run

    def _sequence(self, node: Node) -> Runner:
        steps = [self.compile(step) for step in node.seq]
        return lambda scope: [step(scope) for step in steps]

    def _block(self, node: Node) -> Runner:
        block = node.block
        buffers = {self._expressions.declare(b): allocate(b) for b in block.alloc_buffers}
        for data, info in block.annotations.get("reducer_info_v2", {}).items():
            self._tiles.reducers[data] = str(info["op"])
        extents = [*map(int, block.annotations.get("tl.launch_threads", _DEFAULT_THREADS))]
        threads = np.indices(extents[::-1]).reshape(3, -1)[::-1]
        body = self.compile(block.body)

        def run(scope: Scope) -> None:
            scope[THREADS] = threads
            scope.update({slot: make(scope) for slot, make in buffers.items()})
            body(scope)

        return run

    def _branch(self, node: Node) -> Runner:
        condition, taken = self._value(node.condition), self.compile(node.then_case)
        other = _nothing if node.else_case is None else self.compile(node.else_case)

        def run(scope: Scope) -> None:
            holds, active = condition(scope), scope[ACTIVE]
            if not varies(holds):
                (taken if holds else other)(scope)
                return
            left = run_on(np.logical_and(active, holds), taken, scope)
            if other is not _nothing:
                left = left | run_on(np.logical_and(active, np.logical_not(holds)), other, scope)
            if left is not NONE:
                scope[ACTIVE] = active & ~left
                if not scope[ACTIVE].any():
                    raise Leave

        return run

    def _for(self, node: Node) -> Runner:
        if node.step is not None:
            raise unsupported("loops with a step")
        start, extent = self._value(node.min), self._value(node.extent)
        slot = self._expressions.slot(node.loop_var)
        if node.kind == tvm.tirx.ForKind.PARALLEL:
            return self._parallel_loop(node, slot, start, extent)
        repeat = self._repeat(node)

        def run(scope: Scope) -> None:
            first, turns = start(scope), extent(scope)

            def goes_on(turn: int) -> Array:
                scope[slot] = first + turn
                return turn < turns

            repeat(scope, goes_on)

        return run

    def _while(self, node: Node) -> Runner:
        condition, repeat = self._value(node.condition), self._repeat(node)
        return lambda scope: repeat(scope, lambda turn: condition(scope))

    def _repeat(self, loop: Node) -> Callable[[Scope, Callable[[int], Array]], None]:
        """A loop's body, which each lane runs until its condition fails or it breaks out."""
        broken = self._expressions.slot(loop)
        self._breaks.append(broken)
        body = self.compile(loop.body)
        self._breaks.pop()

        def repeat(scope: Scope, goes_on: Callable[[int], Array]) -> None:
            before = scope[ACTIVE]
            for turn in count():
                holds = goes_on(turn)
                lanes = np.logical_and(scope[ACTIVE], holds) if varies(holds) else scope[ACTIVE]
                if not (lanes.any() if varies(holds) else holds):
                    break
                scope[broken] = NONE
                run_on(lanes, body, scope)
                scope[ACTIVE] = lanes if scope[broken] is NONE else lanes & ~scope[broken]
                if scope[ACTIVE] is not ALL and not scope[ACTIVE].any():
                    break
            scope[ACTIVE] = before

        return repeat

    def _jump(self, call: Node) -> Runner:
        broken, is_break = self._breaks[-1], name_of(call) != "continue_loop"
        if broken is None and is_break:
            raise unsupported("break in T.Parallel")

        def run(scope: Scope) -> None:
            if broken is not None and is_break:
                scope[broken] = scope[broken] | scope[ACTIVE]
            raise Leave

        return run

    def _parallel_loop(self, node: Node, slot: int, start: Evaluator, extent: Evaluator) -> Runner:
        depth = len(self._parallel)
        self._parallel.append(slot)
        self._breaks.append(None)
        body = self.compile(node.body)
        self._breaks.pop()
        self._parallel.pop()

        def run(scope: Scope) -> None:
            first, turns = start(scope), extent(scope)
            if varies(first) or varies(turns):
                raise unsupported("T.Parallel over a range that differs between threads")
            scope[slot] = loop_index(int(first), int(turns), depth + self._expressions.uses_threads)
            if turns > 0 and depth:
                run_on(scope[ACTIVE], body, scope)
            elif turns > 0:
                scope[NEST] = nest = Nest()
                run_on(ALL, body, scope)  # The active threads share out every iteration.
                scope[NEST] = None
                nest.finish()

        return run

    def _operands(self, place: Node, source: Node) -> Callable[[Scope], tuple[Array, Array]]:
        """Where a statement writes, and what."""
        locate, value = self._locator(self._expressions.indices(place)), self._value(source)
        return lambda scope: locate(value(scope), scope)

    def _locator(self, indices: Indices) -> Callable[[Array, Scope], tuple[Array, Array]]:
        parallel = bool(self._parallel)

        def locate(what: Array, scope: Scope) -> tuple[Array, Array]:
            where = indices.evaluate(scope)
            if parallel and self._expressions.uses_threads:
                if any(varies(x) and x.shape[-1] > 1 for x in (*where, what, scope[ACTIVE])):
                    raise unsupported("T.Parallel over values that depend on a thread's index")
            return where, what

        return locate

    def _store(self, node: Node) -> Runner:
        access, indices = self._expressions.access(node.buffer), self._expressions.indices(node)
        locate, value = self._locator(indices), self._value(node.value)

        def run(scope: Scope) -> None:
            what = value(scope)
            box = access.box(indices, scope) if indices.may_name_a_box else None
            if not (box and box.write(what, scope[ACTIVE])):
                access.store(*locate(what, scope), scope)

        return run

    def _atomic(self, call: Node) -> Runner:
        """Outside `T.Parallel`, every active thread adds its value, even if it is the same."""
        pointer, value = call.args[:2]
        return self._combine(pointer.args[0], value, name_of(call).split("_")[1], True)

    def _bind(self, node: Node) -> Runner:
        call = node.value
        name = name_of(call) if type(call).__name__ == "Call" else None
        swaps = name == "call_extern" and call.args[0].value == EXCHANGE
        if not swaps and name != "atomic_add_ret_elem_op":
            return self._expressions.bind(node.var, call)
        if not self._parallel:
            raise unsupported("an atomic's previous value outside T.Parallel")
        pointer, given = [*call.args][swaps:][:2]
        place, slot, parallel = pointer.args[0], self._expressions.slot(node.var), [*self._parallel]
        access, operands = self._expressions.access(place.buffer), self._operands(place, given)

        def run(scope: Scope) -> None:
            """One lane at a time, from the last: a program must be right in any order."""
            indices, value = operands(scope)
            axes = (scope[axis] for axis in parallel)
            lanes, value, *spread = np.broadcast_arrays(scope[ACTIVE], value, *indices, *axes)
            scope[slot] = previous = np.zeros_like(value)
            for lane in map(tuple, np.argwhere(lanes)[::-1]):
                where = tuple(index[lane] for index in spread[: len(indices)])
                previous[lane] = access.load(where, scope)
                access.combine(where, value[lane], ALL, None if swaps else np.add, scope)

        return run

    def _update_reducer(self, call: Node) -> Runner:
        place, value = call.args
        return self._combine(place, value, self._tiles.reducers[place.buffer.data], False)

    def _combine(self, place: Node, value: Node, how: str, every_thread: bool) -> Runner:
        access, operands = self._expressions.access(place.buffer), self._operands(place, value)
        if access.private:
            raise unsupported("an atomic on a thread's own variable")
        combine, parallel = COMBINERS[how], [*self._parallel]

        def run(scope: Scope) -> None:
            axes = [scope[slot] for slot in parallel]
            if every_thread and not parallel:
                axes = [scope[THREADS][0]]
            lanes, *_ = np.broadcast_arrays(scope[ACTIVE], *axes)
            access.combine(*operands(scope), lanes, combine, scope)

        return run

    def _evaluate(self, node: Node) -> Runner:
        call = node.value
        if type(call).__name__ != "Call":
            return _nothing
        name = name_of(call)
        if name in self._calls:
            return self._calls[name](call)
        if name not in self._tiles.handlers:
            raise unknown(call)
        if self._parallel:
            raise unsupported(f"T.{name} inside T.Parallel")
        return self._tiles.handlers[name](call)

    def _call_extern(self, call: Node) -> Runner:
        if call.args[0].value != FAIL:
            raise unknown(call)
        message = str(call.args[1].value)
        return lambda scope: scope[FAILURES].append(message)

    def _assert(self, condition: Node, message: str) -> Runner:
        """The program goes on after a failed assertion, as a GPU's other threads would."""
        fails = self._fails(condition)
        return lambda scope: fails(scope) and scope[FAILURES].append(message)

    def _assume(self, call: Node) -> Runner:
        (condition,) = call.args
        fails = self._fails(condition)

        def run(scope: Scope) -> None:
            if fails(scope):
                raise AssertionError(f"the program assumes {condition}, which is false")

        return run

    def _fails(self, condition: Node) -> Evaluator:
        holds = self._value(condition)
        return lambda scope: (scope[ACTIVE] & np.logical_not(holds(scope))).any()


def _nothing(scope: Scope) -> None:
    pass


def _locate(error: Exception, statement: Node) -> None:
    """Note the innermost line that is the author's, and not one of TileLang's own macros."""
    span = get_stmt_span(statement)
    if span is None or hasattr(error, "__notes__"):
        return
    if not Path(span.source_name.name).is_relative_to(Path(tilelang.__file__).parent):
        error.add_note(f"at {span.source_name.name}:{span.line}")
