"""The state that each segment of a sequence starts from, so that all can be scanned at once.

Linear attention's state after a segment is the state before it, decayed, plus what the segment
writes. One launch finds the latter for every segment but the last, at about a third of a scan's
cost, and another adds them up in order.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import assume_aligned, opaque, strided, warp_size
from tileops_portable.products import Products
from tileops_portable.subquadratic.programs import walk as walking
from tileops_portable.subquadratic.programs.chunks import Cut
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import sequence_types, split
from tileops_portable.subquadratic.programs.walk import Operands
from tileops_portable.subquadratic.recurrences import PANEL, Layout, Tiling

_ROWS = 8


def segment_states(dtype: str, width: int, tiling: Tiling, layout: Layout) -> Any:
    """Not for packed sequences."""
    chunk, block_v, stages = tiling
    (K, V), Decays = sequence_types(dtype, "k", "v", layout.grouped), decays_type(chunk)
    matrices = (V.shape[2], K.shape[3], V.shape[3])
    First, Starts = (strided(name, (None, *matrices), "float32") for name in ("first", "starts"))
    Totals = strided("totals", (None, None), "float32")

    @T.prim_func
    def program(
        k: K,
        v: V,
        decays: Decays,
        first: First,
        starts: Starts,
        totals: Totals,
        write_scale: T.float32,
        resumes: T.int32,
        backwards: T.int32,
        span: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, length, heads, v_dim = v.shape
        segments = T.ceildiv(T.ceildiv(length, chunk), span)
        tensors = Operands(None, k, v, decays, None)
        cut = Cut(layout, None, length, chunk)
        blocks = walking.count_walks(cut, v, tiling, segments - 1)
        with T.Kernel(blocks, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(k, v, decays)
            slots = walking.alloc_slots(tensors, width, tiling)
            state = T.alloc_fragment((block_v, width), "float32")
            values = T.alloc_fragment((block_v, chunk), dtype)
            total = T.alloc_local((1,), "float32")

            walk = walking.find_walk(item, cut, tensors, tiling, segments - 1, span, backwards)
            walking.begin(tensors, walk, slots)
            T.clear(state)
            total[0] = 1
            for turn in T.serial(walk.turns):
                walking.wait_for_chunk(tensors, walk, turn, slots, Products())
                walking.look_ahead(tensors, walk, turn, slots)
                walking.read_values(slots, turn % stages, values)
                faded = walking.fade(walk, slots, turn % stages, values, write_scale, state)
                walking.start_writing(faded, slots.k[turn % stages, :, :], state, Products())
                total[0] *= walking.whole_decay(slots, turn % stages)
            following = opaque(walk.sequence.number * segments + walk.segment + 1)
            totals[following, walk.head] = total[0]
            for c, d in T.Parallel(block_v, width):
                starts[following, walk.head, d, walk.channel + c] = state[c, d]

        panels, bands = T.ceildiv(v_dim, PANEL), k.shape[3] // _ROWS
        with T.Kernel(batches * heads * bands * panels, threads=128) as piece:
            assume_aligned(first, starts)
            sums = T.alloc_fragment((_ROWS, PANEL), "float32")
            matrix_band, panel = split(piece, panels)
            matrix, band = split(matrix_band, bands)
            batch, head = split(matrix, heads)
            row, column = band * _ROWS, panel * PANEL
            T.clear(sums)
            if resumes > 0:
                for d, c in T.Parallel(_ROWS, PANEL):
                    sums[d, c] = first[batch, head, row + d, column + c]
                if walking.forgets(decays, batch, head, 0, backwards):
                    T.clear(sums)
            for segment in T.serial(segments):
                sequence = opaque(batch * segments + segment)
                if segment > 0:
                    decay = totals[sequence, head]
                    for d, c in T.Parallel(_ROWS, PANEL):
                        sums[d, c] = (
                            sums[d, c] * decay + starts[sequence, head, row + d, column + c]
                        )
                for d, c in T.Parallel(_ROWS, PANEL):
                    starts[sequence, head, row + d, column + c] = sums[d, c]

    return program
