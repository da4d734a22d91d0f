"""What a type of device offers beyond tensors, for the suite, the benchmark and tuning."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from tileops_core.torch_private import cuda_sleep

Result = TypeVar("Result")
CPU = torch.device("cpu")
_DELAY_CYCLES = 100_000_000
_DELAY_BYTES, _DELAY_PASSES = 64 << 20, 200


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """By default a device needs only `synchronize` and `device_count` in its module, `torch.NAME`,
    and `set_device` if there are several. The other functions named here are that module's too,
    and work as `torch.cuda`'s do."""

    float64: bool = False
    """If not, the suite makes its inputs and its references on the CPU."""
    assertions: bool = False
    """Whether it can assert with no wait. If not, the host checks lengths and indices."""
    events: bool = False
    """Whether it has `Event` and `device`. If not, it is timed by the host's clock."""
    streams: bool = False
    """Whether it has `Stream` and `stream`."""
    graph_class: str | None = None
    """The name of its class of graphs, such as `"CUDAGraph"`, if it has that and `graph`."""
    memory_cache: bool = False
    """Whether it has `empty_cache`."""
    large_cases: bool = True
    """Whether it has the speed and about 20 GB of memory for the suite's largest cases."""


_FULL = {"assertions": True, "events": True, "streams": True, "memory_cache": True}
KNOWN: dict[str, Abilities] = {
    "cpu": Abilities(float64=True, large_cases=False),
    "cuda": Abilities(float64=True, graph_class="CUDAGraph", **_FULL),
    "npu": Abilities(graph_class="NPUGraph", **_FULL),
}
"""No plugin's declaration changes these, since other backends depend on them."""


@dataclass(frozen=True)
class Device:
    """One device, used through what it declares."""

    place: torch.device
    has: Abilities

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.place)

    @property
    def home(self) -> torch.device:
        """Where inputs and references are made."""
        return self.place if self.has.float64 else CPU

    def name(self) -> str:
        # Not declared, since stored tunings are filed under it.
        named = getattr(self.module, "get_device_name", None)
        return str(named(self.place)) if named else self.place.type

    def select(self) -> None:
        if self.module.device_count() > 1:
            self.module.set_device(self.place)

    def synchronize(self) -> None:
        self.module.synchronize(*([self.place] if self.module.device_count() > 1 else []))

    def empty_cache(self) -> None:
        if self.has.memory_cache:
            self.module.empty_cache()

    def capture(self, run: Callable[[], Result]) -> tuple[Result, Callable[[], object]]:
        """What `run` returns, which holds its values once the second result has been called."""
        assert self.has.graph_class is not None
        graph = getattr(self.module, self.has.graph_class)()
        with self.module.graph(graph):
            result = run()
        return result, graph.replay

    @contextmanager
    def late_stream(self) -> Iterator[None]:
        """A new current stream, which is busy for tens of milliseconds."""
        with self.module.stream(self.module.Stream()):
            if self.place.type == "cuda":
                cuda_sleep(_DELAY_CYCLES)
            else:
                work = torch.zeros(_DELAY_BYTES, dtype=torch.uint8, device=self.place)
                for _ in range(_DELAY_PASSES):
                    work.fill_(1)
            yield


def moved(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """With the same strides, the same memory round each view, and the same sharing of it."""
    storages: dict[int, torch.UntypedStorage] = {}

    def move(x: Tensor) -> Tensor:
        if (key := x.untyped_storage().data_ptr()) not in storages:
            storages[key] = storage_bytes(x).to(device).untyped_storage()
        empty = torch.zeros(0, dtype=x.dtype, device=device)
        return empty.set_(storages[key], x.storage_offset(), x.shape, x.stride())

    return {
        name: move(x) if isinstance(x, Tensor) and x.device.type != device.type else x
        for name, x in arguments.items()
    }


def storage_bytes(tensor: Tensor) -> Tensor:
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
