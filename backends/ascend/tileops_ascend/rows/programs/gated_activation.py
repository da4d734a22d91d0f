"""activation(gate) · up. Memory is the bound, and `up` loads while the gate is activated."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import activate
from tileops_ascend.authoring.language import ceil_div, divide, least
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer


def gated_activation(program: Program, dtype: str, tile_rows: int, tile_width: int) -> None:
    shape = (tile_rows, tile_width)
    Gate, Up, Out = (program.matrix(name, dtype) for name in ("gate", "up", "out"))
    count, width, activation = program.integers("count width activation")

    with program.kernel():
        reader, writer = Reader(program, "x_in", shape, dtype), Writer(program, "y", shape, dtype)
        values, other, scratch = program.floats("values other scratch", *shape)

        with program.core("vector"):
            across = ceil_div(width, tile_width)
            for tile in program.share(ceil_div(count, tile_rows) * across):
                down, right = divide(tile, across)
                row, column = down * tile_rows, right * tile_width
                size = least(count - row, tile_rows), least(width - column, tile_width)
                reader.read(values, Gate, row * Gate.pitch + column, *size)
                activate(activation, values, other, scratch)
                reader.read(other, Up, row * Up.pitch + column, *size)
                vector.mul(values, values, other)
                writer.write(values, Out, row * Out.pitch + column, *size)
