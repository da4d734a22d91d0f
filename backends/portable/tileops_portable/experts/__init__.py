"""Routing tokens to experts and back, and quantising them on the way."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
)
