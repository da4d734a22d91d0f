"""Keep float32 intermediates within float16's range when they are rounded for a product.

Each row is divided by a power of two, its *unit*, which the product's result is then multiplied by.
That loses no bits. bfloat16 has float32's range, so its units are None and cost nothing.
"""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr
from tileops_portable.subquadratic.recurrences import needs_units

# A row's largest entry becomes about 2**14. Tiny rows get the least unit, whose inverse is finite.
_LARGEST_EXPONENT = 14
_LEAST_UNIT = 2.0**-40
_EXPONENT_BITS = 0x7F800000


def _unit(peak: Expr) -> Expr:
    power = T.reinterpret(T.reinterpret(peak, "int32") & _EXPONENT_BITS, "float32")
    return T.max(power * 2.0**-_LARGEST_EXPONENT, T.float32(_LEAST_UNIT))


def units_of(exact: Buffer, dtype: str) -> Buffer | None:
    return _find_units(exact) if needs_units(dtype) else None


@T.macro
def _find_units(exact: Buffer) -> Buffer:
    units = T.alloc_fragment((exact.shape[0],), "float32")
    T.reduce_absmax(exact, units, dim=1)
    for i in T.Parallel(exact.shape[0]):
        units[i] = _unit(units[i])
    return units


def in_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * (1 / units[row])


def from_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * units[row]


@T.macro
def divide_rows(tile: Buffer, units: Buffer | None) -> None:
    if units is not None:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = in_units(tile[i, j], units, i)


@T.macro
def multiply_rows(tile: Buffer, units: Buffer | None) -> None:
    if units is not None:
        for i, j in T.Parallel(*tile.shape):
            tile[i, j] = from_units(tile[i, j], units, i)


@T.macro
def rounded(exact: Buffer, units: Buffer | None, dtype: str) -> Buffer:
    result = T.alloc_fragment(exact.shape, dtype)
    for i, j in T.Parallel(*exact.shape):
        result[i, j] = in_units(exact[i, j], units, i)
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
