"""The groups of a grouped product, and the zeros where there is none."""

from collections.abc import Iterator

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    Expr,
    assign,
    ceil_div,
    clamp,
    divide,
    least,
    let,
    serial,
    variable,
    when,
)
from tileops_ascend.authoring.program import Program

ROWS, COLUMNS = 16, 1024


class Groups:
    """They cut the rows, or for the gradient of the matrices, the depth."""

    def __init__(self, program: Program) -> None:
        self._ends = program.indices("offsets")
        self.count, of_depth = program.integers("groups of_depth")
        self.of_depth, self.of_rows = of_depth > 0, of_depth == 0

    def each(self, total: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Its number, start and size. With no offsets, one group has all."""
        reached = variable("reached")
        for group in serial(self.count):
            start = let(reached[0])
            end = clamp(self._ends.read(group, total), start, total)
            assign(reached, end)
            yield group, start, let(end - start)


def clear(program: Program) -> None:
    """Zero the rows past the last group, or the `rows` of each group with no depth."""
    Out, groups = program.matrix("out", "float16"), Groups(program)
    total, rows, columns = program.integers("total rows columns")

    with program.kernel():
        zeros = program.tile("ub", "zeros", (ROWS, COLUMNS), "float16")

        def zero(first: Expr, count: Expr) -> None:
            across = ceil_div(columns, COLUMNS)
            for tile in program.share(ceil_div(count, ROWS) * across):
                down, right = divide(tile, across)
                row, column = down * ROWS, right * COLUMNS
                size = least(count - row, ROWS), least(columns - column, COLUMNS)
                Out.store(zeros, (first + row) * Out.pitch + column, *size)

        with program.core("vector"):
            vector.fill(program.view(zeros, (ROWS, COLUMNS // 2), "float32"), 0.0)
            order("v", "mte3")
            for group, start, size in groups.each(total):
                with when(groups.of_depth, size == 0):
                    zero(group * rows, rows)
                with when(groups.of_rows, group == groups.count - 1):
                    zero(start + size, total - start - size)
