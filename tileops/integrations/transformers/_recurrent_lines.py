"""The calls in a recurrent layer's `forward` that `_recurrent.py` stands in for.

Transformers gives each model a copy of the same few functions, as the places for other kernels.
Each rule is a pattern of statements and their replacement, as `_rewrite.py` takes them.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from tileops.integrations.transformers import _recurrent
from tileops.integrations.transformers._packing import count_recurrent_layers

Rules = tuple[tuple[str, Any], ...]

# Each function's stand-in, and a model whose copy of it we know.
_FUNCTIONS = {
    "causal_conv1d_fn": (_recurrent.convolve, "mamba2"),
    "causal_conv1d_update": (_recurrent.convolve_step, "mamba2"),
    "mamba2_chunk_scan": (_recurrent.scan, "mamba2"),
    "mamba2_selective_state_update": (_recurrent.scan_step, "mamba2"),
    "mamba2_split_conv1d_scan_combined": (_recurrent.whole_layer, "mamba2"),
    "torch_chunk_gated_delta_rule": (_recurrent.delta_rule, "qwen3_next"),
    "torch_recurrent_gated_delta_rule": (_recurrent.delta_rule, "qwen3_next"),
    "chunk_kimi_delta_attention": (_recurrent.delta_rule, "kimi_linear"),
    "recurrent_kimi_delta_attention": (_recurrent.delta_rule, "kimi_linear"),
}
# Later releases call some of those through these, which also see to the cache.
_CALLERS = ("causal_conv1d_forward", "mamba2_scan_forward")
_OPS = {
    "mamba2_chunk_scan": "linear_attention",
    "torch_chunk_gated_delta_rule": "gated_delta_rule",
    "chunk_kimi_delta_attention": "gated_delta_rule",
}
_CALLS = (
    (rf"(.*)\b({'|'.join(_FUNCTIONS)})\((.*)", r"\1self._\2(\2, \3"),
    (rf"(.*)\b({'|'.join(_CALLERS)})\((.*)", r"\1self._\2(\3"),
)
_FIRST_LINE = (r"\A(.*)", r"kwargs = self._mark_starts(hidden_states, kwargs)\n\1")
# The layers that are known to get the keywords that mark packed sequences.
_PACKING_MODELS = (
    "granitemoehybrid",
    "kimi_linear",
    "nemotron_h",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
)
_MAMBA2 = "transformers.models.mamba2.modeling_mamba2"


def recognise(
    forward: FunctionType, as_method: Callable[[FunctionType, Rules], FunctionType | None]
) -> tuple[Rules, dict[str, Any]]:
    """The rules for a `forward`, and what it then needs of its class; or none of either."""
    code, scope = forward.__code__, forward.__globals__
    if "conv1d" not in code.co_names or not {"hidden_states", "kwargs"} <= set(code.co_varnames):
        return (), {}
    callers = {name: _plain(scope.get(name)) for name in _CALLERS if name in code.co_names}
    if not all(isinstance(each, FunctionType) for each in callers.values()):
        return (), {}
    names = {name for each in (forward, *callers.values()) for name in each.__code__.co_names}
    used, ops = names & _FUNCTIONS.keys(), [op for name, op in _OPS.items() if name in names]
    if not ops or "causal_conv1d_fn" not in used:
        return (), {}
    if any(_code(scope.get(name)) != _known_code(name) for name in used):
        return (), {}
    members: dict[str, Any] = {f"_{n}": as_method(each, _CALLS) for n, each in callers.items()}
    if None in members.values():
        return (), {}
    members |= {f"_{name}": _FUNCTIONS[name][0] for name in used}
    members |= {"_mark_starts": staticmethod(_recurrent.mark_starts), "own_op": ops[0]}
    return (*_CALLS, _FIRST_LINE), members


def is_recurrent(kind: type) -> bool:
    """Whether it is such a layer's class, rewritten."""
    return hasattr(kind, "_mark_starts")


def all_keep_sequences_apart(model: nn.Module) -> bool:
    """Whether each of a model's recurrent layers is ours, and will be told of packing."""
    modules = list(model.modules())
    configs = {id(m.config): m.config for m in modules if hasattr(m, "config")}
    layers = [m for m in modules if is_recurrent(type(m)) and "forward" not in vars(m)]
    told = sum(type(m).__module__.split(".")[-2] in _PACKING_MODELS for m in layers)
    return 0 < told == sum(map(count_recurrent_layers, configs.values()))


def guard_packing(model: nn.Module) -> None:
    """In 5.17, Mamba-2's language model drops the keywords that mark packed sequences, and has no
    attention that would refuse them."""
    for module in model.modules():
        guarded = _recurrent.refuse_packing in module._forward_pre_hooks.values()
        if type(module).__name__ == "Mamba2ForCausalLM" and not guarded and _drops_keywords():
            module.register_forward_pre_hook(_recurrent.refuse_packing, with_kwargs=True)


@cache
def _drops_keywords() -> bool:
    """Whether only its loss gets them, and not its backbone too."""
    code = inspect.unwrap(import_module(_MAMBA2).Mamba2ForCausalLM.forward).__code__
    return sum(each.argval == "kwargs" for each in dis.get_instructions(code)) < 2


def _plain(function: Any) -> Any:
    """With the `kernels` package, it is a module, whose `forward` calls the function."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function and inspect.unwrap(function)


def _code(function: Any) -> tuple[Any, ...] | None:
    code = getattr(_plain(function), "__code__", None)
    return code and _less_its_place(code)


def _less_its_place(code: CodeType) -> tuple[Any, ...]:
    """A comprehension's code would compare its line numbers."""
    constants = [_less_its_place(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


@cache
def _known_code(name: str) -> tuple[Any, ...]:
    """Imported only now, since these models look for their kernels' packages."""
    model = _FUNCTIONS[name][1]
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    return _code(getattr(module, name, None)) or ()
