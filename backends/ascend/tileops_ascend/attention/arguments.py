"""The arguments that attention's forward and backward programs share."""

from collections.abc import Mapping
from typing import Any

import torch

from tileops.backend import Steps, View, programs_in
from tileops_ascend.operands import LOWEST, in_float32, indices

program = programs_in("tileops_ascend.attention.programs")

LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "q_len", "kv_start", "kv_len")
OPTIONS = ("causal", "scale", "window", "softcap", "deterministic")


def scale_of(options: Mapping[str, Any], q: View) -> float:
    return float(q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"])


def problem(
    step: Steps, inputs: Mapping[str, View], options: Mapping[str, Any], q: View, keys: int
) -> dict[str, Any]:
    """For a `q` of four dimensions, and sequences with room for that many keys."""
    values = _bias(step, inputs.get("bias"), keys)
    for name in LENGTHS:
        values |= indices(step, name, inputs.get(name))
    boundaries, unlimited = inputs.get("cu_seqlens_q"), q.shape[1] + keys
    left, right = (
        unlimited if side < 0 else min(side, unlimited)
        for side in options.get("window") or (-1, -1)
    )
    scale, softcap = scale_of(options, q), options.get("softcap") or 0.0
    return values | {
        "batch": boundaries.shape[0] - 1 if boundaries else q.shape[0],
        "queries": q.shape[1],
        "capacity": keys,
        "dim": q.shape[-1],
        "left": left,
        "right": 0 if options.get("causal") else right,
        "scale": 2 * scale / softcap if softcap else scale,
        "softcap": softcap,
        "sinks": in_float32(step, inputs.get("sinks")),
        "has_sinks": "sinks" in inputs,
        "lowest": LOWEST,
    }


def _bias(step: Steps, bias: View | None, keys: int) -> dict[str, Any]:
    """A float32 copy that repeats only along the keys."""
    rows, strides = None, [0, 0, 0]
    if bias is not None:
        whole = bias[(None,) * (4 - len(bias.shape))]
        once = whole[tuple(slice(None if stride else 1) for stride in whole.stride[:3])]
        rows = step.copy_of(once.expand((*once.shape[:3], keys)), torch.float32)
        strides = [
            stride * (size > 1) for size, stride in zip(rows.shape, rows.stride, strict=True)
        ]
    return {
        **dict(zip(("bias_batch", "bias_head", "bias_token"), strides, strict=False)),
        "bias": rows,
        "bias_pitch": keys,
        "has_bias": bias is not None,
        "boolean_bias": bias is not None and bias.dtype == torch.bool,
    }
