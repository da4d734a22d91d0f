"""The checks that layers apply to sizes."""

from torch import Tensor

from tileops_core.checks import check_count


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size, least=1)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_width(x: Tensor, width: int) -> None:
    check_tensor("x", x)
    if x.shape[-1:] != (width,):
        raise ValueError(f"x's shape must end in {width}, got {list(x.shape)}")


def check_multiples(step: int, **sizes: int) -> None:
    check_sizes(**sizes)
    for name, size in sizes.items():
        if size % step:
            raise ValueError(f"{name} must be a multiple of {step}, got {size}")
