"""Multi-head latent attention for a few new tokens, with the projections absorbed into `q`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import check_axes, check_flag, check_same_dtype, check_shape
from tileops_core.spec import Output, Spec, total_bytes
from tileops_core.specs.attention import rules
from tileops_core.specs.attention.base import capacity, clamped
from tileops_core.specs.attention.formula import Formula, unpaged
from tileops_core.specs.latent.rules import check_queries


class MLADecode(Spec):
    """`attention` with one key head, whose value is the first `v_dim` channels of its key.

    Sequence `b` owns the rows `j < kv_len[b]`, and its query `i` stands at `kv_len[b] - Sq + i`.
    A query with no key gives 0 and an `lse` of -inf.
    """

    name = "mla_decode"
    kv_cache = ("cache",)
    outputs = ("out", "lse")
    autocast = ("q", "cache")
    checked = ("kv_len", "block_table")

    def infer(
        self,
        q: Tensor,
        cache: Tensor,
        kv_len: Tensor,
        block_table: Tensor | None,
        scale: float,
        v_dim: int = 512,
        causal: bool = True,
    ) -> tuple[Output, ...]:
        check_queries(q, rules.DENSE, scale, v_dim)
        check_same_dtype("cache", cache, "q", q)
        batch, width = q.shape[0], q.shape[3]
        if block_table is None:
            check_axes("cache", cache, ("batch", "sequence", "channel"))
            check_shape("cache", cache, (batch, cache.shape[1], width), "q's batch and width")
        else:
            check_axes("cache", cache, ("page", "row", "channel"))
            check_shape("cache", cache, (*cache.shape[:2], width), "q's width")
        rules.check_lengths(batch, kv_len=kv_len)
        rules.check_block_table(block_table, kv_len, batch)
        check_flag("causal", causal)
        return Output((*q.shape[:3], v_dim), q.dtype), Output(rules.lse_shape(q), torch.float32)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        cache, kv_len, table = (given[name] for name in ("cache", *self.checked))
        yield Bound("kv_len", kv_len, 0, cache.shape[1] * (1 if table is None else table.shape[1]))
        if table is not None:
            yield rules.reached_pages(cache, table, 0, kv_len)

    def reference(
        self,
        q: Tensor,
        cache: Tensor,
        kv_len: Tensor,
        block_table: Tensor | None,
        scale: float,
        v_dim: int,
        causal: bool,
    ) -> tuple[Tensor, ...]:
        k = cache[:, :, None] if block_table is None else unpaged(cache[:, :, None], block_table)
        v = k[..., :v_dim]
        return Formula(q, k, v, None, causal, scale, None, None, kv_len=kv_len).forward()

    def flops(self, q: Tensor, v_dim: int, **given: Any) -> int:
        """Every query counts every owned row, as the few that `causal` hides save no work."""
        return 2 * q.shape[1] * q.shape[2] * sum(_lengths(**given)) * (q.shape[3] + v_dim)

    def input_bytes(self, **arguments: Any) -> int:
        """Leaves out the rows that no sequence owns."""
        q, cache, *lengths = (arguments[name] for name in self.tensor_names)
        owned = sum(_lengths(**arguments)) * cache.shape[2] * cache.element_size()
        return total_bytes(q, *lengths) + int(owned)


def _lengths(cache: Tensor, kv_len: Tensor, block_table: Tensor | None, **_: Any) -> Sequence[int]:
    room = capacity(cache[:, :, None], block_table)
    return clamped(kv_len, [room] * len(kv_len), room)
