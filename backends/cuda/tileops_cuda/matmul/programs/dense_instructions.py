"""The instructions of the dense products. TileLang's own fix a tile's shape at compile time.

Every place in shared memory is an integer address. A tile lies there in swizzled rows of 128 bytes.
"""

from collections.abc import Iterable

import tilelang.language as T

from tileops_cuda.hopper import SWIZZLE_BYTES
from tileops_cuda.pipeline import with_accumulators
from tileops_portable.language import Buffer, Expr
from tileops_portable.matmul.gemm import GemmVariant

_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}
# From the driver's CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion.
_MAP_TYPES = {"float8_e4m3fn": 0, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9}
SWIZZLED, _FETCH_128 = 3, 2
Axes = tuple[Expr, ...]
"""In elements, from the last dimension to the first."""

_COMMON = """
__device__ __forceinline__ int address_in_shared(const void* shared) {
  return __cvta_generic_to_shared(shared);
}
template <typename T> __device__ __forceinline__ float entry(const T* vector, long long index) {
  return float(vector[index]);
}
// `inverse` is 2**32 / divisor, less at most 1, so the first guess is at most 1 short.
__device__ __forceinline__ int divide_by_inverse(int dividend, int divisor, int inverse) {
  int guess = __umulhi(dividend, inverse);
  return guess + (dividend - guess * divisor >= divisor);
}
__device__ __forceinline__ void init_barrier(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
template <bool paired> __device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (paired) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
// Until the other block of the cluster has published its own.
__device__ __forceinline__ void await_barriers() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}
__device__ __forceinline__ void dawdle(int cycles) {
  for (unsigned start = clock(); unsigned(clock()) - start < cycles;) {}
}
__device__ __forceinline__ void await_lap(int barrier, int lap) {
  asm volatile("{ .reg .pred done; AGAIN:"
    "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000; @!done bra AGAIN; }"
    ::"r"(barrier), "r"(lap) : "memory");
}
__device__ __forceinline__ void expect_bytes(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    ::"r"(barrier), "r"(bytes) : "memory");
}
__device__ __forceinline__ int address_in_block(int address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
template <bool paired> __device__ __forceinline__ void arrive_if(bool arrives, int barrier) {
  if (paired)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
      ::"r"(barrier), "r"((int)arrives) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }"
      ::"r"(barrier), "r"((int)arrives) : "memory");
}
template <typename Word> __device__ __forceinline__ void load_vector(Word* to, int from) {
  int* words = (int*)to;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
    : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}
__device__ __forceinline__ void store_vector(int to, int x, int y, int z, int w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
    ::"r"(to), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}
__device__ __forceinline__ void send_vector(const float* sums, int i, int to, int barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to), "f"(sums[4 * i]), "f"(sums[4 * i + 1]),
    "f"(sums[4 * i + 2]), "f"(sums[4 * i + 3]), "r"(barrier) : "memory");
}
__device__ __forceinline__ void await_neighbour(int barrier, int lap) {
  asm volatile("{ .reg .pred done; AGAIN:"
    "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
    ::"r"(barrier), "r"(lap) : "memory");
}
template <bool for_both> __device__ __forceinline__ void load_box(
    const CUtensorMap& map, int to, int barrier, int x, int y, int z) {
  if (for_both)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"((short)3) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}
__device__ __forceinline__ void store_box(const CUtensorMap& map, int from, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
    "cp.async.bulk.commit_group;" ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z) : "memory");
}

// A consumer's sums lie in a box as 64 rows, or as 64 columns if they are `transposed`, and each
// strip of 16 is 8 of a thread's. A box of fewer than 128 bytes to a row is not swizzled.
__device__ __forceinline__ int in_box(int box, int pitch, int row, int byte) {
  return box + row * pitch + (byte ^ (pitch == 128 ? row % 8 * 16 : 0));
}
template <bool transposed> __device__ __forceinline__ int matrix_row(
    int box, int pitch, int strip) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  if (transposed)
    return in_box(box, 128, lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16) + strip * 2048;
  return in_box(box, pitch, warp * 16 + lane % 16, strip * 32 + lane / 16 * 16);
}
__device__ __forceinline__ int float_pair(int box, int pitch, int strip, int pair) {
  int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + pair % 2 * 8 + lane / 4;
  return in_box(box, pitch, row, strip * 64 + pair / 2 * 32 + lane % 4 * 8);
}

template <bool transposed> __device__ __forceinline__ void stage_strip_2(
    const float* sums, int box, int pitch, int strip) {
  int pairs[4], to = matrix_row<transposed>(box, pitch, strip);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.HALFx2.f32 %0, %2, %1;"
      : "=r"(pairs[i]) : "f"(sums[8 * strip + 2 * i]), "f"(sums[8 * strip + 2 * i + 1]));
  if (transposed)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
      ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %5, %6;"
      "@p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(to),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(pitch), "r"(32 * strip)
      : "memory");
}
template <bool transposed> __device__ __forceinline__ void stage_strip_4(
    const float* sums, int box, int pitch, int strip) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (64 * strip < pitch)
      asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(float_pair(box, pitch, strip, i)),
        "f"(sums[8 * strip + 2 * i]), "f"(sums[8 * strip + 2 * i + 1]) : "memory");
}
template <bool transposed> __device__ __forceinline__ void add_strip_2(
    float* sums, int box, int strip) {
  int pairs[4], from = matrix_row<transposed>(box, 128, strip);
  if (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(from) : "memory");
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float value;
    asm("cvt.f32.HALF %0, %1;" : "=f"(value) : "h"(short(pairs[i / 2] >> i % 2 * 16)));
    sums[8 * strip + i] += value;
  }
}
template <bool transposed> __device__ __forceinline__ void add_strip_4(
    float* sums, int box, int strip) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float x, y;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
      : "=f"(x), "=f"(y) : "r"(float_pair(box, 128, strip, i)) : "memory");
    sums[8 * strip + 2 * i] += x, sums[8 * strip + 2 * i + 1] += y;
  }
}

// The k-th quarter of a block of K, in a tile at `address` times 16. If K runs down its rows,
// it is cut into panels of so many `columns`, and otherwise that is 0.
__device__ __forceinline__ uint64_t describe_operand(int address, int columns, int k) {
  uint32_t swizzle = columns == 16 ? 3 : columns == 32 ? 2 : 1;
  uint32_t low = address + (columns ? (8 * columns << 16) + 2 * columns * k : 2 * k);
  return uint64_t(swizzle << 30 | (columns ? columns : 64)) << 32 | low;
}
"""

