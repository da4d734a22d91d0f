"""The average and the worst ratio of each family of workloads."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean

from tileops_core.benchmark import Result
from tileops_core.specs import SPECS
from tileops_core.specs.attention.peers import SOFTMAX_RIVAL
from tileops_core.specs.grid_cases import GRIDS, Grid


@dataclass
class Family:
    """A grid's results, or those of the ops that share a package. Each has a ratio, or failed."""

    name: str
    grid: Grid | None
    results: list[Result]

    @property
    def failures(self) -> int:
        return sum(row.ratio is None for row in self.results)

    @property
    def average(self) -> float | None:
        ratios = [row.ratio for row in self.results if row.ratio]
        return geometric_mean(ratios) if ratios else None

    @property
    def worst(self) -> Result:
        return min(self.results, key=lambda row: row.ratio or 0)

    @property
    def peers(self) -> list[str]:
        return [*dict.fromkeys(row.best_peer for row in self.results if row.best_peer)]

    @property
    def floors_met(self) -> bool | None:
        """None for a family with no floors, and for a part of a grid."""
        if self.grid is None or len(self.results) < len(self.grid.shapes):
            return None
        on_average = (self.average or 0) >= (self.grid.average_floor or 0)
        return on_average and (self.worst.ratio or 0) >= self.grid.worst_floor


def grid_of(row: Result) -> Grid | None:
    name = row.workload.partition(" ")[0]
    return next((grid for grid in GRIDS if (grid.op, grid.name) == (row.op, name)), None)


def package_of(op: str) -> str:
    """Of its spec. Empty for an op of a plugin, or of a later version."""
    parts = type(SPECS[op]).__module__.split(".") if op in SPECS else []
    return parts[2] if parts[:2] == ["tileops_core", "specs"] else ""


def has_a_like_peer(row: Result) -> bool:
    """Whether its best peer computes the same thing."""
    return row.best_peer is not None and row.best_peer not in SOFTMAX_RIVAL


def families(results: Iterable[Result]) -> list[Family]:
    found: defaultdict[str, list[Result]] = defaultdict(list)
    for row in results:
        if not row.host and (row.failure or has_a_like_peer(row)):
            grid = grid_of(row)
            found[f"{row.op} {grid.name}" if grid else package_of(row.op) or row.op].append(row)
    return [Family(name, grid_of(rows[0]), rows) for name, rows in found.items()]
