"""Bring a call's tensors to the INT4 programs, and configure the portable ones."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_portable.gemm.parts import ALIGN
from tileops_portable.int4.problem import Int4Problem
from tileops_portable.int4.programs import dequantize_int4, reorder_columns, tiled_gemm_int4
from tileops_portable.operands import Adapter, adapted, reader, scratch
from tileops_portable.target import TileKernel, dtype_name, optional_dtype, round_up

_WORDS_IN_A_VECTOR = 4


def _weight_readers(call: Call) -> tuple[Adapter, ...]:
    return tuple(reader(call.tensors[n], align=_WORDS_IN_A_VECTOR) for n in ("codes", "scales"))


class Int4Product(TileKernel):
    """A kernel of `gemm_int4`, less its program."""

    arguments = ("a", "codes", "scales", "order", "bias", "n", "k", "group_size")
    asserts_bounds = True

    @abstractmethod
    def program(self, problem: Int4Problem, config: Config) -> Launcher:
        """It takes the tensors of `product_signature`, and the size of a group."""

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, a = Int4Problem(call), call.tensors["a"]
        rows, order_dtype = (problem.m, problem.k), optional_dtype(call, "order")
        adapters = (
            None if order_dtype else reader(a, rows, ALIGN),
            *_weight_readers(call),
            reader(call.tensors.get("bias")),
            reader(call.outputs["out"], (problem.m, problem.n)),
        )
        multiply = adapted(self.program(problem, config), adapters, problem.group_size)
        if order_dtype is None:
            return lambda a, codes, scales, order, bias, out: multiply(a, codes, scales, bias, out)

        reorder = adapted(
            self.target_of(call.device).load(
                reorder_columns, dtype=problem.dtype, order_dtype=order_dtype
            ),
            (reader(a, rows), reader(call.tensors["order"])),
        )
        padded = (problem.m, round_up(problem.k, ALIGN))

        def launch(
            a: Tensor,
            codes: Tensor,
            scales: Tensor,
            order: Tensor,
            bias: Tensor | None,
            out: Tensor,
        ) -> None:
            reordered = scratch(padded, a.dtype, a.device)
            reorder(a, order, reordered)
            multiply(reordered, codes, scales, bias, out)

        return launch


class TiledGemmInt4(Int4Product):
    name = "tiled_gemm_int4"

    def configs(self, call: Call) -> Sequence[Config]:
        if Int4Problem(call).m <= 32:
            return [{"tokens": 16, "rows": 64, "columns": 128, "stages": 3}]
        return [{"tokens": 128, "rows": 64, "columns": 64, "stages": 2}]

    def program(self, problem: Int4Problem, config: Config) -> Launcher:
        return self.target_of(problem.device).load(
            tiled_gemm_int4,
            dtype=problem.dtype,
            has_bias=problem.has_bias,
            span=problem.span(config["columns"]),
            **config,
        )


class DequantizeInt4(TileKernel):
    name = "dequantize_int4"
    arguments = ("codes", "scales", "order", "n", "k", "group_size", "dtype")
    asserts_bounds = True

    def decline(self, call: Call) -> str | None:
        if (dtype := call.options["dtype"]) not in self.dtypes:
            return f"it gives {' or '.join(map(str, self.dtypes))}, not {dtype}"
        return self.target_of(call.device).refusal()

    def launcher(self, call: Call, config: Config) -> Launcher:
        program = self.target_of(call.device).load(
            dequantize_int4,
            dtype=dtype_name(call.options["dtype"]),
            order_dtype=optional_dtype(call, "order"),
        )
        adapters = (*_weight_readers(call), reader(call.tensors.get("order")))
        return adapted(program, adapters, min(call.options["group_size"], call.options["k"]))
