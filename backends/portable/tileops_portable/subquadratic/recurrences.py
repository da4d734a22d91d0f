"""`linear_attention` and `gated_delta_rule`: one token, and what the chunked kernels share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Program, Steps, View, programs_in
from tileops_portable.attention.variant import ALIGN
from tileops_portable.authoring import TileKernel, ceil_div, dtype_name, round_up

program = programs_in("tileops_portable.subquadratic.programs")

PANEL = 64
"""Tiles hold channels in multiples of this, padded with zeros."""
PLANES = LOG, SINCE_START, UNTIL_END = range(3)
"""A token's decay since its chunk's start in base 2, the same as a factor, and the factor from
the token to its chunk's end."""
PADDING = 8  # Spreads a column of values over the banks of shared memory.
EPSILON = 1e-6
"""What `normalize_qk` adds to a sum of squares."""
_ALIGNMENTS = {"log_decay": 1, "beta": 1, "cu_seqlens": 1, "state": 4, "grad_state": 4}


class Tiling(NamedTuple):
    chunk: int
    block_v: int
    stages: int

    def shared_bytes(self, width: int, delta: bool) -> int:
        row = 2 * width + self.block_v + PADDING + delta * 2 * self.chunk + 2 * len(PLANES)
        return 2 * self.chunk * (self.stages * row + (1 + delta) * self.chunk) + 2048


class Layout(NamedTuple):
    grouped: bool = False
    """Whether queries and keys may have fewer heads than values."""
    edges: str | None = None
    """The dtype of `cu_seqlens`, if sequences are packed."""


def needs_units(dtype: str | None) -> bool:
    """`programs/units.py` says what those are."""
    return str(dtype) == "float16"


class _Recurrence(TileKernel):
    arguments: ClassVar[tuple[str, ...]] = (
        *("q", "k", "v", "log_decay", "beta", "state", "cu_seqlens", "scale", "normalize_qk"),
    )
    asserts_bounds = True

    def prepare(self) -> None:
        self.batches, self.length, self.heads, self.v_dim = self.inputs["v"].shape
        key_heads, self.dim = self.inputs["q"].shape[2:]
        self.delta, self.normalize = "beta" in self.inputs, bool(self.options.get("normalize_qk"))
        self.channels = "log_decay" in self.inputs and len(self.inputs["log_decay"].shape) == 4
        self.grouped, edges = key_heads != self.heads, self.dtype_of("cu_seqlens")
        self.sequences = self.inputs["cu_seqlens"].shape[0] - 1 if edges else self.batches
        # The backward pass gives each value head its own keys. Packing has one set of programs.
        self.layout = Layout(bool(edges) or (self.grouped and "grad" not in self.inputs), edges)
        scale = self.options["scale"]
        self.scale = float(self.dim**-0.5 if scale is None else scale)

    def read_as_given(self, step: Steps) -> dict[str, View]:
        alignments = _ALIGNMENTS | ({"log_decay": ALIGN} if self.channels else {})
        return {n: step.read(x, align=alignments.get(n, ALIGN)) for n, x in self.inputs.items()}


class RecurrentStep(_Recurrence):
    name = "recurrent_step"

    def decline(self) -> str | None:
        if self.length > 1 or self.layout.edges:
            return "it takes one token of each sequence in a batch"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        recur = program(
            "step:recurrent_step",
            dtype=self.dtype,
            decay_dtype=self.dtype_of("log_decay"),
            beta_dtype=self.dtype_of("beta"),
            width=round_up(self.dim, PANEL),
            **{"layout": self.layout, "channels": self.channels, "normalize": self.normalize},
        )
        inputs, (out, last) = self.read_as_given(step), self.outputs.values()
        state = first_state(inputs.pop("state", None), last)
        step.launch(recur, **inputs, **state, out=out, last=last, scale=self.scale)


def first_state(first: View | None, last: View) -> dict[str, Any]:
    """A program takes a tensor of the right type even where a flag says not to read it."""
    return {"first": first or last, "resumes": int(first is not None)}


class Chunked(_Recurrence):
    def count_chunks(self, chunk: int) -> int:
        """In each row of the batch, as `programs/chunks.py` numbers them."""
        return (
            self.length // chunk + self.sequences
            if self.layout.edges
            else ceil_div(self.length, chunk)
        )

    def read(self, step: Steps, spreads: bool = True) -> dict[str, View]:
        """With `q` and `k` normalised. A backward pass `spreads` them over `v`'s heads."""
        inputs = self.read_as_given(step)
        self.edges, self.given = inputs.get("cu_seqlens"), {name: inputs[name] for name in "qk"}
        spreads = spreads and self.grouped and "grad" in inputs
        for name, x in self.given.items() if spreads or self.normalize else ():
            shape = (*x.shape[:2], self.heads, self.dim) if spreads else x.shape
            inputs[name] = step.scratch(f"{name}_ready", shape, x.dtype)
            step.launch(self._on_heads("spread_heads"), x=x, out=inputs[name])
        return inputs

    @contextmanager
    def key_gradients(self, step: Steps) -> Iterator[Sequence[View]]:
        """Where each value head's gradients of `read`'s `q` and `k` go. The call's follow."""
        wanted = {name: self.outputs[f"d{name}"] for name in "qk"}
        if not (self.grouped or self.normalize):
            yield [*wanted.values()]
            return
        shape = (self.batches, self.length, self.heads, self.dim)
        found = {name: step.scratch(f"d{name}_ready", shape, self.first.dtype) for name in wanted}
        yield [*found.values()]
        for name, out in wanted.items():
            x = self.given[name] if self.normalize else None
            step.launch(self._on_heads("fold_heads"), grad=found[name], x=x, out=out)

    def _on_heads(self, name: str) -> Program:
        lanes = 16 if self.dim <= 16 * ALIGN else 32
        return program(f"heads:{name}", dtype=self.dtype, lanes=lanes, normalize=self.normalize)

    def add_up_decays(self, step: Steps, log_decay: View | None, chunk: int) -> View:
        shape = (self.batches, self.heads, self.count_chunks(chunk), len(PLANES) * chunk)
        decays, edges = step.scratch("decays", shape, torch.float32), self.layout.edges
        op = edges and ("gated_delta_rule" if self.delta else "linear_attention")
        static = {"dtype": self.dtype_of("log_decay"), "layout": Layout(edges=edges), "op": op}
        add_up = program("decays:chunk_decays", **static, chunk=chunk)
        step.launch(
            add_up, log_decay=log_decay, edges=self.edges, decays=decays, length=self.length
        )
        return decays

    def find_mixes(self, step: Steps, k: View, beta: View, decays: View | None, chunk: int) -> View:
        shape = (self.batches, self.length, 2 * self.heads, chunk)
        mixes = step.scratch("mixes", shape, self.first.dtype)
        static = {"dtype": self.dtype, "beta_dtype": dtype_name(beta.dtype), "chunk": chunk}
        static |= {"layout": self.layout, "channels": self.channels}
        correct = program("corrections:chunk_corrections", **static)
        tensors = {"k": k, "beta": beta, "decays": decays, "edges": self.edges, "mixes": mixes}
        step.launch(correct, **tensors, count=self.count_chunks(chunk))
        return mixes
