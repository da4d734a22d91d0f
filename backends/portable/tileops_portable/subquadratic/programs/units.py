"""Keep float32 intermediates within float16's range when they are rounded for a product.

Each row is divided by a power of two, its *unit*, which the product's result is then multiplied by.
That loses no bits. Most rows keep a unit of 1, and a warp of such rows skips both steps.
bfloat16 has float32's range, so its units are None and cost nothing.
"""

from dataclasses import dataclass
from functools import reduce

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


@dataclass(frozen=True)
class Units:
    rows: Buffer
    scaled: Expr
    """Whether any that this warp needs is not 1."""


def _is_usual(peak: Expr) -> Expr:
    return T.Or(peak == 0, T.And(peak >= _LEAST_USUAL, peak < 2.0 ** (_LARGEST_EXPONENT + 1)))


def _unit(peak: Expr) -> Expr:
    power = T.reinterpret(T.reinterpret(peak, "int32") & _EXPONENT_BITS, "float32")
    unit = T.max(power * 2.0**-_LARGEST_EXPONENT, T.float32(_LEAST_UNIT))
    return T.Select(_is_usual(peak), T.float32(1), unit)


def _inverse(unit: Expr) -> Expr:
    """Of a power of two: one subtraction negates its exponent."""
    return T.reinterpret(2 * _BITS_OF_ONE - T.reinterpret(unit, "int32"), "float32")


def units_of(exact: Buffer, dtype: str) -> Units | None:
    """Each row must lie in one warp."""
    return _find_units(exact) if needs_units(dtype) else None


@T.macro
def _find_units(exact: Buffer) -> Units:
    """If each thread's part of a row is usual, so is the row, and the threads need not confer."""
    rows, columns = exact.shape
    lanes = T.meta_var(warp_size() // 8)  # A lane is a pair of columns, and lies in one thread.
    units = T.alloc_fragment((rows,), "float32")
    peaks = T.alloc_fragment((rows, lanes), "float32")
    T.clear(peaks)
    # `T.reduce_absmax` would take three instructions for each entry, and this takes one.
    for i, lane in T.Parallel(rows, lanes):
        for n in T.unroll(columns // lanes):
            entry = exact[i, (n // 2 * lanes + lane) * 2 + n % 2]
            peaks[i, lane] = T.max(peaks[i, lane], T.abs(entry))
    found = _alloc_vote()
    for i, lane in T.Parallel(rows, lanes):
        if T.Not(_is_usual(peaks[i, lane])):
            found[0] = 1
    scaled = _vote(found)
    T.fill(units, 1)
    if scaled:
        T.reduce_max(peaks, units, dim=1)
        for i in T.Parallel(rows):
            units[i] = _unit(units[i])
    return Units(units, scaled)


@T.macro
def post_peaks(exact: Buffer, peaks: Buffer) -> None:
    """For rows that span several warps: each part's peak goes to shared memory, with no barrier."""
    (rows, columns), parts = exact.shape, T.meta_var(int(peaks.shape[1]))
    sizes = T.alloc_fragment((rows, parts, columns // parts), "float32")
    found = T.alloc_fragment((rows, parts), "float32")
    for i, part, j in T.Parallel(*sizes.shape):
        sizes[i, part, j] = T.abs(exact[i, part * (columns // parts) + j])
    T.reduce_max(sizes, found, dim=2)
    T.copy(found, peaks)


def _posted_peak(peaks: Buffer, row: Expr) -> Expr:
    return reduce(T.max, [peaks[row, part] for part in range(int(peaks.shape[1]))])


def posted_unit(peaks: Buffer, row: Expr) -> Expr:
    return _unit(_posted_peak(peaks, row))


@T.macro
def any_unusual(peaks: Buffer) -> Expr:
    """Every warp finds the same."""
    found = _alloc_vote()
    for start in tuple(range(0, int(peaks.shape[0]), 32)):
        if T.Not(_is_usual(_posted_peak(peaks, start + T.get_thread_binding() % 32))):
            found[0] = 1
    return _vote(found)


def in_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * _inverse(units[row])


def from_units(value: Expr, units: Buffer | None, row: Expr) -> Expr:
    return value if units is None else value * units[row]


@T.macro
def _alloc_vote() -> Buffer:
    found = T.alloc_local((1,), "int32")
    found[0] = 0
    return found


def _vote(found: Buffer) -> Expr:
    """A warp of 64 has no vote, and always scales."""
    return opaque(T.any_sync(found[0] != 0) if warp_size() == 32 else 1) != 0


@T.macro
def divide_by(tile: Buffer, units: Units | None, axis: int = 0) -> None:
    if units is not None:
        if units.scaled:
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = in_units(tile[i, j], units.rows, j if axis else i)


@T.macro
def multiply_by(tile: Buffer, units: Units | None, axis: int = 0) -> None:
    if units is not None:
        if units.scaled:
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = from_units(tile[i, j], units.rows, j if axis else i)


@T.macro
def _round(exact: Buffer, units: Buffer | None, high: Buffer, low: Buffer | None) -> None:
    for i, j in T.Parallel(*exact.shape):
        value = in_units(exact[i, j], units, i)
        high[i, j] = value
        if low is not None:
            low[i, j] = value - T.cast(high[i, j], "float32")


@T.macro
def _round_in_units(exact: Buffer, units: Units | None, high: Buffer, low: Buffer | None) -> None:
    if units is None:
        _round(exact, None, high, low)
    elif units.scaled:
        _round(exact, units.rows, high, low)
    else:
        _round(exact, None, high, low)


@T.macro
def rounded(exact: Buffer, units: Units | None, dtype: str) -> Buffer:
    result = T.alloc_fragment(exact.shape, dtype)
    _round_in_units(exact, units, result, None)
    return result


@T.macro
def in_two_parts(exact: Buffer, units: Units | None, dtype: str) -> tuple[Buffer, Buffer]:
    """A float32 fragment rounded, and what that leaves. Their sum has twice the bits of either."""
    high = T.alloc_fragment(exact.shape, dtype)
    low = T.alloc_fragment(exact.shape, dtype)
    _round_in_units(exact, units, high, low)
    return high, low
