"""The backward pass of `gated_delta_rule`."""

from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps
from tileops_portable.authoring import ceil_div, round_up
from tileops_portable.subquadratic.recurrences import (
    PADDING,
    PANEL,
    PLANES,
    ChunkedScan,
    Tiling,
    program,
)

_CHUNK = 32


def _shared_bytes(tiling: Tiling, width: int) -> int:
    """Those of the backward scan, which needs more."""
    chunk, block_v, stages = tiling
    slot = chunk * (2 * width + block_v + 2 * chunk + 2 * len(PLANES))
    leaving = block_v * (width + PADDING) + chunk * (block_v + PADDING)
    return 2 * (stages * slot + leaving + chunk * chunk) + 1024


class DeltaRuleBackward(ChunkedScan):
    name = "chunked_delta_backward"
    arguments = ("grad", "grad_state", *ChunkedScan.arguments)
    dtypes = (torch.bfloat16,)  # Its recorded states and corrections need float32's range.

    def configs(self) -> Sequence[Config]:
        width, room = round_up(self.dim, PANEL), self.target.shared_bytes
        tilings = Tiling(_CHUNK, 64, 2), Tiling(_CHUNK, 64, 1), Tiling(_CHUNK, 32, 1)
        return [each._asdict() for each in tilings if _shared_bytes(each, width) <= room][:1]

    def steps(self, config: Config, step: Steps) -> None:
        inputs, dtype = self.read(step), self.first.dtype
        grad, q, k, v = (inputs[name] for name in ("grad", "q", "k", "v"))
        dq, dk, dv, dlog_decay, dbeta, dstate = self.outputs.values()
        decays = self.add_up_decays(step, inputs["log_decay"], _CHUNK)
        beta = step.scratch("lifted_beta", inputs["beta"].shape, torch.float32)
        lift = program("delta_scan:lift_betas", dtype=self.dtype_of("beta"))
        step.launch(lift, beta=inputs["beta"], lifted=beta)
        mixes = self.find_mixes(step, k, beta, decays, _CHUNK)

        records = (self.batches * ceil_div(self.length, _CHUNK), self.v_dim, self.heads, self.dim)
        states, pulls = (step.scratch(name, records, dtype) for name in ("states", "pulls"))
        written, remainders = (step.scratch(n, v.shape, dtype) for n in ("written", "remainders"))
        first = inputs.get("state")
        static = {
            "dtype": self.dtype,
            "width": round_up(self.dim, PANEL),
            "tiling": Tiling(**config),
        }
        shared = {"k": k, "decays": decays, "mixes": mixes, "scale": self.scale}
        step.launch(
            program("delta_scan:delta_scan", **static, backwards=False),
            **shared,
            **{"v": v, "first": first or dstate, "resumes": int(first is not None)},
            **{"out": written, "remainders": remainders, "records": states},
        )
        step.launch(
            program("delta_scan:delta_scan", **static, backwards=True),
            **shared,
            **{"q": q, "v": grad, "first": inputs["grad_state"], "resumes": 1},
            **{"out": dv, "records": pulls, "last": dstate},
        )
        gates = {"decay_dtype": self.dtype_of("log_decay"), "beta_dtype": self.dtype_of("beta")}
        step.launch(
            program("delta_gradients:delta_gradients", dtype=self.dtype, **gates, chunk=_CHUNK),
            **{"q": q, "k": k, "grad": grad, "dv": dv, "beta": beta},
            **{"written": written, "remainders": remainders},
            **{"decays": decays, "states": states, "pulls": pulls, "scale": self.scale},
            **{"dq": dq, "dk": dk, "dlog_decay": dlog_decay, "dbeta": dbeta},
        )
