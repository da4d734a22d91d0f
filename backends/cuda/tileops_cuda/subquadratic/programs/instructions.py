"""The instructions that the delta rule's programs issue themselves, mostly through `blocks.py`."""

from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.pipeline import with_accumulators

_INSTRUCTIONS = """
__device__ __forceinline__ int round_pair(float x, float y) {
  int pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
}
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
template <bool transposed, bool right>
__device__ __forceinline__ void load_block(int* to, int row) {
  if (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(to[0]), "=r"(to[1 + right]), "=r"(to[2 - right]), "=r"(to[3]) : "r"(row) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(to[0]), "=r"(to[1 + right]), "=r"(to[2 - right]), "=r"(to[3]) : "r"(row) : "memory");
}
template <bool transposed> __device__ __forceinline__ void store_block(const int* from, int row) {
  if (transposed)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
      ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(row) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
      ::"r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(row) : "memory");
}
__device__ __forceinline__ void multiply_blocks(float* c, const int* a, const int* b) {
#pragma unroll
  for (int n = 0; n < 2; ++n)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[4 * n]), "+f"(c[4 * n + 1]), "+f"(c[4 * n + 2]), "+f"(c[4 * n + 3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n]), "r"(b[n + 2]));
}
// Each operand is a thread's two channels of one token, of which TF32 reads 11 bits.
__device__ __forceinline__ void multiply_bands(
    float* c, const float* upper, const float* lower, const float* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(__float_as_int(upper[0])), "r"(__float_as_int(lower[0])), "r"(__float_as_int(upper[1])),
      "r"(__float_as_int(lower[1])), "r"(__float_as_int(b[0])), "r"(__float_as_int(b[1])));
}
template <typename T> __device__ __forceinline__ void read_two(
    T* to, const T* tensor, long long index, bool inside) {
  struct alignas(2 * sizeof(T)) Two { T first, second; } two = {T(0), T(0)};
  if (inside) two = *(const Two*)(tensor + index);
  to[0] = two.first, to[1] = two.second;
}
__device__ __forceinline__ void prefetch_tokens(
    const CUtensorMap& map, int d, int head, int row, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
    ::"l"(&map), "r"(d), "r"(head), "r"(row), "r"(batch));
}
template <int count> __device__ __forceinline__ void pin_words(int* words) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+r"(words[i]) :: "memory");
}
__device__ __forceinline__ void load_tokens(
    const CUtensorMap& map, int to, const void* barrier, int d, int head, int row, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(address_in_shared(barrier)),
    "r"(d), "r"(head), "r"(row), "r"(batch) : "memory");
}
// It moves `to` on by a `step`, in a way that nvcc does not turn into multiplications.
__device__ __forceinline__ void write_vector(
    int64_t* to, int64_t step, const int* words, bool inside) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;"
    "@p st.global.v4.b32 [%0], {%2, %3, %4, %5}; add.s64 %0, %0, %1; }" : "+l"(*to)
    : "l"(step), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"((int)inside)
    : "memory");
}
template <typename T>
__device__ __forceinline__ int64_t address_in_tensor(const T* tensor, int64_t index) {
  return int64_t(tensor + index);
}
__device__ __forceinline__ uint64_t describe_tile(int address, int panel_bytes) {
  return uint64_t(1 << 30 | 64) << 32 | uint32_t(address + (panel_bytes << 12));
}
"""
_WGMMA = """
template <int down, int adds> __device__ __forceinline__ void multiply_WIDTH(
    float* d, const int* a, int b, int panel_bytes) {
  asm volatile("wgmma.mma_async.sync.aligned.m64nWIDTHk16.f32.bf16.bf16 "
    "{@REGISTERS}, {%@0, %@1, %@2, %@3}, %@4, %@5, 1, 1, %@6;" : @OPERANDS
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_tile(b, panel_bytes)),
      "n"(adds), "n"(down));
}
"""
PRELUDE = (
    ptx.prelude("bfloat16")
    + _INSTRUCTIONS
    + "".join(with_accumulators(_WGMMA.replace("WIDTH", str(n)), n) for n in (32, 64, 128))
)
