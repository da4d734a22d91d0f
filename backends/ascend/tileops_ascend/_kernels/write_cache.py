"""`write_cache_`, for a cache of any dtype and almost any strides."""

from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_ascend._kernels.operands import AscendKernel, in_rows, indices, pitch_of

_LEVELS = 3


def _row_layout(cache: TensorMeta) -> list[tuple[int, int]]:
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
    name = "vector_write_cache"
    arguments = ("cache", "values", "slots")

    def decline(self, call: Call) -> str | None:
        if len(_row_layout(call.tensors["cache"])) > _LEVELS:
            return "a row of the cache has more than two dimensions that are not contiguous"
        return None

    def launcher(self, call: Call, config: Config) -> Launcher:
        library, meta = self.target.load("write_cache"), call.tensors["cache"]
        (width, _), (runs, run_step), (planes, plane_step) = _row_layout(meta)
        size = meta.dtype.itemsize

        def launch(cache: Tensor, values: Tensor, slots: Tensor) -> None:
            values = in_rows(values.detach().reshape(len(slots), -1))
            self.target.launch(
                library,
                call.device,
                **indices("slots", slots),
                cache=cache,
                cache_page=meta.stride[0] * size,
                cache_row=meta.stride[1] * size,
                cache_plane=plane_step,
                cache_run=run_step,
                values=values,
                values_pitch=pitch_of(values) * size,
                tokens=len(slots),
                pages=meta.shape[0],
                page=meta.shape[1],
                planes=planes,
                runs=runs,
                width=width,
            )

        return launch
