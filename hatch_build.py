"""Tell pip where this project's own distributions are, so that it never asks an index for them.

Each pyproject.toml pins them to a local version, which PyPI cannot host. Release wheels keep
those pins. Any other build replaces a backend's pin with that backend's location. The core's pin
always stays: pip refuses two different locations for one name, and the user has given the first.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder

# The backends link to this file.
CHECKOUT = Path(__file__).resolve().parent


class LocateBackends(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"
        is_core = self.metadata.name == "tileops"
        if os.environ.get("TILEOPS_RELEASE") or (editable and not is_core):
            return
        locate = _editable_wheel if editable else _source
        located = {
            f"tileops-{backend.name}=={self.metadata.version}": (
                f"tileops-{backend.name} @ {locate(backend)}"
            )
            for backend in (file.parent for file in CHECKOUT.glob("backends/*/pyproject.toml"))
        }
        core = self.metadata.core
        for requirements in (core.dependencies, *core.optional_dependencies.values()):
            requirements[:] = [located.get(pin, pin) for pin in requirements]
            # pip must meet a location before it meets a pin of the same name.
            requirements.sort(key=lambda requirement: " @ " not in requirement)


def _editable_wheel(backend: Path) -> str:
    """A requirement cannot ask for an editable install, but it can name an editable wheel."""
    folder = CHECKOUT / "build" / "editable"
    (wheel,) = WheelBuilder(str(backend)).build(directory=str(folder), versions=["editable"])
    return Path(wheel).as_uri()


def _source(backend: Path) -> str:
    made_by_pip = ("pip-install-", "pip-req-build-", "pip-wheel-", "pip-download-", "pip-unpack-")
    temporary = any(part.startswith(made_by_pip) for part in CHECKOUT.parts[-2:])
    if not (temporary and (CHECKOUT / ".git").exists()):
        return backend.as_uri()
    # pip deletes its clone, and may cache the wheel, so name the commit that it cloned.
    origin, commit = _git("remote", "get-url", "origin"), _git("rev-parse", "HEAD")
    origin = origin.replace("file:///", "file://localhost/")  # Old pip needs a host.
    return f"git+{origin}@{commit}#subdirectory=backends/{backend.name}"


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).strip()
