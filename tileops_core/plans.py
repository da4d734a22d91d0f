"""An operator's table of plans, and the keys that it is asked by."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

from tileops_core.plan import Plan
from tileops_core.spec import Spec, Tensors

MAX_PLANS = 1024
CACHE_LENGTH_STEP = 32
"""KV caches whose lengths round up to one multiple of this may share a plan."""

Key = tuple[Any, ...]


class Plans(OrderedDict[Key, Plan]):
    """When it is full, the oldest plan makes room."""

    def add(self, key: Key, plan: Plan) -> None:
        self[key] = plan
        with suppress(KeyError):  # Another thread may empty it meanwhile.
            while len(self) > MAX_PLANS:
                self.popitem(last=False)


def growing_key(spec: Spec, tensors: Tensors, settings: Key) -> Key | None:
    """The key that a call shares with those whose KV cache is a few tokens longer or shorter.

    None unless the cache lies in whole 16-byte vectors. Its strides then decide nothing.
    """
    if not spec.kv_cache:
        return None
    key = ("growing", *settings)
    for name, t in zip(spec.tensor_names, tensors, strict=True):
        if t is None:
            key += (None,)
        elif name not in spec.kv_cache:
            key += (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16 == 0)
        else:
            (batch, length, *sizes), (*outer, last) = t.shape, t.stride()
            vector = 16 // t.element_size()
            if last != 1 or t.data_ptr() % 16 or any(s == 0 or s % vector for s in outer):
                return None
            key += (batch, -(-length // CACHE_LENGTH_STEP), *sizes, t.dtype, t.device)
    return key
