"""Products of up to 8 rows of `a` with weights that are stored as `[N, K]`: a step of decoding.

Reading the weights is the bound. A step has many such launches of 10 to 80 µs, with short ones
between them, so each must reach full speed at once.

- A block takes 16 rows of weights, and its warps take turns along K. Each lane loads 16 bytes
  straight into its share of the tensor cores' operands, so no warp waits for another until the end.
- The weights are the first to leave L2, so what the other launches read stays there.
- No weight is read before the launch before this one has ended, since that may have written it.
  Asking L2 for them meanwhile gains under 1%, and a burst of such requests delays that launch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import WARP
from tileops_cuda.matmul.programs import streaming_instructions as ptx
from tileops_cuda.matmul.streaming import RESIDENT, ROWS, TOKENS, WARPS
from tileops_portable.activations import activate
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, opaque, strided
from tileops_portable.matmul.gemm import ALIGN, GemmVariant
from tileops_portable.matmul.programs.parts import addend_types, gemm_signature, joined_types

_PASS_CONFIGS = {
    **QUICK_PROVER,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
}
_STRIP = 32  # The columns that a warp loads at once.
_HALF = ROWS // 2
_BYTES = 2  # Of an operand's element.


@dataclass(frozen=True)
class _Product:
    b: Buffer
    bias: Buffer | None
    out: Buffer
    residual: Buffer = None

    @property
    def blocks(self) -> Expr:
        return T.ceildiv(self.out.shape[1], ROWS)

    def bias_at(self, column: Expr) -> Expr:
        if self.bias is None:
            return T.cast(0, self.b.dtype)
        return self.bias[T.min(column, self.bias.shape[0] - 1)]


def _row_of(matrix: Buffer, first: Expr) -> Expr:
    """The address of this lane's row, of the 8 from `first`. Rows past the end repeat the last."""
    row = T.min(first + T.get_thread_binding() % WARP // 4, matrix.shape[0] - 1)
    return ptx.row_address(matrix, row)


def _at(row: Expr, column: Expr) -> Expr:
    return row + T.cast(column, "int64") * _BYTES


def _total(shared: Buffer, token: Expr, row: Expr) -> Expr:
    return sum(shared[warp, token, row] for warp in range(int(shared.shape[0])))


@T.macro
def _multiply(depth: int, a: Buffer, rows: Buffer) -> Buffer:
    """Gives each warp's sums, as `[warp, token, row]`. `rows` has the addresses of this lane's two
    rows of weights. Any order of the columns gives the same product, so a lane's 8 neighbours serve
    as its share of two instructions."""
    strips = T.meta_var(depth // (WARPS[depth] * _STRIP))
    shared = T.alloc_shared((WARPS[depth], TOKENS, ROWS), "float32")
    weights = T.alloc_local((strips, 2, 4), "int32")
    tokens = T.alloc_local((strips, 4), "int32")
    sums = T.alloc_local((4,), "float32")
    warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
    steps, token_row = opaque(T.ceildiv(a.shape[1], depth)), _row_of(a, 0)
    for i in T.unroll(4):
        sums[i] = 0
    for step in T.unroll(steps, unroll_factor=1):
        first = opaque(step * depth + warp * (strips * _STRIP) + lane % 4 * ALIGN)
        for strip in T.unroll(strips):
            column = first + strip * _STRIP
            for half in (0, 1):
                inside = column < a.shape[1]
                ptx.load_weights(weights[strip, half, 0], _at(rows[half], column), inside)
        for strip in T.unroll(strips):
            column = first + strip * _STRIP
            inside = T.And(column < a.shape[1], lane // 4 < a.shape[0])
            ptx.load_tokens(tokens[strip, 0], _at(token_row, column), inside)
        for strip in T.unroll(strips):
            for i in (0, 2):
                ptx.multiply(sums[0], weights[strip, 0, i], weights[strip, 1, i], tokens[strip, i])
    T.pdl_trigger()
    for i in T.unroll(4):
        shared[warp, lane % 4 * 2 + i % 2, i // 2 * _HALF + lane // 4] = sums[i]
    T.sync_threads()
    return shared


def _own(products: Sequence[_Product], block: Expr, find: Callable[[_Product, Expr], Expr]) -> Expr:
    """`find(product, first row)` for this block's product. The products' blocks lie in a row."""
    first, *rest = products
    own = find(first, block * ROWS)
    if not rest:
        return own
    return T.if_then_else(block < first.blocks, own, _own(rest, block - first.blocks, find))


@T.macro
def _project(variant: GemmVariant, depth: int, a: Buffer, products: Sequence[_Product]) -> None:
    blocks = T.meta_var(sum(each.blocks for each in products))
    threads = WARPS[depth] * WARP
    with T.Kernel(blocks, threads=threads, prelude=ptx.prelude(variant.dtype)) as block:
        T.annotate_min_blocks_per_sm(RESIDENT[depth])
        rows = T.alloc_local((2,), "int64")
        shift = T.alloc_local((1,), variant.dtype)
        addend = T.alloc_local((1,), variant.out_dtype)
        token, row = T.get_thread_binding() // ROWS, T.get_thread_binding() % ROWS
        rows[0] = _own(products, block, lambda each, first: _row_of(each.b, first))
        rows[1] = _own(products, block, lambda each, first: _row_of(each.b, first + _HALF))
        T.pdl_sync()
        # Loaded now and widened at the end, so that nothing waits for them.
        shift[0] = _own(products, block, lambda each, first: each.bias_at(first + row))
        addend[0] = 0
        if variant.residual:
            if T.And(token < a.shape[0], block * ROWS + row < products[0].out.shape[1]):
                addend[0] = products[0].residual[token, block * ROWS + row]
        shared = _multiply(depth, a, rows)
        if token < a.shape[0]:
            total = _total(shared, token, row) + T.cast(shift[0], "float32")
            result = total if variant.activation is None else activate(total, variant.activation)
            for index in tuple(range(len(products))):
                column = (block - sum(each.blocks for each in products[:index])) * ROWS + row
                if T.And(column >= 0, column < products[index].out.shape[1]):
                    products[index].out[token, column] = result + T.cast(addend[0], "float32")


def streaming_gemm(variant: GemmVariant, depth: int) -> Any:
    A, B, Bias, Out, _ = gemm_signature(variant)
    Residual = addend_types(variant)[0]

    @T.prim_func
    def program(a: A, b: B, bias: Bias, residual: Residual, out: Out) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        product = _Product(b, bias if variant.bias else None, out, residual)
        _project(variant, depth, a, [product])

    return program


def streaming_joined_gemm(variants: tuple[GemmVariant, ...], depth: int) -> Any:
    A = gemm_signature(variants[0])[0]
    B0, Bias0, Out0, B1, Bias1, Out1, B2, Bias2, Out2 = joined_types(variants)

    @T.prim_func
    def program(
        a: A,
        b0: B0, bias0: Bias0, out0: Out0,
        b1: B1, bias1: Bias1, out1: Out1,
        b2: B2, bias2: Bias2, out2: Out2,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(_PASS_CONFIGS)
        operands = T.meta_var(
            zip(variants, (b0, b1, b2), (bias0, bias1, bias2), (out0, out1, out2), strict=True)
        )
        products = [_Product(b, bias if has.bias else None, out) for has, b, bias, out in operands]
        _project(variants[0], depth, a, products)

    return program


def streaming_gated_gemm(variant: GemmVariant, depth: int) -> Any:
    """Half of a block's rows come from each weight."""
    A, Gate, _, Out, _ = gemm_signature(variant)
    Up = strided("up", Gate.shape, variant.dtype)
    threads = WARPS[depth] * WARP

    @T.prim_func
    def program(a: A, gate: Gate, up: Up, out: Out) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        blocks = T.meta_var(out.shape[1] // _HALF)
        with T.Kernel(blocks, threads=threads, prelude=ptx.prelude(variant.dtype)) as block:
            T.annotate_min_blocks_per_sm(RESIDENT[depth])
            rows = T.alloc_local((2,), "int64")
            rows[0] = _row_of(gate, block * _HALF)
            rows[1] = _row_of(up, block * _HALF)
            T.pdl_sync()
            shared = _multiply(depth, a, rows)
            token, row = T.get_thread_binding() // _HALF, T.get_thread_binding() % _HALF
            if token < a.shape[0]:
                gated = activate(_total(shared, token, row), variant.activation)
                out[token, block * _HALF + row] = gated * _total(shared, token, row + _HALF)

    return program
