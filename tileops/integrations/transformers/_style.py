"""The base of the classes that run one kind of module on TileOPs.

Before each run of a graph, `torch.compile` checks again every method and class attribute that was
read through every module. That can take as long as a step of decoding. So a layer's code calls
plain functions, and asks about a class in one whose answer the compiler takes as constant.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from torch.compiler import assume_constant_result

from tileops.integrations.transformers._fallback import leave
from tileops.layers._plain import has_hooks, is_plain_tensor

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
        if _keeps_its_forward(type(self)):
            out = self.fused(*args, **kwargs)
        else:
            out = leave(self, REPLACED_FORWARD)
        return type(self).original.forward(self, *args, **kwargs) if out is None else out

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Why a module of a recognised class cannot be served as it is now."""
        return None


def is_bare(module: Any, style: type[Style]) -> bool:
    """Whether calling the module would only run that style, on ordinary tensors. A fusion may then
    stand in for it. Hooks and adapters can come at any time, so ask at every call."""
    if not runs(type(module), style) or "forward" in module.__dict__ or has_hooks(module):
        return False
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    return (weight is None or is_plain_tensor(weight)) and (bias is None or is_plain_tensor(bias))


def member(module: nn.Module, name: str) -> Any:
    """A parameter or a submodule, in a fraction of the time that reading an attribute takes."""
    if name in module._parameters:
        return module._parameters[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


@assume_constant_result
def _keeps_its_forward(kind: Any) -> bool:
    return kind.original.forward is kind.known_forward


@assume_constant_result
def runs(kind: type, style: type[Style]) -> bool:
    return issubclass(kind, style) and kind.forward is Style.forward and _keeps_its_forward(kind)
