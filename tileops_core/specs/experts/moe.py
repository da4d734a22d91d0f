"""The experts of a mixture: gated MLPs, each applied to the tokens that chose it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    FP8,
    check_axes,
    check_choice,
    check_dtype,
    check_flag,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Output, Run, Spec, total_bytes
from tileops_core.specs.experts.route import check_ids
from tileops_core.specs.experts.steps import check_weights
from tileops_core.specs.matmul.quantize_fp8 import QuantizeFP8
from tileops_core.specs.rows.activation_backward import ACTIVATIONS

_BLOCK = 128


class MoE(Spec):
    """`out[t] = Σ_j weights[t, j] · w_down[e] (activation(gate) · up)`, where `e = ids[t, j]` and
    `gate, up = w_gate_up[e] x[t]`. An id of -1 or `E` is skipped, whatever its weight, and a
    repeated one counts each time.

    FP8 experts have a scale for each 128 x 128 block. The input of each of their two products is
    rounded as by `quantize_fp8`, in blocks of 1 x 128 and with its `pow2_scale`.
    """

    name = "moe"
    added = ("pow2_scale",)
    autocast = ("x", "w_gate_up", "w_down")
    checked = ("ids",)

    def infer(
        self,
        x: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        activation: str = "silu",
        pow2_scale: bool = False,
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_axes("x", x, ("token", "H"))
        check_dtype("w_gate_up", w_gate_up, (x.dtype, FP8))
        check_same_dtype("w_down", w_down, "w_gate_up", w_gate_up)
        check_axes("w_gate_up", w_gate_up, ("expert", "2I", "H"))
        check_axes("w_down", w_down, ("expert", "H", "I"))
        (tokens, hidden), (experts, _, inner) = x.shape, w_down.shape
        check_shape("w_down", w_down, (experts, hidden, inner), "[E, H, I], with x's H")
        check_shape("w_gate_up", w_gate_up, (experts, 2 * inner, hidden), "[E, 2I, H], by w_down")
        if experts == 0:
            raise ValueError(f"w_down must hold at least 1 expert, got shape {list(w_down.shape)}")
        check_ids("ids", ids, tokens)
        check_weights(weights, ids, x.dtype)
        _check_scale("w_scales[0]", gate_up_scale, "w_gate_up", w_gate_up)
        _check_scale("w_scales[1]", down_scale, "w_down", w_down)
        check_choice("activation", activation, ACTIVATIONS)
        check_flag("pow2_scale", pow2_scale)
        if pow2_scale and down_scale is None:
            raise ValueError(f"pow2_scale goes with FP8 experts, got those of dtype {w_down.dtype}")
        return (Output(x.shape, x.dtype),)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield Bound("ids", given["ids"], -1, len(given["w_down"]))

    def reference(
        self,
        x: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up_scale: Tensor | None,
        down_scale: Tensor | None,
        activation: str,
        pow2_scale: bool,
    ) -> tuple[Tensor, ...]:
        first, second, inner = w_gate_up.unbind(), w_down.unbind(), w_down.shape[2]
        terms = x.new_zeros(*ids.shape, x.shape[1])
        # With no expert in use, one on no tokens still ties the result to the inputs.
        for expert in _used(ids, len(second)) or [0]:
            token, choice = (ids == expert).nonzero().unbind(1)
            both = _product(x[token], first[expert], gate_up_scale, expert, pow2_scale)
            middle = ACTIVATIONS[activation](both[:, :inner]) * both[:, inner:]
            result = _product(middle, second[expert], down_scale, expert, pow2_scale)
            terms[token, choice] = (result * weights[token, choice, None]).to(x.dtype)
        return (terms.sum(1),)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        if given["down_scale"] is not None:  # `grouped_gemm` takes no FP8.
            return ()
        experts, _, inner = given["w_down"].shape
        rows, places, offsets = run("moe_dispatch", x=given["x"], ids=given["ids"], experts=experts)
        (both,) = run("grouped_gemm", a=rows, b=given["w_gate_up"], offsets=offsets)
        halves = {"gate": both[:, :inner], "up": both[:, inner:]}
        (middle,) = run("gated_activation", **halves, activation=given["activation"])
        (rows,) = run("grouped_gemm", a=middle, b=given["w_down"], offsets=offsets)
        return run(
            "moe_combine", rows=rows, places=places, offsets=offsets, weights=given["weights"]
        )

    def without_gradient(self, arguments: Mapping[str, Any]) -> str | None:
        return None if arguments.get("down_scale") is None else "moe with FP8 experts"

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        """Recomputes the first product, so that the forward pass keeps only its inputs."""
        run, needed, given = backward.run, backward.needed, backward.arguments
        w_gate_up, w_down = given["w_gate_up"], given["w_down"]
        routing = {"ids": given["ids"], "experts": w_down.shape[0]}
        rows, places, offsets = run("moe_dispatch", x=given["x"], **routing)
        grad = run("moe_dispatch", x=backward.grads[0], **routing)[0]
        dgate_up, weighted, dweights = run(
            "moe_gate_backward",
            grad=run("grouped_gemm", a=grad, b=w_down.mT, offsets=offsets)[0],
            gate_up=run("grouped_gemm", a=rows, b=w_gate_up, offsets=offsets)[0],
            places=places,
            offsets=offsets,
            weights=given["weights"],
            activation=given["activation"],
        )
        found = {"weights": dweights}
        for name, left, right in (("w_down", grad, weighted), ("w_gate_up", dgate_up, rows)):
            if name in needed:
                (found[name],) = run("grouped_gemm_backward", grad=left, a=right, offsets=offsets)
        if "x" in needed:
            (drows,) = run("grouped_gemm", a=dgate_up, b=w_gate_up.mT, offsets=offsets)
            (found["x"],) = run("moe_combine", rows=drows, places=places, offsets=offsets)
        return found

    def flops(self, w_down: Tensor, ids: Tensor, **_: Any) -> int:
        experts, hidden, inner = w_down.shape
        pairs = ids.numel() if ids.is_meta else int(((ids >= 0) & (ids < experts)).sum())
        return 6 * pairs * hidden * inner

    def input_bytes(self, **arguments: Any) -> int:
        """An expert that no token chose is not read."""
        x, w_gate_up, w_down, ids, weights, *scales = (arguments[n] for n in self.tensor_names)
        used = ids.numel() if ids.is_meta else len(_used(ids, len(w_down)))
        read = [tensor[:used] for tensor in (w_gate_up, w_down, *scales) if tensor is not None]
        return total_bytes(x, ids, weights, *read)


def _check_scale(name: str, scale: Tensor | None, matrix_name: str, matrix: Tensor) -> None:
    if (scale is not None) != (matrix.dtype == FP8):
        raise ValueError(
            f"w_scales goes with experts of dtype {FP8}, got {'no' if scale is None else 'a'} "
            f"scale for {matrix_name} of dtype {matrix.dtype}"
        )
    if scale is not None:
        blocks = ((size + _BLOCK - 1) // _BLOCK for size in matrix.shape[1:])
        check_dtype(name, scale, (torch.float32,))
        meaning = f"one for each {_BLOCK} x {_BLOCK} block of {matrix_name}"
        check_shape(name, scale, (matrix.shape[0], *blocks), meaning)


def _used(ids: Tensor, experts: int) -> list[int]:
    return [expert for expert in ids.unique().tolist() if 0 <= expert < experts]


def _product(a: Tensor, matrix: Tensor, scales: Tensor | None, expert: int, pow2: bool) -> Tensor:
    if scales is None:
        return a @ matrix.T
    (rows, width), wide = matrix.shape, torch.promote_types(a.dtype, torch.float32)
    codes, steps = QuantizeFP8().reference(a.float(), (1, _BLOCK), pow2_scale=pow2)
    rounded = codes.to(wide) * steps.repeat_interleave(_BLOCK, 1)[:, :width]
    scale = scales[expert].repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return (rounded @ (matrix.to(wide) * scale[:rows, :width]).T).to(a.dtype)
