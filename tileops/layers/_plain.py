"""Whether a fused path may skip calling a module, or use its tensors itself.

Hooks and adapters can be added at any time, so ask at every call. These are a few attribute
reads, and `torch.compile` traces them.
"""

from collections.abc import Mapping

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as every_module

from tileops_core.sharding import is_dtensor

Forwards = Mapping[type[nn.Module], object]

# `torch.export` traces with the last two in place of plain tensors.
_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor)


def forwards_of(*kinds: type[nn.Module]) -> Forwards:
    """The classes that a fused path stands in for, each with the `forward` that it has now."""
    return {kind: kind.forward for kind in kinds}


def is_plain(module: nn.Module, known: Forwards) -> bool:
    """Whether calling `module` only runs a known `forward`, on ordinary tensors.

    The class must match exactly, as adapters and parametrisations are often subclasses.
    """
    kind = type(module)
    return (
        known.get(kind) is kind.forward
        and "forward" not in module.__dict__
        and not has_hooks(module)
        and has_plain_tensors(module)
    )


def has_hooks(module: nn.Module) -> bool:
    return count_hooks(module) > 0


def count_hooks(module: nn.Module) -> int:
    """Its own and global ones, forward and backward."""
    # Only lengths, read through `__dict__`, make `torch.compile` notice a hook that is added later.
    own = module.__dict__
    return (
        len(own["_forward_hooks"])
        + len(own["_forward_pre_hooks"])
        + len(own["_backward_hooks"])
        + len(own["_backward_pre_hooks"])
        + len(every_module._global_forward_hooks)
        + len(every_module._global_forward_pre_hooks)
        + len(every_module._global_backward_hooks)
        + len(every_module._global_backward_pre_hooks)
    )


def has_plain_tensors(module: nn.Module) -> bool:
    """Whether none of its own parameters and buffers is a tensor subclass, as torchao's are."""
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and not is_plain_tensor(tensor):
            return False
    return True


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TENSORS


def has_own_ops(tensor: Tensor | None) -> bool:
    """Whether it is a subclass that redefines PyTorch's functions, which our ops would go around.

    DTensor is not one, as our ops take it.
    """
    kind = type(tensor)
    if tensor is None or kind in _PLAIN_TENSORS or is_dtensor(tensor):
        return False
    # A subclass of `Parameter` usually adds only attributes.
    return not issubclass(kind, nn.Parameter) or any(
        getattr(kind, name) is not getattr(nn.Parameter, name)
        for name in ("__torch_function__", "__torch_dispatch__")
    )
