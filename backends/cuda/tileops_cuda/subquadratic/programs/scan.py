"""The gated delta rule in one launch, and the two scans of its backward pass.

Memory is the bound: nothing but the call's own tensors, and the backward pass's records, leaves the
block. It walks one head of one sequence, with a role for each warpgroup:

- One warp loads keys and queries. Another for each scanner loads values, and stores results.
- Four or eight warps take turns to solve the chunks ahead, each on its own (`solver.py`).
- One or two scanners hold the state (`scanner.py`).
"""

from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_cuda.subquadratic.delta import CHUNK, SPAN, WIDTH, Variant
from tileops_cuda.subquadratic.programs import blocks, scanner, solver
from tileops_cuda.subquadratic.programs.blocks import PANEL_BYTES, column_of, lane, row_of
from tileops_cuda.subquadratic.programs.instructions import PRELUDE
from tileops_cuda.subquadratic.programs.stages import Stages, Walk, alloc_stages
from tileops_portable.language import Buffer, Expr, opaque, optional, quotient, strided
from tileops_portable.subquadratic.programs.chunks import Cut, assert_edges, edges_type
from tileops_portable.subquadratic.programs.decays import in_base_2
from tileops_portable.subquadratic.programs.delta_scan import records_type
from tileops_portable.subquadratic.programs.tiles import gate_type, sequence_types, split
from tileops_portable.subquadratic.recurrences import PANEL, Layout

# For a thread of the movers, the solvers and the scanners, by the warpgroups in a block.
_REGISTERS = {3: (40, 232, 232), 4: (40, 152, 160)}


@T.macro
def _load_keys(
    stages: Stages, walk: Walk, k: Buffer, q: Buffer, log_decay: Buffer, key_head: Expr
) -> None:
    for turn in rolled(walk.turns):
        tile = stages.key_tile(turn)
        barrier = T.meta_var(stages.keys.barrier(turn))
        stages.keys.wait_empty(turn)
        T.mbarrier_arrive_expect_tx(barrier, 2 * stages.variant.readers * SWIZZLE_BYTES)
        for panel in (0, 1):
            place = T.meta_var((walk.batch, walk.row(turn), key_head, panel * PANEL))
            blocks.start_loading(k, place, tile.panel(panel), CHUNK, barrier)
            if stages.variant.task != "recall":
                blocks.start_loading(q, place, tile.panel(panel).below(CHUNK), CHUNK, barrier)
        if stages.variant.channels:
            blocks.prefetch(log_decay, (walk.batch, walk.row(turn), walk.head, 0), (CHUNK, WIDTH))


