"""The delta rule on `delta_scan.py`: its backward pass, and the forward one of channels' decays."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import round_up
from tileops_portable.subquadratic.recurrences import (
    PADDING,
    PANEL,
    PLANES,
    Chunked,
    Tiling,
    first_state,
    program,
)

Task = Literal["output", "recall", "pull"]
"""A scan gives the forward pass's outputs, or the backward pass's states or their gradients."""

_CHUNK = 32
_MOST_CHANNELS = 128


class _Prepared(NamedTuple):
    """What the scans take, found for all chunks at once."""

    q: View
    reading_k: View
    writing_k: View
    decays: View
    mixes: View
    weights: View | None = None


class _DeltaScan(Chunked):
    dtypes = (torch.bfloat16,)  # Its states and corrections need float32's range.

    def decline(self) -> str | None:
        if self.channels and self.dim > _MOST_CHANNELS:
            return f"it takes a decay for each of up to {_MOST_CHANNELS} channels, not {self.dim}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        tilings = Tiling(_CHUNK, 64, 2), Tiling(_CHUNK, 64, 1), Tiling(_CHUNK, 32, 1)
        room = self.target.shared_bytes
        return [each._asdict() for each in tilings if self._shared_bytes(each) <= room][:1]

    def _shared_bytes(self, tiling: Tiling) -> int:
        """Those of the backward scan, which needs most."""
        (chunk, block_v, stages), width = tiling, round_up(self.dim, PANEL)
        slot = chunk * (2 * width + block_v + 2 * chunk + 2 * len(PLANES))
        slot += self.channels * (chunk * (width + 2 * chunk) + 4 * width)
        leaving = block_v * (width + PADDING) + chunk * (block_v + PADDING)
        return 2 * (stages * slot + leaving + chunk * chunk) + 1024

    def prepare_chunks(self, step: Steps, inputs: dict[str, View], beta: View) -> _Prepared:
        q, k, log_decay = (inputs[name] for name in ("q", "k", "log_decay"))
        if not self.channels:
            decays = self.add_up_decays(step, log_decay, _CHUNK)
            return _Prepared(q, k, k, decays, self.find_mixes(step, k, beta, decays, _CHUNK))
        tokens, width = (self.batches, self.length), round_up(self.dim, PANEL)
        names = ("queries", "reading_keys", "writing_keys")
        faded = {name: step.scratch(name, log_decay.shape, q.dtype) for name in names}
        weights = step.scratch("weights", (*tokens, 2 * self.heads, _CHUNK), q.dtype)
        overlaps = step.scratch("overlaps", (*tokens, self.heads, _CHUNK), torch.float32)
        shape = (self.batches, self.heads, self.count_chunks(_CHUNK), 2 * width)
        decays = step.scratch("decays", shape, torch.float32)
        static = {"dtype": self.dtype, "decay_dtype": self.dtype_of("log_decay"), "width": width}
        step.launch(
            program("channel_pairs:channel_pairs", **static, chunk=_CHUNK, layout=self.layout),
            **{"q": q, "k": k, "log_decay": log_decay, "edges": self.edges, "scale": self.scale},
            **{**faded, "weights": weights, "overlaps": overlaps, "decays": decays},
        )
        mixes = self.find_mixes(step, overlaps, beta, None, _CHUNK)
        q, reading_k, writing_k = faded.values()
        return _Prepared(q, reading_k, writing_k, decays, mixes, weights)

    def scan(self, config: Config, step: Steps, task: Task, given: _Prepared, **rest: Any) -> None:
        keys = (given.reading_k, given.writing_k)[:: -1 if task == "pull" else 1]
        static = {"dtype": self.dtype, "width": round_up(self.dim, PANEL), "task": task}
        static |= {"tiling": Tiling(**config), "layout": self.layout, "channels": self.channels}
        step.launch(
            program("delta_scan:delta_scan", **static),
            **({} if task == "recall" else {"q": given.q, "weights": given.weights}),
            **{"k": keys[0], "writing_k": keys[1] if self.channels else None, "edges": self.edges},
            **{"decays": given.decays, "mixes": given.mixes, **rest},
            scale=1.0 if self.channels else self.scale,  # Their queries hold it already.
        )


class ChannelScan(_DeltaScan):
    name = "channel_scan"

    def decline(self) -> str | None:
        return super().decline() if self.channels else "it takes a decay for each channel"

    def steps(self, config: Config, step: Steps) -> None:
        inputs, (out, last) = self.read(step), self.outputs.values()
        prepared = self.prepare_chunks(step, inputs, inputs["beta"])
        state = first_state(inputs.get("state"), last)
        self.scan(config, step, "output", prepared, v=inputs["v"], **state, out=out, last=last)


class DeltaRuleBackward(_DeltaScan):
    name = "chunked_delta_backward"
    arguments = ("grad", "grad_state", *Chunked.arguments)

    def steps(self, config: Config, step: Steps) -> None:
        inputs, dtype, chunks = self.read(step), self.first.dtype, self.count_chunks(_CHUNK)
        grad, q, k, v = (inputs[name] for name in ("grad", "q", "k", "v"))
        _, _, dv, dlog_decay, dbeta, dstate = self.outputs.values()
        beta = step.scratch("lifted_beta", inputs["beta"].shape, torch.float32)
        lift = program("delta_scan:lift_betas", dtype=self.dtype_of("beta"))
        step.launch(lift, beta=inputs["beta"], lifted=beta)
        prepared = self.prepare_chunks(step, inputs, beta)

        records = (self.batches * chunks, self.v_dim, self.heads, self.dim)
        states, pulls = (step.scratch(name, records, dtype) for name in ("states", "pulls"))
        written, remainders = (step.scratch(n, v.shape, dtype) for n in ("written", "remainders"))
        forwards = {"v": v, **first_state(inputs.get("state"), dstate), "records": states}
        self.scan(config, step, "recall", prepared, **forwards, out=written, remainders=remainders)
        backwards = {"v": grad, **first_state(inputs["grad_state"], dstate), "records": pulls}
        self.scan(config, step, "pull", prepared, **backwards, out=dv, last=dstate)

        name = "channel_gradients" if self.channels else "delta_gradients"
        decays = {"log_decay": inputs["log_decay"], "chunks": chunks}
        static = {"decay_dtype": self.dtype_of("log_decay"), "beta_dtype": self.dtype_of("beta")}
        with self.key_gradients(step) as (dq, dk):
            step.launch(
                program(
                    f"{name}:{name}", dtype=self.dtype, **static, chunk=_CHUNK, layout=self.layout
                ),
                **{"q": q, "k": k, "grad": grad, "dv": dv, "beta": beta, "edges": self.edges},
                **{"written": written, "remainders": remainders, "states": states, "pulls": pulls},
                **(decays if self.channels else {"decays": prepared.decays}),
                **{"dq": dq, "dk": dk, "dlog_decay": dlog_decay, "dbeta": dbeta},
                scale=self.scale,
            )
