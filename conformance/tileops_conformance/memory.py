"""Make a kernel's misuse of memory show."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_ALLOCATORS = (
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (Tensor, "new_empty"),
)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Set every bit of uninitialised tensors, which makes floats NaN and integers -1."""
    with ExitStack() as patches:
        for owner, name in _ALLOCATORS:
            patches.enter_context(mock.patch.object(owner, name, _poisoning(getattr(owner, name))))
        yield


def _poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(allocate)
    def poisoned(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        if type(tensor) is Tensor and not tensor.is_meta:
            _storage_bytes(tensor).fill_(255)
        return tensor

    return poisoned


@contextmanager
def unchanged(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Require that the block leaves each tensor, and the memory around a view, as it was."""
    storages = {n: _storage_bytes(t) for n, t in arguments.items() if isinstance(t, Tensor)}
    before = {name: storage.clone() for name, storage in storages.items()}
    yield
    for name, storage in storages.items():
        assert torch.equal(storage, before[name]), f"the input {name} was changed"


def twin(tensor: Tensor) -> Tensor:
    """The same view of a copy of the tensor's whole storage."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_zeros(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def same_storage_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(_storage_bytes(a), _storage_bytes(b))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(t.detach().contiguous().flatten().view(torch.uint8) for t in (a, b)))


def _storage_bytes(tensor: Tensor) -> Tensor:
    return torch.zeros(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
