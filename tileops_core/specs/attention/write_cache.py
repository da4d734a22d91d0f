"""Write rows into a paged cache, in place."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound, raise_if_outside
from tileops_core.checks import FLOATS, FP8, INDICES, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Output, Spec, total_bytes

_LARGEST_CODE = torch.finfo(FP8).max


class WriteCache(Spec):
    """`cache[slot // page, slot % page] = values[t]` for `slot = slots[t]`. A slot of -1 is
    skipped, and no other may repeat. Wider values go into an FP8 cache as `values / scale`, which
    saturates at ±448."""

    name = "write_cache_"
    outputs = ()
    mutates = ("cache",)
    checked = ("slots",)
    added = ("scale",)

    def infer(
        self, cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None = None
    ) -> tuple[Output, ...]:
        check_dtype("cache", cache, (*FLOATS, FP8, torch.uint8))
        quantises = cache.dtype == FP8 and values.dtype in FLOATS
        if not quantises:
            check_same_dtype("values", values, "cache", cache)
        check_dtype("slots", slots, INDICES)
        if cache.dim() < 2:
            raise ValueError(f"cache must be [pages, page, ...], got shape {list(cache.shape)}")
        if slots.dim() != 1:
            raise ValueError(f"slots must have one dimension, got shape {list(slots.shape)}")
        rows = (slots.shape[0], *cache.shape[2:])
        check_shape("values", values, rows, "a row of the cache for each slot")
        steps = zip(cache.shape, cache.stride(), strict=True)
        if cache.numel() and any(stride == 0 and size > 1 for size, stride in steps):
            raise ValueError(f"cache must not be an expanded view, got strides {cache.stride()}")
        if scale is not None:
            if not quantises:
                raise ValueError(
                    f"scale is for float values in a cache of {FP8}, got {values.dtype} in one of "
                    f"{cache.dtype}"
                )
            check_dtype("scale", scale, (torch.float32,))
            if tuple(scale.shape) not in ((), (1,), cache.shape[2:3] if cache.dim() == 4 else ()):
                raise ValueError(
                    "scale must be a scalar, or one for each head of a [pages, page, head, "
                    f"channel] cache, got shape {list(scale.shape)} for {list(cache.shape)}"
                )
        return ()

    def added_form(self, tensors: Mapping[str, Any]) -> str | None:
        return "values to quantise" if tensors["values"].dtype != tensors["cache"].dtype else None

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield _in_pool(given["cache"], given["slots"])
        ordered = given["slots"].long().sort().values
        yield Bound("slots", ordered[1:], ordered[:-1] + 1, math.inf, ordered[:-1] >= 0)

    def check_values(self, **given: Any) -> None:
        slots = given["slots"]
        raise_if_outside([_in_pool(given["cache"], slots)])
        used, counts = slots[slots >= 0].unique(return_counts=True)
        for slot in used[counts > 1][:1].tolist():
            raise ValueError(f"slots must not repeat, got {slot} more than once")

    def reference(
        self, cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, ...]:
        pages, page = cache.shape[:2]
        if values.dtype != cache.dtype:
            scaled = values.float()
            if scale is not None:
                scaled = scaled / (scale[:, None] if scale.numel() > 1 else scale.view(()))
            values = scaled.clamp(-_LARGEST_CODE, _LARGEST_CODE).to(cache.dtype)
        if values.numel() and cache.numel():  # An empty call may be under graph capture.
            kept = (slots >= 0) & (slots.long() < pages * page)
            cache[slots[kept] // page, slots[kept] % page] = values[kept]
        return (cache,)

    def flops(self, **_: Any) -> int:
        return 0

    def input_bytes(self, **arguments: Any) -> int:
        """The values are read, and as much of the cache is written."""
        cache, values, slots, scale = (arguments[name] for name in self.tensor_names)
        return total_bytes(values, slots, scale) + values.numel() * cache.element_size()


def _in_pool(cache: Tensor, slots: Tensor) -> Bound:
    return Bound("slots", slots, -1, cache.shape[:2].numel() - 1)