@T.macro
def _move_values(
    stages: Stages, walk: Walk, v: Buffer, results: tuple[Buffer, ...], index: Expr, channel: Expr
) -> None:
    """A slot's results leave, and then the values of its next turn come."""
    ahead = T.meta_var(stages.values.slots // stages.variant.scanners)
    for turn in rolled(walk.turns + ahead):
        step = opaque(stages.value_step(turn, index))
        tile = stages.value_tile(step)
        barrier = T.meta_var(stages.values.barrier(step))
        if turn >= ahead:
            stages.values.wait_empty(step)
            done = T.meta_var((walk.batch, walk.row(turn - ahead), walk.head, channel))
            count = opaque(walk.count(turn - ahead))
            for part in tuple(range(len(results))):
                blocks.write_rows(tile.panel(part), (CHUNK, PANEL), results[part], done, count)
            T.sync_warp()
        if T.And(turn < walk.turns, lane() == 0):
            T.mbarrier_arrive_expect_tx(barrier, PANEL_BYTES)
            place = T.meta_var((walk.batch, walk.row(turn), walk.head, channel))
            blocks.start_loading(v, place, tile, CHUNK, barrier)


@T.macro
def _scan(
    stages: Stages,
    walk: Walk,
    state: Buffer,
    index: Expr,
    records: Buffer,
    corner: tuple[Expr, ...],
) -> None:
    """`corner` is the sequence's first record, and this warp's first channel."""
    for number in rolled(walk.turns):
        step, chunk = opaque(stages.value_step(number, index)), opaque(walk.chunk(number))
        tiles = stages.key_tile(number), stages.solved_tile(number), stages.value_tile(step)
        turn = scanner.Turn(stages, number, step, walk.count(number), *tiles)
        held = blocks.rounded(state)
        blocks.pin(held)
        if stages.variant.task != "output":
            if T.Or(chunk % 2 == int(walk.backwards), number == 0):
                place = T.meta_var((corner[0] + chunk // 2, corner[1], walk.head, 0))
                rows = T.meta_var(records.shape[1] - corner[1])
                blocks.write_through(held, stages.spare_tile(index), records, place, rows)
        stages.solved.wait_full(number)  # Its solver has seen the keys land.
        (scanner.backwards if walk.backwards else scanner.forwards)(turn, state, held)


def _state_entry(number: Expr, head: Expr, channel: Expr, entry: Expr) -> tuple[Expr, ...]:
    return number, head, column_of(entry), channel + row_of(entry)


@T.macro
def _forget(state: Buffer, walk: Walk, log_decay: Buffer, channels: bool) -> None:
    """What the first token forgets. A factor of 0 would keep a NaN."""
    token = T.meta_var((walk.batch, walk.first, walk.head))
    for n in T.unroll(WIDTH // 4 if channels else 1):
        first = T.meta_var(n // 2 * 4 + n % 2)
        gate = log_decay[(*token, column_of(first)) if channels else token]
        forgets = T.And(walk.turns > 0, T.exp2(in_base_2(gate)) == 0)
        for i in T.unroll(2 if channels else WIDTH // 2):
            entry = T.meta_var(first + 2 * i if channels else i)
            state[entry] = T.Select(forgets, T.float32(0), state[entry])


def delta_scan(variant: Variant) -> Any:
    task, scanners, layout = variant.task, variant.scanners, Layout(True, variant.edges)
    Q, K, V, Out, Rest = sequence_types("bfloat16", "q k", "v out remainders", grouped=True)
    Rest = Rest if task == "recall" else optional(1, None)
    LogDecay, Beta = (
        gate_type("log_decay", variant.decay, 3 + variant.channels),
        gate_type("beta", variant.beta),
    )
    Records = optional(1, None) if task == "output" else records_type("records", "bfloat16")
    First, Last = (strided(name, (None,) * 4, "float32") for name in ("first", "last"))
    Edges, groups = edges_type(layout), 1 + variant.solvers // 4 + scanners
    of_movers, of_solvers, of_scanners = _REGISTERS[groups]

    @T.prim_func
    def program(
        q: Q, k: K, v: V, log_decay: LogDecay, beta: Beta, edges: Edges, first: First, out: Out,
        remainders: Rest, records: Records, last: Last, scale: T.float32, resumes: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        batches, length, heads, v_dim = v.shape
        cut, parts = Cut(layout, edges, length, SPAN), T.ceildiv(v_dim, scanners * PANEL)
        if variant.packed and task != "pull":  # An assertion would serialise the scan's WGMMAs.
            with T.Kernel(1, threads=WARPGROUP) as block:
                assert_edges(cut, "gated_delta_rule", block)
        count = cut.count_sequences(batches) * heads * parts
        with T.Kernel(count, threads=groups * WARPGROUP, prelude=PRELUDE) as item:
            stages = alloc_stages(variant)
            rest, part = split(item, parts)
            number, head = split(rest, heads)
            sequence = cut.sequence(number, None)
            start = 0 if sequence.start is None else sequence.start.first
            end = length if sequence.start is None else sequence.start.end
            turns = opaque(quotient(end - start + CHUNK - 1, CHUNK))
            walk = Walk(sequence.batch, head, start, end, turns, task == "pull")
            thread = T.get_thread_binding()
            warp = opaque(pipeline.uniform(thread // WARP))

            if thread < WARPGROUP:
                T.dec_max_nreg(of_movers)
                if warp < scanners:
                    results = T.meta_var((out, remainders) if task == "recall" else (out,))
                    _move_values(stages, walk, v, results, warp, (part * scanners + warp) * PANEL)
                elif thread == WARPGROUP - WARP:
                    _load_keys(stages, walk, k, q, log_decay, cut.key_head(head, heads, k))
            elif thread < (groups - scanners) * WARPGROUP:
                T.inc_max_nreg(of_solvers)
                solver.solve_chunks(stages, walk, warp - 4, (log_decay, beta), scale)
            else:
                T.inc_max_nreg(of_scanners)
                index = opaque(warp // 4 - (groups - scanners))
                channel = opaque((part * scanners + index) * PANEL + 16 * blocks.warp())
                state = blocks.zeros(WIDTH // 16)
                if resumes > 0:
                    for e in T.unroll(WIDTH // 2):
                        state[e] = first[_state_entry(number, head, channel, e)]
                    if task != "pull":
                        _forget(state, walk, log_decay, variant.channels)
                record = walk.batch * T.ceildiv(length, SPAN) + sequence.first_chunk
                _scan(stages, walk, state, index, records, (record, channel))
                if task != "recall":
                    for e in T.unroll(WIDTH // 2):
                        last[_state_entry(number, head, channel, e)] = state[e]

    return program
