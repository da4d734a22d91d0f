"""Unpack an FP8 latent cache into shared memory, with one warpgroup.

A key's values pass through registers in quarters, each of which has one scale. One warp to a
scheduler hides no latency, so everything is asked for early: a quarter is read two turns before it
is converted, and its block is brought into L2 before that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.latent.attention import BLOCK
from tileops_cuda.latent.programs.loader import Part
from tileops_cuda.pipeline import row_offset
from tileops_portable.attention.programs.sequences import checked_page
from tileops_portable.attention.programs.shares import Share
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.latent.attention import CODES, PANEL, ROTARY, SCALED_CHANNELS, SCALES
from tileops_portable.latent.programs.keys import Keys

# So many threads take a key, 16 values each at a time. Their stores fall in different banks.
_LANES, _VECTOR = 4, 16
_ROWS = BLOCK * _LANES // WARPGROUP
_VECTORS = SCALED_CHANNELS // (_LANES * _VECTOR)
_KEY_BYTES, _LINE = CODES + 4 * SCALES + 2 * ROTARY, 128
_AHEAD = 2
_NOW, _NEXT, _LATER = range(3)

# The reads are volatile, or the compiler would move each down to its use. A missing key is zeros.
PRELUDE = """
__device__ __forceinline__ void read_codes(int* to, const void* from, long long row, int column) {
  to[0] = to[1] = to[2] = to[3] = 0;
  asm volatile("{ .reg .pred present; setp.ge.s32 present, %5, 0;"
    "@present ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
    : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
    : "l"((const char*)from + row + column), "r"((int)(row >> 32)) : "memory");
}
__device__ __forceinline__ float read_scale(const void* from, long long row, int column) {
  float scale = 0;
  asm volatile("{ .reg .pred present; setp.ge.s32 present, %2, 0;"
    "@present ld.global.f32 %0, [%1]; }"
    : "+f"(scale) : "l"((const char*)from + row + column), "r"((int)(row >> 32)) : "memory");
  return scale;
}
__device__ __forceinline__ void prefetch_line(const void* from, long long row, int column) {
  if (row >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)from + row + column));
}
__device__ __forceinline__ int scaled_pair(unsigned short codes, float scale) {
  int pair;
  asm("{ .reg .b32 both; .reg .b16 low, high; .reg .f32 x, y;"
    "cvt.rn.f16x2.e4m3x2 both, %1; mov.b32 {low, high}, both;"
    "cvt.f32.f16 x, low; cvt.f32.f16 y, high; mul.f32 x, x, %2; mul.f32 y, y, %2;"
    "cvt.rn.HALFx2.f32 %0, y, x; }" : "=r"(pair) : "h"(codes), "f"(scale));
  return pair;
}
// 16 values, so many bytes after the thread's first. The swizzle is the same for all of its stores.
__device__ __forceinline__ void store_scaled(void* first, int bytes, int* codes, float scale) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    unsigned short a, b, c, d;
    asm("mov.b32 {%0, %1}, %4; mov.b32 {%2, %3}, %5;"
      : "=h"(a), "=h"(b), "=h"(c), "=h"(d) : "r"(codes[2 * i]), "r"(codes[2 * i + 1]));
    unsigned to = ((unsigned)__cvta_generic_to_shared(first) ^ 16 * i) + bytes;
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
      ::"r"(to), "r"(scaled_pair(a, scale)), "r"(scaled_pair(b, scale)),
      "r"(scaled_pair(c, scale)), "r"(scaled_pair(d, scale)) : "memory");
  }
}
"""


@dataclass(frozen=True)
class _Registers:
    keys: Keys
    entries: Buffer
    """This thread's indices in this block and the two after it. Checking one would wait for it."""
    codes: Buffer
    scales: Buffer

    def page(self, block: int, n: int) -> Expr:
        return checked_page(self.entries[block, n], self.keys.cache.shape[0])

    def offset(self, block: int, n: int) -> Expr:
        """The three views of the cache have rows equally far apart."""
        cache, page = self.keys.cache, self.page(block, n)
        return row_offset(cache, (page,), page < cache.shape[0])


def _row(n: int) -> Expr:
    return T.get_thread_binding() // _LANES + n * (BLOCK // _ROWS)


def _lane() -> Expr:
    return T.get_thread_binding() % _LANES