_MULTIPLY = """
__device__ __forceinline__ void multiply_WIDTH(float* d, int tall, int wide, int adds) {
  constexpr int panel = WIDTH % 64 == 0 ? 64 : WIDTH % 32 == 0 ? 32 : 16;
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %@2, 0;"
      "wgmma.mma_async.sync.aligned.m64nWIDTHk16.f32.HALF.HALF "
      "{@REGISTERS}, %@0, %@1, p, 1, 1, TALL_DOWN, WIDE_DOWN; }"
      : @OPERANDS
      : "l"(describe_operand(tall, TALL_DOWN * 64, k)),
        "l"(describe_operand(wide, WIDE_DOWN * panel, k)), "r"(k ? 1 : adds));
}
"""


def prelude(out_dtype: str) -> str:
    return _COMMON.replace("HALF", _PTX_TYPES.get(out_dtype, "bf16"))


def for_each_width(template: str, widths: Iterable[int], dtype: str) -> str:
    """A WGMMA's function for each `WIDTH`."""
    source = "".join(with_accumulators(template.replace("WIDTH", str(n)), n) for n in widths)
    return source.replace("HALF", _PTX_TYPES.get(dtype, ""))


def multiplies(variant: GemmVariant, widths: Iterable[int]) -> str:
    source = for_each_width(_MULTIPLY, widths, variant.dtype)
    source = source.replace("TALL_DOWN", f"{variant.trans_a:d}")
    return source.replace("WIDE_DOWN", f"{not variant.trans_b:d}")


def call(name: str, *arguments: Expr) -> Expr:
    return T.call_extern("handle", name, *arguments)


def tensor_map(tensor: Buffer, rows: Expr, columns: Expr = None, swizzle: Expr = SWIZZLED) -> Expr:
    """For boxes in a matrix or a batch of them, by default of 128 bytes to a row. The host makes
    it, so a box's sizes must follow from the program's parameters alone."""
    columns = SWIZZLE_BYTES // tensor.dtype.bytes if columns is None else columns
    batch, height, width = (1, *tensor.shape)[-3:]
    strides = (1, tensor.strides[-2], tensor.strides[0])
    return map_of(tensor, (width, height, batch), strides, (columns, rows, 1), swizzle)


def map_of(tensor: Buffer, sizes: Axes, strides: Axes, box: Axes, swizzle: Expr = SWIZZLED) -> Expr:
    return T.create_tma_descriptor(
        *(_MAP_TYPES[str(tensor.dtype)], len(sizes), tensor.data, *sizes),
        *(stride * tensor.dtype.bytes for stride in strides),
        *(*box, *[1] * len(box), 0, swizzle, _FETCH_128, 0),
    )
