"""Write rows into a paged cache. It is only copies, of bytes: one loads a run of several tokens,
and one for each token stores it, while the other tile loads.

A run is as much of a row as is contiguous. A row has `planes × runs` of them.
"""

from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import (
    ceil_div,
    divide,
    every,
    floor_div,
    least,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import rows_from

TOKENS, BYTES = SHAPE = (16, 2048)


def write_cache(program: Program) -> None:
    Cache, Values = program.matrix("cache", "uint8", BYTES), program.matrix("values", "uint8")
    slots = program.indices("slots")
    tokens, pages, page, planes, runs, width = program.integers(
        "tokens pages page planes runs width"
    )
    (copies,) = program.integers("copies")  # The slots for each token.
    page_step, row_step, plane_step, run_step = program.integers(
        "cache_page cache_row cache_plane cache_run"
    )

    with program.kernel():
        tiles = (program.tile("ub", f"rows_{stage}", SHAPE, "uint8") for stage in range(2))
        stages = [Channel(program, "mte2", "mte3", tile) for tile in tiles]

        with program.core("vector"):
            for item in program.share(ceil_div(tokens, len(stages) * TOKENS) * planes * runs):
                group, piece = divide(item, planes * runs)
                plane, run = divide(piece, runs)
                for byte in every(0, width, BYTES):
                    size = least(width - byte, BYTES)
                    within = plane * plane_step + run * run_step + byte
                    for index, stage in enumerate(stages):
                        first = (group * len(stages) + index) * TOKENS
                        count = least(tokens - first, TOKENS)
                        with when(count > 0):
                            with stage.fill() as tile:
                                source = first * Values.pitch + piece * width + byte
                                Values.load(rows_from(tile, 0), source, count, size)
                            with stage.drain() as tile:
                                for copy in serial(count * copies):
                                    slot = slots.read(first * copies + copy)
                                    token = floor_div(copy, copies)
                                    with when(slot >= 0, slot < pages * page):
                                        which, row = divide(slot, page)
                                        target = which * page_step + row * row_step + within
                                        Cache.store(rows_from(tile, token), target, 1, size)
