"""Choose configurations of the recurrences' programs, and launch them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_portable.attention.variant import ALIGN
from tileops_portable.operands import Adapter, adapted, reader, scratch
from tileops_portable.subquadratic.corrections import chunk_corrections
from tileops_portable.subquadratic.decay_gradient import decay_gradient
from tileops_portable.subquadratic.decays import PLANES, chunk_decays
from tileops_portable.subquadratic.scan import chunked_scan
from tileops_portable.subquadratic.segments import segment_states
from tileops_portable.subquadratic.step import recurrent_step
from tileops_portable.subquadratic.tiles import PANEL
from tileops_portable.subquadratic.units import needs_units
from tileops_portable.subquadratic.walk import Tiling
from tileops_portable.target import TileKernel, ceil_div, dtype_name, optional_dtype, round_up

_LINEAR = ("q", "k", "v", "log_decay", "state", "scale")
_DELTA = ("q", "k", "v", "log_decay", "beta", "state", "scale")
_ALIGNMENTS = {"log_decay": 1, "beta": 1, "state": 4, "grad_state": 4}
_SMALL_SHARED = 64 << 10
_SMALL_TILINGS = (Tiling(32, 64, 2), Tiling(32, 64, 1))
_LEAST_SPAN = 6  # Chunks in a segment; fewer would not pay for two more launches.


def _scale(call: Call) -> float:
    scale = call.options["scale"]
    return float(call.tensors["q"].shape[3] ** -0.5 if scale is None else scale)


def _readers(call: Call, arguments: Sequence[str]) -> list[Adapter]:
    tensors = [name for name in arguments if name not in call.options]
    return [reader(call.tensors.get(name), align=_ALIGNMENTS.get(name, ALIGN)) for name in tensors]


def _transposed(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.detach().mT.contiguous()


class LinearAttentionStep(TileKernel):
    name = "recurrent_step"
    arguments: tuple[str, ...] = _LINEAR

    def decline(self, call: Call) -> str | None:
        return "it takes one token" if call.tensors["q"].shape[1] > 1 else super().decline(call)

    def launcher(self, call: Call, config: Config) -> Launcher:
        program = self.target_of(call.device).load(
            recurrent_step,
            dtype=dtype_name(call.tensors["q"].dtype),
            decay_dtype=optional_dtype(call, "log_decay"),
            beta_dtype=optional_dtype(call, "beta"),
            width=round_up(call.tensors["q"].shape[3], PANEL),
        )
        scale, resumes = _scale(call), int("state" in call.tensors)
        no_beta = (None,) * ("beta" not in call.tensors)

        def launch(*tensors: Tensor) -> None:
            *inputs, state, out, last = tensors
            program(*inputs, *no_beta, state if resumes else last, out, last, scale, resumes)

        return adapted(launch, _readers(call, self.arguments))


class GatedDeltaRuleStep(LinearAttentionStep):
    arguments = _DELTA


class _Chunked(TileKernel):
    def configs(self, call: Call) -> Sequence[Config]:
        target, delta = self.target_of(call.device), "beta" in call.tensors
        batches, length, heads, _ = call.tensors["q"].shape
        dim, v_dim = (call.tensors[name].shape[3] for name in "kv")
        # The backward pass also scans with keys and values in each other's roles.
        if "grad" in call.tensors:
            dim, v_dim = max(dim, v_dim), min(dim, v_dim)
        width = round_up(dim, PANEL)
        roomy = target.shared_bytes > _SMALL_SHARED and width <= 128
        # The delta rule's substitution grows with the cube of the chunk.
        chunk = 64 if roomy and not delta else 32
        wide = [Tiling(chunk, 128, 2)] * (roomy and v_dim > 64)
        configs = []
        for tiling in dict.fromkeys((*wide, Tiling(chunk, 64, 2), *_SMALL_TILINGS)):
            blocks = batches * heads * ceil_div(v_dim, tiling.block_v)
            most = 1 if delta else length // (_LEAST_SPAN * tiling.chunk)
            segments = max(1, min(target.processors // blocks, most))
            # Narrow blocks each compute the same scores, which pays only if processors are idle.
            idle = tiling.block_v > 64 and 2 * blocks * segments <= target.processors
            if tiling.shared_bytes(width, delta) <= target.shared_bytes and not idle:
                configs.append({**tiling._asdict(), "segments": segments})
        return configs[:2]

    def _decays(self, call: Call, chunk: int) -> Callable[[Tensor | None], Tensor]:
        batches, length, heads, _ = call.tensors["q"].shape
        shape = (batches, heads, ceil_div(length, chunk), len(PLANES) * chunk)
        program = self.target_of(call.device).load(
            chunk_decays, dtype=optional_dtype(call, "log_decay"), chunk=chunk
        )

        def add_up(log_decay: Tensor | None) -> Tensor:
            decays = scratch(shape, torch.float32, call.device)
            program(log_decay, decays)
            return decays

        return add_up

    def _scan(
        self, call: Call, config: Config, keys: str, scales: tuple[float, float], backwards: int = 0
    ) -> Launcher:
        """`chunked_scan` on its tensors. `first` may be None, and so may `history`, which is the
        states and their units. `keys` names a tensor as wide as its keys, and `scales` are those of
        reading and of writing."""
        target, delta = self.target_of(call.device), "beta" in call.tensors
        batches, length, heads, dim = call.tensors[keys].shape
        tiling = Tiling(*(config[name] for name in Tiling._fields))
        dtype = dtype_name(call.tensors[keys].dtype)
        static = {"dtype": dtype, "width": round_up(dim, PANEL), "tiling": tiling}
        chunks = ceil_div(length, tiling.chunk)
        span = ceil_div(chunks, config["segments"])
        sequences = batches * ceil_div(chunks, span)
        scan = target.load(chunked_scan, **static, delta=delta, warpgroups=target.has_warpgroups())
        carry = target.load(segment_states, **static) if span < chunks else None

        def launch(*tensors: Any) -> None:
            q, k, v, decays, mixes, first, out, last, history = tensors
            # A program takes a tensor of the right type even where a flag says not to touch it.
            resumes, records = int(first is not None), int(history is not None)
            first = first if resumes else last
            if not records:
                history = (None, None) if delta else (out, last if needs_units(dtype) else None)
            if carry is not None:
                starts = scratch((sequences, *last.shape[1:]), torch.float32, call.device)
                totals = scratch((sequences, heads), torch.float32, call.device)
                carry(k, v, decays, first, starts, totals, scales[1], resumes, backwards, span)
                first, resumes = starts, 1
            options = (*scales, resumes, records, backwards, span)
            scan(q, k, v, decays, mixes, first, out, last, *history, *options)

        return launch


class LinearAttention(_Chunked):
    name = "chunked_scan"
    arguments: tuple[str, ...] = _LINEAR

    def launcher(self, call: Call, config: Config) -> Launcher:
        chunk, q = config["chunk"], call.tensors["q"]
        add_up, scan = self._decays(call, chunk), self._scan(call, config, "k", (_scale(call), 1.0))
        correct = None
        if "beta" in call.tensors:
            correct = self.target_of(call.device).load(
                chunk_corrections,
                dtype=dtype_name(q.dtype),
                beta_dtype=optional_dtype(call, "beta"),
                chunk=chunk,
            )

        def launch(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *rest: Tensor) -> None:
            *beta, state, out, last = rest
            decays, mixes = add_up(log_decay), None
            if correct is not None:
                mixes = scratch((*q.shape[:2], 2 * q.shape[2], chunk), q.dtype, call.device)
                correct(k, *beta, decays, mixes)
            scan(q, k, v, decays, mixes, state, out, last, None)

        return adapted(launch, _readers(call, self.arguments))


class GatedDeltaRule(LinearAttention):
    arguments = _DELTA


class LinearAttentionBackward(_Chunked):
    """`dq` is a scan of `vᵀk` read by `grad`. `dk` and `dv` are scans of `qᵀgrad` backwards in
    time, read from one side by `v` and from the other by `k`."""

    name = "chunked_scan_backward"
    arguments = ("grad", "grad_state", *_LINEAR, "decay_gradient")

    def launcher(self, call: Call, config: Config) -> Launcher:
        chunk, scale, device = config["chunk"], _scale(call), call.device
        batches, length, heads, dim = call.tensors["q"].shape
        v_dim, dtype = call.tensors["v"].shape[3], call.tensors["q"].dtype
        add_up = self._decays(call, chunk)
        for_q = self._scan(call, config, "v", (scale, 1.0))
        for_k, for_v = (self._scan(call, config, keys, (1.0, scale), backwards=1) for keys in "vk")
        rows = (batches * ceil_div(length, chunk), dim, heads)
        finish = None
        if call.options["decay_gradient"]:
            finish = self.target_of(device).load(
                decay_gradient,
                dtype=dtype_name(dtype),
                decay_dtype=optional_dtype(call, "log_decay"),
                chunk=chunk,
            )

        def history() -> tuple[Tensor, Tensor | None]:
            scaled = needs_units(dtype_name(dtype))
            units = scratch((*rows, 1), torch.float32, device) if scaled else None
            return scratch((*rows, v_dim), dtype, device), units

        def launch(*tensors: Tensor) -> None:
            grad, grad_state, q, k, v, log_decay, state, dq, dk, dv, dlog_decay, dstate = tensors
            decays = add_up(log_decay)
            states, pulls = (history(), history()) if finish else (None, None)
            unused = scratch((batches, heads, v_dim, dim), torch.float32, device)
            for_q(grad, v, k, decays, None, _transposed(state), dq, unused, states)
            for_k(v, grad, q, decays, None, _transposed(grad_state), dk, unused, pulls)
            for_v(k, q, grad, decays, None, grad_state, dv, dstate, None)
            if finish and states and pulls:
                finish(q, k, v, grad, decays, *states, *pulls, dlog_decay, scale)

        return adapted(launch, _readers(call, self.arguments))
