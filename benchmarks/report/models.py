"""The manual's table of models, from the sweeps of `benchmarks.architectures`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from tileops_core.errors import CommandError

from .evidence import read_json
from .markdown import short_commit, table, text

FORMAT_VERSION = 1
SWEEPS = "architectures-*.json"
_SAME, _PARTLY, _FAULT = "Same as stock", "Same in the checks that stock can run", "**Fault**"
_UNRUN, _UNBUILT = "Stock cannot run it", "Not built"
_OUTCOMES = (_SAME, _PARTLY, _FAULT, _UNRUN, _UNBUILT)


def faults(row: dict[str, Any]) -> list[str]:
    """Where TileOPs crashed or differed, in one model's row."""
    if "lost" in row:
        return [row["lost"]]
    return [
        f"{way} {name} {outcome}"
        for way in ("patched", "by_name")
        if way in row
        for name, outcome in {**row[way]["checks"], "packing": row[way].get("packing", "")}.items()
        if outcome.startswith(("crashes", "differs"))
    ]


def blocks(folder: Path) -> dict[str, str]:
    sweeps = [read_json(path) for path in sorted(folder.glob(SWEEPS))]
    if not sweeps or any(sweep.get("format_version") != FORMAT_VERSION for sweep in sweeps):
        raise CommandError(f"{folder} needs {SWEEPS} of format {FORMAT_VERSION}")
    newest = max(sweeps, key=lambda sweep: (_version(sweep), len(sweep["models"])))
    return {"sweeps": _counts(sweeps), "models": _attention(newest), "untested": _others(sweeps)}


def _version(sweep: dict[str, Any]) -> list[int]:
    return [int(part) for part in sweep["transformers"].split(".")[:2]]


def _outcome(row: dict[str, Any]) -> str:
    if faults(row):
        return _FAULT
    if "not_built" in row:
        return _UNBUILT
    if not row["patched"]["checks"]:
        return _UNRUN
    return _PARTLY if row["stock_fails"] else _SAME


def _counts(sweeps: list[dict[str, Any]]) -> str:
    rows = []
    for sweep in sweeps:
        counts = Counter(map(_outcome, sweep["models"].values()))
        where = text(sweep["transformers"]), text(sweep["backend"]), short_commit(sweep["commit"])
        rows.append([*where, len(sweep["models"]), *(counts[name] for name in _OUTCOMES)])
    return table(["Transformers", "Backend", "Commit", "Architectures", *_OUTCOMES], rows)


def _attention(sweep: dict[str, Any]) -> str:
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name, row in sweep["models"].items():
        if _outcome(row) in (_SAME, _PARTLY):
            served = any(
                op.startswith(("attention", "sparse_mla")) for op in row["patched"]["calls"]
            )
            left = text("; ".join(row["patched"]["attention_left"]))
            if left:
                where = f"{'Partly on TileOPs' if served else 'In PyTorch'}: {left}"
            else:
                where = "On TileOPs" if served else "The model has none"
            groups[where].append(text(name))
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    rows = [(where, len(names), ", ".join(names)) for where, names in largest_first]
    return table(
        [f"Attention, in transformers {text(sweep['transformers'])}", "Count", "Models"], rows
    )


def _others(sweeps: list[dict[str, Any]]) -> str:
    versions: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for sweep in sweeps:
        for name, row in sweep["models"].items():
            if (outcome := _outcome(row)) == _SAME:
                continue
            versions[name, outcome, _reason(row)].append(sweep["transformers"])
    rows = [
        (text(name), text(", ".join(dict.fromkeys(found))), outcome, text(why))
        for (name, outcome, why), found in sorted(versions.items())
    ]
    return table(["Model", "Transformers", "Outcome", "Reason"], rows)


def _reason(row: dict[str, Any]) -> str:
    if found := faults(row):
        return "; ".join(found)
    fails = row.get("stock_fails", {})
    return row.get("not_built") or f"{', '.join(fails)}: {next(iter(fails.values()))}"
