"""Choose a configuration of the portable grouped programs, and launch them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.gemm.grouped import grouped_gemm, grouped_gemm_backward
from tileops_portable.gemm.groups import FP8, LISTED, GroupedVariant
from tileops_portable.gemm.kernel import FEW_ROWS
from tileops_portable.gemm.parts import ALIGN
from tileops_portable.gemm.problem import Matrix, writing_rows
from tileops_portable.language import VECTOR_BYTES
from tileops_portable.operands import adapted, reader, with_scratch
from tileops_portable.target import TileKernel, ceil_div, dtype_name, optional_dtype

SHORT_GROUP = 16
"""The rows of the shortest tile. Groups that fit in it are bound by reading `b`."""


class GroupedProblem:
    """A `grouped_gemm` call, which may also have the scales of FP8 and the option `gate`."""

    def __init__(self, call: Call) -> None:
        self._call = call
        a, b, out = call.tensors["a"], call.tensors["b"], call.outputs["out"]
        gate = call.options.get("gate")
        k_major = gate is not None or "b_scale" in call.tensors
        self._b, trans_b = (Matrix(b, False), True) if k_major else Matrix.of(b, True)
        self.groups = b.shape[0] if "offsets" in call.tensors else 1
        self.m, self.n = out.shape
        self.tall_group = min(self.m, 2 * ceil_div(self.m, self.groups))
        """The rows to size a tile for: groups are uneven, and a second tile reads `b` again."""
        offsets = optional_dtype(call, "offsets")
        dtypes = dtype_name(a.dtype), dtype_name(out.dtype)
        self.variant = GroupedVariant(*dtypes, trans_b, offsets, gate)

    def most_rows(self, block_m: int) -> int:
        """The most tiles of rows, however the rows fall into groups."""
        return min(ceil_div(self.m, block_m) + self.groups - 1, self.m)

    def launcher(self, program: Launcher, block_m: int, *constants: int) -> Launcher:
        """Wrap a program to take `(a, b, offsets, out, a_scale, b_scale)`."""
        tensors, device = self._call.tensors, self._call.device
        listing = (1 + LISTED * self.most_rows(block_m),) if self.variant.offsets else None
        program = with_scratch(program, 6, listing, device, torch.int32)
        a, a_scale, b_scale = tensors["a"], tensors.get("a_scale"), tensors.get("b_scale")
        adapters = (
            reader(a, align=VECTOR_BYTES // a.dtype.itemsize),
            self._b.reader((self.groups, *self._b.meta.shape[-2:])),
            reader(tensors.get("offsets")),
            None,
            a_scale and reader(a_scale, _with_dimensions(a_scale.shape, 2)),
            b_scale and reader(b_scale, _with_dimensions(b_scale.shape, 3)),
        )
        launch = adapted(program, adapters, *constants)
        return writing_rows(launch, 3, self._call.outputs["out"])


def _with_dimensions(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    return ((1,) * count + shape)[-count:]


def _contiguous(shape: tuple[int, int], dtype: torch.dtype) -> TensorMeta:
    return TensorMeta(shape, (shape[1], 1), dtype)


class GroupedGemm(TileKernel):
    name = "tiled_grouped_gemm"
    asserts_bounds = True
    arguments: tuple[str, ...] = ("a", "b", "offsets")

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = GroupedProblem(call), self.target_of(call.device)
        variant = problem.variant
        halves = 2 if variant.gate else 1
        if problem.tall_group <= SHORT_GROUP:
            m, n, k = SHORT_GROUP, 64, 128
        elif problem.tall_group <= FEW_ROWS or variant.scaled:
            m, n, k = 64, 64, 128 if variant.scaled else 64
        else:
            m, n, k = 128, 128 // halves, 32
        row_bytes = k * (1 if self._operands(call) == FP8 else 2) + 4 * variant.scaled
        stage_bytes = (m + halves * n) * row_bytes
        stages = min(4, target.shared_bytes // stage_bytes)
        return [{"block_m": m, "block_n": n, "block_k": k, "stages": stages}]

    def _operands(self, call: Call) -> str | None:
        if "b_scale" in call.tensors:
            return self.target_of(call.device).fp8_operands()
        return dtype_name(call.tensors["a"].dtype)

    def product(self, call: Call, config: Config) -> Launcher:
        """A launcher that takes `(a, b, offsets, out, a_scale, b_scale)`."""
        problem = GroupedProblem(call)
        program = self.target_of(call.device).load(
            grouped_gemm, variant=problem.variant, operand_dtype=self._operands(call), **config
        )
        return problem.launcher(program, config["block_m"])

    def launcher(self, call: Call, config: Config) -> Launcher:
        return adapted(self.product(call, config), (), None, None)

    def products(
        self,
        device: torch.device,
        a: TensorMeta,
        b: TensorMeta,
        offsets_dtype: torch.dtype,
        gate: str | None = None,
        b_scale: TensorMeta | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Launcher:
        """A step of another kernel. With a `gate`, the output is half as wide as `b`.

        In FP8, `a` has a scale for each block of each row, and `out_dtype` must be given.
        """
        rows, (groups, n, _) = a.shape[0], b.shape
        tensors = {"a": a, "b": b, "offsets": TensorMeta((groups,), (1,), offsets_dtype)}
        if b_scale is not None:
            a_scale = _contiguous((rows, b_scale.shape[-1]), torch.float32)
            tensors |= {"a_scale": a_scale, "b_scale": b_scale}
        out = _contiguous((rows, n // 2 if gate else n), out_dtype or a.dtype)
        options, outputs = {"gate": gate}, {"out": out}
        call = Call(
            op="grouped_gemm", device=device, tensors=tensors, options=options, outputs=outputs
        )
        kernel = self.kernel_for(call)
        product = kernel.product(call, kernel.configs(call)[0])

        def launch(
            a: Tensor,
            b: Tensor,
            offsets: Tensor,
            out: Tensor,
            a_scale: Tensor | None = None,
            b_scale: Tensor | None = None,
        ) -> None:
            product(a, b, offsets, out, a_scale, b_scale)

        return launch

    def kernel_for(self, call: Call) -> "GroupedGemm":
        """A subclass for special shapes names another kernel for the rest."""
        return self


class GroupedGemmBackward(TileKernel):
    name = "tiled_grouped_gemm_backward"
    arguments = ("grad", "a", "offsets")

    def configs(self, call: Call) -> Sequence[Config]:
        return [{"block": 128, "block_k": 32, "stages": 3}]

    def program(self, call: Call, **static: Any) -> Launcher:
        return self.target_of(call.device).load(grouped_gemm_backward, **static)

    def launcher(self, call: Call, config: Config) -> Launcher:
        grad, a, offsets = (call.tensors[name] for name in self.arguments)
        dtypes = {"dtype": dtype_name(a.dtype), "index_dtype": dtype_name(offsets.dtype)}
        adapters = reader(grad, align=ALIGN), reader(a, align=ALIGN), reader(offsets)
        (out,) = call.outputs.values()
        return writing_rows(adapted(self.program(call, **dtypes, **config), adapters), 3, out)
