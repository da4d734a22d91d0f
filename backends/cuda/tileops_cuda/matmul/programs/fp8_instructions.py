"""The FP8 WGMMAs of one block of K.

TileLang's own find their descriptors anew before each product, while the tensor cores wait.
"""

from tileops_cuda.pipeline import with_accumulators

_TEMPLATE = """
// As a value that ptxas keeps in a uniform register, and cannot compute again inside a loop.
__device__ __forceinline__ int shared_address(const void *shared) {
  return __shfl_sync(~0u, int(__cvta_generic_to_shared(shared)), 0);
}

// A K-major tile with swizzled rows of 128 bytes, whose address is given in units of 16.
__device__ __forceinline__ uint64_t describe(uint32_t address) {
  return uint64_t(1 << 30 | 64) << 32 | address;
}

// Where this lane starts to read such a tile, of which each consumer warp takes 16 rows.
__device__ __forceinline__ int lane_address(const void *shared) {
  int lane = threadIdx.x % 32, row = (threadIdx.x / 32 - 4) * 16 + lane % 16;
  int offset = row * 128 + (lane / 16 ^ lane % 8) * 16;
  return __shfl_sync(~0u, int(__cvta_generic_to_shared(shared)) + offset, lane);
}

__device__ __forceinline__ void load_rows(int *rows, int address) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(rows[4 * k]), "=r"(rows[4 * k + 1]), "=r"(rows[4 * k + 2]),
                   "=r"(rows[4 * k + 3])
                 : "r"(address ^ 32 * k) : "memory");
}

// Those rows times 128 rows of the tile at `b`, over 128 columns.
__device__ __forceinline__ void multiply_rows(float *d, const int *rows, int b) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %@5, 0;"
        "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
        "{@REGISTERS}, {%@0, %@1, %@2, %@3}, %@4, p, 1, 1;}"
        : @OPERANDS
        : "r"(rows[4 * k]), "r"(rows[4 * k + 1]), "r"(rows[4 * k + 2]), "r"(rows[4 * k + 3]),
          "l"(describe(b + 2 * k)), "r"(k));
}
"""

FP8_PRELUDE = with_accumulators(_TEMPLATE, 128)
