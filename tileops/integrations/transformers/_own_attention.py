"""The attention that a model had before, and what its source says about it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tileops.integrations.transformers._mask import Mask, additive, within_sequences

PREVIOUS = "_tileops_previous"
"""In an attention module's `__dict__`: `"eager"`, `"sdpa"` or `"flash"`."""
# Of what an attention function may read, `attention` takes these.
_SERVED = ("attention_mask", "dropout", "key", "query", "s_aux", "scaling", "softcap", "value")
_PICKS_A_CLASS = re.compile(r"_CLASSES\[[\w.]*_attn_implementation\]")


def previous_of(module: nn.Module) -> str:
    previous = module.__dict__.get(PREVIOUS)
    return previous or _default(type(module), type(getattr(module, "config", None)))


def run_own(
    module: nn.Module,
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Mask | Tensor | None,
    bounds: Tensor | None,
    eager: bool,
    keywords: dict[str, Any],
) -> Any:
    """The model's eager function or transformers' SDPA, with the mask that it would have got."""
    function = eager_function(type(module)) if eager else sdpa_attention_forward
    return function(module, *tensors, own_mask(mask, bounds, eager, tensors[0].device), **keywords)


def own_mask(
    mask: Mask | Tensor | None,
    bounds: Tensor | None,
    eager: bool,
    device: torch.device,
    may_skip: bool = True,
) -> Any:
    if not isinstance(mask, Mask):
        return mask
    skip = may_skip and not eager and bounds is None
    made: Any = mask.used
    if made is None:
        made = mask.once(f"boolean {skip}", lambda: mask.boolean(may_skip=skip))
        if eager:
            made = mask.once("additive", lambda: additive(made, mask.dtype))
    return within_sequences(None if made is None else made.to(device), bounds, mask.shape)


def _constant(function: Callable[..., Any]) -> Any:
    """For facts about classes, which the compiler must not try to trace."""
    cached = cache(function)
    return torch.compiler.assume_constant_result(lambda *kinds: cached(*kinds))


def _methods(kind: type) -> Iterator[FunctionType]:
    for owner in kind.__mro__:
        if owner not in (nn.Module, PreTrainedModel):
            functions = (x for x in vars(owner).values() if isinstance(x, FunctionType))
            yield from (x for x in map(inspect.unwrap, functions) if isinstance(x, FunctionType))


@_constant
def attention_method(kind: type) -> FunctionType | None:
    """The method that calls transformers' attention hook, if the class has one."""
    methods = _methods(kind)
    return next((f for f in methods if "ALL_ATTENTION_FUNCTIONS" in f.__code__.co_names), None)


def eager_function(kind: type) -> Any:
    place = _eager_place(kind)
    return place and getattr(sys.modules[place[0]], place[1])


@_constant
def _eager_place(kind: type) -> tuple[str, str] | None:
    """The hook is not told the model's own function, but the hook's caller names it."""
    if method := attention_method(kind):
        for name in method.__code__.co_names:
            if "eager" in name and callable(method.__globals__.get(name)):
                return method.__globals__["__name__"], name
    return None


@_constant
def _default(kind: type, config: type) -> str:
    """The implementation that transformers would have chosen for a model loaded by our name."""
    method = attention_method(kind)
    if method is None or eager_function(kind) is None:
        return "sdpa"
    models = [x for x in _classes(method.__globals__) if issubclass(x, PreTrainedModel)]
    owners = [model for model in models if model.config_class is config]
    return "sdpa" if any(model._supports_sdpa for model in owners or models) else "eager"


def _classes(namespace: dict[str, Any]) -> list[Any]:
    """The modules that a file defines."""
    classes = (x for x in namespace.values() if isinstance(x, type) and issubclass(x, nn.Module))
    return [x for x in classes if x.__module__ == namespace["__name__"]]


@_constant
def unserved_keywords(kind: type) -> tuple[str, ...]:
    """Those that the model's own attention reads and ours does not. Models pass many others."""
    names = _names_in(eager_function(kind)) | _names_in(sdpa_attention_forward)
    return tuple(sorted(names.difference(_SERVED)))


@_constant
def eager_adds_bias(kind: type) -> bool:
    return "position_bias" in _names_in(eager_function(kind))


def _names_in(function: Any) -> set[str]:
    if function is None:
        return set()
    code = inspect.unwrap(function).__code__
    words = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    return words.union(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


@_constant
def model_obstacle(model: type[PreTrainedModel], loading: bool = False) -> str | None:
    """Why a class of model cannot take our implementation's name."""
    # A model that supports no fused attention does something of its own in eager's.
    fused = model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
    if not (fused and model._can_set_attn_implementation()):
        return "it has attention code of its own"
    file = sys.modules[model.__module__]
    parts = [x for x in _classes(vars(file)) if not issubclass(x, PreTrainedModel)]
    methods = [method for part in parts for method in _methods(part)]
    named = (
        method.__globals__.get(name) for method in methods for name in method.__code__.co_names
    )
    helpers = [x for x in named if isinstance(x, FunctionType)]
    # Under a name that it does not know, such a model builds another mask, or none.
    chooses = any(map(_tests_for_sdpa, {*methods, *helpers}))
    if chooses or (loading and _PICKS_A_CLASS.search(inspect.getsource(file))):
        return "it chooses its attention code by the implementation's name"
    attentions = filter(attention_method, parts)
    if any("BlockMask" in f.__code__.co_names for part in attentions for f in _methods(part)):
        return "it looks at what kind of mask it is given"
    return None


def _tests_for_sdpa(function: Any) -> bool:
    code = function.__code__
    names = [x for const in code.co_consts for x in (const if type(const) is tuple else [const])]
    return "_attn_implementation" in code.co_names and "sdpa" in names
