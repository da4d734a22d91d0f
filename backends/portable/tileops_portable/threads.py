"""Values that each thread of a block has for itself, and their sums and maxima in a fixed order."""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr, warp_size


def warps() -> int:
    return int(T.get_thread_extent()) // warp_size()


def each_thread() -> Buffer:
    """A loop over `warp, lane`."""
    return T.Parallel(warps(), warp_size())


@T.macro
def in_each_thread(count: int, value: Expr, dtype: str = "float32") -> Buffer:
    """`[count, warp, lane]`, filled with the value."""
    lanes = warp_size()
    values = T.alloc_fragment((count, warps(), lanes), dtype)
    T.annotate_layout({values: T.Fragment(values.shape, lambda n, w, t: (w * lanes + t, n))})
    T.fill(values, value)
    return values


@T.macro
def by_warp(values: Buffer, kind: str) -> Buffer:
    """`[count, warp]` in shared memory: the "sum" or the "max" over each warp's threads."""
    reduced = T.alloc_fragment(values.shape[:2], values.dtype)
    shared = T.alloc_shared(values.shape[:2], values.dtype)
    T.reduce(values, reduced, kind, 2, True)
    T.sync_threads()
    T.copy(reduced, shared)
    T.sync_threads()
    return shared


def over_warps(shared: Buffer, n: Expr, kind: str) -> Expr:
    """Finish what `by_warp` began, for one of its values."""
    result = shared[n, 0]
    for w in range(1, warps()):
        result = result + shared[n, w] if kind == "sum" else T.max(result, shared[n, w])
    return result


@T.macro
def by_block(values: Buffer, kind: str) -> Buffer:
    """`[count]`, the same in every thread."""
    shared = by_warp(values, kind)
    result = T.alloc_local(values.shape[:1], values.dtype)
    for n in T.unroll(values.shape[0]):
        result[n] = over_warps(shared, n, kind)
    return result
