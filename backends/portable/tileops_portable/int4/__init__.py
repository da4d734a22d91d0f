"""Products with INT4 weights."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
)
