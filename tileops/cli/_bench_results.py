"""The benchmark's result file, and how its figures are written."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from tileops.cli._common import CommandError
from tileops_core.benchmark import Peaks, Result

FORMAT_VERSION = 1
_FLOORS = {"peer": "{:.2f}×", "copy": "{:.2f} copy", "TFLOP/s": "{:.0f} TFLOP/s"}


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


def read_run(path: Path) -> Run:
    try:
        header = json.loads(path.read_bytes())
        if (version := header["format"]) != FORMAT_VERSION:
            raise CommandError(
                f"{path} has format {version!r}, and this TileOPs reads format {FORMAT_VERSION}"
            )
        peaks = Peaks(*(header["peaks"][name] for name in Peaks._fields))
        if not all(0 < peak < math.inf for peak in peaks):
            raise ValueError(f"its peaks are {header['peaks']}")
        results = [*map(_result, header["results"])]
        header = {k: v for k, v in header.items() if k not in ("format", "peaks", "results")}
        return Run({**header, "card": header["card"]}, peaks, results)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CommandError(f"{path} is not a file from `tileops bench --json`: {why}") from error


def _result(row: dict[str, Any]) -> Result:
    for field in fields(Result):
        value, origin = row[field.name], get_origin(field.type)
        kinds: Any = (origin,) if origin in (list, dict) else get_args(field.type) or (field.type,)
        number = type(value) in (int, float) and (float in kinds or int in kinds)
        if not (0 <= value < math.inf if number else isinstance(value, kinds)):
            raise ValueError(f"a result's {field.name} is {value!r}")
    if row["floor_unit"] not in _FLOORS:
        raise ValueError(f"a result's floor_unit is {row['floor_unit']!r}")
    return Result(**{field.name: row[field.name] for field in fields(Result)})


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
