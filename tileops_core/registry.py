"""Find the installed backends, and resolve names and devices to them."""

import pkgutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import pluggy
import torch

from tileops_core.devices import KNOWN, Abilities, Device
from tileops_core.errors import BackendUnavailableError
from tileops_core.forks import no_fork
from tileops_core.kernel_tables import check_arguments, check_fields, check_table
from tileops_core.plugin import INTERFACE_VERSION, Backend, Hooks, Kernel
from tileops_core.plugin_specs import admit, check_specs, clashes
from tileops_core.reference import REFERENCE
from tileops_core.spec import Spec
from tileops_core.steps.recipe import RecipeKernel, is_recipe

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
        self.refusals: list[str] = []
        """Why each plugin did not load."""
        self._held: dict[str, Backend] = {}
        self._canonical: dict[str, str] = {}
        self._origins: dict[str, str] = {}
        self._absent: list[BackendInfo] = []
        self._clashes: dict[str, str] = {}
        self._reasons: dict[str, str | None] = {}
        self._broken_extensions: dict[tuple[str, str], str] = {}
        self._plugins = pluggy.PluginManager("tileops")
        self._plugins.add_hookspecs(Hooks)
        self.add(REFERENCE)
        # Ours load first, so that a stranger's clashing name cannot displace one.
        self._add_plugins(sorted(entry_points, key=lambda e: (not _own_names(e), e.name, e.value)))
        for name, (aliases, distribution, extra) in _OWN_PLUGINS.items():
            if name not in self._canonical and all(name != a.name for a in self._absent):
                reason = (
                    f"{distribution} is not installed; "
                    f'run pip install ".[{extra}]" in a TileOPs checkout'
                )
                self._absent.append(BackendInfo(name, aliases, False, reason))

    def _add_plugins(self, entries: Sequence[metadata.EntryPoint]) -> None:
        """All ops come first, since one plugin may bring kernels for another's."""
        plugins: dict[str, tuple[metadata.EntryPoint, Any]] = {}
        offers: dict[str, Sequence[Spec]] = {}
        for entry in entries:
            with self._loading(entry):
                if not self._plugins.is_registered(plugin := entry.load()):
                    self._plugins.register(plugin, name=entry.value)
                    check_specs(specs := self._ask(plugin, "tileops_specs", ()))
                    plugins[_origin(entry)], offers[_origin(entry)] = (entry, plugin), specs
        for origin, reason in clashes(offers).items():
            self._refuse(plugins.pop(origin)[0], reason)
        for origin in plugins:
            admit(offers[origin])
        for origin, (entry, plugin) in plugins.items():
            with self._loading(entry):
                backends = self._ask(plugin, "tileops_backends", () if offers[origin] else None)
                _check_backends(backends)
                self._add_backends(backends, origin)

    def _ask(self, plugin: Any, hook: str, default: Any) -> Any:
        others = self._plugins.get_plugins() - {plugin}
        return next(iter(self._plugins.subset_hook_caller(hook, others)()), default)

    @contextmanager
    def _loading(self, entry: metadata.EntryPoint) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._refuse(
                entry, f"{_origin(entry)} failed to load: {error!r}{_interface_hint(error)}"
            )

    def _refuse(self, entry: metadata.EntryPoint, reason: str) -> None:
        self.refusals.append(reason)
        for name, aliases in (_own_names(entry) or {entry.name: ()}).items():
            self._absent.append(BackendInfo(name, aliases, False, reason))

    def _add_backends(self, backends: Sequence[Backend], origin: str) -> None:
        for backend in backends:
            try:
                if backend.interface_version == INTERFACE_VERSION:
                    check_table(backend)
                self.add(backend, origin)
            except ValueError as error:
                aliases = tuple(backend.aliases)
                self._absent.append(BackendInfo(backend.name, aliases, False, str(error)))

    def add(self, backend: Backend, origin: str = "TileOPs") -> None:
        if backend.interface_version != INTERFACE_VERSION:
            older = "TileOPs" if backend.interface_version > INTERFACE_VERSION else "the plugin"
            raise ValueError(
                f"{origin} needs plugin interface {backend.interface_version}, "
                f"and this TileOPs has {INTERFACE_VERSION}; upgrade {older}"
            )
        names = [name.lower() for name in (backend.name, *backend.aliases)]
        clashes = {
            name: f"{origin} wants the name {name!r}, which is already taken by "
            f"{self._origins.get(name, 'TileOPs')}; rename its backend or uninstall it"
            for name in names
            if name == "auto" or name in self._canonical
        }
        if clashes:
            self._clashes |= clashes
            raise ValueError(next(iter(clashes.values())))
        self.backends[backend.name] = backend
        self._canonical.update(dict.fromkeys(names, backend.name))
        self._origins.update(dict.fromkeys(names, origin))

    @contextmanager
    def holding(self, backend: Backend) -> Iterator[None]:
        """Let it be selected inside the block. It is never listed, or chosen by `auto`."""
        self._held[backend.name] = backend
        try:
            yield
        finally:
            del self._held[backend.name]

    def reason(self, backend: Backend) -> str | None:
        """Why the backend cannot run. Each probe runs once in a process."""
        base = self._base(backend)
        if backend.extends and base is None:
            return f"it extends {backend.extends!r}, and no backend of that name has loaded"
        if base and base.target_of and _borrows_target(backend) and self.reason(base):
            return f"it extends {base.name!r}, which cannot run"
        if backend.name not in self._reasons:
            try:
                with no_fork():
                    self._reasons[backend.name] = backend.probe()
            except (Exception, SystemExit) as error:
                self._reasons[backend.name] = f"its probe failed: {error!r}"
        return self._reasons[backend.name]

    def abilities(self, device_type: str) -> Abilities:
        if device_type in KNOWN:
            return KNOWN[device_type]
        declared = (b.abilities for b in self.backends.values() if b.device_type == device_type)
        return next(filter(None, declared), Abilities())

    def describe(self) -> list[BackendInfo]:
        return [*map(self._describe, self.backends.values()), *self._absent]

    @no_fork()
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
        if wanted in self._held:
            return self._held[wanted]
        if wanted in self._canonical:
            if clash := self._clashes.pop(wanted, None):  # The caller may mean the other one.
                warnings.warn(clash, stacklevel=1)
            backend = self.backends[self._canonical[wanted]]
            if reason := self.reason(backend):
                raise BackendUnavailableError(f"backend {backend.name!r} cannot run: {reason}")
            return backend
        known = {"auto", *self._canonical}
        for absent in self._absent:
            if wanted in map(str.lower, (absent.name, *absent.aliases)):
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
        reasons += [f"{absent.name}: {absent.reason}" for absent in self._absent]
        raise BackendUnavailableError(
            "\n  ".join([f"no available backend takes {device_type} tensors.", *reasons])
            + '\nTo run plain PyTorch instead, call tileops.set_backend("reference").'
        )

    def kernels(
        self, backend: Backend, op: str, device_type: str | None = None
    ) -> tuple[list[Kernel], dict[str, str]]:
        """The kernels to try in order, and why any extension's could not be imported."""
        found: list[Kernel] = []
        broken: dict[str, str] = {}
        for other in self._extensions(backend, device_type):
            # Remembered, since Python would run a failed import again for each new shape.
            key = other.name, op
            if key not in self._broken_extensions:
                try:
                    found += self._kernels_of(other, op)
                    continue
                except BackendUnavailableError as error:
                    self._broken_extensions[key] = str(error)
                    warnings.warn(f"{error}; {backend.name!r} runs without it", stacklevel=1)
            broken[other.name] = self._broken_extensions[key]
        return found + self._kernels_of(backend, op), broken

    @no_fork()
    def _kernels_of(self, backend: Backend, op: str) -> list[Kernel]:
        kernels = []
        for entry in backend.kernels.get(op, ()):
            try:
                found = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
                kernels.append(self.as_kernel(found, op, backend))
                if isinstance(entry, str):
                    listing = (name for name, listed in backend.kernels.items() if entry in listed)
                    check_arguments(found, listing)
            except (Exception, SystemExit) as error:
                raise BackendUnavailableError(
                    f"backend {backend.name!r} cannot load its {op} kernel {entry!r}: "
                    f"{error!r}{_interface_hint(error)}"
                ) from error
        return kernels

    def as_kernel(self, found: object, op: str, backend: Backend) -> Kernel:
        if not (isinstance(found, Kernel) or is_recipe(found)):
            raise TypeError(f"it must be an instance of Kernel, or a Recipe class, got {found!r}")
        if not hasattr(found, "name") or not hasattr(found, "arguments"):
            raise TypeError("a Kernel must set name and arguments")
        if isinstance(found, Kernel):
            return found
        if not (target_of := backend.target_of or (self._base(backend) or backend).target_of):
            raise TypeError(f"backend {backend.name!r} runs no tile kernels, as 'interpreter' does")
        return _bound_recipe(op, found, target_of)

    def _base(self, backend: Backend) -> Backend | None:
        return self.backends.get(self._canonical.get((backend.extends or "").lower(), ""))

    def _extensions(self, base: Backend, device_type: str | None) -> list[Backend]:
        return [
            other
            for other in self.backends.values()
            if self._base(other) is base
            and (device_type is None or other.device_type in (None, device_type))
            and not self.reason(other)
        ]


