"""The instructions that `streaming.py` issues itself. Addresses are int64 numbers."""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr

_PRELUDE = """
__device__ __forceinline__ long long address(const void* base, long long bytes) {
  return (long long)base + bytes;
}
__device__ __forceinline__ unsigned long long read_once() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ void load_weights(int* to, long long from, bool real) {
  to[0] = to[1] = to[2] = to[3] = 0;
  asm volatile("{ .reg .pred real; setp.ne.s32 real, %6, 0;"
    "@real ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5; }"
    : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
    : "l"(from), "l"(read_once()), "r"((int)real));
}
__device__ __forceinline__ void load_tokens(int* to, long long from, bool real) {
  to[0] = to[1] = to[2] = to[3] = 0;
  asm volatile("{ .reg .pred real; setp.ne.s32 real, %5, 0;"
    "@real ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
    : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : "l"(from), "r"((int)real));
}
__device__ __forceinline__ void multiply(float* c, const int* top, const int* low, const int* x) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32"
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(top[0]), "r"(low[0]), "r"(top[1]), "r"(low[1]), "r"(x[0]), "r"(x[1]));
}
"""


def prelude(dtype: str) -> str:
    return _PRELUDE.replace("HALF", {"bfloat16": "bf16", "float16": "f16"}[dtype])


def row_address(matrix: Buffer, row: Expr) -> Expr:
    offset = T.cast(row, "int64") * matrix.strides[0] * matrix.dtype.bytes
    return T.call_extern("int64", "address", matrix.data, offset)


def load_weights(to: Expr, address: Expr, real: Expr) -> Expr:
    """Fill four registers with bytes that no cache need keep, or with zeros."""
    return T.call_extern("handle", "load_weights", T.address_of(to), address, real)


def load_tokens(to: Expr, address: Expr, real: Expr) -> Expr:
    return T.call_extern("handle", "load_tokens", T.address_of(to), address, real)


def multiply(sums: Expr, top: Expr, low: Expr, tokens: Expr) -> Expr:
    """Twice 8 rows by 8 tokens, over 16 columns. Each operand is given by its first register."""
    return T.call_extern("handle", "multiply", *map(T.address_of, (sums, top, low, tokens)))
