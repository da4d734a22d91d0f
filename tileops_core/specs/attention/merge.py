"""Join attention over two disjoint sets of keys into attention over their union."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_dtype
from tileops_core.spec import HEAD, Backward, Labels, Output, Spec
from tileops_core.specs.attention.rules import check_like, lse_shape


class MergeAttention(Spec):
    """For dense or packed results. A side whose `lse` is -inf is ignored, whatever its `out`."""

    name = "merge_attention"
    outputs = ("out", "lse")

    def infer(
        self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
    ) -> tuple[Output, ...]:
        return _check(out_a, lse_a, out_b, lse_b)

    def reference(
        self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, ...]:
        outs, weights, lse = _weigh(out_a, lse_a, out_b, lse_b)
        return (outs * weights.mT[..., None]).sum(0).to(out_a.dtype), lse

    def flops(self, out_a: Tensor, **_: Any) -> int:
        return 3 * out_a.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grad, grad_lse = backward.grads
        found = backward.run(
            "merge_attention_backward", grad=grad, grad_lse=grad_lse, **backward.arguments
        )
        return dict(zip(self.tensor_names, found, strict=True))

    def sharding(self, **_: Any) -> Labels:
        return {
            **dict.fromkeys(("out_a", "out_b", "out"), ("batch", "query", HEAD, None)),
            **dict.fromkeys(("lse_a", "lse_b", "lse"), ("batch", HEAD, "query")),
        }


class MergeAttentionBackward(Spec):
    """The gradients of `merge_attention`. Those of an ignored side are 0."""

    name = "merge_attention_backward"
    outputs = ("dout_a", "dlse_a", "dout_b", "dlse_b")

    def infer(
        self,
        grad: Tensor,
        grad_lse: Tensor,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
    ) -> tuple[Output, ...]:
        out, lse = _check(out_a, lse_a, out_b, lse_b)
        check_like(out, "as out_a", grad=grad)
        check_like(lse, "as lse_a", grad_lse=grad_lse)
        return out, lse, out, lse

    def reference(self, grad: Tensor, grad_lse: Tensor, **sides: Tensor) -> tuple[Tensor, ...]:
        outs, weights, _ = _weigh(**sides)
        ignored = weights == 0
        douts = (grad * weights.mT[..., None]).where(~ignored.mT[..., None], 0).to(grad.dtype)
        # Weight that moves from b to a changes the output by their difference.
        shift = (weights.prod(0) * (grad * (outs[0] - outs[1])).sum(-1).mT).where(
            ~ignored.any(0), 0
        )
        dlses = (weights * grad_lse + torch.stack([shift, -shift])).where(~ignored, 0)
        return douts[0], dlses[0], douts[1], dlses[1]

    def flops(self, grad: Tensor, **_: Any) -> int:
        return 5 * grad.numel()


def _check(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Output, Output]:
    check_dtype("out_a", out_a, FLOATS)
    if out_a.dim() not in (3, 4):
        raise ValueError(
            "out_a must be [batch, sequence, head, channel] or [token, head, channel], "
            f"got shape {list(out_a.shape)}"
        )
    out, lse = Output(out_a.shape, out_a.dtype), Output(lse_shape(out_a), torch.float32)
    check_like(out, "as out_a", out_b=out_b)
    check_like(lse, "out_a's heads, and then its queries", lse_a=lse_a, lse_b=lse_b)
    return out, lse


def _weigh(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, ...]:
    """Both outputs and both weights, stacked, and the union's `lse`."""
    wide = torch.promote_types(out_a.dtype, torch.float32)
    lses = torch.stack([lse_a, lse_b]).to(wide)
    ignored = lses == -torch.inf
    empty = ignored.all(0)
    lses = lses.where(~empty, 0)
    outs = torch.stack([out_a, out_b]).to(wide).where(~ignored.mT[..., None], 0)
    return outs, lses.softmax(0).where(~empty, 0), lses.logsumexp(0).where(~empty, -torch.inf)
