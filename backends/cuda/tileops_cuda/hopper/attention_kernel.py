"""Choose a configuration of the Hopper attention program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.attention import hopper_attention
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.attention.kernel import AttentionKernel
from tileops_portable.target import ceil_div, round_up

# The share of the 50 MB L2 that one section's keys and values may fill.
_SECTION_BYTES = 16 << 20


def _widths(call: Call) -> tuple[int, int]:
    return round_up(call.tensors["q"].shape[3], 64), round_up(call.tensors["v"].shape[3], 64)


class HopperAttention(AttentionKernel):
    name = "hopper_attention"

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        width, v_width = _widths(call)
        if max(width, v_width) <= 128:
            return [dict(block_m=128, block_n=128, stages=2, out_in_q=False, q_regs=True)]
        block_n = (
            128 if width <= 192 and v_width <= 128 else 80 if max(width, v_width) == 256 else 96
        )
        return [dict(block_m=128, block_n=block_n, stages=2, out_in_q=True)]

    def launcher(self, call: Call, config: Config) -> Launcher:
        target, (width, v_width) = self.target_of(call.device), _widths(call)
        config = dict(config)
        persistent, section_bytes = (
            config.pop("persistent", True),
            config.pop("section_bytes", _SECTION_BYTES),
        )
        program = target.load(
            hopper_attention, variant=self.variant(call), width=width, v_width=v_width, **config
        )
        batch, queries, heads, _ = call.tensors["q"].shape
        _, keys, kv_heads, _ = call.tensors["k"].shape
        blocks = batch * heads * ceil_div(queries, config["block_m"])
        blocks = min(blocks, target.processors) if persistent else blocks
        fitting = max(1, section_bytes // (2 * keys * (width + v_width)))
        return self.bind(call, program, blocks, min(fitting * (heads // kv_heads), batch * heads))
