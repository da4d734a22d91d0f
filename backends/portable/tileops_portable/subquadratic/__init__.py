"""Attention whose cost grows more slowly than the square of the length."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
)
