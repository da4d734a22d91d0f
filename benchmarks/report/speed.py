"""The tables of speed, from the benchmark's and the demo's result files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tileops import functional
from tileops.cli._bench_families import Family, families, has_a_like_peer, package_of
from tileops.cli._bench_results import Run, in_floor_unit, rate, read_run
from tileops_core.benchmark import Result
from tileops_core.cases import Workload
from tileops_core.errors import CommandError
from tileops_core.specs import SPECS

from .evidence import read_json
from .markdown import short_commit, table, text

OPERATORS, SHAPES, MODEL = "*operators*.json", "*shapes*.json", "*llama*.json"
_HEADER = ["Work", "Time", "Rate", "Against the best peer", "Floor"]
# By the package of an op's spec. Any other is among the rows.
_SECTIONS = {
    **dict.fromkeys(["matmul", "int4", "sparse24", "experts"], "products"),
    **{family: family for family in ("attention", "latent", "subquadratic")},
}
HEADLINES = {
    ("gemm", "4096x4096x4096"): "GEMM 4096³",
    ("gemm_fp8", "blocks, 4096x7168x16384"): "FP8 GEMM with block scales",
    ("gemm_sparse24", "8192x8192x8192"): "2:4 sparse GEMM 8192³",
    ("moe", "8 of 128, H=2048, I=768, 4096 tokens"): "Mixture of experts, 4096 tokens",
    ("attention", "causal 4x4096 32/8 D128"): "Causal attention, 4×4096",
    ("attention", "backward 4x4096 32/8 D128"): "Its backward",
    ("attention", "paged decode 64x4096 32/8"): "Paged decode, 64×4096",
    ("mla_decode", "128x4096 H128"): "MLA decode, 128 heads",
    ("sparse_mla", "2048x8192 k2048 H128"): "Sparse MLA prefill",
    ("linear_attention", "4x8192 32 D128"): "Linear attention, 4×8192",
    ("rms_norm", "16384x7168"): "RMSNorm 16384×7168",
    ("cross_entropy", "8192x128256"): "Cross entropy 8192×128256",
}
_VERDICTS = {True: "", False: ", **missed**", None: ", **unknown**"}
_PHASES = {
    "prefill": "Prefill",
    "decode": "Eager decode",
    "graph_decode": "Decode in a CUDA graph",
    "training": "Training step",
}


def read_runs(folder: Path) -> list[Run]:
    """Those on the card and backend of the latest, which comes last."""
    runs = sorted(map(read_run, sorted(folder.glob(OPERATORS))), key=lambda run: run.header["date"])
    if not runs:
        raise CommandError(f"{folder} has no {OPERATORS}; write one with `tileops bench --json`")
    latest = runs[-1].header
    return [run for run in runs if all(run.header[k] == latest[k] for k in ("card", "backend"))]


def read_shapes(folder: Path) -> Run:
    """The latest run of `--shapes`."""
    runs = [*map(read_run, sorted(folder.glob(SHAPES)))]
    if not runs:
        raise CommandError(
            f"{folder} has no {SHAPES}; write one with `tileops bench --shapes --json`"
        )
    return max(runs, key=lambda run: run.header["date"])


def merged(runs: Sequence[Run]) -> Run:
    """Each workload's latest result, in the specs' order."""
    latest = {(row.op, row.workload): row for run in runs for row in run.results}
    order = [key for key in dict.fromkeys([*_workloads(), *latest]) if key in latest]
    return Run(runs[-1].header, runs[-1].peaks, [latest[key] for key in order])


def _workloads() -> dict[tuple[str, str], Workload]:
    public = [spec for spec in SPECS.values() if spec.name in functional.__all__]
    return {(spec.name, work.name): work for spec in public for work in spec.workloads()}


def blocks(runs: Sequence[Run]) -> dict[str, str]:
    run, sections = merged(runs), defaultdict(list)
    for row in run.results:
        sections["host" if row.host else _SECTIONS.get(package_of(row.op), "rows")].append(row)
    found = {
        name: table(_HEADER, map(_cells, sections[name])) for name in (*_SECTIONS.values(), "rows")
    }
    hosts = [[_name(row), _time(row), _ratio(row), _floor(row)] for row in sections["host"]]
    found["host"] = table([title for title in _HEADER if title != "Rate"], hosts)
    return found | {"runs": _runs(runs), "summary": _summary(run), "families": _families(run)}


def over_shapes(run: Run) -> str:
    where = f"an {text(run.header['card'])}, at commit {short_commit(run.header['commit'])}"
    return f"Over the shapes of real models, on {where}:\n\n{_families(run)}"


def _families(run: Run) -> str:
    found = families(run.results)
    header = ["Family", "Workloads", "Best peers", "Average", "Worst", "Floors"]
    columns = len(header) if any(family.grid for family in found) else -1
    return table(header[:columns], (_family_cells(family)[:columns] for family in found))


def _family_cells(family: Family) -> list[object]:
    worst, grid = family.worst, family.grid
    least = f"{worst.ratio:.2f}×" if worst.ratio else "**failed**"
    average = f"{family.average:.2f}×" if family.average else ""
    name, place, floors = text(family.name), _name(worst), ""
    if grid:
        name, place = f"`{grid.op}`, {grid.name}", text(worst.workload.partition(" ")[2])
        limits = {"average": grid.average_floor, "worst": grid.worst_floor}
        floors = ", ".join(f"{kind} {limit:.2f}×" for kind, limit in limits.items() if limit)
        floors += _VERDICTS[family.floors_met]
    peers = "; ".join(map(text, family.peers))
    return [name, len(family.results), peers, average, f"{least} at {place}", floors]


def brief(runs: Sequence[Run], shapes: Run) -> str:
    run = merged(runs)
    by_name = {(row.op, row.workload): row for row in run.results}
    rows = [
        [label, _rate(row) or _time(row), _ratio(row) if has_a_like_peer(row) else "none was run"]
        for key, label in HEADLINES.items()
        if (row := by_name.get(key))
    ]
    tally = _tally(run, _missing(run))
    lead = f"On an {text(run.header['card'])}, {tally} ([all figures](docs/speed.md)):"
    header = ["Work", "Rate", "Against the best peer"]
    return "\n\n".join([lead, table(header, rows), over_shapes(shapes)])


def _missing(run: Run) -> list[tuple[str, str]]:
    known = {(row.op, row.workload) for row in run.results}
    return [key for key in _workloads() if key not in known]


def _tally(run: Run, missing: Sequence[tuple[str, str]]) -> str:
    verdicts = Counter(row.floor_met for row in run.results if row.floor)
    floors = {key for key, workload in _workloads().items() if workload.floor is not None}
    verdicts[None] += len(floors.intersection(missing))
    failed = sum(row.failure is not None for row in run.results)
    parts = {
        f"{verdicts[True]} of {verdicts.total()} speed floors are met": True,
        f"{verdicts[False]} missed": verdicts[False],
        f"{verdicts[None]} without a result": verdicts[None],
        f"**{failed} of {len(run.results)} workloads failed**": failed,
    }
    return ", ".join(filter(parts.get, parts))


def _summary(run: Run) -> str:
    missing = _missing(run)
    lists = {
        "Failed": [_name(row) for row in run.results if row.failure],
        "Under their floors": [_name(row) for row in run.results if row.floor_met is False],
        "With no result": [f"`{op}` {text(workload)}" for op, workload in missing],
    }
    lines = [f"{_tally(run, missing)}."]
    return "\n\n".join(lines + [f"{what}: {'; '.join(of)}." for what, of in lists.items() if of])


def _runs(runs: Sequence[Run]) -> str:
    shown = {id(row) for row in merged(runs).results}
    rows = [
        [
            text(run.header["card"]),
            *(text(run.header["versions"].get(part, "")) for part in ("torch", "cuda", "cudnn")),
            short_commit(run.header["commit"]),
            f"{run.peaks.bytes_per_second / 1e9:,.0f} GB/s",
            f"{run.peaks.flops_per_second / 1e12:,.0f} TFLOP/s",
            sum(id(row) in shown for row in run.results),
        ]
        for run in runs
    ]
    header = ["Card", "PyTorch", "CUDA", "cuDNN", "Commit", "Copy", "Matrix peak", "Rows below"]
    return table(header, rows)


def _cells(row: Result) -> list[str]:
    return [_name(row), _time(row), _rate(row), _ratio(row), _floor(row)]


def _name(row: Result) -> str:
    return f"`{row.op}`" if row.workload == "host" else f"`{row.op}` {text(row.workload)}"


def _time(row: Result) -> str:
    if row.seconds is None:
        return "**failed**"
    return f"{row.seconds * 1e6:,.{int(row.seconds < 1e-4)}f} µs"


def _rate(row: Result) -> str:
    return rate(row) or ""


def _ratio(row: Result) -> str:
    best = [f"{row.ratio:.2f}× {text(row.best_peer)}"] if row.ratio else []
    return "; ".join([*best, *(f"{text(peer)} failed" for peer in row.peer_failures)])


def _floor(row: Result) -> str:
    if row.floor is None:
        return ""
    # Its figure is not the ratio if a faster library than the floor's peers was installed.
    shown = row.floor_unit == "TFLOP/s" or row.speed in (None, row.ratio)
    has = "" if shown else f" (has {row.speed:.2f})"
    return f"{in_floor_unit(row, row.floor)}{has}{_VERDICTS[row.floor_met]}"


def whole_model(folder: Path) -> str:
    runs = sorted(map(read_json, sorted(folder.glob(MODEL))), key=lambda run: run["date"])
    rows = []
    for phase, label in _PHASES.items():
        run = next((run for run in reversed(runs) if phase in run), None)
        if run is None:
            rows.append([label, "", "no result", "", "", ""])
            continue
        found = run[phase]
        figures = ["**failed**", ""]
        if found["agrees"]:
            figures = [f"{found['tokens_per_second']['tileops']:,.0f}", f"{found['ratio']:.2f}×"]
        where = text(run["card"]), short_commit(run["commit"])
        rows.append([label, found.get("layers", ""), *figures, *where])
    return table(["Phase", "Layers", "Tokens a second", "Against stock", "Card", "Commit"], rows)
