"""`topk_indices`.

A few long rows would leave most processors idle. Then one launch takes the top k of each part of
a row, and a second the top k of those. They stay in the row's order, so ties fall as before.
"""

from collections.abc import Sequence

import torch

from tileops.backend import Config, Program, Steps
from tileops_portable.authoring import (
    MAX_EXTENT,
    VECTOR_BYTES,
    RowTile,
    TileKernel,
    ceil_div,
    round_up,
)
from tileops_portable.latent.attention import program

WORD = 32
_VECTOR = VECTOR_BYTES // 4
_TINY_ROW, _SHORT_ROW, _LONG_ROW = 4096, 16384, 65536


def lap_length(threads: int) -> int:
    """The columns that a block marks at a time: each thread has a word of bits."""
    return threads * WORD


def _radix(config: Config, vector: int, table_dtype: str | None, keeps_scores: bool) -> Program:
    tile = RowTile(config["threads"], config["held"] // vector, vector)
    return program(
        "radix:radix_topk", table_dtype=table_dtype, keeps_scores=keeps_scores, tile=tile
    )


class TopKIndices(TileKernel):
    name = "radix_topk"
    arguments = ("scores", "block_table", "k", "page_size")
    dtypes = (torch.float32,)
    asserts_bounds = True

    def decline(self) -> str | None:
        if (largest := max(self.options["k"], self.options["page_size"] or 0)) > MAX_EXTENT:
            return f"it takes k and page_size up to {MAX_EXTENT}, not {largest}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        """A thread has `held` scores in flight."""
        (rows, columns), processors = self.first.shape, self.target.processors
        if rows <= processors and columns > _TINY_ROW:
            shapes = [(1024, 16), (512, 32)]
        else:
            shapes = [(512, 32), (512, 16)] if columns > _SHORT_ROW else [(256, 16), (512, 16)]
        # A part must be several times what it passes on.
        most = columns // (8 * self.options["k"]) if columns >= _LONG_ROW else 1
        parts = max(min(processors // rows, most), 1)
        return [{"threads": threads, "held": held, "parts": parts} for threads, held in shapes]

    def steps(self, config: Config, step: Steps) -> None:
        scores, indices = self.first, self.outputs["indices"]
        (rows, columns), lap = scores.shape, lap_length(config["threads"])
        vector = _VECTOR if scores.in_rows(scores.shape, _VECTOR) else 1
        laps = ceil_div(columns, config["parts"] * lap)
        parts = ceil_div(columns, laps * lap)
        slots, kept = indices, None
        if parts > 1:
            shape = rows, parts * round_up(self.options["k"], _VECTOR)
            slots = step.scratch("slots", shape, torch.int32)
            kept = step.scratch("kept", shape, torch.float32)
        step.launch(
            _radix(config, vector, self.dtype_of("block_table"), keeps_scores=parts > 1),
            scores=step.read(scores, align=vector),
            block_table=step.read(self.inputs.get("block_table")),
            indices=slots,
            kept=kept,
            page=self.options["page_size"] or 1,
            parts=parts,
            laps=laps,
        )
        if parts > 1:  # To the second launch, the slots are a table of pages with one row each.
            second = _radix(config, _VECTOR, "int32", keeps_scores=False)
            whole = {"page": 1, "parts": 1, "laps": ceil_div(slots.shape[1], lap)}
            step.launch(second, scores=kept, block_table=slots, indices=indices, **whole)
