"""Put each generated block between its markers, and each chart in its file."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from tileops.cli import _charts
from tileops.cli._bench_results import Run
from tileops_core.disk_cache import write_output
from tileops_core.errors import CommandError

from . import jobs, models, speed, support

ROOT = Path(__file__).resolve().parents[2]
RESULTS = "benchmarks/results"
_CHARTS: dict[str, Callable[[Run], _charts.Chart]] = {
    "docs/images/ratios.svg": _charts.Ratios,
    "docs/images/roofline.svg": _charts.Roofline,
}


def write(root: Path) -> list[Path]:
    """Rewrite the files that are stale, and list them."""
    changed, texts = stale(root), _texts(root)
    run = speed.merged(speed.read_runs(root / RESULTS))
    for name in changed:
        if name in texts:
            write_output(root / name, texts[name].encode())
        else:
            _charts.save(root / name, [_CHARTS[name](run)], _fingerprint(run))
    return [root / name for name in changed]


def stale(root: Path) -> list[str]:
    """A chart's bytes vary with matplotlib's version, so it names the data that it shows."""
    names = [name for name, text in _texts(root).items() if (root / name).read_text() != text]
    fingerprint = _fingerprint(speed.merged(speed.read_runs(root / RESULTS)))
    for name in _CHARTS:
        if not (root / name).exists() or fingerprint not in (root / name).read_text():
            names.append(name)
    return names


def _fingerprint(run: Run) -> str:
    return "results " + hashlib.sha256(json.dumps(run.document()).encode()).hexdigest()[:16]


def _texts(root: Path) -> dict[str, str]:
    runs, matrix = speed.read_runs(root / RESULTS), support.Matrix(root / RESULTS)
    blocks = {
        "README.md": {
            "jobs": jobs.brief(root / RESULTS),
            "speed": speed.brief(runs),
            "support": matrix.brief(),
        },
        "docs/speed.md": {
            **speed.blocks(runs),
            "jobs": jobs.in_full(root / RESULTS),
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
