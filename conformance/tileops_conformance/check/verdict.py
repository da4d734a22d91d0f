"""What is asked of a check, and what it finds. The verdict's JSON has these fields."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tileops_conformance.judge import Failure
from tileops_core.benchmark import Result


class Request(NamedTuple):
    op: str
    file: Path
    backend: str
    arch: str | None
    seed: int
    calls: int


@dataclass
class Function:
    name: str
    registers: int | None
    spilled_bytes: int | None
    shared_bytes: int | None
    remarks: list[str]


@dataclass
class Speed:
    workload: str
    kernel: Result | None = None
    shipped: Result | None = None
    declined: str | None = None


@dataclass
class Verdict:
    right: bool = False
    """Whether every call ran to its end, and was right."""
    failure: Failure | None = None
    served: int = 0
    declined: dict[str, int] = field(default_factory=dict)
    """How many calls, for each reason."""
    functions: list[Function] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)
    speed_not_judged: str | None = "the check ended before it"

    @property
    def passed(self) -> bool:
        timed = [speed.kernel for speed in self.speeds if speed.kernel]
        fast = not any(result.failure or result.floor_met is False for result in timed)
        return self.right and self.failure is None and fast
