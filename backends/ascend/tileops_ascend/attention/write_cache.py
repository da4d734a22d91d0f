"""`write_cache_`, for a cache of any dtype and almost any strides."""

import math

from tileops.backend import Config, Steps, View
from tileops_ascend.attention.arguments import program
from tileops_ascend.operands import AscendKernel, in_rows, indices, pitch_of, reshaped

_LEVELS = 3


def _row_layout(cache: View) -> list[tuple[int, int]]:
    """The sizes and steps in bytes of a row's dimensions, merged and innermost first."""
    size = cache.dtype.itemsize
    levels = [(size, 1)]
    for count, stride in zip(cache.shape[:1:-1], cache.stride[:1:-1], strict=True):
        inner, step = levels[-1]
        if count == 1 or stride * size == inner * step:
            levels[-1] = (inner * count, step)
        else:
            levels.append((count, stride * size))
    return levels + [(1, 0)] * (_LEVELS - len(levels))


class WriteCache(AscendKernel):
    """As a step of another kernel, it may get a row of slots for each token."""

    name = "vector_write_cache"
    arguments = ("cache", "values", "slots", "scale")

    def decline(self) -> str | None:
        if self.inputs["values"].dtype != self.inputs["cache"].dtype:
            return "it would convert to FP8, which the 910B lacks"
        if len(_row_layout(self.inputs["cache"])) > _LEVELS:
            return "a row of the cache has more than two dimensions that are not contiguous"
        return None

    def steps(self, config: Config, step: Steps) -> None:
        cache, values, slots = (self.inputs[name] for name in ("cache", "values", "slots"))
        (width, _), (runs, run_step), (planes, plane_step) = _row_layout(cache)
        size, tokens = cache.dtype.itemsize, slots.shape[0]
        values = in_rows(step, reshaped(step, values, tokens, -1))
        step.launch(
            program("write_cache:write_cache"),
            **indices(step, "slots", slots),
            cache=cache,
            cache_page=cache.stride[0] * size,
            cache_row=cache.stride[1] * size,
            cache_plane=plane_step,
            cache_run=run_step,
            values=values,
            values_pitch=pitch_of(values) * size,
            tokens=tokens,
            copies=math.prod(slots.shape[1:]),
            pages=cache.shape[0],
            page=cache.shape[1],
            planes=planes,
            runs=runs,
            width=width,
        )
