"""`linear_attention` and `gated_delta_rule`: one token at a time, or a chunk at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.attention.variant import ALIGN
from tileops_portable.authoring import TileKernel, ceil_div, dtype_name, round_up

program = programs_in("tileops_portable.subquadratic.programs")

PANEL = 64
"""Tiles hold channels in multiples of this, padded with zeros."""
PLANES = LOG, SINCE_START, UNTIL_END = range(3)
"""A token's decay since its chunk's start in base 2, the same as a factor, and the factor from
the token to its chunk's end."""
PADDING = 8  # Spreads a column of values over the banks of shared memory.
_ALIGNMENTS = {"log_decay": 1, "beta": 1, "state": 4, "grad_state": 4}
_SMALL_SHARED = 64 << 10
_LEAST_SPAN = 6  # Chunks in a segment; fewer would not pay for two more launches.


class Tiling(NamedTuple):
    chunk: int
    block_v: int
    stages: int

    def shared_bytes(self, width: int, delta: bool) -> int:
        row = 2 * width + self.block_v + PADDING + delta * 2 * self.chunk + 2 * len(PLANES)
        return 2 * self.chunk * (self.stages * row + (1 + delta) * self.chunk) + 2048


_SMALL_TILINGS = (Tiling(32, 64, 2), Tiling(32, 64, 1))


def needs_units(dtype: str | None) -> bool:
    """`programs/units.py` says what those are."""
    return str(dtype) == "float16"


class _Recurrence(TileKernel):
    arguments: ClassVar[tuple[str, ...]] = ("q", "k", "v", "log_decay", "beta", "state", "scale")

    def prepare(self) -> None:
        self.batches, self.length, self.heads, self.dim = self.inputs["q"].shape
        self.v_dim, self.delta = self.inputs["v"].shape[3], "beta" in self.inputs
        scale = self.options["scale"]
        self.scale = float(self.dim**-0.5 if scale is None else scale)

    def read(self, step: Steps) -> dict[str, View]:
        return {n: step.read(x, align=_ALIGNMENTS.get(n, ALIGN)) for n, x in self.inputs.items()}


class RecurrentStep(_Recurrence):
    name = "recurrent_step"

    def decline(self) -> str | None:
        return "it takes one token" if self.length > 1 else super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        recur = program(
            "step:recurrent_step",
            dtype=self.dtype,
            decay_dtype=self.dtype_of("log_decay"),
            beta_dtype=self.dtype_of("beta"),
            width=round_up(self.dim, PANEL),
        )
        inputs, (out, last) = self.read(step), self.outputs.values()
        state = _first_state(inputs.pop("state", None), last)
        step.launch(recur, **inputs, **state, out=out, last=last, scale=self.scale)


def _first_state(first: View | None, last: View) -> dict[str, Any]:
    """A program takes a tensor of the right type even where a flag says not to read it."""
    return {"first": first or last, "resumes": int(first is not None)}


