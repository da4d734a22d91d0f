"""The cases that show that a matrix product does not compile again for each size."""

from collections.abc import Callable, Iterator

from tileops_core.cases import Arguments, Case, Check


def row_sweeps(sizes: Callable[..., Arguments], n: int, k: int) -> Iterator[Case]:
    """`sizes(m, n, k, batch=...)` gives the arguments of one product."""
    batches = [sizes(5, n, k, batch=(batch,)) for batch in range(1, 10)]
    for name, rows in (("sweep", range(2, 301, 23)), ("full_sweep", range(2, 301))):
        sweep = [*(sizes(m, n, k) for m in rows), *batches]
        first = sizes(1, n, k)
        yield Case("basic", name, first, Check.COMPILE_STORM, then=sweep, hardware=name != "sweep")
