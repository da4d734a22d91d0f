"""Read `mla_decode` and `sparse_mla` as the one problem that the programs solve."""

from typing import Any

import torch
from torch import Tensor

from tileops.backend import Call, Launcher
from tileops_portable.attention.problem import MAX_LENGTH, positive_scale
from tileops_portable.attention.variant import ALIGN
from tileops_portable.attention.workers import too_many_keys, with_share_scratch
from tileops_portable.language import LOG2_E, VECTOR_BYTES
from tileops_portable.latent.pack import sections
from tileops_portable.latent.variant import MAX_WIDTH, LatentVariant
from tileops_portable.operands import Adapter, adapted, reader
from tileops_portable.target import TileKernel, dtype_name, optional_dtype

DENSE_ARGUMENTS = ("q", "cache", "kv_len", "block_table", "scale", "v_dim", "causal")
SPARSE_ARGUMENTS = ("q", "kv", "indices", "scale", "v_dim")
_MAX_V_DIM = 512


class LatentProblem:
    def __init__(self, call: Call) -> None:
        self._call, q, sparse = call, call.tensors["q"], "indices" in call.tensors
        self._cache = call.tensors["kv" if sparse else "cache"]
        self._table = call.tensors.get("indices" if sparse else "block_table")
        self.sequences, self.heads, dim = q.shape[0], *q.shape[-2:]
        self.queries, self._page = (1, 1) if sparse else (q.shape[1], self._cache.shape[1])
        self.rows = self.queries * self.heads
        self.keys = self._page * (self._table.shape[1] if self._table else 1)
        self.variant = LatentVariant(
            dtype_name(q.dtype),
            dim,
            call.options["v_dim"],
            optional_dtype(call, "kv_len"),
            dtype_name(self._table.dtype) if self._table else None,
            packed=self._cache.dtype == torch.uint8,
        )

    def launcher(self, program: Launcher, workers: int) -> Launcher:
        """Wrap `program(*signature, scale_log2, behind, ahead)`."""
        call, variant = self._call, self.variant
        rows = (self.sequences, self.queries, self.heads)
        program = with_share_scratch(program, 8, workers, (*rows, variant.widths[1]), call.device)
        read_q = reader(call.tensors["q"], (*rows, variant.dim), ALIGN)
        scale, read_q = positive_scale(float(call.options["scale"]), read_q)
        pages = (self._cache.shape[0], self._page, self._cache.shape[-1])
        read_cache = reader(self._cache, pages, VECTOR_BYTES // self._cache.dtype.itemsize)
        write_out = reader(call.outputs["out"], (*rows, variant.v_dim), ALIGN)
        adapters: list[Adapter] = [read_q, read_cache, reader(self._table), write_out]
        if variant.sparse:
            adapters.append(lambda lse: lse.as_strided((rows[0], rows[2], 1), (1, rows[0], 1)))
        else:
            adapters.insert(2, reader(call.tensors["kv_len"]))
        no_lengths = (None,) * variant.sparse

        def launch(q: Tensor, cache: Tensor, *rest: Any) -> None:
            caches = sections(cache) if variant.packed else (cache, None, None)
            program(q, *caches, *no_lengths, *rest)

        unlimited = self.queries + self.keys
        ahead = 0 if call.options.get("causal") else unlimited
        return adapted(launch, adapters, scale * LOG2_E, unlimited, ahead)


class LatentKernel(TileKernel):
    asserts_bounds = True

    def decline(self, call: Call) -> str | None:
        problem = LatentProblem(call)
        if problem.variant.dim > MAX_WIDTH or problem.variant.v_dim > _MAX_V_DIM:
            return f"it takes keys up to {MAX_WIDTH} wide, and values up to {_MAX_V_DIM}"
        if max(problem.keys, problem.rows) > MAX_LENGTH:
            return f"it takes up to {MAX_LENGTH} keys, and as many heads of all queries"
        return super().decline(call) or too_many_keys(problem.sequences, problem.keys)
