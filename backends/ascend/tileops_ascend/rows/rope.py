"""`rope`, `rope_qk`, and the gradients of the tables."""

import math
from collections.abc import Mapping
from typing import Any

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import (
    any_floats,
    dense,
    dtype_name,
    in_rows,
    matrix,
    reshaped,
)
from tileops_ascend.rows.tiles import VectorKernel, program, sizes


def _rotate(
    step: Steps, out: View, x: View, inputs: Mapping[str, View], options: Mapping[str, Any]
) -> None:
    (*tokens, heads, dim), width = x.shape, inputs["cos"].shape[-1]
    batch, length = math.prod(tokens[:-1]), math.prod(tokens[-1:])
    second = width // 2 if options.get("whole") else 0

    def by_token(angles: View) -> View:
        angles = angles if angles.stride[-1] == 1 else dense(step, angles)
        return reshaped(step, angles.expand((*tokens, width)), batch, length, width)

    dtypes = {"dtype": dtype_name(x.dtype), "table_dtype": dtype_name(inputs["cos"].dtype)}
    x = in_rows(step, reshaped(step, x, batch, length, heads, dim))
    tensors = {"x": x, **{name: by_token(inputs[name]) for name in ("cos", "sin")}}
    step.launch(
        program("rope:rope", **dtypes, interleaved=options.get("interleaved", False)),
        **(tensors | matrix("x", x) | matrix("out", out)),
        **{f"{name}_batch": view.stride[0] for name, view in tensors.items()},
        **{f"{name}_token": view.stride[1] for name, view in tensors.items()},
        batch=batch,
        length=length,
        heads=heads,
        dim=dim,
        pairs=width - second,
        direction=-1.0 if options["inverse"] else 1.0,
        # The inverse is the transpose, in which the halves trade their sines.
        first_sin=second if options["inverse"] else 0,
        second_sin=0 if options["inverse"] else second,
        second_cos=second,
    )


class Rope(VectorKernel):
    name = "vector_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")

    def steps(self, config: Config, step: Steps) -> None:
        _rotate(step, self.outputs["out"], self.inputs["x"], self.inputs, self.options)


class RopeQK(VectorKernel):
    """It leaves the norms to the op's composition."""

    name = "vector_rope_qk"
    arguments = ("q", "k", "cos", "sin", "eps", "weight_offset", "whole", "inverse")

    def steps(self, config: Config, step: Steps) -> None:
        for name in "qk":
            _rotate(step, self.outputs[f"{name}_out"], self.inputs[name], self.inputs, self.options)


class RopeTableBackward(VectorKernel):
    name, arguments = "vector_rope_table_backward", ("grad", "x", "pairs", "interleaved")

    def steps(self, config: Config, step: Steps) -> None:
        pairs, (*_, heads, dim) = self.options["pairs"], self.inputs["x"].shape
        if not pairs:
            return
        members = slice(pairs), slice(pairs, 2 * pairs)
        if self.options["interleaved"]:
            members = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        values: dict[str, Any] = {}
        for source, names in (("x", ("a", "b")), ("grad", ("da", "db"))):
            whole = reshaped(step, self.inputs[source], -1, heads, dim)
            for name, channels in zip(names, members, strict=True):
                view = in_rows(step, whole[..., channels], 0)
                values |= any_floats(matrix(name, view, 0)) | {f"{name}_head": view.stride[1]}
        for name, view in self.outputs.items():
            values |= matrix(name, view.view((-1, pairs)))
        step.launch(
            program("rope:table_backward"), **values, **sizes(self.outputs["dcos"]), heads=heads
        )
