"""Modules whose buffers have a format, which a cast would destroy."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor, nn


class FixedBuffers(nn.Module):
    """Its own buffers follow `.to()` to a device, and keep their dtypes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        fixed = {id(buffer) for buffer in self.buffers(recurse=False)}

        def keeping(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(keeping, recurse)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            given = state.get(prefix + name)
            # Loading casts without a word, and a cast is not a quantisation.
            if buffer.itemsize == 1 and isinstance(given, Tensor) and given.dtype != buffer.dtype:
                raise TypeError(
                    f"{prefix}{name} must have dtype {buffer.dtype}, got {given.dtype}; load "
                    "unquantised weights into an unquantised layer, and then quantise that"
                )
        super()._load_from_state_dict(state, prefix, *rest)
