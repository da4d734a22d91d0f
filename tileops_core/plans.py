"""An operator's table of plans, and the keys that it is asked by."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tileops_core.plan import Plan
from tileops_core.spec import Spec, Tensors

MAX_PLANS = 1024
CACHE_LENGTH_STEP = 128
"""KV caches whose lengths round up to one multiple of this may share a plan."""

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
Key = tuple[Any, ...]


class Plans(OrderedDict[Key, Plan]):
    """When it is full, the oldest plan makes room."""

    def add(self, key: Key, plan: Plan) -> None:
        self[key] = plan
        try:
            while len(self) > MAX_PLANS:
                self.popitem(last=False)
        except KeyError:  # Another thread has emptied it meanwhile.
            pass


def layouts(tensors: Tensors) -> Key:
    """Whether any needs a gradient, and then all else that a plan depends on."""
    key: Key = ()
    tracked = False
    for t in tensors:
        if t is None:
            key += (None,)
        else:
            key += (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16 == 0)
            tracked = tracked or t.requires_grad
    return tracked, key


def _describe(tensors: Tensors) -> Sequence[Any] | None:
    for t in tensors:
        if t is not None and type(t) not in PLAIN_TYPES:
            return None
    try:
        return layouts(tensors)
    except RuntimeError:  # It is sparse or nested.
        return None


describe: Callable[[Tensors], Sequence[Any] | None] = _describe
"""Stands for `layouts` if all of the tensors are plain, and may give None even so."""


def describe_tensors_with(native: Callable[[Tensors], Sequence[Any] | None]) -> None:
    """Replace the making of plans' keys, which in Python takes as long as a launch.

    The function gives None unless each entry is None, a `Tensor` or a `Parameter`, exactly. Else
    its result is hashable, and tells apart all shapes, strides, dtypes, devices and 16-byte
    alignments. The result's first item says whether any of the tensors requires a gradient.
    """
    global describe
    describe = native


def growing_key(spec: Spec, tensors: Tensors, settings: Key) -> Key | None:
    """The key that a call shares with those whose KV cache is a few tokens longer or shorter.

    None unless the cache lies in whole 16-byte vectors. Its strides then decide nothing. Calls
    with one key are all valid or all invalid, as it says which other sizes equal the length.
    """
    if not spec.kv_cache:
        return None
    others, key, keys = [*tensors], ("growing", *settings), None
    for place in _places(spec, spec.kv_cache):
        t, others[place] = others[place], None
        if not isinstance(t, Tensor) or t.dim() < 2:
            return None
        shape, strides = t.shape, t.stride()
        keys, steps = shape[1] if keys is None else keys, strides[:-1]
        if shape[1] != keys or strides[-1] != 1 or 0 in steps:
            return None
        if math.gcd(t.data_ptr(), math.gcd(*steps) * t.itemsize) % 16:
            return None
        key += (shape[0], -(-keys // CACHE_LENGTH_STEP), shape[2:], t.dtype, t.device)
    for place in _places(spec, spec.spans_cache):
        key += ((t := others[place]) is not None and t.shape[-1:] == (keys,),)
    rest = tuple(others)
    return *key, describe(rest) or layouts(rest)


@cache
def _places(spec: Spec, names: tuple[str, ...]) -> list[int]:
    return [spec.tensor_names.index(name) for name in names]
