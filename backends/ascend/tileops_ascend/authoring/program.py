"""A program's parameters, on-chip memory and cores."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tilelang.language as T
from tvm import DataType, tir
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tir as builder

from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    assign,
    divide,
    emit,
    every,
    floor_div,
    integer,
    let,
    scalars,
    variable,
)
from tileops_ascend.authoring.tensors import AnyFloats, Indices, Matrix

KIB = 1024
# Of UB's 192 KiB, the instruction library keeps the last 8 for itself.
CAPACITY = {"ub": 184 * KIB, "L1": 511 * KIB, "L0A": 64 * KIB, "L0B": 64 * KIB, "L0C": 128 * KIB}
_REDUCTION_ROW_BYTES = 256


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return int(math.prod(shape) * DataType(dtype).bits // 8)


class Program(ExitStack):
    """Declare the parameters, enter `kernel`, allocate the tiles, and then write each `core`.

    Every program runs one block on each cube core and its two vector cores, and a block loops
    over its share of the work.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self.workspaces: dict[str, int] = {}
        self.channels: list[Any] = []
        self.flags: Counter[object] = Counter()
        self._places: dict[Buffer, tuple[str, int]] = {}
        self._views: dict[str, Buffer] = {}
        self._used = dict.fromkeys(CAPACITY, 0)
        self._scratch_bytes = 0

    def __enter__(self) -> "Program":
        self._builder = self.enter_context(IRBuilder())
        self.enter_context(builder.prim_func())
        builder.func_name(self._name)
        self.cores = builder.arg("cores", tir.Var("cores", "int32"))
        return self

    @property
    def function(self) -> Any:
        return self._builder.get()

    def integers(self, names: str) -> list[Expr]:
        return [builder.arg(name, tir.Var(name, "int64")) for name in names.split()]

    def reals(self, names: str) -> list[Expr]:
        return [builder.arg(name, tir.Var(name, "float32")) for name in names.split()]

    def array(self, name: str, dtype: str) -> Buffer:
        """For the scalar unit to read."""
        return self._declare(name, T.Tensor((1 << 30,), dtype))

    def indices(self, name: str) -> Indices:
        narrow, wide = (self.array(f"{name}_{bits}", f"int{bits}") for bits in (32, 64))
        return Indices(narrow, wide, *self.integers(f"{name}_bits"))

    def matrix(self, name: str, dtype: str, pitch: int | None = None) -> Matrix:
        """Unless the pitch is given, it is the parameter `<name>_pitch`."""
        return self._matrices(name, {name: dtype}, pitch)[0]

    def any_floats(self, name: str, pitch: int | None = None) -> AnyFloats:
        dtypes = {f"{name}_16": "float16", f"{name}_32": "float32"}
        return AnyFloats(*self._matrices(name, dtypes, pitch), *self.integers(f"{name}_kind"))

    def _matrices(self, name: str, dtypes: dict[str, str], pitch: int | None) -> list[Matrix]:
        step = tir.Var(f"{name}_pitch", "int32") if pitch is None else pitch
        buffers = [self._declare(n, Matrix.declaration(step, dtype)) for n, dtype in dtypes.items()]
        if pitch is None:
            IRBuilder.name(f"{name}_pitch", step)  # Naming the tensor has named it too.
        return [Matrix(buffer, integer(step)) for buffer in buffers]

    def workspace(self, name: str, rows: int, columns: int, dtype: str) -> Matrix:
        """Global memory with that many rows for each block."""
        self.workspaces[name] = nbytes((rows, columns), dtype)
        return self.matrix(name, dtype, columns)

    def _declare(self, name: str, tensor: Buffer) -> Buffer:
        return IRBuilder.name(name, builder.arg(name, tensor))

    def tile(self, memory: str, name: str, shape: tuple[int, ...], dtype: str) -> Buffer:
        """Allocate on chip, for the whole of the program."""
        address = self._used[memory]
        self._used[memory] += -(-nbytes(shape, dtype) // 32) * 32
        self._check_room(memory, name)
        return self._place(memory, name, shape, dtype, address)

    def floats(self, names: str, *shape: int) -> list[Buffer]:
        return [self.tile("ub", name, shape, "float32") for name in names.split()]

    def view(
        self, tile: Buffer, shape: tuple[int, ...], dtype: str | None = None, skip: int = 0
    ) -> Buffer:
        """Another tile over the same bytes, less the first `skip`."""
        memory, address = self._places[tile]
        dtype = dtype or tile.dtype
        name = "_".join(map(str, (tile.name, *shape, dtype, skip)))
        if skip + nbytes(shape, dtype) > nbytes(tuple(map(int, tile.shape)), tile.dtype):
            raise ValueError(f"{name} is larger than {tile.name}")
        if name not in self._views:
            self._views[name] = self._place(memory, name, shape, dtype, address + skip)
        return self._views[name]

    def _place(
        self, memory: str, name: str, shape: tuple[int, ...], dtype: str, address: int
    ) -> Buffer:
        tile = IRBuilder.name(name, getattr(T, f"alloc_{memory}")(shape, dtype))
        self._places[tile] = memory, address
        return tile

    def will_reduce(self, tile: Buffer) -> None:
        rows, columns = map(int, tile.shape)
        self.keep_scratch(rows * max(2 * columns, _REDUCTION_ROW_BYTES), f"reducing {tile.name}")

    def keep_scratch(self, size: int, cause: str) -> None:
        """Leave room for the bytes that the compiler gives to a reduction, a choice or a gather."""
        self._scratch_bytes = max(self._scratch_bytes, size)
        self._check_room("ub", cause)

    def _check_room(self, memory: str, cause: str) -> None:
        """The compiler would crash, or let tiles overlap."""
        needed = self._used[memory] + (self._scratch_bytes if memory == "ub" else 0)
        if needed > CAPACITY[memory]:
            raise ValueError(
                f"with {cause}, {self._name} needs {needed} bytes of {memory.upper()}, "
                f"and a 910B has {CAPACITY[memory]}"
            )

    def share(self, count: Expr) -> Iterator[Expr]:
        """This vector core's turns of `range(count)`, in a program where each works alone."""
        return every(2 * self.block + self.half, count, 2 * self.blocks)

    @contextmanager
    def kernel(self) -> Iterator[None]:
        with T.Kernel(self.cores, is_npu=True) as (block, half), scalars():
            self._block, self._half = IRBuilder.name("block", block), IRBuilder.name("side", half)
            yield
            T.annotate_address({tile: address for tile, (_, address) in self._places.items()})

    @contextmanager
    def core(self, kind: str) -> Iterator[None]:
        """The code of the "cube" core, or of both "vector" cores, whose `half` is 0 or 1."""
        with T.Scope("C" if kind == "cube" else "V"):
            self.block = let(self._block, "block")
            self.blocks = let(self.cores, "blocks")
            self.half: Expr = let(self._half, "part") if kind == "vector" else None
            for channel in self.channels:
                channel.open(kind)
            yield
            for channel in self.channels:
                channel.close(kind)
            emit(T.barrier_all())


class Dealer:
    """Deals several runs of work out to the blocks, each from where the last one ended."""

    def __init__(self, program: Program) -> None:
        self._program, self._dealt = program, variable("dealt")

    def share(self, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """This block's part of `range(count)`, each with the number that it has had before."""
        block, blocks, dealt = self._program.block, self._program.blocks, let(self._dealt[0])
        assign(self._dealt, dealt + count)
        first = divide(block + blocks - divide(dealt, blocks)[1], blocks)[1]
        for item in every(first, count, blocks):
            yield item, floor_div(dealt + item, blocks)
