"""Rows of 576 channels that TMA copies one at a time, and how they lie in shared memory.

Padding would put each row in other banks, but TMA is slower to a place that is not on a line of
128 bytes. So rows lie end to end, nine lines each, and TMA swizzles them: the eight vectors of a
line change places by its number. As nine is odd, any eight rows in turn have different orders.
"""

from typing import Any

import tilelang.language as T

from tileops_cuda.latent.attention import WIDTHS
from tileops_cuda.matmul.programs.dense_instructions import map_of
from tileops_portable.language import Buffer, Expr
from tileops_portable.latent.attention import PANEL

Row = tuple[Expr, ...]
"""Its indices in a tensor. One that lies outside is read as zeros."""

_LINES = WIDTHS[0] // PANEL

# Places in shared memory are integers, as they would be with no swizzle.
PRELUDE = """
__device__ __forceinline__ int place_of(const void* shared, int bytes) {
  return __cvta_generic_to_shared(shared) + bytes;
}
__device__ __forceinline__ int swizzled(int place) { return place ^ (place >> 3 & 0x70); }

// Each of a warp's first lanes names a row.
template <int rows, bool once> __device__ __forceinline__ void copy_rows(
    int first, const CUtensorMap& map, void* full, int x, int y, int z) {
  constexpr unsigned long long evict_first = 0x12F0000000000000, evict_normally = 1ull << 60;
  unsigned lane = threadIdx.x % 32, barrier = __cvta_generic_to_shared(full);
  __syncwarp();
  if (lane == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      ::"r"(barrier), "n"(rows * 1152) : "memory");
  __syncwarp();
  if (lane < rows)
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %2, %3, %4, %5}], [%6], %7;"
      ::"r"(first + lane * 1152), "l"(&map), "r"(0), "r"(x), "r"(y), "r"(z), "r"(barrier),
      "l"(once ? evict_first : evict_normally) : "memory");
}
// The row's 36 strips of 16 channels, as operands of the tensor cores.
__device__ __forceinline__ void read_strips(int* to, int row) {
#pragma unroll
  for (int i = 0; i < 36; ++i, to += 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
      : "r"(swizzled(row + i / 4 * 128) ^ i % 4 * 32) : "memory");
}
__device__ __forceinline__ void store_vectors(void* tensor, long long offset, int first) {
  int4 held[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
      : "=r"(held[i].x), "=r"(held[i].y), "=r"(held[i].z), "=r"(held[i].w)
      : "r"(swizzled(first + i * 128)) : "memory");
  if (offset < 0) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) __stcg((int4*)((char*)tensor + offset + i * 128), held[i]);
}
"""


def layout(slots: Buffer) -> Any:
    """The swizzle, for TileLang's own operations on `[slot, row, channel]`."""

    def place(slot: Expr, row: Expr, channel: Expr) -> list[Expr]:
        line, vector = channel // PANEL, channel // 8
        # An exclusive or, in arithmetic that the compiler can follow.
        moved = sum((vector // bit + (row + line) // bit) % 2 * bit for bit in (1, 2, 4))
        return [slot, row, line * PANEL + moved * 8 + channel % 8]

    return T.Layout(slots.shape, place)


def address(slots: Buffer, slot: Expr, row: Expr, channel: Expr = 0) -> Expr:
    offset = ((slot * slots.shape[1] + row) * WIDTHS[0] + channel) * slots.dtype.bytes
    return T.call_extern("int32", "place_of", slots.access_ptr("rw"), offset)


def copy(first: Expr, count: int, tensor: Buffer, row: Row, barrier: Expr, once: bool) -> Expr:
    """A warp starts so many copies, and arrives at the barrier. Rows read `once` soon leave L2."""
    spare = 4 - len(tensor.shape)
    sizes = (PANEL, _LINES, *reversed(tensor.shape[:-1]), *[1] * spare)
    strides = (1, PANEL, *reversed(tensor.strides[:-1]), *[PANEL] * spare)
    rows = map_of(tensor, sizes, strides, box=(PANEL, _LINES, 1, 1, 1))
    where = (*reversed(row), *[0] * spare)
    name = f"copy_rows<{count}, {once:d}>"
    return T.call_extern("handle", name, first, rows, T.address_of(barrier), *where)


def store(tensor: Buffer, offset: Expr, first: Expr) -> Expr:
    """Write one vector of each of a row's first eight lines, unless the offset is `MISSING`."""
    return T.call_extern("handle", "store_vectors", tensor.data, offset, first)