class _Chunked(_Recurrence):
    def configs(self) -> Sequence[Config]:
        target, dim, v_dim = self.target, self.dim, self.v_dim
        # The backward pass also scans with keys and values in each other's roles.
        if "grad" in self.inputs:
            dim, v_dim = max(dim, v_dim), min(dim, v_dim)
        width = round_up(dim, PANEL)
        roomy = target.shared_bytes > _SMALL_SHARED and width <= 128
        # The delta rule's substitution grows with the cube of the chunk.
        chunk = 64 if roomy and not self.delta else 32
        # Finding its units leaves the tensor cores idle, unless a second block fills them.
        in_pairs = self.delta and needs_units(self.dtype)
        wide = [Tiling(chunk, 128, 2)] * (roomy and v_dim > 64 and not in_pairs)
        configs = []
        for tiling in dict.fromkeys((*wide, Tiling(chunk, 64, 2), *_SMALL_TILINGS)):
            blocks = self.batches * self.heads * ceil_div(v_dim, tiling.block_v)
            most = 1 if self.delta else self.length // (_LEAST_SPAN * tiling.chunk)
            segments = max(1, min(target.processors // blocks, most))
            # Narrow blocks each compute the same scores, which pays only if processors are idle.
            idle = tiling.block_v > 64 and 2 * blocks * segments <= target.processors
            if tiling.shared_bytes(width, self.delta) <= target.shared_bytes and not idle:
                configs.append({**tiling._asdict(), "segments": segments})
        return configs[:2]

    def add_up_decays(self, step: Steps, log_decay: View | None, chunk: int) -> View:
        shape = (self.batches, self.heads, ceil_div(self.length, chunk), len(PLANES) * chunk)
        decays = step.scratch("decays", shape, torch.float32)
        add_up = program("decays:chunk_decays", dtype=self.dtype_of("log_decay"), chunk=chunk)
        step.launch(add_up, log_decay=log_decay, decays=decays)
        return decays

    def scan(
        self,
        config: Config,
        step: Steps,
        qkv: Sequence[View],
        decays: View,
        first: View | None,
        results: Sequence[View],
        *,
        backwards: bool = False,
        mixes: View | None = None,
        history: tuple[View, View | None] | None = None,
    ) -> None:
        """Fill `results`, an output and a last state. `history` takes the state that each chunk
        starts from, and its units. The scale applies to reading, or `backwards` to writing."""
        (q, k, v), (out, last) = qkv, results
        tiling = Tiling(*(config[name] for name in Tiling._fields))
        static = {"dtype": self.dtype, "width": round_up(k.shape[3], PANEL), "tiling": tiling}
        chunks = ceil_div(self.length, tiling.chunk)
        span = ceil_div(chunks, config["segments"])
        read_scale, write_scale = (1.0, self.scale) if backwards else (self.scale, 1.0)
        walk = {"k": k, "v": v, "decays": decays, "write_scale": write_scale, "span": span}
        walk["backwards"] = int(backwards)
        if span < chunks:
            sequences = self.batches * ceil_div(chunks, span)
            starts = step.scratch("starts", (sequences, *last.shape[1:]), torch.float32)
            totals = step.scratch("totals", (sequences, self.heads), torch.float32)
            carry = program("segments:segment_states", **static)
            step.launch(carry, **walk, **_first_state(first, last), starts=starts, totals=totals)
            first = starts
        # As for the first state, tensors of the right types stand where nothing is recorded.
        unwritten = (None, None) if self.delta else (out, last if needs_units(self.dtype) else None)
        states, units = history or unwritten
        static |= {"delta": self.delta, "warpgroups": self.target.has_warpgroups()}
        step.launch(
            program("scan:chunked_scan", **static),
            **walk,
            **_first_state(first, last),
            **{"q": q, "mixes": mixes, "out": out, "last": last, "read_scale": read_scale},
            **{"history": states, "history_units": units, "records": int(history is not None)},
        )


class ChunkedScan(_Chunked):
    name = "chunked_scan"

    def steps(self, config: Config, step: Steps) -> None:
        inputs, chunk, mixes = self.read(step), config["chunk"], None
        decays = self.add_up_decays(step, inputs.get("log_decay"), chunk)
        if self.delta:
            mixes = self.find_mixes(step, inputs["k"], inputs["beta"], decays, chunk)
        qkv, results = [inputs[name] for name in "qkv"], [*self.outputs.values()]
        self.scan(config, step, qkv, decays, inputs.get("state"), results, mixes=mixes)

    def find_mixes(self, step: Steps, k: View, beta: View, decays: View, chunk: int) -> View:
        mixes = step.scratch("mixes", (self.batches, self.length, 2 * self.heads, chunk), k.dtype)
        dtypes = {"dtype": self.dtype, "beta_dtype": dtype_name(beta.dtype)}
        correct = program("corrections:chunk_corrections", **dtypes, chunk=chunk)
        step.launch(correct, k=k, beta=beta, decays=decays, mixes=mixes)
        return mixes


class ChunkedScanBackward(_Chunked):
    """`dq` is a scan of `vᵀk` read by `grad`. `dk` and `dv` are scans of `qᵀgrad` backwards in
    time, read from one side by `v` and from the other by `k`."""

    name = "chunked_scan_backward"
    arguments = ("grad", "grad_state", *_Chunked.arguments, "decay_gradient")

    def steps(self, config: Config, step: Steps) -> None:
        inputs, chunk, scan = self.read(step), config["chunk"], partial(self.scan, config, step)
        grad, q, k, v = (inputs[name] for name in ("grad", "q", "k", "v"))
        dq, dk, dv, dlog_decay, dstate = self.outputs.values()
        decays = self.add_up_decays(step, inputs.get("log_decay"), chunk)
        states, pulls = (self._history(step, name, chunk) for name in ("states", "pulls"))
        shape = (self.batches, self.heads, self.v_dim, self.dim)
        last = step.scratch("last_state", shape, torch.float32)

        def transposed(state: str) -> View | None:
            return step.copy_of(inputs[state].mT) if state in inputs else None

        scan((grad, v, k), decays, transposed("state"), (dq, last), history=states)
        scan(
            (v, grad, q),
            decays,
            transposed("grad_state"),
            (dk, last),
            backwards=True,
            history=pulls,
        )
        scan((k, q, grad), decays, inputs.get("grad_state"), (dv, dstate), backwards=True)
        if states and pulls:
            dtypes = {"dtype": self.dtype, "decay_dtype": self.dtype_of("log_decay")}
            step.launch(
                program("decay_gradient:decay_gradient", **dtypes, chunk=chunk),
                **{"q": q, "k": k, "v": v, "grad": grad, "decays": decays},
                **{"states": states[0], "all_state_units": states[1]},
                **{"pulls": pulls[0], "all_pull_units": pulls[1]},
                result=dlog_decay,
                scale=self.scale,
            )

    def _history(self, step: Steps, name: str, chunk: int) -> tuple[View, View | None] | None:
        if not self.options["decay_gradient"]:
            return None
        rows, units = (self.batches * ceil_div(self.length, chunk), self.dim, self.heads), None
        if needs_units(self.dtype):
            units = step.scratch(f"{name}_units", (*rows, 1), torch.float32)
        return step.scratch(name, (*rows, self.v_dim), self.first.dtype), units
