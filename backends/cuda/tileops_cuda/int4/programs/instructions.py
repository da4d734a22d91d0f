"""The Ampere instructions that the INT4 program issues itself. A pair is two 16-bit floats in
one int32."""

from collections.abc import Iterable
from typing import NamedTuple

import tilelang.language as T

from tileops_cuda.matmul.programs.dense_instructions import for_each_width
from tileops_portable.int4.programs.weights import scale_of
from tileops_portable.language import Buffer, Expr


class _Format(NamedTuple):
    ptx: str
    one: int
    base: int
    """The float whose last place is worth 1, so that ORing in a code adds it."""


_FORMATS = {"bfloat16": _Format("bf16", 0x3F80, 0x4300), "float16": _Format("f16", 0x3C00, 0x6400)}
_BOTH = 0x10001
_SIGNS = -0x7FFF8000

_PRELUDE = """
__device__ __forceinline__ void copy_vector(void* to, const void* from, long long at, bool real) {
  asm volatile("{ .reg .pred zeros; setp.eq.s32 zeros, %2, 0;"
    "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }"
    ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"((const char*)from + at), "r"((int)real)
    : "memory");
}
__device__ __forceinline__ void load_matrices(int* to, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
    : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
    : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}
__device__ __forceinline__ int mask_or(int bits, int mask, int set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}
__device__ __forceinline__ int fma_pairs(int x, int y, int z) {
  asm("fma.rn.HALFx2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}
__device__ __forceinline__ void set_pair(void* registers, int index, int pair) {
  ((int*)registers)[index] = pair;
}
__device__ __forceinline__ void multiply(float* c, const int* a, const int* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.HALF.HALF.f32"
    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
"""
_LOAD = """
__device__ __forceinline__ void load_word(int* to, int from) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(*to) : "r"(from) : "memory");
}
__device__ __forceinline__ void pin_pairs(int* pairs) {
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(pairs[i]) :: "memory");
}
"""
_MULTIPLY = """
__device__ __forceinline__ void multiply_WIDTH(float* d, const int* pairs, int wide) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile("wgmma.mma_async.sync.aligned.m64nWIDTHk16.f32.HALF.HALF "
      "{@REGISTERS}, {%@0, %@1, %@2, %@3}, %@4, 1, 1, 1, 0;"
      : @OPERANDS
      : "r"(pairs[4 * k]), "r"(pairs[4 * k + 1]), "r"(pairs[4 * k + 2]), "r"(pairs[4 * k + 3]),
        "l"(describe_operand(wide, 0, k)));
}
"""


def prelude(dtype: str) -> str:
    return _PRELUDE.replace("HALF", _FORMATS[dtype].ptx)


def hopper_prelude(dtype: str, widths: Iterable[int]) -> str:
    return prelude(dtype) + _LOAD + for_each_width(_MULTIPLY, widths, dtype)


def copy_vector(to: Expr, tensor: Buffer, row: Expr, column: Expr) -> Expr:
    """Start copying 16 bytes of a matrix to a shared element; zeros from outside the matrix."""
    at = (T.cast(row, "int64") * tensor.strides[0] + column) * tensor.dtype.bytes
    inside = T.And(row < tensor.shape[0], column < tensor.shape[1])
    return T.call_extern("handle", "copy_vector", T.address_of(to), tensor.data, at, inside)


def load_matrices(to: Expr, row: Expr) -> Expr:
    """Fill four registers from the 8 by 8 matrices whose rows the warp's lanes name."""
    return T.call_extern("handle", "load_matrices", T.address_of(to), T.address_of(row))


def multiply(sums: Expr, weights: Expr, tokens: Expr) -> Expr:
    """Add a product of 16 rows, 8 tokens and 16 columns. Each operand is its first register."""
    return T.call_extern("handle", "multiply", *map(T.address_of, (sums, weights, tokens)))


def set_pair(fragment: Buffer, index: Expr, pair: Expr) -> Expr:
    """Write one of this thread's registers of a fragment."""
    return T.call_extern("handle", "set_pair", fragment.data, index, pair)


def centred_pair(codes: Expr, group: Expr, dtype: str) -> Expr:
    """Nibbles 0 and 4 less the group's zero point, which is exact."""
    form = _FORMATS[dtype]
    biased = T.call_extern("int32", "mask_or", codes, 15 * _BOTH, form.base * _BOTH)
    shift = (group & 15) * _BOTH + (_SIGNS + form.base * _BOTH)
    return T.call_extern("int32", "fma_pairs", biased, form.one * _BOTH, shift)


def weight_pair(codes: Expr, group: Expr, dtype: str) -> Expr:
    """The weights that nibbles 0 and 4 stand for."""
    scale = T.cast(T.reinterpret(T.cast(scale_of(group), dtype), "uint16"), "int32")
    centred = centred_pair(codes, group, dtype)
    return T.call_extern("int32", "fma_pairs", centred, scale | scale << 16, _SIGNS)
