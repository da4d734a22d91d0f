"""The experts of a mixture: MLPs, each applied to the tokens that chose it."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    FP8,
    check_axes,
    check_dtype,
    check_flag,
    check_pair,
    check_same_dtype,
)
from tileops_core.spec import Backward, Output, Run, Spec, total_bytes
from tileops_core.specs.experts.gate import Gate
from tileops_core.specs.experts.gradients import gradients
from tileops_core.specs.experts.route import check_ids
from tileops_core.specs.experts.stacks import FOUR_BITS, INT4, stacks_of
from tileops_core.specs.experts.steps import check_weights


class MoE(Spec):
    """`out[t] = Σ_j weights[t, j] · (w_down[e] gate(w_gate_up[e] x[t] + gate_up_bias[e]) +
    down_bias[e])`, where `e = ids[t, j]`. An id of -1 or `E` is skipped, whatever its weight, and a
    repeated one counts each time. See `Gate`, and `stacks.py` for the matrices' formats.

    The input of each FP8 product is rounded as by `quantize_fp8`, in blocks of 1 x 128 and with its
    `pow2_scale`.
    """

    name = "moe"
    added = ("pow2_scale", "gate_up_bias", "down_bias", *Gate._fields[1:], "group_sizes")
    autocast = ("x", "w_gate_up", "w_down", "gate_up_bias", "down_bias")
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
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        pow2_scale: bool = False,
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        slope: float = 1.0,
        offset: float = 0.0,
        group_sizes: tuple[int, int] | None = None,
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_axes("x", x, ("token", "H"))
        Gate(activation, gated, interleaved, limit, slope, offset).check()
        rows = "2I" if gated else "I"
        if w_gate_up.dtype not in FOUR_BITS or gate_up_scale is None:
            check_dtype("w_gate_up", w_gate_up, (x.dtype, FP8))
        check_same_dtype("w_down", w_down, "w_gate_up", w_gate_up)
        check_axes("w_gate_up", w_gate_up, ("expert", rows, "H"))
        check_axes("w_down", w_down, ("expert", "H", "I"))
        if w_down.dtype == INT4:
            check_pair("group_sizes", group_sizes, 1)
        elif group_sizes is not None:
            raise ValueError(f"group_sizes goes with INT4 experts, got dtype {w_down.dtype}")
        matrices = {"w_gate_up": w_gate_up, "gate_up_scale": gate_up_scale}
        matrices |= {"w_down": w_down, "down_scale": down_scale}
        matrices |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        first, second = stacks_of({"x": x, **matrices, "gated": gated, "group_sizes": group_sizes})
        second.check(w_down.shape[0], "[E, H, I], with x's H", x.dtype)
        first.check(w_down.shape[0], f"[E, {rows}, H], by w_down", x.dtype)
        if w_down.shape[0] == 0:
            raise ValueError(f"w_down must hold at least 1 expert, got shape {list(w_down.shape)}")
        check_ids("ids", ids, x.shape[0])
        check_weights(weights, ids, x.dtype)
        check_flag("pow2_scale", pow2_scale)
        if pow2_scale and w_down.dtype != FP8:
            raise ValueError(f"pow2_scale goes with FP8 experts, got those of dtype {w_down.dtype}")
        return (Output(x.shape, x.dtype),)

    def added_form(self, tensors: Mapping[str, Any]) -> str | None:
        return "4-bit experts" if tensors["w_down"].dtype in FOUR_BITS else None

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield Bound("ids", given["ids"], -1, len(given["w_down"]))

    def reference(self, **given: Any) -> tuple[Tensor, ...]:
        x, ids, weights, pow2 = (given[name] for name in ("x", "ids", "weights", "pow2_scale"))
        (first, second), gate = stacks_of(given), Gate.of(given)
        # The gradient of one index would be as large as the whole stack.
        firsts, seconds = first.matrices.unbind(), second.matrices.unbind()
        terms = x.new_zeros(*ids.shape, x.shape[1])
        # With no expert in use, one on no tokens still ties the result to the inputs.
        for expert in _used(ids, len(firsts)) or [0]:
            token, choice = (ids == expert).nonzero().unbind(1)
            middle = gate.apply(first.product(x[token], expert, firsts[expert], pow2))
            result = second.product(middle, expert, seconds[expert], pow2)
            terms[token, choice] = (result * weights[token, choice, None]).to(x.dtype)
        return (terms.sum(1),)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        if given["w_down"].dtype == FP8:  # `grouped_gemm` takes none.
            return ()
        x, gate, (first, second) = given["x"], Gate.of(given), stacks_of(given)
        experts = first.matrices.shape[0]
        rows, places, offsets = run("moe_dispatch", x=x, ids=given["ids"], experts=experts)
        (both,) = run("grouped_gemm", a=rows, b=first.dense(run, x.dtype), offsets=offsets)
        if gate == Gate(gate.activation) and first.bias is None and second.bias is None:
            halves = {"gate": both[:, : second.k], "up": both[:, second.k :]}
            (middle,) = run("gated_activation", **halves, activation=gate.activation)
        else:
            grouped = {"rows": both, "offsets": offsets, "bias": first.bias}
            (middle,) = run("moe_gate", **grouped, **gate._asdict())
        (rows,) = run("grouped_gemm", a=middle, b=second.dense(run, x.dtype), offsets=offsets)
        order = {"places": places, "offsets": offsets}
        return run("moe_combine", rows=rows, **order, weights=given["weights"], bias=second.bias)

    def without_gradient(self, arguments: Mapping[str, Any]) -> str | None:
        return "moe with FP8 experts" if arguments["w_down"].dtype == FP8 else None

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        dtype = backward.arguments["x"].dtype
        return gradients(backward, lambda stack: stack.dense(backward.run, dtype))

    def flops(self, **given: Any) -> int:
        ids, experts = given["ids"], len(given["w_down"])
        pairs = ids.numel() if ids.is_meta else int(((ids >= 0) & (ids < experts)).sum())
        return 2 * pairs * sum(stack.n * stack.k for stack in stacks_of(given))

    def input_bytes(self, **arguments: Any) -> int:
        """An expert that no token chose is not read."""
        x, w_gate_up, w_down, ids, weights, *more = (arguments[n] for n in self.tensor_names)
        used = ids.numel() if ids.is_meta else len(_used(ids, len(w_down)))
        read = [tensor[:used] for tensor in (w_gate_up, w_down, *more) if tensor is not None]
        return total_bytes(x, ids, weights, *read)


def _used(ids: Tensor, experts: int) -> list[int]:
    return [expert for expert in ids.unique().tolist() if 0 <= expert < experts]
