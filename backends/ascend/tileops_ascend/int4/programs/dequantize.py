"""Expand 4-bit weights. The vector unit is the bound, and above all its gathers.

A tile is 16 rows, in the order that `tileops_core.specs.int4.packing` describes. Each nibble of its
words makes a plane, which is scaled as it lies. Gathers then put the values in their places.
"""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    ceil_div,
    divide,
    every,
    floor_div,
    least,
    let,
    narrow,
    real,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import ANY, Writer

ROWS, COLUMNS = SHAPE = (16, 512)
RUNS, RUN_WORDS = 8, 128
"""A run of words holds 64 columns."""
WORDS, GROUPS = RUNS * RUN_WORDS, COLUMNS // 16


def _place_in_planes(column: Expr) -> Expr:
    """Of the first row's value."""
    run, column = divide(column, 64)
    w, column = divide(column, 16)
    c, column = divide(column, 8)
    t, e = divide(column, 2)
    return narrow((4 * e + 2 * c) * WORDS + run * RUN_WORDS + 4 * t + w)


def dequantize(program: Program) -> None:
    Codes, Scales = program.matrix("codes", "int32"), program.matrix("scales", "float32")
    Out = program.any_floats("out")
    n, k, group_size, band = program.integers("n k group_size band")
    (inverse_size,) = program.reals("inverse_size")

    with program.kernel():
        words, packed = (
            program.tile("ub", "words", (1, WORDS), "int32"),
            *program.floats("packed", GROUPS, ROWS),
        )
        loaded, writer = (
            Channel(program, "mte2", "v", words, packed),
            Writer(program, "y", SHAPE, ANY),
        )
        (planes,), (values,) = program.floats("planes", 8, WORDS), program.floats("values", *SHAPE)
        places = program.tile("ub", "places", (8, COLUMNS), "uint32")
        program.keep_scratch(4 * 8 * COLUMNS, "gathering")
        # For each word, and then again for the rows of its odd nibbles.
        scale_places = program.tile("ub", "scale_places", (2, WORDS), "uint32")
        scales, zeros = program.floats("word_scales zeros", 2, WORDS)
        word_columns, word_rows = program.floats("word_columns word_rows", RUNS, RUN_WORDS)

        def part(tile: Buffer, index: int, dtype: str = "float32", rows: int = 1) -> Buffer:
            return program.view(tile, (rows, WORDS), dtype, 4 * WORDS * index)

        def nibble(out: Buffer, source: Buffer, place: int) -> None:
            vector.shift_left(out, source, 28 - 4 * place)
            vector.shift_right(out, out, 28)

        def place_scales(into_group: Expr) -> None:
            """A word's group is the nearest whole number to (column + 8) / size - 1 / 2."""
            found, whole = part(zeros, 0), part(zeros, 1, "int32")
            vector.add(found, part(word_columns, 0), real(into_group + 8))
            vector.mul(found, found, inverse_size)
            vector.add(found, found, -0.5)
            vector.convert(whole, found)
            vector.convert(found, whole)
            vector.mul(found, found, float(ROWS))
            vector.add(found, found, part(word_rows, 0))
            vector.convert(part(scale_places, 0, "int32"), found)
            vector.add(part(scale_places, 1, "int32"), part(scale_places, 0, "int32"), 8)

        def expand() -> None:
            with loaded.drain():
                for place in range(8):
                    nibble(part(values, place, "uint32"), part(words, 0, "uint32"), place)
                vector.gather(scales, packed, scale_places)
            vector.convert(planes, part(values, 0, "int32", rows=8))
            bits = part(scales, 0, "uint32", rows=2)
            nibble(part(values, 0, "uint32", rows=2), bits, 0)
            vector.convert(zeros, part(values, 0, "int32", rows=2))
            vector.shift_right(bits, bits, 4)
            vector.shift_left(bits, bits, 4)
            for place in range(0, 8, 2):
                both = part(planes, place, rows=2)
                vector.sub(both, both, zeros)
                vector.mul(both, both, scales)
            for half in range(2):  # The last eight rows are in the odd planes.
                rows = program.view(values, (8, COLUMNS), skip=4 * 8 * COLUMNS * half)
                vector.gather(rows, part(planes, half, rows=7), places)

        with program.core("vector"):
            vector.pattern(program, places, _place_in_planes, lambda row: 16 * row)
            vector.pattern(
                program,
                word_columns,
                lambda word: real(16 * divide(word, 4)[1]),
                lambda run: 64.0 * run,
            )
            vector.pattern(
                program, word_rows, lambda word: real(floor_div(word, 16)), lambda run: 0.0
            )
            across = ceil_div(k, COLUMNS)
            for item in program.share(ceil_div(n, band) * across):
                down, right = divide(item, across)
                column = let(right * COLUMNS)
                columns = least(k - column, COLUMNS)
                group, into_group = divide(column, group_size)
                groups, runs = ceil_div(into_group + columns, group_size), ceil_div(columns, 64)
                place_scales(into_group)
                for row in every(down * band, least((down + 1) * band, n), ROWS):
                    with loaded.fill():
                        start = floor_div(row, ROWS) * Codes.pitch + right * WORDS
                        Codes.load(words, start, 1, runs * RUN_WORDS)
                        Scales.load(packed, group * Scales.pitch + row, groups, ROWS)
                    expand()
                    writer.write(
                        values, Out, row * Out.pitch + column, least(n - row, ROWS), columns
                    )
