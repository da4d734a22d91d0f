"""Installed bundles of compiled programs. `bundle_wheel.py` writes them."""

import platform
import warnings
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from tileops import __version__
from tileops.backend import Program, digest
from tileops_portable.building import sources_digest

GROUP, MANIFEST = "tileops.bundles", "manifest.json"
RUNTIME = "runtime"
"""The key of the one file that is no program."""


class Manifest(msgspec.Struct):
    version: str
    sources: str
    """A digest of the kernels' source, which tells two builds of one version apart."""
    machine: str
    arch: str
    made_for: str
    files: dict[str, str]
    """By `key_of` each program: the digest of its file, which is also that file's name."""


def sources() -> str:
    return sources_digest(frozenset({"tileops_portable", "tileops_cuda"}))


def key_of(program: Program) -> str:
    return digest(repr(program).encode())


@dataclass
class Bundle:
    name: str
    folder: Path
    manifest: Manifest | None
    fault: str | None
    """Why none of it may be used."""
    _warned: set[str] = field(default_factory=set)

    @property
    def arch(self) -> str | None:
        return self.manifest.arch if self.manifest else None

    def intact(self, key: str) -> Path | None:
        """None if it lacks that file, or the file is not what was built."""
        name = self.manifest and not self.fault and self.manifest.files.get(key)
        if not name:
            return None
        if not self._is_whole(name):
            self.warn(f"its file {name}.so is damaged; install it again")
            return None
        return self.folder / f"{name}.so"

    def _is_whole(self, name: str) -> bool:
        try:
            return digest((self.folder / f"{name}.so").read_bytes()) == name
        except OSError:
            return False

    def warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"the bundle {self.name} is passed over: {reason}", stacklevel=1)

    def describe(self) -> str:
        if self.fault or not self.manifest:
            return f"{self.name}: passed over, as {self.fault}"
        files = self.manifest.files
        damaged = sum(not self._is_whole(name) for name in files.values())
        return (
            f"{self.name}: {len(files) - 1} programs for {self.manifest.made_for} on {self.arch}"
            + f"; damaged files, which are passed over: {damaged}" * bool(damaged)
        )


@cache
def installed() -> list[Bundle]:
    entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
    return [
        _read(entry.name, Path(str(entry.dist.locate_file(entry.value))))
        for entry in entries
        if entry.dist
    ]


def _read(name: str, folder: Path) -> Bundle:
    try:
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except (OSError, ValueError) as error:
        return Bundle(name, folder, None, f"its {MANIFEST} is damaged ({error})")
    fault = None
    if manifest.version != __version__:
        fault = f"it was made for TileOPs {manifest.version}, and this is {__version__}"
    elif manifest.sources != sources():
        fault = f"it was made for another build of TileOPs {__version__}"
    elif manifest.machine != platform.machine():
        fault = f"it was made for {manifest.machine}, and this machine is {platform.machine()}"
    return Bundle(name, folder, manifest, fault)


def for_arch(arch: str) -> list[Bundle]:
    """Warns of the faulty ones, and of those for other cards if there is none for this one."""
    bundles = installed()
    fitting = [bundle for bundle in bundles if not bundle.fault and bundle.arch == arch]
    for bundle in bundles:
        if bundle.fault or not fitting:
            bundle.warn(bundle.fault or f"it was made for {bundle.arch}, and the device is {arch}")
    return fitting


def find(bundles: list[Bundle], key: str) -> Path | None:
    return next(filter(None, (bundle.intact(key) for bundle in bundles)), None)
