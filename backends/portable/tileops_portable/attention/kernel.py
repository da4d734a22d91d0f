"""Turn an `attention` call into a program's arguments, and launch the portable program."""

from collections.abc import Sequence

from torch import Tensor

from tileops.backend import Call, Config, Launcher
from tileops_portable.attention.parts import AttentionVariant
from tileops_portable.attention.program import flash_attention, tile_width
from tileops_portable.language import LOG2_E
from tileops_portable.operands import Adapter, adapted, reader
from tileops_portable.target import TileKernel, dtype_name, optional_dtype

_OPTIONAL = ("sinks", "q_len", "kv_start", "kv_len")
# Positions are int32, and a position plus a window must fit.
_MAX_LENGTH = 2**28
_ALIGN = 8


class AttentionKernel(TileKernel):
    """The part of an attention kernel that does not depend on its schedule."""

    arguments = ("q", "k", "v", *_OPTIONAL, "causal", "scale", "window", "softcap", "deterministic")

    def decline(self, call: Call) -> str | None:
        longest = max(call.tensors[name].shape[1] for name in "qk")
        if longest > _MAX_LENGTH:
            return f"it takes sequences up to {_MAX_LENGTH}, not {longest}"
        return super().decline(call)

    @staticmethod
    def variant(call: Call) -> AttentionVariant:
        return AttentionVariant(
            dtype_name(call.tensors["q"].dtype),
            call.options["softcap"] is not None,
            *(optional_dtype(call, name) for name in _OPTIONAL),
        )

    @staticmethod
    def bind(call: Call, program: Launcher, *constants: int) -> Launcher:
        """Wrap a program that takes the op's tensors, the score options and `constants`."""
        options, q = call.options, call.tensors["q"]
        scale = q.shape[3] ** -0.5 if options["scale"] is None else float(options["scale"])
        adapters = [reader(call.tensors[name], align=_ALIGN) for name in "qkv"]
        adapters += [reader(call.tensors.get(name)) for name in _OPTIONAL]
        if scale <= 0:
            # The softmax folds the scale into its exponent, which needs it positive.
            adapters[0] = _times(-1.0 if scale else 0.0, adapters[0])
            scale = -scale or 1.0
        softcap = options["softcap"]
        scales = (scale * LOG2_E, 0.0) if softcap is None else (softcap * LOG2_E, scale / softcap)
        unlimited = q.shape[1] + call.tensors["k"].shape[1]
        behind, ahead = (
            unlimited if side < 0 else min(side, unlimited)
            for side in options["window"] or (-1, -1)
        )
        ahead = 0 if options["causal"] else ahead
        return adapted(program, adapters, *scales, behind, ahead, *constants)


def _times(factor: float, read: Adapter) -> Adapter:
    def scaled(tensor: Tensor) -> Tensor:
        tensor = read(tensor) if read else tensor
        return tensor.new_empty(tensor.shape).copy_(tensor.detach()).mul_(factor)

    return scaled


class FlashAttention(AttentionKernel):
    name = "flash_attention"

    def configs(self, call: Call) -> Sequence[Config]:
        width, v_width = (tile_width(call.tensors[name].shape[3]) for name in "qv")
        if v_width <= 128:
            tiles = [(128, 64, 128), (64, 64, 128)]
        else:
            tiles = [(128, 64, 256), (64, 64, 128), (64, 32, 128)]
        fitting = [
            {"block_m": m, "block_n": n, "threads": threads}
            for m, n, threads in tiles
            if 2 * (m * max(width, v_width) + n * (width + v_width))
            <= self.target_of(call.device).shared_bytes
        ]
        return fitting[:1] if call.deterministic else fitting[:2]

    def launcher(self, call: Call, config: Config) -> Launcher:
        program = self.target_of(call.device).load(
            flash_attention,
            variant=self.variant(call),
            dim=call.tensors["q"].shape[3],
            v_dim=call.tensors["v"].shape[3],
            **config,
        )
        return self.bind(call, program)
