"""Find the installed backends, and resolve names and devices to them."""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata

import pluggy

from tileops_core.errors import BackendUnavailableError
from tileops_core.plugin import INTERFACE_VERSION, Backend, Hooks, Kernel
from tileops_core.reference import REFERENCE

# Our own plugins, so that asking for one that is not installed says how to get it.
_OWN_PLUGINS: dict[str, tuple[tuple[str, ...], str, str]] = {
    "cuda": ((), "tileops-cuda", "cuda"),
    "cuda-sm80": ((), "tileops-cuda", "cuda"),
    "hip": (("rocm",), "tileops-hip", "hip"),
    "hip-sim": ((), "tileops-hip", "hip"),
    "ascend": (("npu",), "tileops-ascend", "ascend"),
    "ascend-sim": ((), "tileops-ascend", "ascend"),
    "interpreter": ((), "tileops-portable", "portable"),
}


@dataclass(frozen=True)
class BackendInfo:
    """Whether a backend can run here, and if not, why."""

    name: str
    aliases: tuple[str, ...]
    available: bool
    reason: str | None
    devices: tuple[str, ...] = ()


class Registry:
    """The backends of a set of entry points. A broken plugin spoils only itself."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.backends: dict[str, Backend] = {}
        self._canonical: dict[str, str] = {}
        self._absent: dict[str, BackendInfo] = {}
        self._reasons: dict[str, str | None] = {}
        self._plugins = pluggy.PluginManager("tileops")
        self._plugins.add_hookspecs(Hooks)
        self.add(REFERENCE)
        # Ours load first, so that a stranger's clashing name cannot displace one.
        for entry in sorted(entry_points, key=lambda e: (not _is_own(e), e.name)):
            try:
                self._load(entry)
            except (Exception, SystemExit) as error:
                name = entry.name.lower()
                name = entry.value if name in self._canonical else name
                reason = f"the plugin {entry.value} failed to load: {error!r}"
                aliases = _OWN_PLUGINS[name][0] if name in _OWN_PLUGINS else ()
                self._absent[name] = BackendInfo(name, aliases, False, reason)
        for name, (aliases, distribution, extra) in _OWN_PLUGINS.items():
            if name not in self._canonical and name not in self._absent:
                reason = (
                    f"{distribution} is not installed; "
                    f'run pip install ".[{extra}]" in a TileOPs checkout'
                )
                self._absent[name] = BackendInfo(name, aliases, False, reason)

    def _load(self, entry: metadata.EntryPoint) -> None:
        plugin = entry.load()
        if self._plugins.is_registered(plugin):
            return
        earlier = self._plugins.get_plugins()
        self._plugins.register(plugin, name=entry.value)
        answers = self._plugins.subset_hook_caller("tileops_backends", earlier)()
        if not answers:
            raise TypeError("it has no @hookimpl tileops_backends() that returns backends")
        backends = answers[0]
        if not isinstance(backends, Sequence) or not all(isinstance(b, Backend) for b in backends):
            raise TypeError(f"tileops_backends() must return a list of Backend, got {backends!r}")
        for backend in backends:
            self.add(backend)

    def add(self, backend: Backend) -> None:
        if not 1 <= backend.interface_version <= INTERFACE_VERSION:
            raise ValueError(
                f"backend {backend.name!r} needs plugin interface {backend.interface_version}, "
                f"and this TileOPs has {INTERFACE_VERSION}"
            )
        names = [name.lower() for name in (backend.name, *backend.aliases)]
        for name in names:
            if name == "auto" or name in self._canonical:
                raise ValueError(f"the backend name {name!r} is already taken")
        self.backends[backend.name] = backend
        self._canonical.update(dict.fromkeys(names, backend.name))

    def reason(self, backend: Backend) -> str | None:
        """Why the backend cannot run. Each probe runs once in a process."""
        if backend.name not in self._reasons:
            try:
                self._reasons[backend.name] = backend.probe()
            except Exception as error:
                self._reasons[backend.name] = f"its probe failed: {error!r}"
        return self._reasons[backend.name]

    def describe(self) -> list[BackendInfo]:
        return [*map(self._describe, self.backends.values()), *self._absent.values()]

    def _describe(self, backend: Backend) -> BackendInfo:
        reason = self.reason(backend)
        try:
            devices = () if reason else tuple(backend.devices())
        except Exception as error:
            devices = (f"unknown: {error!r}",)
        return BackendInfo(backend.name, tuple(backend.aliases), not reason, reason, devices)

    def require(self, name: str) -> Backend:
        """The available backend of that name or alias, in any case."""
        if not isinstance(name, str):
            raise TypeError(f"a backend name must be a str, got {type(name).__name__}")
        wanted = name.strip().lower()
        if wanted in self._canonical:
            backend = self.backends[self._canonical[wanted]]
            if reason := self.reason(backend):
                raise BackendUnavailableError(f"backend {backend.name!r} cannot run: {reason}")
            return backend
        known = {"auto", *self._canonical}
        for absent in self._absent.values():
            if wanted in (absent.name, *absent.aliases):
                raise BackendUnavailableError(
                    f"backend {absent.name!r} cannot run: {absent.reason}"
                )
            known.update((absent.name, *absent.aliases))
        raise ValueError(f"unknown backend {name!r}; the names are {', '.join(sorted(known))}")

    def automatic(self, device_type: str) -> Backend:
        """The one available plugin for that type of device; on the CPU, else the reference."""
        candidates = [
            backend
            for backend in self.backends.values()
            if backend.auto and not backend.extends and backend.device_type == device_type
        ]
        available = [backend for backend in candidates if not self.reason(backend)]
        if len(available) > 1:
            names = " and ".join(repr(backend.name) for backend in available)
            raise ValueError(
                f"backends {names} all take {device_type} tensors; "
                "choose one with tileops.set_backend(name)"
            )
        if available:
            return available[0]
        if device_type in ("cpu", "meta"):
            return REFERENCE
        reasons = [f"{backend.name}: {self.reason(backend)}" for backend in candidates]
        reasons += [f"{absent.name}: {absent.reason}" for absent in self._absent.values()]
        raise BackendUnavailableError(
            "\n  ".join([f"no available backend takes {device_type} tensors.", *reasons])
            + '\nTo run plain PyTorch instead, call tileops.set_backend("reference").'
        )

    def kernels(self, backend: Backend, op: str) -> tuple[list[Kernel], dict[str, str]]:
        """The kernels to try in order, and why any extension's could not be imported."""
        found: list[Kernel] = []
        broken: dict[str, str] = {}
        for other in self.backends.values():
            extends_it = self._canonical.get((other.extends or "").lower()) == backend.name
            if extends_it and not self.reason(other):
                try:
                    found += _import_kernels(other, op)
                except Exception as error:
                    broken[other.name] = f"its kernels failed to load: {error!r}"
        return found + _import_kernels(backend, op), broken


def _is_own(entry: metadata.EntryPoint) -> bool:
    return any(entry.module == own.replace("-", "_") for _, own, _ in _OWN_PLUGINS.values())


def _import_kernels(backend: Backend, op: str) -> list[Kernel]:
    return [
        pkgutil.resolve_name(kernel) if isinstance(kernel, str) else kernel
        for kernel in backend.kernels.get(op, ())
    ]


@cache
def registry() -> Registry:
    return Registry(metadata.entry_points(group="tileops"))


def list_backends() -> list[BackendInfo]:
    """Describe every known backend, whether or not it can run here. Imports no compiler."""
    return registry().describe()
