"""Latent attention over a list of rows for each token, and its backward."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.checks import INDICES, check_axes, check_dtype, check_shape
from tileops_core.spec import Backward, Output, Spec, total_bytes
from tileops_core.specs.attention import rules
from tileops_core.specs.attention.base import run_backward
from tileops_core.specs.attention.formula import Formula, unpaged
from tileops_core.specs.latent.packing import LATENT, PACKED_BYTES, WIDTH, unpacked
from tileops_core.specs.latent.rules import check_queries
from tileops_core.specs.saved import from_saved_out

# This many values are gathered at a time, so memory does not grow with the tokens.
_VALUES_PER_CHUNK = 1 << 26


class SparseMLA(Spec):
    """Token `t` attends over the rows `kv[indices[t]]`, whose first `v_dim` channels are values.

    An index outside `kv` is ignored, and a repeated one counts each time. A token with no row gives
    0 and an `lse` of -inf. A uint8 `kv` is the result of `pack_mla_cache`.
    """

    name = "sparse_mla"
    outputs = ("out", "lse")
    autocast = ("q", "kv")
    checked = ("indices",)
    saves_outputs = True
    backward_cost = 2.5

    def infer(
        self, q: Tensor, kv: Tensor, indices: Tensor, scale: float, v_dim: int = 512
    ) -> tuple[Output, ...]:
        check_queries(q, rules.PACKED, scale, v_dim)
        check_dtype("kv", kv, (q.dtype, torch.uint8))
        check_axes("kv", kv, ("row", "channel"))
        if kv.dtype != torch.uint8:
            check_shape("kv", kv, (kv.shape[0], q.shape[2]), "q's width")
        else:
            check_shape("kv", kv, (kv.shape[0], PACKED_BYTES), "rows from pack_mla_cache")
            if q.shape[2] != WIDTH or v_dim != LATENT:
                raise ValueError(
                    f"a packed kv needs q's width to be {WIDTH} and v_dim {LATENT}, "
                    f"got {q.shape[2]} and {v_dim}"
                )
        check_dtype("indices", indices, INDICES)
        check_axes("indices", indices, ("token", "k"))
        check_shape("indices", indices, (q.shape[0], indices.shape[1]), "a row for each token")
        return Output((*q.shape[:2], v_dim), q.dtype), Output(rules.lse_shape(q), torch.float32)

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        outs, lses = zip(*(formula.forward() for *_, formula in _chunks(**arguments)), strict=True)
        return torch.cat(outs)[:, 0], torch.cat(lses)[..., 0].T

    def without_gradient(self, arguments: Mapping[str, Any]) -> str | None:
        return "sparse_mla on a packed kv" if arguments["kv"].dtype == torch.uint8 else None

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        return dict(zip(("q", "kv"), run_backward(self, backward), strict=True))

    def flops(self, q: Tensor, kv: Tensor, indices: Tensor, v_dim: int, **_: Any) -> int:
        pairs = indices.numel() if indices.is_meta else int(_valid(indices, kv).sum())
        return 2 * q.shape[1] * pairs * (q.shape[2] + v_dim)

    def input_bytes(self, **arguments: Any) -> int:
        """A row counts once however many tokens select it."""
        q, kv, indices = (arguments[name] for name in self.tensor_names)
        rows = len(kv) if indices.is_meta else len(indices[_valid(indices, kv)].unique())
        return total_bytes(q, indices, kv[:rows])


_FORWARD = SparseMLA()


class SparseMLABackward(Spec):
    """The gradients of `sparse_mla`, given its `out` and `lse`. An unselected row gets 0."""

    name = "sparse_mla_backward"
    outputs = ("dq", "dkv")

    def infer(
        self,
        grad: Tensor,
        q: Tensor,
        kv: Tensor,
        indices: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_lse: Tensor | None,
        scale: float,
        v_dim: int = 512,
    ) -> tuple[Output, ...]:
        results = _FORWARD.infer(q, kv, indices, scale, v_dim)
        check_dtype("kv", kv, (q.dtype,))
        rules.check_like(results[0], "as the forward's output", grad=grad, out=out)
        rules.check_like(results[1], "as the forward's lse", lse=lse, grad_lse=grad_lse)
        return Output(q.shape, q.dtype), Output(kv.shape, kv.dtype)

    def reference(
        self, grad: Tensor, grad_lse: Tensor | None, kv: Tensor, **given: Any
    ) -> tuple[Tensor, ...]:
        wide = torch.promote_types(kv.dtype, torch.float32)
        dq, dkv = [], kv.new_zeros(len(kv) + 1, kv.shape[1], dtype=wide)
        for tokens, rows, formula in _chunks(kv=kv, **given):
            pull = None if grad_lse is None else grad_lse.T[tokens, :, None]
            dq_part, dk, dv, _ = formula.backward(grad[tokens, None], pull)
            both = dk.to(wide) + F.pad(dv, (0, dk.shape[-1] - dv.shape[-1]))
            dkv.index_add_(0, rows.flatten(), both.flatten(0, 2))
            dq.append(dq_part[:, 0])
        return torch.cat(dq), dkv[:-1].to(kv.dtype)

    def from_saved(self, **arguments: Any) -> tuple[Tensor, ...]:
        return from_saved_out(_FORWARD, self, arguments)

    def flops(self, **arguments: Any) -> int:
        return int(_FORWARD.backward_cost * _FORWARD.flops(**arguments))


def _valid(indices: Tensor, kv: Tensor) -> Tensor:
    return (indices >= 0) & (indices.long() < len(kv))


def _chunks(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, v_dim: int, **_: Any
) -> Iterator[tuple[slice, Tensor, Formula]]:
    """Some tokens; their rows, with the ignored ones last as `len(kv)`; and a dense call that has
    a sequence for each token."""
    step = max(1, _VALUES_PER_CHUNK // max(1, indices.shape[1] * q.shape[2]))
    for first in range(0, max(len(q), 1), step):
        tokens = slice(first, first + step)
        valid = _valid(indices[tokens], kv)
        rows = indices[tokens].long().where(valid, len(kv)).sort().values
        k = unpaged(kv[:, None, None], rows)
        if k.dtype == torch.uint8:
            k = unpacked(k, q.dtype)
        options = (None, False, scale, None, None)
        yield (
            tokens,
            rows,
            Formula(q[tokens, None], k, k[..., :v_dim], *options, kv_len=valid.sum(1)),
        )
