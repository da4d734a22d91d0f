"""How `team_loop.py` loads and expands MXFP4.

A thread gets a word of eight codes, and pairs those that are four apart, since they lie in its two
halves. So the tokens' columns must be in that order too: see `paired_column`. A code's bits are
moved to a float's, where they hold its value times the least normal number. One product scales it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import WARP
from tileops_cuda.int4.programs.team_loop import PANELS, Block, Reader, held
from tileops_cuda.int4.teams import DEPTH, MOST_SLOTS
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_portable.experts.packed import MXFP4_GROUP, WORD_CODES
from tileops_portable.int4.kernel import TILE_ROWS
from tileops_portable.language import Buffer, Expr, opaque

_BOTH = 0x10001
_SWIZZLED_64 = 2
_LARGE, _NAN = 128, 255
# PTX's name, the least normal exponent, and how far a code's magnitude lies below its place
# next to the sign.
_FORMATS = {"bfloat16": ("bf16", -126, 6), "float16": ("f16", -14, 3)}

_PRELUDE = """
__device__ __forceinline__ void load_bytes(
    int to, const uint8_t* from, long long skipped, int size, int barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from + skipped), "r"(size), "r"(barrier) : "memory");
}
__device__ __forceinline__ int load_scale(int from) {
  int scale;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(scale) : "r"(from) : "memory");
  return scale;
}
__device__ __forceinline__ int round_pair(float low, float high) {
  int pair;
  asm("cvt.rn.HALFx2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
__device__ __forceinline__ int choose_bits(int mask, int where_set, int elsewhere) {
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(where_set) : "r"(mask), "r"(elsewhere));
  return where_set;
}
__device__ __forceinline__ int times_half(int pair, int factors, int high) {
  if (high)
    asm("{ .reg .b16 h; .reg .b32 f; mov.b32 {_, h}, %1; mov.b32 f, {h, h};"
      "mul.rn.HALFx2 %0, %0, f; }" : "+r"(pair) : "r"(factors));
  else
    asm("{ .reg .b16 h; .reg .b32 f; mov.b32 {h, _}, %1; mov.b32 f, {h, h};"
      "mul.rn.HALFx2 %0, %0, f; }" : "+r"(pair) : "r"(factors));
  return pair;
}
"""


def _int(name: str, *arguments: Expr) -> Expr:
    return T.call_extern("int32", name, *arguments)


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)


def _unscaled_pair(word: Expr, nibble: int, dtype: str) -> Expr:
    """That nibble and the fourth after it. Two pairs are spread at once, where they do not meet."""
    drop, lift = _FORMATS[dtype][2], 12 - 4 * nibble
    apart = 4 if drop > 4 else 8
    first, then = lift & ~apart, lift & apart
    lowered = word << first - drop if first >= drop else word >> drop - first
    spread = _int(
        "choose_bits", _signed((0x8000 | 0x8000 >> apart) * _BOTH), word << first, lowered
    )
    return spread << then & _signed((0x8000 | 0x7000 >> drop) * _BOTH)


@dataclass(frozen=True)
class Mxfp4:
    """A stack, whose codes are words. An expert's scales are one row. Those of a matrix's row are
    not aligned, so a tile's are all loaded at once."""

    dtype: str
    codes: Buffer
    scales: Buffer
    rows: Expr
    halves: int
    row_bytes: int = DEPTH // 2

    @property
    def prelude(self) -> str:
        return _PRELUDE.replace("HALF", _FORMATS[self.dtype][0])

    @property
    def groups(self) -> Expr:
        return self.codes.shape[2] >> 2

    def maps(self) -> list[Expr]:
        run = self.rows // self.halves
        return [ptx.tensor_map(self.codes, run, DEPTH // WORD_CODES, _SWIZZLED_64)]

    def _first_row(self, block: Block, half: int) -> Expr:
        return block.work.column + half * (self.codes.shape[1] >> 1)

    def load_once(self, block: Block) -> None:
        run, barrier = self.rows // self.halves, block.full(MOST_SLOTS)
        for half in range(self.halves):
            row = self._first_row(block, half)
            size = T.min(run, self.codes.shape[1] - row) * self.groups
            skipped = (
                block.work.matrix * self.scales.strides[0] + T.cast(row, "int64") * self.groups
            )
            to = block.spare + half * run * self.groups
            T.evaluate(ptx.call("expect_bytes", barrier, size))
            T.evaluate(ptx.call("load_bytes", to, self.scales.data, skipped, size, barrier))

    def load(self, block: Block, to: Expr, barrier: Expr, step: Expr) -> None:
        for half in range(self.halves):
            at = to + half * (self.rows >> 1) * self.row_bytes
            corner = step * (DEPTH // WORD_CODES), self._first_row(block, half), block.work.matrix
            T.evaluate(ptx.call("load_box<0>", self.maps()[0], at, barrier, *corner))

    def consume(self, block: Block, tile: Expr, loop: Callable[[Reader], None]) -> None:
        _consume(self, block, tile, loop)


@dataclass(frozen=True)
class _Reader:
    """Each of four lanes converts one of a slot's scales for their two rows."""

    weight: Mxfp4
    places: Buffer
    """Of its codes in a slot, for each panel; of its first scale; and of that row's last."""
    words: Buffer
    factors: Buffer
    """As pairs. A large scale would overflow the first, so its excess is a second."""
    large: bool

    def read(self, at: Expr, step: Expr) -> None:
        _read(self, at, step)

    def expand(self, pairs: Buffer, panel: int) -> None:
        _expand(self, pairs, panel)


@T.macro
def _has_large_scales(weight: Mxfp4, block: Block, tile: Expr) -> Expr:
    """The four warps of a WGMMA must agree, so each looks at the scales of all."""
    vector, found = T.alloc_local((4,), "int32"), T.alloc_local((1,), "int32")
    warps = T.meta_var(1 if block.team.in_warps else 4)
    first, vectors = (
        block.spare + (tile & -warps) * TILE_ROWS * weight.groups,
        warps * weight.groups,
    )
    found[0] = 0
    for turn in T.unroll(opaque(T.ceildiv(vectors, WARP)), unroll_factor=4):
        index = T.min(turn * WARP + T.get_thread_binding() % WARP, vectors - 1)
        ptx.call("load_vector", vector.data, first + 16 * index)
        found[0] = found[0] | vector[0] | vector[1] | vector[2] | vector[3]
    return T.any_sync((found[0] & _signed(_LARGE * 0x01010101)) != 0)


@T.macro
def _consume(weight: Mxfp4, block: Block, tile: Expr, loop: Callable[[Reader], None]) -> None:
    places, words = T.alloc_local((PANELS + 2,), "int32"), T.alloc_local((4 * PANELS,), "int32")
    factors, lane = T.alloc_local((2,), "int32"), T.get_thread_binding() % WARP
    for panel in T.unroll(PANELS):
        vector = 2 * panel + lane // 16 ^ lane // 2 % 4
        places[panel] = held((tile * TILE_ROWS + lane % 16) * (DEPTH // 2) + 16 * vector)
    row = block.spare + (tile * TILE_ROWS + lane // 4) * weight.groups
    places[PANELS], places[PANELS + 1] = held(row + lane % 4), held(row + weight.groups - 1)
    ptx.call("await_lap", block.full(MOST_SLOTS), 0)
    if opaque(_has_large_scales(weight, block, tile)) == 0:
        loop(_Reader(weight, places, words, factors, False))
    else:
        loop(_Reader(weight, places, words, factors, True))


def _factors(reader: _Reader, scales: Buffer) -> list[Expr]:
    def powers(biased: Callable[[Expr], Expr]) -> Expr:
        return _int(
            "round_pair", *(T.reinterpret(biased(scales[i]) << 23, "float32") for i in (0, 1))
        )

    least = _FORMATS[reader.weight.dtype][1]
    if not reader.large:
        return [powers(lambda scale: scale - least)]
    nans = sum(T.Select(scales[i] == _NAN, 0x7FFF << 16 * i, 0) for i in (0, 1))
    excess = powers(lambda scale: T.max(scale - _LARGE, 0) + 127) | nans
    return [powers(lambda scale: T.min(scale, _LARGE) - least), excess]


@T.macro
def _read(reader: _Reader, at: Expr, step: Expr) -> None:
    """Past a row's end, its last scale serves for the zeros that TMA gives."""
    scales, places = T.alloc_local((2,), "int32"), T.meta_var(reader.places)
    first = T.min(places[PANELS] + step * (DEPTH // MXFP4_GROUP), places[PANELS + 1])
    for i in T.unroll(2):
        scales[i] = _int("load_scale", first + 8 * i * reader.weight.groups)
    for panel in T.unroll(PANELS):
        ptx.call("load_matrices_at", T.address_of(reader.words[4 * panel]), at + places[panel])
    for i in tuple(range(1 + reader.large)):
        reader.factors[i] = _factors(reader, scales)[i]


@T.macro
def _expand(reader: _Reader, pairs: Buffer, panel: int) -> None:
    for group in (2 * panel, 2 * panel + 1):
        for i in tuple(range(8)):
            word = T.meta_var(reader.words[2 * group + i % 2])
            pairs[8 * group + i] = _unscaled_pair(word, i // 2, reader.weight.dtype)
        for which in tuple(range(1 + reader.large)):
            factors = opaque(T.shfl_sync(reader.factors[which], group, width=4))
            for i in T.unroll(8):
                pairs[8 * group + i] = _int("times_half", pairs[8 * group + i], factors, i % 2)
