"""The benchmark's result file, and how its figures are written."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import msgspec

from tileops_core.benchmark import Peaks, Positive, Result
from tileops_core.errors import CommandError

FORMAT_VERSION = 1
_FLOORS = {"peer": "{:.2f}×", "copy": "{:.2f} copy", "TFLOP/s": "{:.0f} TFLOP/s"}
# The first of each is set whenever the second is.
_PAIRED = (
    ("ratio", "best_peer"),
    ("best_peer", "ratio"),
    ("floor", "floor_met"),
    ("flops", "bound"),
    ("nbytes", "bound"),
)


@dataclass
class Run:
    header: dict[str, Any]
    """What it ran on: `card`, `versions`, `commit` and the like."""
    peaks: Peaks
    results: list[Result]

    def document(self) -> dict[str, Any]:
        rest = {"peaks": self.peaks._asdict(), "results": [*map(asdict, self.results)]}
        return {"format": FORMAT_VERSION, **self.header, **rest}

    def describe(self) -> str:
        return (
            f"{self.header['card']}: copy {self.peaks.bytes_per_second / 1e9:,.0f} GB/s, "
            f"matrix peak {self.peaks.flops_per_second / 1e12:,.0f} TFLOP/s"
        )


class _Version(msgspec.Struct):
    format: float


class _Peaks(msgspec.Struct):
    bytes_per_second: Positive
    flops_per_second: Positive


class _File(msgspec.Struct):
    peaks: _Peaks
    card: str
    results: list[Result]


def read_run(path: Path) -> Run:
    try:
        document = json.loads(path.read_bytes())
        if (version := msgspec.convert(document, _Version).format) != FORMAT_VERSION:
            raise CommandError(
                f"{path} has format {version:g}, and this TileOPs reads format {FORMAT_VERSION}"
            )
        # Only a check: it makes floats of integers, and a copy must keep them as they are.
        msgspec.convert(document, _File)
        peaks = Peaks(*(document["peaks"][name] for name in Peaks._fields))
        results = [_result(row, index) for index, row in enumerate(document["results"])]
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CommandError(f"{path} is not a file from `tileops bench --json`: {error}") from error
    header = {k: v for k, v in document.items() if k not in ("format", "peaks", "results")}
    return Run(header, peaks, results)


def _result(row: dict[str, Any], index: int) -> Result:
    place = f"at `$.results[{index}]`"
    names = [field.name for field in fields(Result)]
    if missing := [name for name in names if name not in row]:
        raise ValueError(f"`{missing[0]}` is missing {place}")
    if row["seconds"] is None and row["failure"] is None:
        raise ValueError(f"`seconds` and `failure` are both null {place}")
    for name, partner in _PAIRED:
        if row[name] is None and row[partner] is not None:
            raise ValueError(f"`{name}` is null, though `{partner}` is not, {place}")
    return Result(**{name: row[name] for name in names})


def in_floor_unit(result: Result, value: float) -> str:
    return _FLOORS[result.floor_unit].format(value)


def rate(result: Result) -> str | None:
    # A floor is read against the rate in its own unit, whatever the bound.
    bound = {"copy": "memory", "TFLOP/s": "compute"}.get(result.floor_unit, result.bound)
    if result.seconds and result.flops and bound == "compute":
        return f"{result.flops / result.seconds / 1e12:,.0f} TFLOP/s"
    if result.seconds and result.nbytes and bound == "memory":
        return f"{result.nbytes / result.seconds / 1e9:,.0f} GB/s"
    return None
