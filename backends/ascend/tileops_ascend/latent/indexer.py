"""`index_scores` and `topk_indices`."""

import torch

from tileops.backend import Config, Steps, programs_in
from tileops_ascend.operands import (
    L1_PITCH,
    AscendKernel,
    dense,
    dtype_name,
    in_float32,
    in_rows,
    indices,
    matrix,
)
from tileops_ascend.rows.sample import SearchKernel

program = programs_in("tileops_ascend.latent.programs")


class IndexScores(AscendKernel):
    name = "cube_index_scores"
    arguments = ("q", "k", "weights", "start", "end", "k_scale", "block_table")

    def decline(self) -> str | None:
        if self.inputs["q"].dtype.itemsize == 1:
            return "q and k are FP8, which the 910B lacks"
        if self.inputs["q"].shape[-1] > L1_PITCH:
            return f"a head is longer than a load into L1 can step, {L1_PITCH}"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        inputs, out, table = self.inputs, self.outputs["scores"], self.inputs.get("block_table")
        q, k = (in_rows(step, inputs[name], longest=L1_PITCH) for name in "qk")
        pool = k if table else k[None]
        step.launch(
            program("index_scores:index_scores", dtype=dtype_name(q.dtype)),
            **(matrix("q", q) | matrix("k", pool) | matrix("out", out)),
            **indices(step, "start", inputs["start"]),
            **indices(step, "end", inputs["end"]),
            **indices(step, "block_table", table),
            **dict(zip(("tokens", "heads", "dim"), q.shape, strict=True)),
            weights=dense(step, inputs["weights"]),
            k_scale=in_float32(step, inputs.get("k_scale")),
            scaled="k_scale" in inputs,
            capacity=out.shape[1],
            q_token=q.stride[0],
            k_page=pool.stride[0],
            pages=pool.shape[0],
            page=pool.shape[1],
            table_step=table.shape[1] if table else 0,
        )


class TopKIndices(SearchKernel):
    name, arguments = "vector_topk_indices", ("scores", "block_table", "k", "page_size")
    dtypes = (torch.float32,)

    def steps(self, config: Config, step: Steps) -> None:
        table, searched = self.inputs.get("block_table"), self.searched(step)
        step.launch(
            program("topk:topk"),
            **searched,
            **indices(step, "block_table", table),
            out=self.outputs["indices"],
            k=self.options["k"],
            page=self.options["page_size"] or searched["width"],
            table_step=table.shape[1] if table else 0,
        )
