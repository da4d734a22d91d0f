"""Make a kernel's misuse of memory show."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tileops_core import torch_private
from tileops_core.devices import storage_bytes
from tileops_core.plugin import Call

_GUARD, _FILL = 1 << 16, 0xA5
_ALLOCATORS = (
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (Tensor, "new_empty"),
    (torch_private, "empty_on_current_gpu"),
)


def poisoned_allocations() -> AbstractContextManager[None]:
    """Set every bit of uninitialised tensors, which makes floats NaN and integers -1."""
    return _on_each_allocation(lambda tensor: storage_bytes(tensor).fill_(255))


@contextmanager
def guarded(call: Call) -> Iterator[list[Tensor]]:
    """Poisoned outputs for the call. Require that the block leaves the memory around them alone."""
    outputs, buffers = [], {}
    for name, (shape, stride, dtype, _) in call.outputs.items():
        size = math.prod(shape) * dtype.itemsize
        buffer = torch.full([size + 2 * _GUARD], _FILL, dtype=torch.uint8, device=call.device)
        buffers[name], inner = buffer, buffer[_GUARD : _GUARD + size].fill_(255)
        outputs.append(inner.view(dtype).as_strided(shape, stride))
    yield outputs
    for name, buffer in buffers.items():
        assert (buffer[:_GUARD] == _FILL).all(), f"it wrote before the start of {name}"
        assert (buffer[-_GUARD:] == _FILL).all(), f"it wrote past the end of {name}"


@contextmanager
def nothing_kept() -> Iterator[None]:
    """Require that whatever the block allocates is free again at its end."""
    allocated: list[tuple[StorageWeakRef, int]] = []

    def note(tensor: Tensor) -> None:
        allocated.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))

    with _on_each_allocation(note):
        yield
    if not all(storage.expired() for storage, _ in allocated):  # A collection is slow.
        gc.collect()
    kept = sum(size for storage, size in allocated if not storage.expired())
    assert not kept, f"the launcher keeps {kept} bytes between calls"


@contextmanager
def _on_each_allocation(visit: Callable[[Tensor], object]) -> Iterator[None]:
    def watched(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(allocate)
        def allocate_and_visit(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            if type(tensor) is Tensor and not tensor.is_meta:
                visit(tensor)
            return tensor

        return allocate_and_visit

    with ExitStack() as patches:
        for owner, name in _ALLOCATORS:
            patches.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield


@contextmanager
def unchanged(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Require that the block leaves each tensor, and the memory around a view, as it was."""
    storages = {n: storage_bytes(t) for n, t in arguments.items() if isinstance(t, Tensor)}
    before = {name: storage.clone() for name, storage in storages.items()}
    try:
        yield
    finally:
        for name, storage in storages.items():
            assert torch.equal(storage, before[name]), f"the input {name} was changed"


def twin(tensor: Tensor) -> Tensor:
    """The same view of a copy of the tensor's whole storage."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_zeros(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def same_storage_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(storage_bytes(a).to(b.device), storage_bytes(b))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(t.detach().contiguous().flatten().view(torch.uint8) for t in (a, b)))
