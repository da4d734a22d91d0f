"""The backward of sparse latent attention on Hopper: the portable walk, with WGMMA.

The atomic additions to `dkv` are the bound, and the wider each is, the faster they go. So the sums
hold each panel's channels in the order of the registers, and a thread adds four at a time.
"""

from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.latent.attention import PANEL
from tileops_portable.latent.backward import Tiling
from tileops_portable.latent.programs.backward import (
    PASS_CONFIGS,
    Method,
    Shared,
    differentiate,
    signature,
)
from tileops_portable.latent.programs.keys import LANES
from tileops_portable.products import Products

_PASS_CONFIGS = {**PASS_CONFIGS, "tl.disable_wgmma": False, "tl.disable_buffer_init_check": True}
_PRODUCTS = Products(warpgroups=True)
_TRANSPOSED = {"transpose_A": True, "clear_accum": True, "policy": T.GemmWarpPolicy.FullCol}

# Given a pointer to shared memory, TileLang would fence before the next product, and so wait for
# the gather. Whatever the swizzle, a tile's panels lie 8 KiB apart. An offset below 0 stands for
# an ignored row.
_PRELUDE = """
__device__ __forceinline__ int shared_address(const void* place) {
  return int(__cvta_generic_to_shared(place));
}
__device__ __forceinline__ void gather_row(int to, const void* kv, long long offset) {
#pragma unroll
  for (int panel = 0; panel < 9; ++panel)
    asm volatile("{ .reg .pred missing; setp.lt.s32 missing, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, missing; }"
      ::"r"(to + panel * 8192), "l"((const char*)kv + offset + panel * 128), "r"(int(offset >> 32))
      : "memory");
}
__device__ __forceinline__ void add_row(void* sums, long long offset, int column, const float* d) {
#pragma unroll
  for (int i = 0; i < 16; i += 8)
    asm volatile("{ .reg .pred present; setp.ge.s32 present, %1, 0;"
      "@present red.global.add.v4.f32 [%0], {%2, %3, %4, %5}; }"
      ::"l"((float*)((char*)sums + offset) + column + 2 * i), "r"(int(offset >> 32)),
        "f"(d[i]), "f"(d[i + 1]), "f"(d[i + 4]), "f"(d[i + 5]));
}
__device__ __forceinline__ void add_panel(
    void* sums, long long upper, long long lower, int column, const float* d) {
  add_row(sums, upper, column, d);
  add_row(sums, lower, column, d + 2);
}
"""


def _place(channel: Expr) -> Expr:
    """A thread holds two neighbours of every eight, and its pairs of two eights lie together."""
    return channel // 16 * 16 + channel // 2 % 4 * 4 + channel // 8 % 2 * 2 + channel % 2


def _offset(tensor: Buffer, shared: Shared, block: Expr, j: Expr, column: Expr) -> Expr:
    row = opaque(shared.rows[block % 2, j])
    return pipeline.row_offset(tensor, (row,), row < tensor.shape[0], column)


@T.macro
def _start_gathering(kv: Buffer, shared: Shared, block: Expr) -> None:
    thread, at_once = T.get_thread_binding(), T.meta_var(T.get_thread_extent() // LANES)
    j, column = thread // LANES, thread % LANES * 8
    for first in tuple(range(0, int(shared.kv.shape[0]), at_once)):
        to = T.call_extern("int32", "shared_address", T.address_of(shared.kv[first + j, column]))
        offset = _offset(kv, shared, block, first + j, column)
        T.call_extern("handle", "gather_row", to, kv.data, offset)
    T.ptx_commit_group()


@T.macro
def _add_row_gradients(shared: Shared, sums: Buffer, block: Expr, scale: Expr) -> None:
    (rows, width), thread = shared.kv.shape, T.get_thread_binding()
    v_panels = T.meta_var(int(shared.grad.shape[1]) // PANEL)
    as_key = T.alloc_fragment((rows, PANEL), "float32")
    as_value = T.alloc_fragment((rows, PANEL), "float32")
    j = thread % WARPGROUP // WARP * 16 + thread % WARP // 4
    column = thread // WARPGROUP * (PANEL // 2) + thread % 4 * 4
    upper = _offset(sums, shared, block, j, column)
    lower = _offset(sums, shared, block, j + 8, column)
    for valued in (True, False):
        for panel in T.serial(*((v_panels,) if valued else (v_panels, int(width) // PANEL))):
            columns = T.meta_var(slice(panel * PANEL, (panel + 1) * PANEL))
            _PRODUCTS.start(shared.slopes, shared.q[:, columns], as_key, **_TRANSPOSED)
            if valued:
                _PRODUCTS.start(shared.weights, shared.grad[:, columns], as_value, **_TRANSPOSED)
            _PRODUCTS.finish(*((as_key, as_value) if valued else (as_key,)))
            for i, d in T.Parallel(rows, PANEL):
                as_key[i, d] = as_key[i, d] * scale + (as_value[i, d] if valued else 0)
            place = T.meta_var((sums.data, upper, lower, panel * PANEL))
            T.call_extern("handle", "add_panel", *place, as_key.access_ptr("r"))


def hopper_sparse_mla_backward(
    dtype: str, index_dtype: str, has_grad_lse: bool, dim: int, v_dim: int, tiling: Tiling
) -> Any:
    Grad, Q, KV, Indices, Out, Lse, GradLse, DQ, DKV, Sums = signature(
        dtype, index_dtype, has_grad_lse, dim, v_dim
    )
    method = Method(_PRODUCTS, _start_gathering, _add_row_gradients, _place, _PRELUDE)

    @T.prim_func
    def program(
        grad: Grad,
        q: Q,
        kv: KV,
        indices: Indices,
        out: Out,
        lse: Lse,
        grad_lse: GradLse,
        dq: DQ,
        dkv: DKV,
        sums: Sums,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        inputs = (grad, q, kv, indices, out, lse, grad_lse if has_grad_lse else None)
        differentiate(inputs, (dq, dkv, sums), scale, tiling, method)

    return program
