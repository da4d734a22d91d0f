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


def refuse_codes(module: nn.Module, state: Mapping[str, Any], prefix: str, remedy: str) -> None:
    """Loading would cast 8-bit codes into an unquantised parameter, and leave their scales out."""
    for name, own in module.named_parameters(recurse=False):
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given.itemsize == 1 and own.itemsize > 1:
            raise TypeError(
                f"{prefix}{name} is quantised ({given.dtype}), and this layer has no place for "
                f"its scales; load it into {remedy}, or dequantise it first"
            )
