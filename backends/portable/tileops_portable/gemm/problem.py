"""Reduce a `gemm` call to the two or three dimensions that a GEMM program sees."""

import math
from typing import Any

import torch

from tileops.backend import Call, Launcher, TensorMeta
from tileops_portable.gemm.parts import ALIGN, GemmVariant
from tileops_portable.language import VECTOR_BYTES
from tileops_portable.operands import Adapter, adapted, reader, scratch, with_scratch
from tileops_portable.target import ceil_div, dtype_name, round_up

# A slice of K shorter than this costs more to add up than it saves.
_MIN_SLICE = 1024


def count_slices(tiles: int, k: int, blocks: int) -> int:
    return max(1, min(blocks // tiles, k // _MIN_SLICE))


def with_partials(
    program: Launcher, after: int, shape: tuple[int, int, int], device: torch.device
) -> Launcher:
    """Insert, after that many arguments, room for the product of each slice of K. `shape` is
    `(slices, m, n)`. A program reads the number of slices from it, and needs no room for one."""
    slices, m, n = shape
    if slices > 1:
        return with_scratch(program, after, (slices, m, round_up(n, ALIGN)), device)
    # It has no elements: a plan that held device memory would break torch.compile's CUDA graphs.
    unused = scratch((1, 0, ALIGN), torch.float32, device)
    return lambda *arguments: program(*arguments[:after], unused, *arguments[after:])


class GemmProblem:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._a, self.trans_a = Matrix.of(call.tensors["a"], call.options["trans_a"])
        self._b, self.trans_b = Matrix.of(call.tensors["b"], call.options["trans_b"])
        *batches, self.m, self.n = call.outputs["out"].shape
        self.k = self._a.meta.shape[-2 if self.trans_a else -1]
        self.batches = math.prod(batches)
        shared_b = len(self._b.meta.shape) == 2
        self.batched = not shared_b or (self.trans_a and self.batches > 1)
        if not self.batched:  # With one b, the batches of a are just more rows.
            self.m, self.batches = self.m * self.batches, 1

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batches * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def slicings(self, block_m: int, block_n: int, blocks: int) -> list[int]:
        """Into how many slices K may be cut: for up to that many blocks, then twice and half."""
        if self.batched:
            return [1]
        tiles, counts = self.tiles(block_m, block_n), (blocks, 2 * blocks, blocks // 2)
        return list(dict.fromkeys(count_slices(tiles, self.k, count) for count in counts))

    def variant(self) -> GemmVariant:
        return GemmVariant(
            dtype=dtype_name(self._a.meta.dtype),
            out_dtype=dtype_name(self._stored_dtype()),
            trans_a=self.trans_a,
            trans_b=self.trans_b,
            batched=self.batched,
            bias="bias" in self._call.tensors,
            activation=self._call.options["activation"],
        )

    def _stored_dtype(self) -> torch.dtype:
        dtype = self._call.outputs["out"].dtype
        return torch.float32 if dtype == torch.float64 else dtype

    def launcher(self, program: Launcher, slices: int, *constants: int) -> Launcher:
        """Wrap `program(a, b, bias, out, partials, *constants)` to take the call's tensors."""
        batch = (self.batches,) if self.batched else ()
        b_batch = (math.prod(self._b.meta.shape[:-2]),) if self.batched else ()
        a_shape = (self.k, self.m) if self.trans_a else (self.m, self.k)
        out_shape = (*batch, self.m, self.n)
        padded_out = (*batch, self.m, round_up(self.n, ALIGN))
        out, stored_dtype = self._call.outputs["out"], self._stored_dtype()
        direct = padded_out == out_shape and stored_dtype == out.dtype

        adapters = (
            self._a.reader((*batch, *a_shape)),
            self._b.reader((*b_batch, *self._b.meta.shape[-2:])),
            reader(self._call.tensors.get("bias")),
            reader(out, out_shape, ALIGN) if direct else None,
        )
        if self.batched:
            launch = adapted(program, adapters, None, *constants)
        else:
            program = with_partials(program, 4, (slices, self.m, self.n), self._call.device)
            launch = adapted(program, adapters, *constants)
        return launch if direct else through_padded(launch, 3, padded_out, self.n, stored_dtype)


def through_padded(
    launch: Launcher, index: int, shape: tuple[int, ...], width: int, dtype: torch.dtype
) -> Launcher:
    """Have the argument at `index`, an output of that `width`, written to scratch of that `shape`
    and then copied."""

    def launch_padded(*arguments: Any) -> None:
        out = arguments[index]
        padded = scratch(shape, dtype, out.device)
        launch(*arguments[:index], padded, *arguments[index + 1 :])
        out.view(*shape[:-1], width).copy_(padded[..., :width])

    return launch_padded


def writing_rows(launch: Launcher, index: int, out: TensorMeta) -> Launcher:
    """Let the argument at `index` be an output whose rows are not whole vectors."""
    *outer, width = out.shape
    if width % ALIGN == 0:
        return launch
    return through_padded(launch, index, (*outer, round_up(width, ALIGN)), width, out.dtype)


class Matrix:
    """An operand. A transposed view is read as its base, with the opposite flag."""

    def __init__(self, meta: TensorMeta, flipped: bool) -> None:
        self.meta = meta
        self._flipped = flipped

    @classmethod
    def of(cls, meta: TensorMeta, transposed: bool) -> tuple["Matrix", bool]:
        shape, stride = meta.shape, meta.stride
        if stride[-2] != 1 or stride[-1] == 1 or 1 in shape[-2:]:
            return cls(meta, False), bool(transposed)
        base = meta._replace(
            shape=(*shape[:-2], shape[-1], shape[-2]), stride=(*stride[:-2], stride[-1], stride[-2])
        )
        return cls(base, True), not transposed

    def reader(self, shape: tuple[int, ...]) -> Adapter:
        read = reader(self.meta, shape, VECTOR_BYTES // self.meta.dtype.itemsize)
        if not self._flipped:
            return read
        return (lambda tensor: read(tensor.mT)) if read else lambda tensor: tensor.mT
