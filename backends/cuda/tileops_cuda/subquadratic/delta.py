"""`gated_delta_rule` and its backward pass on Hopper."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_portable.authoring import ceil_div, dtype_name
from tileops_portable.subquadratic.delta import Task
from tileops_portable.subquadratic.recurrences import PANEL, Chunked, first_state

program = programs_in("tileops_cuda.subquadratic.programs")

CHUNK = 32
SPAN = 2 * CHUNK
"""The tokens between two states that the backward pass records."""
WIDTH = 2 * PANEL
"""Narrower keys are padded with zeros."""


class Variant(NamedTuple):
    task: Task
    scanners: int
    """The warpgroups of a block that each hold a panel of the state's value channels."""
    channels: bool
    normalize: bool
    decay: str
    beta: str
    edges: str | None
    """These three are dtypes."""

    @property
    def packed(self) -> bool:
        return self.edges is not None

    @property
    def solvers(self) -> int:
        """The warps that take turns to solve chunks. With `channels`, more would find no room."""
        return 8 if self.scanners == 1 and not self.channels else 4

    @property
    def readers(self) -> int:
        """A chunk's keys, and any queries."""
        return CHUNK if self.task == "recall" else 2 * CHUNK


class _HopperScan(HopperKernel, Chunked):
    dtypes = (torch.bfloat16,)  # It has no units, which keep float16's range.

    def decline(self) -> str | None:
        if self.channels and "grad" in self.inputs:
            return "it takes one decay for each head"
        if self.dim > WIDTH:
            return f"it takes keys of up to {WIDTH} channels, not {self.dim}"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        """Blocks of one scanner each solve the same chunks, which pays if processors are idle."""
        if self.v_dim <= PANEL:
            return [{"scanners": 1}]
        blocks = self.sequences * self.heads * ceil_div(self.v_dim, PANEL)
        return [{"scanners": n} for n in ((1, 2) if blocks <= self.target.processors else (2, 1))]

    def scan(
        self, config: Config, step: Steps, task: Task, inputs: dict[str, View], **rest: Any
    ) -> None:
        decay, beta = (dtype_name(inputs[name].dtype) for name in ("log_decay", "beta"))
        normalize, edges = self.normalize and task == "output", self.layout.edges
        variant = Variant(task, config["scanners"], self.channels, normalize, decay, beta, edges)
        step.launch(
            program("scan:delta_scan", variant=variant),
            **{name: inputs[name] for name in ("q", "k", "log_decay", "beta")},
            **{"edges": inputs.get("cu_seqlens"), "scale": self.scale, **rest},
        )


class HopperDeltaRule(_HopperScan):
    name = "hopper_delta_rule"

    def steps(self, config: Config, step: Steps) -> None:
        inputs, (out, last) = self.read_as_given(step), self.outputs.values()
        state = first_state(inputs.get("state"), last)
        self.scan(config, step, "output", inputs, v=inputs["v"], **state, out=out, last=last)


class HopperDeltaRuleBackward(_HopperScan):
    name = "hopper_delta_backward"
    arguments = ("grad", "grad_state", *Chunked.arguments)

    def steps(self, config: Config, step: Steps) -> None:
        inputs, dtype = self.read(step, spreads=False), self.first.dtype
        _, _, dv, dlog_decay, dbeta, dstate = self.outputs.values()
        records = (self.batches * self.count_chunks(SPAN), self.v_dim, self.heads, self.dim)
        states, pulls = (step.scratch(name, records, dtype) for name in ("states", "pulls"))
        written, remainders = (step.scratch(n, dv.shape, dtype) for n in ("written", "remainders"))
        forwards = {"v": inputs["v"], **first_state(inputs.get("state"), dstate), "last": dstate}
        forwards |= {"out": written, "remainders": remainders}
        self.scan(config, step, "recall", inputs, **forwards, records=states)
        backwards = {"v": inputs["grad"], **first_state(inputs["grad_state"], dstate)}
        self.scan(config, step, "pull", inputs, **backwards, out=dv, last=dstate, records=pulls)

        static = {"decay_dtype": self.dtype_of("log_decay"), "beta_dtype": self.dtype_of("beta")}
        with self.key_gradients(step) as (dq, dk):
            step.launch(
                program("gradients:delta_gradients", **static, edges_dtype=self.layout.edges),
                **{name: inputs[name] for name in ("q", "k", "grad", "log_decay", "beta")},
                **{"written": written, "remainders": remainders, "states": states, "pulls": pulls},
                **{"dq": dq, "dk": dk, "dv": dv, "dlog_decay": dlog_decay, "dbeta": dbeta},
                **{"edges": self.edges, "scale": self.scale, "processors": self.target.processors},
            )
