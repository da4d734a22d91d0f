"""Hopper's loop for weights in 4 bits, with up to 128 tokens in a tile.

Reading the codes is the bound if a word of them is expanded in under 30 cycles, and that takes
several warps on each scheduler. Calls are short, so the program is too: a block has one tile.

- A slot holds 128 columns: two panels of tokens, then the codes, then any scales.
- A consumer warp expands 16 rows into the registers of a product's first operand.
- The consumers form `parts`, which take the slots in turn. So a short tile keeps them all at work.
- The weight has its own loaders, which need not wait for the launch that writes the tokens.
- The sums meet in shared memory, in a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import BARRIER_BYTES, SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.int4.programs import instructions
from tileops_cuda.int4.teams import DEPTH, MOST_SLOTS, Team
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs.dense_loop import for_value, rolled
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS
from tileops_portable.language import Buffer, Expr, divide, opaque

PASS_CONFIGS = {**pipeline.PASS_CONFIGS, "tl.disable_safe_memory_legalize": True}
PANELS = DEPTH // TILE_COLUMNS
RUN = 4
"""The columns of the result that a thread finishes together."""

_PRELUDE = """
__device__ __forceinline__ void fetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
// Its branch comes first in the code, which is still on its way from memory.
__device__ __forceinline__ int likely(bool condition) { return __builtin_expect(condition, 1); }
__device__ __forceinline__ void store_sum(int to, float sum) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(sum) : "memory");
}
__device__ __forceinline__ void store_run(float* to, const float* sums) {
  __stwb((float4*)to, make_float4(sums[0], sums[1], sums[2], sums[3]));
}
__device__ __forceinline__ float load_sum(int from) {
  float sum;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(sum) : "r"(from) : "memory");
  return sum;
}
__device__ __forceinline__ void load_matrices_at(int* to, int row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
    : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
"""


def held(value: Expr) -> Expr:
    """In a register. The compiler would work it out again in each step."""
    return opaque(T.shfl_xor(value, 0))


@dataclass(frozen=True)
class Share:
    """A program's last parameters, which `Cut.share` gives."""

    parts: Expr
    rows: Expr
    box: Expr
    """The most tokens in a tile."""
    width: Expr
    """Those that a slot has room for."""
    slot_bytes: Expr
    slots: Expr
    columns: Expr
    """The tiles side by side."""


@dataclass(frozen=True)
class Work:
    """A block's tile."""

    matrix: Expr
    token: Expr
    tokens: Expr
    column: Expr
    """The weight's first row."""
    first_step: Expr
    steps: Expr
    layer: Expr = 0
    """Which slice of K."""


class Reader(Protocol):
    def read(self, at: Expr, step: Expr) -> None:
        """Take this thread's share of the codes that start at that address."""

    def expand(self, pairs: Buffer, panel: int) -> None:
        """Give the panel's 16 registers."""


class Weight(Protocol):
    """A format. A tile has equal runs of rows from so many `halves` of the matrix."""

    halves: int
    row_bytes: int
    """In a slot."""
    prelude: str

    def maps(self) -> list[Expr]: ...

    def load_once(self, block: "Block") -> None:
        """Fill the block's spare bytes. Each half tells the barrier after the slots'."""

    def load(self, block: "Block", to: Expr, barrier: Expr, step: Expr) -> None: ...

    def consume(self, block: "Block", tile: Expr, loop: Callable[[Reader], None]) -> None:
        """Run the loop, for the warp with that tile of 16 rows."""


@dataclass(frozen=True)
class Block:
    team: Team
    share: Share
    work: Work
    start: Expr

    def panel(self, index: int) -> Expr:
        """Its place in a slot. The codes come after the last."""
        return (
            index * SWIZZLE_BYTES * (self.team.tokens if self.team.in_warps else self.share.width)
        )

    @property
    def sums(self) -> "Sums":
        return Sums(self.team, self.share, self.start)

    @property
    def spare(self) -> Expr:
        return self.start + self.share.slots * self.share.slot_bytes

    def full(self, slot: Expr) -> Expr:
        return self.start + self.team.ring_bytes + 16 * slot


@dataclass(frozen=True)
class Sums:
    """In shared memory, as `[part, token, row]`."""

    team: Team
    share: Share
    address: Expr

    @property
    def pitch(self) -> Expr:
        return self.share.rows + RUN

    def of(self, part: Expr, token: Expr, row: Expr) -> Expr:
        return 4 * ((part * self.share.width + token) * self.pitch + row)


@T.macro
def _for_steps(block: Block, first: Expr, stride: Expr, take: Callable[..., None]) -> None:
    """Call `take` with a step, its slot, that slot's first barrier, and the lap."""
    step, slot, lap = (
        T.alloc_local((1,), "int32"),
        T.alloc_local((1,), "int32"),
        T.alloc_local((1,), "int32"),
    )
    step[0], slot[0], lap[0] = block.work.first_step + first, first, 0
    for _ in rolled(divide(block.work.steps + stride - 1 - first, stride)):
        take(step[0], block.start + slot[0] * block.share.slot_bytes, block.full(slot[0]), lap[0])
        step[0] += stride
        wraps = opaque(T.cast(slot[0] + stride >= block.share.slots, "int32"))
        slot[0] = T.Select(wraps != 0, first, slot[0] + stride)
        lap[0] = lap[0] ^ wraps


@T.macro
def _load_weight(
    block: Block, weight: Weight, step: Expr, slot: Expr, full: Expr, lap: Expr
) -> None:
    ptx.call("await_lap", full + 8, lap ^ 1)
    ptx.call("expect_bytes", full, block.share.rows * weight.row_bytes)
    weight.load(block, slot + block.panel(PANELS), full, step)


@T.macro
def _load_tokens(block: Block, a: Buffer, step: Expr, slot: Expr, full: Expr, lap: Expr) -> None:
    ptx.call("await_lap", full + 8, lap ^ 1)
    ptx.call("expect_bytes", full, block.share.box * (2 * DEPTH))
    for panel in tuple(range(PANELS)):
        to = slot + block.panel(panel)
        corner = T.meta_var((step * DEPTH + panel * TILE_COLUMNS, block.work.token, 0))
        ptx.call("load_box<0>", ptx.tensor_map(a, block.share.box), to, full, *corner)


@dataclass(frozen=True)
class _Consumer:
    """A thread's registers."""

    block: Block
    reader: Reader
    sums: Buffer
    pairs: Buffer
    lane: Expr
    strips: Buffer
    """Where it reads 8 tokens in each half of a panel."""
    last: Buffer
    """The barrier that frees the slot before this one, or 0."""


@T.macro
def _multiply_in_warp(own: _Consumer, panel: int, at: Expr) -> None:
    tokens = T.alloc_local((4,), "int32")
    for strip in T.unroll(2):
        ptx.call("load_matrices_at", tokens.data, at + own.strips[strip])
        for half in T.unroll(2):
            first = T.meta_var(16 * panel + 8 * strip + 4 * half)
            instructions.multiply(own.sums[0], own.pairs[first], tokens[2 * half])


@T.macro
def _multiply(own: _Consumer, width: int, step: Expr, slot: Expr, full: Expr, lap: Expr) -> None:
    """One panel's WGMMAs run while the next is expanded, and so a slot is freed a panel late."""
    ptx.call("await_lap", full, lap)
    own.reader.read(slot + own.block.panel(PANELS), step)
    for panel in tuple(range(PANELS)):
        if not own.block.team.in_warps:
            T.wait_wgmma(1)
        if panel == 1:
            ptx.call("arrive_if<0>", T.And(own.lane == 0, own.last[0] != 0), own.last[0])
        own.reader.expand(own.pairs, panel)
        tokens = slot + own.block.panel(panel)
        if own.block.team.in_warps:
            _multiply_in_warp(own, panel, tokens)
        else:
            pairs = T.meta_var(T.address_of(own.pairs[16 * panel]))
            ptx.call("pin_pairs", pairs)
            T.warpgroup_arrive()
            ptx.call(f"multiply_{width}", own.sums.data, pairs, tokens >> 4)
            T.warpgroup_commit_batch()
    own.last[0] = full + 8


@T.macro
def _multiply_width(own: _Consumer, part: Expr, first: Expr, width: int) -> None:
    """`first` is where this thread's first sum goes."""
    block, met = own.block, own.block.sums
    _for_steps(block, part, block.share.parts, partial(_multiply, own, width))
    if not own.block.team.in_warps:
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(own.sums, num_regs=width // 2)
    pipeline.named_sync(1, WARPGROUP * block.team.consumers)
    for i in T.unroll(width // 2):
        at = T.meta_var(first + met.of(0, i // 4 * 8 + i % 2, i // 2 % 2 * 8))
        ptx.call("store_sum", at, own.sums[i])


@T.macro
def _multiply_all(block: Block, part: Expr, tile: Expr, reader: Reader) -> None:
    sums = T.alloc_local((block.team.tokens // 2,), "float32")
    team, lane = block.team, held(T.get_thread_binding() % WARP)
    pairs, strips = T.alloc_local((16 * PANELS,), "int32"), T.alloc_local((2,), "int32")
    own = _Consumer(block, reader, sums, pairs, lane, strips, T.alloc_local((1,), "int32"))
    own.last[0] = 0
    T.clear(sums)
    if team.in_warps:
        for strip in T.unroll(2):
            strips[strip] = held(lane % 8 * SWIZZLE_BYTES + (4 * strip + lane // 8 ^ lane % 8) * 16)
    else:
        T.warpgroup_fence_operand(sums, num_regs=team.tokens // 2)
    rounded = opaque(block.work.tokens + team.widths[0] - 1)
    first = opaque(block.start + block.sums.of(part, lane % 4 * 2, tile * TILE_ROWS + lane // 4))
    for_value(rounded, team.widths, partial(_multiply_width, own, part, first))


@T.macro
def _consume(block: Block, weight: Weight, warp: Expr) -> None:
    part = opaque(pipeline.uniform(divide(warp, block.share.rows >> 4)))
    tile = opaque(warp - part * (block.share.rows >> 4))
    weight.consume(block, tile, partial(_multiply_all, block, part, tile))
    pipeline.named_sync(1, WARPGROUP * block.team.consumers)


@T.macro
def deal_runs(team: Team, width: Expr) -> tuple[Expr, Expr, Expr]:
    """For a tile of results so wide: this thread's column, first token, and stride of tokens."""
    runs = opaque(width >> 2)
    token = divide(T.get_thread_binding(), runs)
    column = opaque(T.get_thread_binding() - token * runs) * RUN
    return column, token, divide(WARPGROUP * team.consumers, runs)


@T.macro
def run_tile(
    team: Team,
    share: Share,
    operands: tuple[Buffer, Weight],
    grid: tuple[Expr, ...],
    locate: Callable[[Any], Work],
    finish: Callable[[Work, Sums, Callable[[], None]], None],
) -> None:
    """The launch. Unless `locate` waits for the launch before, only the tokens may come from it."""
    a, weight = T.meta_var(operands[0]), T.meta_var(operands[1])
    dtype = T.meta_var(str(a.dtype))
    prelude = T.meta_var(
        pipeline.PRELUDE + ptx.prelude(dtype) + instructions.hopper_prelude(dtype, team.widths)
    )
    with T.Kernel(*grid, threads=team.threads, prelude=prelude + _PRELUDE + weight.prelude) as item:
        T.annotate_min_blocks_per_sm(team.resident)
        shared = T.alloc_shared(((team.ring_bytes + BARRIER_BYTES // 2) // 4,), "float32")
        start = opaque(
            pipeline.uniform(T.call_extern("int32", "address_in_shared", shared.access_ptr("r")))
        )
        thread = T.get_thread_binding()
        warp, warps = opaque(pipeline.uniform(thread // WARP)), T.meta_var(team.threads // WARP)
        barriers = start + team.ring_bytes
        # A warp makes one barrier at a time, however many of its lanes ask.
        if T.shuffle_elect(WARP):
            for before in tuple(range(0, MOST_SLOTS, warps)):
                if before + warp < share.slots:
                    ptx.call("init_barrier", barriers + 16 * (before + warp), 2)
                    ptx.call("init_barrier", barriers + 16 * (before + warp) + 8, share.rows >> 4)
            if warp == warps - 1:
                ptx.call("init_barrier", barriers + 16 * MOST_SLOTS, weight.halves)
            if warp == warps - 2:
                for index in tuple(range(len(weight.maps()))):
                    ptx.call("fetch_map", weight.maps()[index])
                ptx.call("fetch_map", ptx.tensor_map(a, share.box))
        block = Block(team, share, locate(item), start)
        ptx.call("publish_barriers<0>")

        loader = opaque(warp - 4 * team.consumers)
        if T.call_extern("int32", "likely", loader >= 0) != 0:
            if T.shuffle_elect(WARP):
                if loader < team.loaders:
                    if T.And(loader == 0, block.work.steps > 0):
                        weight.load_once(block)
                    _for_steps(block, loader, team.loaders, partial(_load_weight, block, weight))
                else:
                    T.pdl_sync()
                    T.pdl_trigger()
                    first = T.meta_var(loader - team.loaders)
                    _for_steps(block, first, team.loaders, partial(_load_tokens, block, a))
        elif block.work.steps > 0:
            finish(block.work, block.sums, partial(_consume, block, weight, warp))
