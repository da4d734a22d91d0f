"""Which calls share a tuning, and how a choice made for one carries over to another."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tileops_core.plugin import Config, TensorMeta
from tileops_core.provenance import card
from tileops_core.routing import Route
from tileops_core.specs import SPECS

# Options up to this size are dimensions, strides and counts. Larger ones are lengths.
_EXACT_OPTIONS = 16
_card = cache(card)


class Problem(NamedTuple):
    """Sizes are rounded up to powers of two, so that a growing sequence is seldom tuned again."""

    device: str
    backend: str
    op: str
    kernel: str
    call: str

    @classmethod
    def of(cls, route: Route) -> "Problem":
        call = route.call
        stacked, added = SPECS[call.op].stacked, SPECS[call.op].added_defaults
        parts = [f"{name}={_tensor_text(t, name in stacked)}" for name, t in call.tensors.items()]
        parts += [
            f"{name}={_option_text(value)}"
            for name, value in call.options.items()
            if value is not None and value is not False and value != added.get(name)
        ]
        kernel = route.require_kernel().name
        return cls(_card(call.device), route.backend, call.op, kernel, " ".join(parts))


def _rounded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tensor_text(meta: TensorMeta, stacked: bool) -> str:
    shape = (math.prod(meta.shape[:-1]), *meta.shape[-1:]) if stacked else meta.shape
    sizes = ",".join([str(_rounded(size)) for size in shape])
    plain = meta.aligned and meta.stride[-1:] in ((), (1,))
    return f"{str(meta.dtype).removeprefix('torch.')}[{sizes}]{'' if plain else '*'}"


def _option_text(value: object) -> str:
    if isinstance(value, float):
        return "float"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_option_text, value))})"
    return str(_rounded(value) if isinstance(value, int) and value > _EXACT_OPTIONS else value)


def nearest(configs: Sequence[Config], stored: Config) -> Config:
    """The configuration most like a stored one, judged by its earliest entries first.

    Only the kernel knows what is right for a call, so a stored configuration never runs itself.
    """

    def distances(config: Config) -> list[float]:
        return [_distance(storable(config.get(name)), value) for name, value in stored.items()]

    return min(configs, key=distances)


def storable(value: object) -> object:
    """An entry of a configuration, in a form that JSON gives back unchanged."""
    return value if isinstance(value, int | float | str | None) else repr(value)


def _distance(a: object, b: object) -> float:
    return abs(a - b) if isinstance(a, int | float) and isinstance(b, int | float) else a != b
