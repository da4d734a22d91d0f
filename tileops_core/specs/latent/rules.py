"""What the dense and the sparse latent attention require of their queries and options."""

from torch import Tensor

from tileops_core.checks import FLOATS, check_axes, check_count, check_dtype, check_number


def check_queries(q: Tensor, axes: tuple[str, ...], scale: float, v_dim: int) -> None:
    check_dtype("q", q, FLOATS)
    check_axes("q", q, axes)
    width = q.shape[-1]
    if width % 8 != 0 or width == 0:
        raise ValueError(f"q's width must be a positive multiple of 8, got {width}")
    check_number("scale", scale)
    check_count("v_dim", v_dim, least=8)
    if v_dim % 8 != 0 or v_dim > width:
        raise ValueError(f"v_dim must be a multiple of 8 up to q's width, {width}, got {v_dim}")
