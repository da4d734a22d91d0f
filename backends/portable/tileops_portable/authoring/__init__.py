"""What the host side of a tile kernel is written with. Nothing here imports a compiler.

A family's folder has the kernels, which choose and describe launches, and a folder `programs` with
the TileLang that they launch. Programs are written with `language`, `assertions` and `activations`.
"""

from tileops_portable.authoring.kernel import FLOAT_DTYPES, HALF_DTYPES, RowKernel, TileKernel
from tileops_portable.authoring.rows import (
    RowTile,
    TallTile,
    moved_last,
    read_rows,
    row_count,
    vector_of,
    with_dimensions,
    write_rows,
)
from tileops_portable.authoring.sizes import (
    LOG2_E,
    MAX_EXTENT,
    VECTOR_BYTES,
    ceil_div,
    dtype_name,
    round_up,
)
from tileops_portable.authoring.target import Target
from tileops_portable.authoring.templates import ElementwiseOperator, RowOperator, Value

__all__ = [
    "FLOAT_DTYPES",
    "HALF_DTYPES",
    "LOG2_E",
    "MAX_EXTENT",
    "VECTOR_BYTES",
    "ElementwiseOperator",
    "RowKernel",
    "RowOperator",
    "RowTile",
    "TallTile",
    "Target",
    "TileKernel",
    "Value",
    "ceil_div",
    "dtype_name",
    "moved_last",
    "read_rows",
    "round_up",
    "row_count",
    "vector_of",
    "with_dimensions",
    "write_rows",
]
