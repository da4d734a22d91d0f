"""Read any of the four attention ops as the one problem that the programs solve."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileops.backend import Call, Launcher
from tileops_portable.attention.variant import ALIGN, AttentionVariant
from tileops_portable.language import LOG2_E
from tileops_portable.operands import Adapter, adapted, omit, reader
from tileops_portable.target import TileKernel, ceil_div, dtype_name, optional_dtype

OPTIONS = ("causal", "scale", "window", "softcap", "deterministic")
PADDED = ("q_len", "kv_start", "kv_len")
PACKED = ("cu_seqlens_q", "cu_seqlens_k", "kv_len")
HINTS = ("max_seqlen_q", "max_seqlen_k")
PIECE = 16
# Positions are int32, and a position plus a window must fit.
MAX_LENGTH = 2**28
_HEAD_TENSORS = ("grad", "q", "k", "v", "out", "dq", "dk", "dv")


class AttentionProblem:
    def __init__(self, call: Call) -> None:
        self._call = call
        varlen = "cu_seqlens_q" in call.tensors
        side = ("sinks", *(PACKED if varlen else PADDED), "block_table")
        # Starting a block early is harmless only where all the keys before it are the sequence's.
        paged = "block_table" in call.tensors and "kv_start" not in call.tensors
        piece = PIECE if paged and call.tensors["k"].shape[1] % PIECE == 0 else 1
        dtype, softcap = dtype_name(call.tensors["q"].dtype), call.options["softcap"] is not None
        side_dtypes = [optional_dtype(call, name) for name in side]
        self.variant = AttentionVariant._make((dtype, varlen, softcap, *side_dtypes, piece))
        self.batches, self.queries, self.heads, self.dim = self._shape("q")
        _, self.page, self.kv_heads, self.v_dim = self._shape("v")
        table = call.tensors.get("block_table")
        self.keys = self.page * (table.shape[1] if table else 1)
        self.sequences = call.tensors["cu_seqlens_q"].shape[0] - 1 if varlen else self.batches
        scale = call.options["scale"]
        self.scale = self.dim**-0.5 if scale is None else float(scale)
        unlimited = self.queries + self.keys
        self.behind, ahead = (
            unlimited if side < 0 else min(side, unlimited)
            for side in call.options["window"] or (-1, -1)
        )
        self.ahead = 0 if call.options["causal"] else ahead

    def _shape(self, name: str) -> tuple[int, ...]:
        """Packed tensors gain a batch dimension of 1; a pool of pages has one already."""
        shape = (self._call.tensors.get(name) or self._call.outputs[name]).shape
        rank = 4 if name in _HEAD_TENSORS else 3 if name.endswith("lse") else len(shape)
        return (1,) * (rank - len(shape)) + shape

    def slots(self, tile: int) -> int:
        """As `Sequences.slots`, for the queries."""
        return self._slots(self.queries, tile)

    def key_slots(self, tile: int) -> int:
        return self._slots(self.keys, tile)

    def _slots(self, rows: int, tile: int) -> int:
        if self.variant.varlen:
            return rows // tile + self.sequences + 2
        return self.batches * ceil_div(rows, tile)

    def forward_launcher(self, kernel: TileKernel, program: Launcher, *constants: int) -> Launcher:
        """Wrap `program(*tensors, scale_log2, cap_scale, behind, ahead, *constants)`."""
        adapters = self._adapters(kernel.arguments)
        scale, adapters[0] = positive_scale(self.scale, adapters[0])
        return adapted(program, adapters, *self._score_options(scale), *constants)

    def backward_launcher(self, kernel: TileKernel, program: Launcher, *constants: int) -> Launcher:
        """Wrap `program(*tensors, scale_log2, cap_scale, behind, ahead, scale, *constants)`."""
        adapters = self._adapters(kernel.arguments)
        if self.variant.sinks is None:
            adapters[-1] = omit
        return adapted(program, adapters, *self._score_options(self.scale), self.scale, *constants)

    def _adapters(self, arguments: Sequence[str]) -> list[Adapter]:
        metas = {**self._call.tensors, **self._call.outputs}
        names = [name for name in arguments if name not in self._call.options]
        return [
            reader(metas[name], self._shape(name), ALIGN if name in _HEAD_TENSORS else 1)
            if name in metas
            else None
            for name in (*names, *self._call.outputs)
        ]

    def _score_options(self, scale: float) -> tuple[Any, ...]:
        softcap = self._call.options["softcap"]
        scales = (scale * LOG2_E, 0.0) if softcap is None else (softcap * LOG2_E, scale / softcap)
        return *scales, self.behind, self.ahead


def positive_scale(scale: float, read_q: Adapter) -> tuple[float, Adapter]:
    """The online softmax folds the scale into its exponent, so its sign must move to `q`."""
    if scale > 0:
        return scale, read_q

    def signed(q: Tensor) -> Tensor:
        q = read_q(q) if read_q else q
        return q.new_empty(q.shape).copy_(q.detach()).mul_(-1.0 if scale else 0.0)

    return -scale or 1.0, signed


class AttentionKernel(TileKernel):
    """A forward kernel for padded batches. `packed` makes it one for `attention_varlen`."""

    arguments: tuple[str, ...] = ("q", "k", "v", "sinks", *PADDED, "block_table", *OPTIONS)
    asserts_bounds = True

    def decline(self, call: Call) -> str | None:
        problem = AttentionProblem(call)
        if (longest := max(problem.queries, problem.keys)) > MAX_LENGTH:
            return f"it takes up to {MAX_LENGTH} rows, not {longest}"
        return super().decline(call)


class AttentionBackwardKernel(AttentionKernel):
    arguments = ("grad", "q", "k", "v", "out", "lse", "grad_lse", "sinks", *PADDED, *OPTIONS)
    asserts_bounds = False


def packed(kernel: type[AttentionKernel]) -> type[AttentionKernel]:
    """The same kernel, taking the arguments of the op for packed sequences."""
    renamed = dict(zip(PADDED, PACKED, strict=True))
    arguments = (*(renamed.get(name, name) for name in kernel.arguments), *HINTS)
    return type(f"Packed{kernel.__name__}", (kernel,), {"arguments": arguments})
