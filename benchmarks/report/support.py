"""The support matrix: what the digests show of each op on each backend."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from tileops import functional
from tileops_core.specs import SPECS

from .evidence import COMPILED, CONFORMANCE, read_digests
from .markdown import short_commit, table, text

# Each column's sources, the best first, and what a pass there is called.
_COLUMNS = {
    "cuda": {"cuda": "hardware"},
    "cuda-sm80": {"cuda-sm80": "hardware"},
    "hip": {"hip": "hardware", "hip-sim": "simulated"},
    "ascend": {"ascend": "hardware", "ascend-sim": "simulated"},
    "interpreter": {"interpreter": "simulated"},
    "reference": {"reference": "CPU"},
}
_ASPECTS = {"forward": "Forward", "backward": "Backward", "fullgraph": "`fullgraph`"}
_OUTCOMES = ("passed", "failed", "declined", "not_run", "left_out")
_AFTER_A_COUNT = {"hardware": "on hardware", "CPU": "on the CPU", "no result": "with no result"}
_MOST_FAILURES = 30


class Cell(NamedTuple):
    level: str
    limits: tuple[str, ...] = ()
    failed: bool = False

    def __str__(self) -> str:
        return ", ".join([self.level, *self.limits])


def _ops(aspect: str) -> list[str]:
    return [op for op in functional.__all__ if aspect != "backward" or SPECS[op].gradients]


class Matrix:
    def __init__(self, folder: Path) -> None:
        self._runs = read_digests(folder, CONFORMANCE)
        self._compilations = read_digests(folder, COMPILED)
        self._tested = {
            (run["backend"], op): aspects
            for run in self._runs
            for op, aspects in run["ops"].items()
        }
        self._built: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for compilation in self._compilations:
            for build in compilation["builds"]:
                self._built[build["backend"], build["op"]].update(_counts(build))

    def cell(self, column: str, op: str, aspect: str) -> Cell:
        compiled_op = {"forward": op, "backward": f"{op}_backward"}.get(aspect, "")
        built = self._built[column, compiled_op]
        cell = self._ran(column, op, aspect)
        if built["failed"]:
            level, limits, _ = cell or Cell("no result")
            return Cell(level, (*limits, "**fails its compilation test**"), True)
        return cell or Cell("compiled only" if built["passed"] else "no result")

    def _ran(self, column: str, op: str, aspect: str) -> Cell | None:
        for backend, level in _COLUMNS[column].items():
            counts = Counter(self._tested.get((backend, op), {}).get(aspect, {}))
            if not (counts["on_a_kernel"] or counts["failed"]):
                if counts["declined"]:
                    return Cell("absent")
                continue
            # Off the hardware, the cases that need an accelerator are never run.
            skipped = counts["left_out"] + (counts["not_run"] if level == "hardware" else 0)
            ran = counts["passed"] + counts["failed"] + counts["declined"]
            limits = {
                f"**{counts['failed']} failed**": counts["failed"],
                f"{counts['declined']} declined": counts["declined"],
                f"{ran} of {ran + skipped} tests": skipped,
            }
            return Cell(level, tuple(filter(limits.get, limits)), bool(counts["failed"]))
        return None

    def blocks(self) -> dict[str, str]:
        blocks = {
            aspect: table(
                ["Op", *(f"`{column}`" for column in _COLUMNS)],
                [[f"`{op}`", *(self.cell(c, op, aspect) for c in _COLUMNS)] for op in _ops(aspect)],
            )
            for aspect in _ASPECTS
        }
        lacking = [f"`{op}`" for op in _ops("forward") if op not in _ops("backward")]
        blocks["backward"] += f"\n\nNo backend has a backward pass for {', '.join(lacking)}."
        return blocks | {"runs": self._runs_table(), "compiled": self._compiled_table()}

    def brief(self) -> str:
        rows = [
            [f"`{column}`", *(self._summary(column, aspect) for aspect in _ASPECTS)]
            for column in _COLUMNS
        ]
        header = [f"{title}, of {len(_ops(aspect))} ops" for aspect, title in _ASPECTS.items()]
        lead = "How many ops have passed the suite, and where ([op by op](docs/support.md)):"
        return f"{lead}\n\n{table(['Backend', *header], rows)}"

    def _summary(self, column: str, aspect: str) -> str:
        kinds: Counter[str] = Counter()
        for op in _ops(aspect):
            level, limits, failed = self.cell(column, op, aspect)
            place = _AFTER_A_COUNT.get(level, level)
            kinds["**failing**" if failed else f"{place} in part" if limits else place] += 1
        return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())

    def _runs_table(self) -> str:
        rows = [
            [
                f"`{run['backend']}`",
                text(run["device"]),
                text(run["versions"]["torch"]),
                short_commit(run["commit"]),
                *(f"{run['counts'][outcome]:,}" for outcome in _OUTCOMES),
                "passed" if run["conforms"] else "**failed**",
            ]
            for run in self._runs
        ]
        outcomes = [outcome.replace("_", " ").capitalize() for outcome in _OUTCOMES]
        found = table(["Backend", "Device", "PyTorch", "Commit", *outcomes, "The run"], rows)
        failures = [
            f"- `{run['backend']}`: {text(test)}" for run in self._runs for test in run["failures"]
        ]
        if len(failures) > _MOST_FAILURES:
            failures[_MOST_FAILURES:] = [f"- and {len(failures) - _MOST_FAILURES} more"]
        return "\n".join([found, "", "These tests failed:", "", *failures]) if failures else found

    def _compiled_table(self) -> str:
        chips: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for compilation in self._compilations:
            for build in compilation["builds"]:
                chips[build["chip"], short_commit(compilation["commit"])].update(_counts(build))
        rows = [
            [text(chip), commit, counts["passed"], counts["failed"]]
            for (chip, commit), counts in sorted(chips.items())
        ]
        return table(["Chip", "Commit", "Kernels passed", "Failed"], rows)


def _counts(build: dict[str, int]) -> dict[str, int]:
    return {outcome: build.get(outcome, 0) for outcome in ("passed", "failed")}
