"""The check that layers apply to their constructors' sizes."""

from tileops_core.checks import check_count


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size, least=1)
