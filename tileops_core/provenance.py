"""What a measurement was made with, so that it can be repeated."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tileops_core.registry import device_of

_CHECKOUT = Path(__file__).resolve().parents[1]
_DISTRIBUTIONS = ("tileops", "tilelang", "tilelang-ascend", "transformers")


def provenance(device: torch.device) -> dict[str, Any]:
    return {
        "card": card(device),
        "versions": versions(),
        "commit": commit(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def versions() -> dict[str, str]:
    """The parts that are present. Imports none of them."""
    found = {
        name: distribution.version
        for name in _DISTRIBUTIONS
        for distribution in reversed(list(metadata.distributions(name=name)))
    }
    parts = {
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "cudnn": torch.backends.cudnn.version(),
        "python": platform.python_version(),
    }
    return found | {name: str(version) for name, version in parts.items() if version}


def commit() -> str | None:
    if given := os.environ.get("TILEOPS_COMMIT"):
        return given
    if not (_CHECKOUT / ".git").exists():
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    done = subprocess.run(describe, cwd=_CHECKOUT, capture_output=True, text=True, check=False)
    return done.stdout.strip() or None


def card(device: torch.device) -> str:
    return device_of(device).name()
