"""The backward passes of `attention` and `attention_varlen`."""

from typing import Any

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.attention.arguments import LENGTHS, OPTIONS, problem, program, scale_of
from tileops_ascend.operands import L1_PITCH, AscendKernel, dense, dtype_name, matrix, pitch_of
from tileops_ascend.rows.along import sum_rows

_BLOCK = 64


def _loadable(step: Steps, view: View) -> View:
    """With a head's tokens near enough for a load into L1. A copy has its heads first."""
    if (view.shape[-1] == 1 or view.stride[-1] == 1) and (
        view.shape[-1] <= pitch_of(view, 1) <= L1_PITCH
    ):
        return view
    return step.copy_of(view.movedim(1, 2)).movedim(1, 2)


def _steps_of(name: str, view: View, head_axis: int) -> dict[str, int]:
    """Packed sequences are all in the one entry of their batch dimension."""
    batch = view.stride[0] if view.shape[0] > 1 else 0
    return {f"{name}_batch": batch, f"{name}_head": view.stride[head_axis]}


class AttentionBackward(AscendKernel):
    name = "cube_attention_backward"
    arguments = (
        *("grad", "q", "k", "v", "out", "lse", "grad_lse", "sinks", "bias"),
        *("max_seqlen_q", "max_seqlen_k", *LENGTHS, *OPTIONS),
    )

    def steps(self, config: Config, step: Steps) -> None:
        inputs, packed = self.inputs, "cu_seqlens_q" in self.inputs

        def batched(view: View) -> View:
            return view[None] if packed else view

        tensors = {n: _loadable(step, batched(inputs[n])) for n in ("grad", "q", "k", "v", "out")}
        for name in ("dq", "dk", "dv"):
            step.zero(self.outputs[name])
            tensors[name] = batched(self.outputs[name])
        q, k, lse = tensors["q"], tensors["k"], batched(inputs["lse"])
        names: tuple[str, ...] = ("pulls", "totals", "sink_terms")
        pulls, totals, terms = (step.scratch(name, lse.shape, torch.float32) for name in names)
        values: dict[str, Any] = problem(step, inputs, self.options, q, k.shape[1])
        values |= {"kv_heads": q.shape[2], "group": 1, "sharing": q.shape[2] // k.shape[2]}
        values |= {"v_dim": tensors["v"].shape[-1], "span": _BLOCK, "splits": 1}
        values |= {"lse": dense(step, lse), "pulls": pulls, **_steps_of("lse", pulls, 1)}
        grad_lse, cap = inputs.get("grad_lse"), values["softcap"]
        values |= {"grad_lse": grad_lse and dense(step, grad_lse), "has_grad_lse": bool(grad_lse)}
        values |= {"factor": scale_of(self.options, q), "inverse_cap": cap and 1 / cap}
        values["totals"] = totals if "bias" in inputs else None
        values["sink_terms"] = terms if "sinks" in inputs else None
        slices = 2 if max(q.shape[-1], values["v_dim"]) <= 256 else 4
        for owns_keys, names in ((False, ("out", "dq")), (True, ("dk", "dv"))):
            own: dict[str, Any] = {}
            for name in ("grad", "q", "k", "v", *names):
                own |= matrix(name, tensors[name], 1) | _steps_of(name, tensors[name], 2)
            static = {"dtype": dtype_name(q.dtype), "owns_keys": owns_keys, "slices": slices}
            step.launch(program("backward:attention_backward", **static), **values, **own)
        if "sinks" in inputs:
            by_head = step.copy_of(terms.movedim(0, 1)).view((q.shape[2], -1))
            step.copy(self.outputs["dsinks"], sum_rows(step, by_head))
