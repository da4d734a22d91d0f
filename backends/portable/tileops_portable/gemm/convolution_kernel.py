"""Reduce a `conv2d` call to matrices, and launch the portable program."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.gemm.convolution import tiled_conv2d
from tileops_portable.gemm.parts import ALIGN, GemmVariant
from tileops_portable.gemm.problem import writing_rows
from tileops_portable.operands import adapted, reader
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name

_CHANNELS_LAST = (0, 2, 3, 1)


class ConvolutionProblem:
    def __init__(self, call: Call) -> None:
        self._call = call
        images, self.filters, *self._size = call.outputs["out"].shape
        self.pixels = images * math.prod(self._size)
        dtype = dtype_name(call.tensors["x"].dtype)
        self.variant = GemmVariant(dtype, dtype, False, True, False, "bias" in call.tensors, None)

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.pixels, block_m) * ceil_div(self.filters, block_n)

    def launcher(self, program: Launcher, *constants: int) -> Launcher:
        tensors, options = self._call.tensors, self._call.options
        read_x, read_weight = _by_pixel(tensors["x"]), _by_pixel(tensors["weight"])
        steps = (*options["stride"], *options["padding"], *options["dilation"])
        geometry = (*self._size, tensors["weight"].shape[3], *steps)
        matrix = (self.pixels, self.filters)
        out = TensorMeta(matrix, (self.filters, 1), tensors["x"].dtype)
        adapters = (
            lambda x: read_x(x).unflatten(3, (-1, ALIGN)),
            lambda weight: read_weight(weight).flatten(1),
            reader(tensors.get("bias")),
            lambda out: out.as_strided(matrix, (self.filters, 1)),
        )
        return adapted(writing_rows(program, 3, out), adapters, *geometry, *constants)


def _by_pixel(meta: TensorMeta) -> Callable[[Tensor], Tensor]:
    """Show the channels last, in whole vectors."""
    shape, stride = (tuple(xs[axis] for axis in _CHANNELS_LAST) for xs in (meta.shape, meta.stride))
    read = reader(meta._replace(shape=shape, stride=stride), align=ALIGN) or (lambda x: x)
    return lambda tensor: read(tensor.permute(_CHANNELS_LAST))


class TiledConv2d(TileKernel):
    name = "tiled_conv2d"
    arguments = ("x", "weight", "bias", "stride", "padding", "dilation")

    def decline(self, call: Call) -> str | None:
        _, channels, *taps = call.tensors["weight"].shape
        image, options = call.tensors["x"].shape[2:], call.options
        extents = (
            ConvolutionProblem(call).pixels,
            (channels + ALIGN) * math.prod(taps),
            max(image) + 2 * max(options["padding"]),
            *options["stride"],
            *options["dilation"],
        )
        if max(extents) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} output pixels, values in a filter, and padded rows"
        return super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        block_n = 128 if ConvolutionProblem(call).filters > 64 else 64
        return [{"block_m": 128, "block_n": block_n, "block_k": 32, "stages": 3}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem = ConvolutionProblem(call)
        program = self.target_of(call.device).load(tiled_conv2d, variant=problem.variant, **config)
        return problem.launcher(program)
