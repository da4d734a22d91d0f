"""Keep float32 intermediates within float16's range when they are rounded for a product.

Each row is divided by a power of two, its *unit*, which the product's result is then multiplied by.
That loses no bits. Most rows keep a unit of 1, and a warp of such rows skips both steps.
bfloat16 has float32's range, so its units are None and cost nothing.
"""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr, opaque, warp_size
from tileops_portable.subquadratic.recurrences import needs_units

# A row's largest entry becomes about 2**14. Tiny rows get the least unit, whose inverse is finite.
_LARGEST_EXPONENT = 14
_LEAST_UNIT = 2.0**-40
# From such a peak on, what float16 drops is under a thousandth of the peak's own rounding.
_LEAST_USUAL = 2.0**-4
_EXPONENT_BITS = 0x7F800000
_BITS_OF_ONE = 0x3F800000


def _unit(peak: Expr) -> Expr:
    power = T.reinterpret(T.reinterpret(peak, "int32") & _EXPONENT_BITS, "float32")
    unit = T.max(power * 2.0**-_LARGEST_EXPONENT, T.float32(_LEAST_UNIT))
    usual = T.Or(peak == 0, T.And(peak >= _LEAST_USUAL, unit <= 1))
    return T.Select(usual, T.float32(1), unit)


def _inverse(unit: Expr) -> Expr:
    """Of a power of two: one subtraction negates its exponent."""
    return T.reinterpret(2 * _BITS_OF_ONE - T.reinterpret(unit, "int32"), "float32")


def units_of(exact: Buffer, dtype: str, by_rows: bool = True) -> Buffer | None:
    """`by_rows` says that each row lies in one warp."""
    return _find_units(exact, by_rows) if needs_units(dtype) else None


@T.macro
def _find_units(exact: Buffer, by_rows: bool) -> Buffer:
    """`T.reduce_absmax` would take three instructions for each entry, and this takes one."""
    rows, columns = exact.shape
    lanes = T.meta_var(warp_size() // 4 if by_rows else columns)  # A lane lies in one thread.
    units = T.alloc_fragment((rows,), "float32")
    peaks = T.alloc_fragment((rows, lanes), "float32")
    if by_rows:
        T.clear(peaks)
        for i, lane in T.Parallel(rows, lanes):
            for group in T.unroll(columns // lanes):
                peaks[i, lane] = T.max(peaks[i, lane], T.abs(exact[i, group * lanes + lane]))
    else:
        for i, j in T.Parallel(rows, columns):
            peaks[i, j] = T.abs(exact[i, j])
    # A thread's two rows share their barriers, where a row spans several warps.
    T.reduce_max(peaks, units, dim=1, batch=1 if by_rows or warp_size() > 32 else 2)
    for i in T.Parallel(rows):
        units[i] = _unit(units[i])
    return units


def in_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * _inverse(units[row])


def from_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * units[row]


@T.macro
def any_scaled(units: Buffer) -> Expr:
    """Of a fragment's units in this warp, or of all those in shared memory."""
    found, count = T.alloc_local((1,), "int32"), T.meta_var(int(units.shape[0]))
    found[0] = 0
    if warp_size() != 32:  # It has no vote.
        found[0] = 1
    elif units.scope() == "local.fragment":
        for i in T.Parallel(count):
            if units[i] != 1:
                found[0] = 1
    else:
        for start in tuple(range(0, count, 32)):
            found[0] |= T.cast(units[start + T.get_thread_binding() % 32] != 1, "int32")
    return opaque(T.any_sync(found[0] != 0) if warp_size() == 32 else found[0]) != 0


@T.macro
def divide_rows(tile: Buffer, units: Buffer | None) -> None:
    if units is not None:
        if any_scaled(units):
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = in_units(tile[i, j], units, i)


@T.macro
def multiply_rows(tile: Buffer, units: Buffer | None) -> None:
    if units is not None:
        if any_scaled(units):
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = from_units(tile[i, j], units, i)


@T.macro
def rounded(exact: Buffer, units: Buffer | None, dtype: str) -> Buffer:
    result = T.alloc_fragment(exact.shape, dtype)
    if False if units is None else any_scaled(units):
        for i, j in T.Parallel(*exact.shape):
            result[i, j] = in_units(exact[i, j], units, i)
    else:
        for i, j in T.Parallel(*exact.shape):
            result[i, j] = exact[i, j]
    return result


@T.macro
def in_two_parts(exact: Buffer, units: Buffer | None, dtype: str) -> tuple[Buffer, Buffer]:
    """A float32 fragment rounded, and what that leaves. Their sum has twice the bits of either."""
    high = T.alloc_fragment(exact.shape, dtype)
    low = T.alloc_fragment(exact.shape, dtype)
    for i, j in T.Parallel(*exact.shape):
        value = in_units(exact[i, j], units, i)
        high[i, j] = value
        low[i, j] = value - T.cast(high[i, j], "float32")
    return high, low
