"""Every private name of PyTorch that the core uses. Look here first when a release breaks us."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

assert_async = torch._assert_async
cuda_sleep = torch.cuda._sleep
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)  # A build for the CPU lacks it.
deterministic_algorithms = torch._C._get_deterministic_algorithms
dispatch_mode_count = torch._C._len_torch_dispatch_stack
# What Inductor's generated code allocates with, in a third of `torch.empty_strided`'s time.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
function_mode_enabled = torch._C._is_torch_function_mode_enabled
functorch_active = torch._C._are_functorch_transforms_active
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
jit_tracing = torch._C._is_tracing
no_autocast = torch._C._DisableAutocast
no_dispatch_modes = _python_dispatch._disable_current_modes

# `FORWARD_AD[LEVEL]` is -1 outside forward mode. A function would slow every eager call.
FORWARD_AD, LEVEL = vars(forward_ad), "_current_level"


def constant_when_compiled(function: Callable[..., bool]) -> Callable[..., bool]:
    """`torch.compiler.assume_constant_result`, which takes a second to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def quick_autocast_test(device_types: Sequence[str]) -> Callable[[], bool]:
    """PyTorch's own leaves out `mps` and `maia`. Only their users pay for asking by name."""
    others = torch._C._is_any_autocast_enabled
    if not device_types:
        return others
    return lambda: others() or any(torch.is_autocast_enabled(name) for name in device_types)


_LEFT_OUT = {"mps": torch.backends.mps.is_built(), "maia": hasattr(torch, "maia")}
any_autocast_enabled = quick_autocast_test([name for name, here in _LEFT_OUT.items() if here])


def no_donated_buffers() -> AbstractContextManager[Any]:
    """With donated buffers, a compiled backward pass can run only once."""
    from torch._functorch import config  # Slow.

    return config.patch(donated_buffer=False)
