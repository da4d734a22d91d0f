"""Frozen experts in 4 bits, as checkpoints bring them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tileops.functional import moe
from tileops.layers._fixed import FixedBuffers
from tileops.quant import Int4Experts, MXFP4Weight
from tileops.quant._int4 import columns_in_group
from tileops.quant._int4_experts import check_sizes
from tileops_core.specs.experts import mxfp4
from tileops_core.specs.experts.gate import Gate
from tileops_core.specs.int4.packing import packed_shapes

STACKS = ("gate_up_proj", "down_proj")


class PackedExperts(FixedBuffers):
    """Each stack has the buffers `<stack>_blocks` and `<stack>_scales`, as gpt-oss's checkpoints
    name them, and may have the parameter `<stack>_bias`. They start as zeros.

    Args:
        group_sizes: each stack's, in INT4; None for MXFP4.
    """

    def __init__(
        self,
        sizes: tuple[int, int, int],
        gate: Gate,
        group_sizes: tuple[int, int] | None,
        bias: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__()
        count, hidden, width = sizes
        self.gate_options, self.columns, self.group_sizes = gate._asdict(), (hidden, width), None
        if group_sizes is not None:
            check_sizes(hidden, width)
            self.group_sizes = tuple(map(columns_in_group, group_sizes, self.columns))
        elif hidden % mxfp4.GROUP or width % mxfp4.GROUP:
            raise ValueError(f"MXFP4 experts' sizes must be multiples of 32, got {[hidden, width]}")
        zeros = partial(torch.zeros, device=factory["device"])
        for index, (stack, n) in enumerate(zip(STACKS, (gate.halves * width, hidden), strict=True)):
            k = self.columns[index]
            shapes: Any = (n, k // mxfp4.GROUP, mxfp4.GROUP // 2), (n, k // mxfp4.GROUP)
            shapes = packed_shapes(n, k, self.group_sizes[index]) if self.group_sizes else shapes
            dtype = torch.int32 if self.group_sizes else torch.uint8
            for part, shape in zip(("blocks", "scales"), shapes, strict=True):
                self.register_buffer(f"{stack}_{part}", zeros(count, *shape, dtype=dtype))
            shifts = nn.Parameter(zeros(count, n, dtype=factory.get("dtype"))) if bias else None
            self.register_parameter(f"{stack}_bias", shifts)

    def narrow_to(self, width: int) -> None:
        """Once `tileops.parallel` has cut its tensors to one rank's part."""
        self.columns = self.columns[0], width
        if self.group_sizes:
            self.group_sizes = self.group_sizes[0], min(self.group_sizes[1], width)

    def stack(self, index: int) -> MXFP4Weight | Int4Experts:
        blocks, scales = (getattr(self, f"{STACKS[index]}_{part}") for part in ("blocks", "scales"))
        if self.group_sizes is None:
            return MXFP4Weight(blocks.flatten(-2), scales)
        return Int4Experts(blocks, scales, self.columns[index], self.group_sizes[index])

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._mix(x, ids, weights, partial(getattr, self))

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, get: Callable[[str], Any]) -> Tensor:
        biases = get("gate_up_proj_bias"), get("down_proj_bias")
        out = moe(x, self.stack(0), self.stack(1), ids, weights, *biases, **self.gate_options)
        return out.to(x.dtype)  # As transformers does under autocast.

    def extra_repr(self) -> str:
        count, hidden, width = self.stack(1).shape
        return f"{count} of {hidden}×{width} in {'INT4' if self.group_sizes else 'MXFP4'}"