@T.macro
def unpack_share(
    keys: Keys, share: Share, count: Buffer, parts_at: Callable[[Buffer], Sequence[Part]]
) -> None:
    entries = T.alloc_local((3, _ROWS), keys.variant.block_table)
    codes = T.alloc_local((SCALES, _ROWS, _VECTORS, 4), "int32")
    scales = T.alloc_local((SCALES, _ROWS), "float32")
    held = _Registers(keys, entries, codes, scales)

    _look_up(held, share, 0, _NOW)
    _look_up(held, share, 1, _NEXT)
    for block in (_NOW, _NEXT):
        _prefetch(held, block)
    for quarter in tuple(range(_AHEAD)):
        _read(held, _NOW, quarter)
    for block in T.serial(share.tile.blocks):
        parts = T.meta_var(parts_at(count))
        _look_up(held, share, block + 2, _LATER)
        _copy_rotary(held, parts[0])
        for quarter in tuple(range(SCALES)):
            part = T.meta_var(parts[1 + quarter // 2])
            _read(held, *divmod(quarter + _AHEAD, SCALES))
            if quarter % 2 == 0:
                part.ring.wait_empty(part.step)
            _write(held, quarter, part)
            if quarter % 2 == 1:
                part.ring.commit(part.step)
            else:  # Or ptxas reads the next quarter before this one has left its registers.
                T.sync_warp()
            if quarter == 1:
                _prefetch(held, _LATER)
        for n in tuple(range(_ROWS)):
            entries[_NOW, n] = entries[_NEXT, n]
            entries[_NEXT, n] = entries[_LATER, n]
        count[0] += 1


@T.macro
def _look_up(held: _Registers, share: Share, block: Expr, to: int) -> None:
    tile, table = share.tile, held.keys.sequences.block_table
    end = T.min(tile.key_end, tile.first_key + tile.blocks * BLOCK)
    for n in tuple(range(_ROWS)):
        key = opaque(tile.first_key + block * BLOCK + _row(n))
        held.entries[to, n] = -1
        if key < end:
            held.entries[to, n] = table[share.span.batch, key]


@T.macro
def _prefetch(held: _Registers, block: int) -> None:
    cache = held.keys.cache
    for n in tuple(range(_ROWS)):
        row = held.offset(block, n)
        for column in (_lane() * _LINE, CODES + _lane() // 2 * (_KEY_BYTES - CODES - 1)):
            T.call_extern("handle", "prefetch_line", cache.data, row, column)


@T.macro
def _copy_rotary(held: _Registers, part: Part) -> None:
    rotary = held.keys.rotary
    part.ring.wait_empty(part.step)
    for n in tuple(range(_ROWS)):
        row = held.offset(_NOW, n)
        for start in tuple(range(0, ROTARY, 8 * _LANES)):
            column = T.meta_var(start + _lane() * 8)
            if part.slots.dtype == rotary.dtype:
                to = T.meta_var(T.address_of(part.slots[part.slot, _row(n), column]))
                T.call_extern("handle", "copy_vector", to, rotary.data, row, 2 * column)
            else:
                for d in T.vectorized(8):
                    value = T.meta_var(rotary[held.page(_NOW, n), 0, column + d])
                    part.slots[part.slot, _row(n), column + d] = value
    if part.slots.dtype == rotary.dtype:
        part.ring.commit_copies(part.step)
    else:
        part.ring.commit(part.step)


@T.macro
def _read(held: _Registers, block: int, quarter: int) -> None:
    keys = held.keys
    for n in tuple(range(_ROWS)):
        row = held.offset(block, n)
        scale = T.meta_var((keys.scales.data, row, 4 * quarter))
        held.scales[quarter, n] = T.call_extern("float32", "read_scale", *scale)
        for vector in tuple(range(_VECTORS)):
            to = T.meta_var(T.address_of(held.codes[quarter, n, vector, 0]))
            column = T.meta_var(_column(quarter, vector))
            T.call_extern("handle", "read_codes", to, keys.cache.data, row, column)


def _column(quarter: int, vector: int) -> Expr:
    return quarter * SCALED_CHANNELS + (vector * _LANES + _lane()) * _VECTOR


@T.macro
def _write(held: _Registers, quarter: int, part: Part) -> None:
    """A slot holds all rows of one panel of channels, and then of the next."""
    first = T.meta_var(T.address_of(part.slots[part.slot, _row(0), _lane() * _VECTOR]))
    for n in tuple(range(_ROWS)):
        for vector in tuple(range(_VECTORS)):
            rows = T.meta_var((quarter % 2 * _VECTORS + vector) * BLOCK + n * BLOCK // _ROWS)
            codes = T.meta_var(T.address_of(held.codes[quarter, n, vector, 0]))
            scale = T.meta_var(held.scales[quarter, n])
            T.call_extern("handle", "store_scaled", first, rows * 2 * PANEL, codes, scale)
