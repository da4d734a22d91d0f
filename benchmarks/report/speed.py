"""The tables of speed, from the benchmark's and the demo's result files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from tileops import functional
from tileops.cli._bench_results import Run, in_floor_unit, rate, read_run
from tileops_core.benchmark import Result
from tileops_core.cases import Workload
from tileops_core.errors import CommandError
from tileops_core.specs import SPECS

from .evidence import read_json
from .markdown import short_commit, table, text

OPERATORS, MODEL = "*operators*.json", "*llama*.json"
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
        family = type(SPECS[row.op]).__module__.split(".")[2] if row.op in SPECS else ""
        sections["host" if row.host else _SECTIONS.get(family, "rows")].append(row)
    found = {
        name: table(_HEADER, map(_cells, sections[name])) for name in (*_SECTIONS.values(), "rows")
    }
    hosts = [[_name(row), _time(row), _ratio(row), _floor(row)] for row in sections["host"]]
    found["host"] = table([title for title in _HEADER if title != "Rate"], hosts)
    return found | {"runs": _runs(runs), "summary": _summary(run)}


def brief(runs: Sequence[Run]) -> str:
    run = merged(runs)
    by_name = {(row.op, row.workload): row for row in run.results}
    rows = [
        [label, _rate(row) or _time(row), _ratio(row) or "none"]
        for key, label in HEADLINES.items()
        if (row := by_name.get(key))
    ]
    tally = _tally(run, _missing(run))
    lead = f"On an {text(run.header['card'])}, {tally} ([all figures](docs/speed.md)):"
    return "\n\n".join([lead, table(["Work", "Rate", "Against the best peer"], rows)])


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
    has = f" (has {row.speed:.2f})" if row.floor_unit == "copy" and row.speed else ""
    verdict = {True: "", False: ", **missed**", None: ", **unknown**"}[row.floor_met]
    return f"{in_floor_unit(row, row.floor)}{has}{verdict}"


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
