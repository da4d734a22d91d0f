"""The places of each row's largest scores."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import check_axes, check_count, check_dtype
from tileops_core.spec import Output, Spec
from tileops_core.specs.latent.index_scores import check_token_table


class TopKIndices(Spec):
    """The columns of each row's `k` largest scores in ascending order, and then -1 for each place
    that is left. A tie goes to the lower column, and -0.0 ties with 0.0. -inf and NaN are never
    picked.

    With a `block_table`, column `s` is then replaced with its slot,
    `block_table[t, s // page_size] * page_size + s % page_size`, which int32 must hold.
    """

    name = "topk_indices"
    outputs = ("indices",)
    checked = ("block_table",)

    def infer(
        self, scores: Tensor, block_table: Tensor | None, k: int, page_size: int | None = None
    ) -> tuple[Output, ...]:
        check_dtype("scores", scores, (torch.float32,))
        check_axes("scores", scores, ("token", "key"))
        check_count("k", k, least=1)
        check_token_table(block_table, scores.shape[0])
        if block_table is not None and page_size is not None:
            check_count("page_size", page_size, least=1)
            if block_table.shape[1] * page_size < scores.shape[1]:
                raise ValueError(
                    f"block_table must cover the {scores.shape[1]} columns of scores, "
                    f"got {block_table.shape[1]} pages of {page_size}"
                )
        elif block_table is not None or page_size is not None:
            given = "page_size" if block_table is None else "block_table"
            raise ValueError(f"block_table and page_size go together, got only {given}")
        return (Output((scores.shape[0], k), torch.int32),)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        """An entry none of whose scores can be picked may be anything."""
        scores, table, page = given["scores"], given["block_table"], given["page_size"]
        live = F.pad(scores > -torch.inf, (0, table.shape[1] * page - scores.shape[1]))
        used = live.unflatten(1, (table.shape[1], page)).any(2)
        yield Bound("block_table", table, 0, (2**31 - 1) // page - 1, used)

    def reference(
        self, scores: Tensor, block_table: Tensor | None, k: int, page_size: int | None
    ) -> tuple[Tensor, ...]:
        columns = scores.shape[1]
        ranked = scores.where(scores > -torch.inf, -torch.inf) + 0.0  # The sum has no -0.0.
        best, picked = (t[:, :k] for t in ranked.sort(descending=True, stable=True))
        picked = picked.where(best > -torch.inf, columns).sort().values
        filled = picked < columns
        if block_table is not None and page_size is not None:
            page = block_table.long().gather(1, picked.where(filled, 0) // page_size)
            picked, filled = page * page_size + picked % page_size, filled & (page >= 0)
        return (F.pad(picked.where(filled, -1), (0, k - picked.shape[1]), value=-1).int(),)

    def flops(self, scores: Tensor, **_: Any) -> int:
        return scores.numel()
