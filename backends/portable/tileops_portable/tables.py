"""Name kernels without importing them, since their modules import TileLang."""

KernelTable = dict[str, list[str]]
"""Each op's kernel classes as `"module:Class"`, in the order to try."""


def kernel_table(package: str, **ops: str) -> KernelTable:
    """From each op's classes, named within the package and apart by spaces."""
    return {op: [f"{package}.{path}" for path in paths.split()] for op, paths in ops.items()}


def class_name(path: str) -> str:
    return path.partition(":")[2]
