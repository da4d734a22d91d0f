"""`merge_attention` and its backward."""

from collections.abc import Sequence
from typing import ClassVar

from tileops.backend import Config, Steps
from tileops_portable.attention.kernel import program
from tileops_portable.authoring import RowKernel, RowTile, ceil_div, vector_of, with_dimensions


class MergeAttention(RowKernel):
    name = "row_merge_attention"
    arguments: ClassVar[tuple[str, ...]] = ("out_a", "lse_a", "out_b", "lse_b")
    path = "merge_attention:merge_attention"

    def configs(self) -> Sequence[Config]:
        return [RowTile.fitting(self.first, 2, 32)._asdict()]

    def steps(self, config: Config, step: Steps) -> None:
        tile, shape = RowTile.of(config), with_dimensions(self.first.shape, 4)
        batch, queries, heads, width = shape
        tensors = {
            name: bring(view, (batch, heads, queries))
            if "lse" in name
            else bring(view, shape, vector_of(view, width))
            for bring, views in ((step.read, self.inputs), (step.write, self.outputs))
            for name, view in views.items()
        }
        merge = program(self.path, dtype=self.dtype, width=width, tile=tile)
        step.launch(merge, **tensors, blocks=ceil_div(batch * queries * heads, tile.shape[0]))


class MergeAttentionBackward(MergeAttention):
    name = "row_merge_attention_backward"
    arguments = ("grad", "grad_lse", *MergeAttention.arguments)
    path = "merge_attention:merge_attention_backward"
