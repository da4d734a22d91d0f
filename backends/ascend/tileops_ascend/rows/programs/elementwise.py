"""activation(a), alone or times or plus b, and its gradients. Memory is the bound, and `b` loads
while `a` is activated."""

from collections.abc import Iterator

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import activate, slope
from tileops_ascend.authoring.language import Expr, ceil_div, divide, least, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Place, Reader, Writer

# As `elements.COMBINATIONS` numbers them. 0 is neither.
_TIMES, _PLUS = 1, 2


def _places(program: Program, count: Expr, width: Expr, shape: tuple[int, int]) -> Iterator[Place]:
    across = ceil_div(width, shape[1])
    for tile in program.share(ceil_div(count, shape[0]) * across):
        down, right = divide(tile, across)
        row, column = down * shape[0], right * shape[1]
        yield Place(row, column, least(count - row, shape[0]), least(width - column, shape[1]))


def elementwise(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    shape = (tile_rows, tile_width)
    A, B, Out = (program.matrix(name, dtype) for name in ("a", "b", "out"))
    count, width, activation, combination = program.integers("count width activation combination")

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, dtype), Writer(program, "y", shape, dtype)
        values, other, scratch = program.floats("values other scratch", *shape)

        with program.core("vector"):
            for place in _places(program, count, width, shape):
                reader.read(values, *place.of(A))
                activate(activation, values, other, scratch)
                with when(combination > 0):
                    reader.read(other, *place.of(B))
                with when(combination == _TIMES):
                    vector.mul(values, values, other)
                with when(combination == _PLUS):
                    vector.add(values, values, other)
                writer.write(values, *place.of(Out))


def elementwise_backward(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    shape = (tile_rows, tile_width)
    Grad, A, B, DA, DB = (program.matrix(name, dtype) for name in ("grad", "a", "b", "da", "db"))
    count, width, activation, combination = program.integers("count width activation combination")

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, dtype), Writer(program, "y", shape, dtype)
        grads, values, slopes, other, scratch = program.floats("grads x slopes other spare", *shape)

        with program.core("vector"):
            for place in _places(program, count, width, shape):
                reader.read(values, *place.of(A))
                slope(activation, slopes, values, other, scratch)
                reader.read(grads, *place.of(Grad))
                with when(combination == _TIMES):
                    activate(activation, values, other, scratch)
                    vector.mul(values, values, grads)
                    writer.write(values, *place.of(DB))
                    reader.read(other, *place.of(B))
                    vector.mul(grads, grads, other)
                vector.mul(slopes, slopes, grads)
                writer.write(slopes, *place.of(DA))
