"""The base of the classes that run one kind of module on TileOPs."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from tileops.integrations.transformers._fallback import leave
from tileops.layers._plain import has_hooks, has_plain_tensors

REPLACED_FORWARD = "its forward has been replaced, as by offloading or use_kernels"


class Style(nn.Module):
    """Goes in front of the model's own class, so `isinstance` keeps its answers."""

    op: ClassVar[str]
    original: ClassVar[Any]
    known_forward: ClassVar[Callable[..., Any]]
    """What `original.forward` was when it was recognised."""
    fused: Callable[..., Any]
    """Takes `forward`'s arguments. It gives None, having said why, if it cannot serve them."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        forward = kind.original.forward
        if forward is kind.known_forward:
            out = self.fused(*args, **kwargs)
        else:
            out = leave(self, REPLACED_FORWARD)
        return forward(self, *args, **kwargs) if out is None else out

    def member(self, name: str) -> Any:
        """A parameter or a submodule, in a fraction of the time that reading an attribute takes."""
        if name in self._parameters:
            return self._parameters[name]
        return self._modules[name] if name in self._modules else getattr(self, name)

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why a module of a recognised class cannot be served as it is now."""
        return None


def is_bare(module: Any, style: type[Style]) -> bool:
    """Whether calling the module would only run that style, on ordinary tensors. A fusion may then
    stand in for it. Hooks and adapters can come at any time, so ask at every call."""
    kind = type(module)
    return (
        isinstance(module, style)
        and kind.forward is Style.forward
        and kind.original.forward is kind.known_forward
        and "forward" not in module.__dict__
        and not has_hooks(module)
        and has_plain_tensors(module)
    )
