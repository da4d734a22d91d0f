"""Choose how to run the top-k program, and launch it.

A few long rows would leave most processors idle. Then one launch takes the top k of each part of
a row, and a second the top k of those. They stay in the row's order, so ties fall as before.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_portable.indexer.radix import lap_length, radix_topk
from tileops_portable.language import VECTOR_BYTES
from tileops_portable.operands import adapted, reader, scratch, view_strides
from tileops_portable.rows.places import vector_of
from tileops_portable.rows.tiling import RowTile
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, optional_dtype, round_up

_VECTOR = VECTOR_BYTES // 4
_TINY_ROW, _SHORT_ROW, _LONG_ROW = 4096, 16384, 65536


def _tile(config: Config, vector: int) -> RowTile:
    return RowTile(config["threads"], config["held"] // vector, vector)


class TopKIndices(TileKernel):
    name = "radix_topk"
    arguments = ("scores", "block_table", "k", "page_size")
    dtypes = (torch.float32,)
    asserts_bounds = True

    def decline(self, call: Call) -> str | None:
        largest = max(call.options["k"], call.options["page_size"] or 0)
        if largest > MAX_EXTENT:
            return f"it takes k and page_size up to {MAX_EXTENT}, not {largest}"
        return super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        """A thread has `held` scores in flight."""
        rows, columns = call.tensors["scores"].shape
        processors = self.target_of(call.device).processors
        if rows <= processors and columns > _TINY_ROW:
            shapes = [(1024, 16), (512, 32)]
        else:
            shapes = [(512, 32), (512, 16)] if columns > _SHORT_ROW else [(256, 16), (512, 16)]
        # A part must be several times what it passes on.
        most = columns // (8 * call.options["k"]) if columns >= _LONG_ROW else 1
        parts = max(min(processors // rows, most), 1)
        return [{"threads": threads, "held": held, "parts": parts} for threads, held in shapes]

    def launcher(self, call: Call, config: Config) -> Launcher:
        scores, target = call.tensors["scores"], self.target_of(call.device)
        rows, columns = scores.shape
        vector = vector_of(scores, columns)
        if view_strides(scores, scores.shape, vector) is None:
            vector = 1
        page, lap = call.options["page_size"] or 1, lap_length(config["threads"])
        laps = ceil_div(columns, config["parts"] * lap)
        parts = ceil_div(columns, laps * lap)
        first = target.load(
            radix_topk,
            table_dtype=optional_dtype(call, "block_table"),
            keeps_scores=parts > 1,
            tile=_tile(config, vector),
        )
        adapters = (
            reader(scores, None, vector),
            reader(call.tensors.get("block_table")),
            reader(call.outputs["indices"]),
        )
        if parts == 1:
            return adapted(first, adapters, None, page, 1, laps)

        tile = _tile(config, _VECTOR)
        second = target.load(radix_topk, table_dtype="int32", keeps_scores=False, tile=tile)
        shape = rows, parts * round_up(call.options["k"], _VECTOR)

        def launch(scores: Tensor, block_table: Tensor | None, indices: Tensor) -> None:
            slots = scratch(shape, torch.int32, call.device)
            kept = scratch(shape, torch.float32, call.device)
            first(scores, block_table, slots, kept, page, parts, laps)
            # To the second launch, the slots are a table of pages with one row each.
            second(kept, slots, indices, None, 1, 1, ceil_div(shape[1], lap))

        return adapted(launch, adapters)
