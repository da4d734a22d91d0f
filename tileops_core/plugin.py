"""What a backend plugin is made of. `tileops.backend` publishes these names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pluggy
import torch

from tileops_core.devices import Abilities
from tileops_core.spec import Spec

INTERFACE_VERSION = 1

hookspec = pluggy.HookspecMarker("tileops")
hookimpl = pluggy.HookimplMarker("tileops")

Config = Mapping[str, Any]
Launcher = Callable[..., object]


class TensorMeta(NamedTuple):
    """All that a kernel may know of a tensor before the launch."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    """Whether the first element lies on a 16-byte boundary."""

    def stand_in(self) -> torch.Tensor:
        """A tensor like it, with no data."""
        whole = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
        return whole if self.aligned else whole.as_strided(self.shape, self.stride, 1)


@dataclass(frozen=True, kw_only=True)
class Call:
    """A valid call with no empty tensor. Calls with equal metadata share one launcher."""

    op: str
    device: torch.device
    tensors: Mapping[str, TensorMeta]
    """The inputs that were given; an omitted optional one is absent."""
    options: Mapping[str, Any]
    outputs: Mapping[str, TensorMeta]
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What a compiler made of one function that a launcher starts. None is unknown."""

    name: str
    source: str
    registers: int | None = None
    """For each thread."""
    spilled_bytes: int | None = None
    """What each thread keeps in memory instead: spilled registers, and arrays on its stack."""
    shared_bytes: int | None = None
    """For each block."""
    remarks: Sequence[str] = ()
    """Whatever else the compiler says about its speed."""


class Kernel(ABC):
    """One way to compute one op."""

    name: str
    arguments: tuple[str, ...]
    """The op's tensors and options that this kernel honours. A call that sets any other is
    declined for it, so an op can gain an option without making old kernels wrong."""
    deterministic: bool = False
    """Whether it gives the same bits on every run when `call.deterministic` is set."""
    asserts_bounds: bool = False
    """Whether it fails with a device-side assertion of its own for a length or an index out of
    range. If not, the core queues one before it, at the cost of several small launches."""

    def decline(self, call: Call) -> str | None:
        """Say why this kernel cannot serve the call, or None if it can. Compiles nothing."""
        return None

    def configs(self, call: Call) -> Sequence[Config]:
        """List the configurations that are right for the call, the default first.

        Tuning chooses among them. Put each one's most telling entries first: a choice carries
        over to calls of similar sizes, as the configuration whose earliest entries are nearest.
        """
        return ({},)

    def has_rule_for(self, device: torch.device) -> bool:
        """Whether the default is known to be good there. If not, a first call is tuned."""
        return False

    @abstractmethod
    def launcher(self, call: Call, config: Config) -> Launcher:
        """Return a function that fills the outputs.

        It receives the tensors named in `arguments`, in that order and None where omitted,
        and then the op's outputs, which are contiguous and uninitialised.
        """

    def profile(self, call: Call, config: Config) -> Sequence[Profile]:
        """Describe the launcher's code, for `tileops bench --profile`. It may compile again."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A named set of kernels for one type of device."""

    name: str
    interface_version: int
    """The `INTERFACE_VERSION` that the plugin was written for."""
    device_type: str | None
    """The `torch.device.type` of its tensors; None takes any."""
    kernels: Mapping[str, Sequence[Kernel | type | str]] = field(default_factory=dict)
    """By op name; the first to accept a call wins. Each is a `Kernel` or a subclass of `Recipe`.
    A `"module:object"` string names one that is imported when its op is first called."""
    aliases: tuple[str, ...] = ()
    probe: Callable[[], str | None] = lambda: None
    """Say what is missing and how to get it, or None if the backend can run."""
    devices: Callable[[], Sequence[str]] = lambda: ()
    """Describe the devices present. Called only after the probe has passed."""
    auto: bool = True
    """Whether `auto` may choose it."""
    extends: str | None = None
    """The name of a backend whose kernels these go in front of. `auto` then reaches them
    through that backend alone."""
    abilities: Abilities | None = None
    """What its type of device offers. TileOPs knows those of `cpu`, `cuda` and `npu`."""
    simulated: bool = False
    """Whether its times say nothing of a real device's, so that the benchmark refuses it."""
    target_of: Callable[[torch.device], Any] | None = None
    """Gives the `Loader` that builds a `Recipe`'s programs. An extension may use its base's."""
    cross_target: Callable[[str], Any] = lambda arch: None
    """A `Loader` that compiles for the named architecture with no device, for `tileops check
    --arch` and `tileops build`; None for a name that is not this backend's."""
    bundles: Callable[[], Sequence[str]] = lambda: ()
    """Describe the installed bundles of its compiled kernels, for `tileops info`."""


class Hooks:
    @hookspec
    def tileops_backends(self) -> Sequence[Backend]:
        """Return the plugin's backends. Must be quick, and import no compiler."""
        raise NotImplementedError

    @hookspec
    def tileops_specs(self) -> Sequence[Spec]:
        """Return the plugin's own operators. Must be quick, and import no compiler."""
        raise NotImplementedError
