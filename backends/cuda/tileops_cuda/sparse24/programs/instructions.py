"""The sparse WGMMA, and the transposing store of its result.

TileLang's own sparse WGMMA gathers its positions 16 bits at a time, and uses half of each warp's
registers for them. Here one word in each thread serves two products.
"""

from tileops_cuda.pipeline import with_accumulators

_TEMPLATE = """
// A K-major tile whose rows are as wide as their swizzle.
template <int row_bytes>
__device__ __forceinline__ uint64_t describe(const void *shared, int offset) {
  uint32_t address = uint32_t(__cvta_generic_to_shared(shared)) + offset;
  constexpr uint64_t swizzle = row_bytes == 128 ? 1 : 2, eight_rows = 8 * row_bytes / 16;
  return swizzle << 62 | eight_rows << 32 | (1 << 16 | (address & 0x3FFFF) >> 4);
}

__device__ __forceinline__ int load_word(const void *shared, int index) {
  return static_cast<const volatile int *>(shared)[index];
}

// The first or second 32 columns of 64 rows of the weight, times all the tokens.
template <int half>
__device__ __forceinline__ void sparse_wgmma(float *d, const void *kept, int kept_offset,
                                             const void *tokens, int tokens_offset, int places,
                                             int accumulate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %@4, 0;"
      "wgmma.mma_async.sp.sync.aligned.m64n@TOKENSk32.f32.@TYPE.@TYPE "
      "{@REGISTERS}, %@0, %@1, %@2, %@3, p, 1, 1, 0, 0;}"
      : @OPERANDS
      : "l"(describe<64>(kept, kept_offset) + 2 * half),
        "l"(describe<128>(tokens, tokens_offset) + 4 * half), "r"(places), "n"(half),
        "r"(accumulate));
}

__device__ __forceinline__ uint32_t round_pair(const float *d) {
  uint32_t pair;
  asm("cvt.rn.@TYPEx2.f32 %0, %1, %2;" : "=r"(pair) : "f"(d[1]), "f"(d[0]));
  return pair;
}

// A warpgroup's results for 16 tokens become 16 swizzled rows of 128 bytes, from `row` on.
__device__ __forceinline__ void store_transposed(void *shared, int row, const float *d) {
  int lane = threadIdx.x % 32, vector = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
  uint32_t address = uint32_t(__cvta_generic_to_shared(shared)) +
                     (row + lane / 16 * 8 + lane % 8) * 128 + (vector ^ lane % 8) * 16;
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(round_pair(d)), "r"(round_pair(d + 2)),
               "r"(round_pair(d + 4)), "r"(round_pair(d + 6)) : "memory");
}
"""


def sparse_prelude(dtype: str, tokens: int) -> str:
    """The CUDA source of the functions above, for products with so many tokens."""
    kind = {"float16": "f16", "bfloat16": "bf16"}[dtype]
    source = _TEMPLATE.replace("@TOKENS", str(tokens)).replace("@TYPE", kind)
    return with_accumulators(source, tokens)