def _borrows_target(backend: Backend) -> bool:
    listed = (kernel for kernels in backend.kernels.values() for kernel in kernels)
    return backend.target_of is None and any(map(is_recipe, listed))


def _origin(entry: metadata.EntryPoint) -> str:
    return f"the plugin {entry.value}"


def _own_names(entry: metadata.EntryPoint) -> dict[str, tuple[str, ...]]:
    """If the plugin is one of ours, its backends' names and aliases."""
    return {
        name: aliases
        for name, (aliases, distribution, _) in _OWN_PLUGINS.items()
        if entry.value.partition(":")[0] == distribution.replace("-", "_")
    }


def _interface_hint(error: BaseException) -> str:
    """A plugin for another interface may fail before it can state its version."""
    other_fields = isinstance(error, TypeError) and str(error).startswith("Backend.")
    unknown_name = isinstance(error, ImportError) and error.name == "tileops.backend"
    if other_fields or unknown_name or isinstance(error, pluggy.PluginValidationError):
        return f"; it may be written for another plugin interface than {INTERFACE_VERSION}"
    return ""


def _check_backends(backends: object) -> None:
    if backends is None:
        raise TypeError(
            "it has no @hookimpl tileops_backends() that returns backends, and no tileops_specs()"
        )
    if not isinstance(backends, Sequence) or not all(isinstance(b, Backend) for b in backends):
        raise TypeError(f"tileops_backends() must return a list of Backend, got {backends!r}")
    for backend in backends:
        check_fields(backend)


_bound_recipe = cache(RecipeKernel)


@cache
@no_fork()
def registry() -> Registry:
    return Registry(metadata.entry_points(group="tileops"))


def device_of(device: torch.device) -> Device:
    return Device(device, registry().abilities(device.type))


def list_backends() -> list[BackendInfo]:
    """Describe every known backend, whether or not it can run here. Imports no compiler."""
    return registry().describe()
