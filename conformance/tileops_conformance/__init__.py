"""The conformance suite for TileOPs backends.

pytest imports this package at every start, for `plugin`, so it must not import torch.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

__all__ = ["main"]


def main(
    backend: str,
    ops: Sequence[str] | None = None,
    json_path: str | os.PathLike[str] | None = None,
    pytest_args: Sequence[str] = (),
) -> int:
    """Run the suite on the named ops, or on all, and return pytest's exit status."""
    arguments = ["--pyargs", __name__, f"--backend={backend}", *(f"--op={op}" for op in ops or ())]
    if json_path is not None:
        arguments.append(f"--json={json_path}")
    # The suite's own settings, so that those of the current directory's project do not apply.
    settings = ["-c", str(Path(__file__).with_name("pytest.ini")), "-p", f"{__name__}.plugin"]
    return subprocess.call([sys.executable, "-m", "pytest", *settings, *arguments, *pytest_args])
