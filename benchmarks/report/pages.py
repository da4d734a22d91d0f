"""Put each generated block between its markers, and each chart in its file."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from tileops.cli import _charts
from tileops.cli._bench_results import Run
from tileops_core.disk_cache import write_output
from tileops_core.errors import CommandError

from . import jobs, models, speed, support

ROOT = Path(__file__).resolve().parents[2]
RESULTS = "benchmarks/results"


def _runs_and_charts(root: Path) -> dict[str, tuple[Run, _charts.Chart]]:
    run, shapes = speed.merged(speed.read_runs(root / RESULTS)), speed.read_shapes(root / RESULTS)
    return {
        "docs/images/ratios.svg": (run, _charts.Ratios(run)),
        "docs/images/roofline.svg": (run, _charts.Roofline(run)),
        "docs/images/gemm.svg": (shapes, _charts.AgainstRows(shapes)),
    }


def write(root: Path) -> list[Path]:
    """Rewrite the files that are stale, and list them."""
    changed, texts, charts = stale(root), _texts(root), _runs_and_charts(root)
    for name in changed:
        if name in texts:
            write_output(root / name, texts[name].encode())
        else:
            run, chart = charts[name]
            _charts.save(root / name, [chart], _fingerprint(run))
    return [root / name for name in changed]


def stale(root: Path) -> list[str]:
    """A chart's bytes vary with matplotlib's version, so it names the data that it shows."""
    names = [name for name, text in _texts(root).items() if (root / name).read_text() != text]
    for name, (run, _) in _runs_and_charts(root).items():
        if not (root / name).exists() or _fingerprint(run) not in (root / name).read_text():
            names.append(name)
    return names


def _fingerprint(run: Run) -> str:
    return "results " + hashlib.sha256(json.dumps(run.document()).encode()).hexdigest()[:16]


def _texts(root: Path) -> dict[str, str]:
    runs, matrix = speed.read_runs(root / RESULTS), support.Matrix(root / RESULTS)
    shapes = speed.read_shapes(root / RESULTS)
    blocks = {
        "README.md": {
            "jobs": jobs.brief(root / RESULTS),
            "speed": speed.brief(runs, shapes),
            "support": matrix.brief(),
        },
        "docs/speed.md": {
            **speed.blocks(runs),
            "jobs": jobs.in_full(root / RESULTS),
            "shapes": speed.over_shapes(shapes),
            "model": speed.whole_model(root / RESULTS),
        },
        "docs/support.md": matrix.blocks(),
        "docs/transformers.md": models.blocks(root / RESULTS),
    }
    return {name: _filled(root / name, some) for name, some in blocks.items()}


def _filled(page: Path, blocks: Mapping[str, str]) -> str:
    text = page.read_text()
    for name, block in blocks.items():
        opening, closing = f"<!-- generated: {name} -->", "<!-- end -->"
        # No comment may lie between them, or a lost marker would cost the prose that follows it.
        parts = re.split(f"{opening}(?:(?!<!--).)*{closing}", text, flags=re.DOTALL)
        if len(parts) != 2:
            raise CommandError(f"{page} needs one {opening}, followed by {closing}")
        text = f"{opening}\n\n{block}\n\n{closing}".join(parts)
    return text
