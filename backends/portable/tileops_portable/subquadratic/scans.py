"""The chunked scan, and the backward pass of `linear_attention`, which is three of them."""

from collections.abc import Sequence
from functools import partial

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import ceil_div, round_up
from tileops_portable.subquadratic.recurrences import (
    PANEL,
    Chunked,
    Tiling,
    first_state,
    needs_units,
    program,
)

_SMALL_SHARED = 64 << 10
_SMALL_TILINGS = (Tiling(32, 64, 2), Tiling(32, 64, 1))
_LEAST_SPAN = 6  # Chunks in a segment; fewer would not pay for two more launches.


class _Scan(Chunked):
    def decline(self) -> str | None:
        return "it takes one decay for each head" if self.channels else super().decline()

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
            blocks = self.sequences * self.heads * ceil_div(v_dim, tiling.block_v)
            most = (
                1
                if self.delta or self.layout.edges
                else self.length // (_LEAST_SPAN * tiling.chunk)
            )
            segments = max(1, min(target.processors // blocks, most))
            # Narrow blocks each compute the same scores, which pays only if processors are idle.
            idle = tiling.block_v > 64 and 2 * blocks * segments <= target.processors
            if tiling.shared_bytes(width, self.delta) <= target.shared_bytes and not idle:
                configs.append({**tiling._asdict(), "segments": segments})
        return configs[:2]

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
        static["layout"] = self.layout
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
            step.launch(carry, **walk, **first_state(first, last), starts=starts, totals=totals)
            first = starts
        # As for the first state, tensors of the right types stand where nothing is recorded.
        unwritten = (None, None) if self.delta else (out, last if needs_units(self.dtype) else None)
        states, units = history or unwritten
        static |= {"delta": self.delta, "warpgroups": self.target.has_warpgroups()}
        step.launch(
            program("scan:chunked_scan", **static),
            **walk,
            **first_state(first, last),
            **{"q": q, "mixes": mixes, "out": out, "last": last, "read_scale": read_scale},
            edges=self.edges,
            **{"history": states, "history_units": units, "records": int(history is not None)},
        )


class ChunkedScan(_Scan):
    name = "chunked_scan"

    def steps(self, config: Config, step: Steps) -> None:
        inputs, chunk, mixes = self.read(step), config["chunk"], None
        decays = self.add_up_decays(step, inputs.get("log_decay"), chunk)
        if self.delta:
            mixes = self.find_mixes(step, inputs["k"], inputs["beta"], decays, chunk)
        qkv, results = [inputs[name] for name in "qkv"], [*self.outputs.values()]
        self.scan(config, step, qkv, decays, inputs.get("state"), results, mixes=mixes)


class ChunkedScanBackward(_Scan):
    """`dq` is a scan of `vᵀk` read by `grad`. `dk` and `dv` are scans of `qᵀgrad` backwards in
    time, read from one side by `v` and from the other by `k`."""

    name = "chunked_scan_backward"
    arguments = ("grad", "grad_state", *_Scan.arguments, "decay_gradient")

    def steps(self, config: Config, step: Steps) -> None:
        inputs = self.read(step)
        with self.key_gradients(step) as (dq, dk):
            self._scan_three_ways(config, step, inputs, dq, dk)

    def _scan_three_ways(
        self, config: Config, step: Steps, inputs: dict[str, View], dq: View, dk: View
    ) -> None:
        chunk, scan = config["chunk"], partial(self.scan, config, step)
        grad, q, k, v = (inputs[name] for name in ("grad", "q", "k", "v"))
        _, _, dv, dlog_decay, dstate = self.outputs.values()
        decays = self.add_up_decays(step, inputs.get("log_decay"), chunk)
        states, pulls = (self._history(step, name, chunk) for name in ("states", "pulls"))
        shape = (self.sequences, self.heads, self.v_dim, self.dim)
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
                program("decay_gradient:decay_gradient", **dtypes, chunk=chunk, layout=self.layout),
                edges=self.edges,
                **{"q": q, "k": k, "v": v, "grad": grad, "decays": decays},
                **{"states": states[0], "all_state_units": states[1]},
                **{"pulls": pulls[0], "all_pull_units": pulls[1]},
                result=dlog_decay,
                scale=self.scale,
            )

    def _history(self, step: Steps, name: str, chunk: int) -> tuple[View, View | None] | None:
        if not self.options["decay_gradient"]:
            return None
        rows, units = (self.batches * self.count_chunks(chunk), self.dim, self.heads), None
        if needs_units(self.dtype):
            units = step.scratch(f"{name}_units", (*rows, 1), torch.float32)
        return step.scratch(name, (*rows, self.v_dim), self.first.dtype), units
