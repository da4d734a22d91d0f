"""`block_sparse_attention`."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_portable.attention.problem import MAX_LENGTH, positive_scale
from tileops_portable.attention.variant import ALIGN
from tileops_portable.authoring import LOG2_E, MAX_EXTENT, TileKernel, ceil_div
from tileops_portable.subquadratic.recurrences import program

TILE_HEADS = 16


class BlockSparseAttention(TileKernel):
    name = "block_sparse_attention"
    arguments = ("q", "k", "v", "block_indices", "block_size", "scale")

    def decline(self) -> str | None:
        batches, queries, heads, _ = self.first.shape
        _, keys, kv_heads, _ = self.inputs["k"].shape
        if max(queries, keys) > MAX_LENGTH // 2:
            return f"it takes up to {MAX_LENGTH // 2} rows, not {max(queries, keys)}"
        if batches * queries * kv_heads * ceil_div(heads // kv_heads, TILE_HEADS) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} pairs of a token and a key head"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        return [{"block_n": 32}]

    def steps(self, config: Config, step: Steps) -> None:
        q, k, v = (step.read(self.inputs[name], align=ALIGN) for name in "qkv")
        dim, scale = self.first.shape[3], self.options["scale"]
        q, scale = positive_scale(step, q, dim**-0.5 if scale is None else float(scale))
        static = {"dtype": self.dtype, "index_dtype": self.dtype_of("block_indices"), **config}
        static |= {"dim": q.shape[3], "v_dim": v.shape[3]}
        step.launch(
            program("block_sparse:block_sparse_attention", **static),
            **{"q": q, "k": k, "v": v, "out": step.write(self.outputs["out"], align=ALIGN)},
            indices=step.read(self.inputs["block_indices"]),
            block_size=min(self.options["block_size"], k.shape[1]),
            scale_log2=scale * LOG2_E,
        )
