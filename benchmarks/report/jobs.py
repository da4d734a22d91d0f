"""The tables of whole jobs, from the result files of `tileops demo --random MODEL --job`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .evidence import read_json
from .markdown import short_commit, table, text

JOBS = "*jobs*.json"
_OURS, _LIGER = "tileops", "Liger"
_SMALL, _LARGE = "llama-3.2-1b", "llama-3-8b"
FLOORS = {
    (_SMALL, "train 8x2048"): 1.05,
    (_SMALL, "train 2x2048"): 1.05,
    (_SMALL, "lora 4x2048"): 1.2,
    (_SMALL, "lora 2x2048"): 1.2,
    (_LARGE, "generate"): 1.8,
    (_LARGE, "static_generate"): 1.2,
    **{(_LARGE, f"graph_prefill {n}"): 1.2 for n in (128, 384, 640, 1100, 2048)},
    (_LARGE, "layers_decode"): 0.88,
}
"""Against the best rival."""
_HEADLINES = {
    (_SMALL, "train 8x2048"): "Training Llama-3.2-1B, 8×2048 tokens",
    (_SMALL, "lora 4x2048"): "Fine-tuning it with LoRA, 4×2048",
    (_LARGE, "generate"): "`generate` with Llama-3-8B",
    (_LARGE, "static_generate"): "The same with a static cache, compiled",
    (_LARGE, "graph_prefill 2048"): "Its prefill of 2,048 tokens, in a graph",
}


class Row(NamedTuple):
    run: dict[str, Any]
    job: str

    @property
    def contenders(self) -> dict[str, dict[str, Any]]:
        return self.run["jobs"][self.job]["contenders"]

    @property
    def rate(self) -> float | None:
        """None if TileOPs did not run, or got another loss."""
        agrees = self.run["jobs"][self.job]["agrees"]
        return self.contenders[_OURS].get("tokens_per_second") if agrees else None

    @property
    def ratios(self) -> dict[str, float]:
        """Against each rival that ran, the best rival first."""
        rates = {name: each.get("tokens_per_second") for name, each in self.contenders.items()}
        found = {n: self.rate / r for n, r in rates.items() if r and self.rate and n != _OURS}
        return dict(sorted(found.items(), key=lambda item: item[1]))

    @property
    def floor(self) -> float | None:
        return FLOORS.get((self.run["model"], self.job))

    @property
    def meets_floor(self) -> bool:
        return bool(self.floor and self.ratios and min(self.ratios.values()) >= self.floor)


def read_rows(folder: Path) -> dict[tuple[str, str], Row]:
    """Each job's latest result. Its rivals are from the same run."""
    runs = sorted(map(read_json, sorted(folder.glob(JOBS))), key=lambda run: run["date"])
    latest = {(run["model"], job): Row(run, job) for run in runs for job in run["jobs"]}
    return {key: latest[key] for key in dict.fromkeys([*FLOORS, *latest]) if key in latest}


def in_full(folder: Path) -> str:
    rows = read_rows(folder)
    header = ["Model", "Job", "Tokens a second", "Against each rival", "Peak GiB", "Floor", "Run"]
    return f"{_tally(rows)}.\n\n{table(header, map(_cells, rows.values()))}"


def brief(folder: Path) -> str:
    rows = read_rows(folder)
    shown = {label: rows[key] for key, label in _HEADLINES.items() if key in rows}
    cards = " and an ".join(sorted({text(row.run["card"]) for row in shown.values()}))
    cells = [[label, _rate(row), "; ".join(_ratios(row))] for label, row in shown.items()]
    lead = f"On an {cards}, {_tally(rows)} ([all jobs](docs/speed.md#whole-jobs)):"
    return f"{lead}\n\n{table(['Job', 'Tokens a second', 'Against each rival'], cells)}"


def _tally(rows: dict[tuple[str, str], Row]) -> str:
    met = sum(row.meets_floor for row in rows.values())
    return f"{met} of {len(FLOORS)} floors for whole jobs are met"


def _cells(row: Row) -> list[str]:
    peaks = {name: row.contenders.get(name, {}).get("peak_bytes") for name in (_OURS, _LIGER)}
    memory = [
        f"{size / 2**30:.1f}{'' if name == _OURS else f' for {name}'}"
        for name, size in peaks.items()
        if size
    ]
    floor = f"{row.floor:.2f}×{'' if row.meets_floor else ', **missed**'}" if row.floor else ""
    return [
        f"{text(row.run['model'])}, {row.run['layers']} layers",
        text(row.job),
        _rate(row),
        "; ".join(_ratios(row)),
        "; ".join(memory),
        floor,
        f"{text(row.run['card'])}, {short_commit(row.run['commit'])}",
    ]


def _rate(row: Row) -> str:
    return "**failed**" if row.rate is None else f"{row.rate:,.0f}"


def _ratios(row: Row) -> Iterator[str]:
    yield from (f"{ratio:.2f}× {text(name)}" for name, ratio in row.ratios.items())
    for name, result in row.contenders.items():
        if name != _OURS and "tokens_per_second" not in result:
            yield f"{text(name)} did not run"
