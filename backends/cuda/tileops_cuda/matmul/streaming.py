"""`gemm`, `joined_gemm` and `gated_gemm` for a step of decoding."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_portable.matmul.gemm import TiledGemm, count_slices
from tileops_portable.matmul.projections import GatedGemm, JoinedGemm

program = programs_in("tileops_cuda.matmul.programs")

ROWS = 16
"""Of weights, in a block."""
TOKENS = 8
_SHALLOW, _USUAL, _DEEP = 512, 1024, 2048
WARPS = {_USUAL: 8, _DEEP: 8, _SHALLOW: 4}
"""In a block, by the columns that it loads at once."""
RESIDENT = {_USUAL: 3, _DEEP: 2, _SHALLOW: 7}
"""The blocks that a processor has registers for."""


class StreamingGemm(HopperKernel, TiledGemm):
    name = "streaming_gemm"

    @property
    def blocks(self) -> int:
        return self.tiles(TOKENS, ROWS)

    def decline(self) -> str | None:
        if self.m > TOKENS:
            return f"it takes up to {TOKENS} rows"
        if self.variant.trans_a or not self.variant.trans_b or self.variant.batched:
            return "it takes one b, and both operands with K as their last dimension"
        if count_slices(self.blocks, self.k, self.target.processors) > 2:
            return "it does not split K, and would leave most processors idle"
        return super().decline()

    def configs(self) -> Sequence[Config]:
        """The deepest steps with which all blocks start at once: those of a last wave would be too
        few to keep the memory busy."""
        depths = (_DEEP, _USUAL, _SHALLOW) if self.k > _USUAL else (_USUAL, _SHALLOW)
        at_once = [d for d in depths if self.blocks <= RESIDENT[d] * self.target.processors]
        return [{"depth": depth} for depth in dict.fromkeys((*at_once[:1], *RESIDENT))]

    def steps(self, config: Config, step: Steps) -> None:
        tensors = self.tensors(step, 1)
        step.launch(
            program("streaming:streaming_gemm", variant=self.variant, **config),
            **{name: tensors[name] for name in ("a", "b", "bias", "residual", "out")},
        )


class StreamingJoinedGemm(StreamingGemm, JoinedGemm):
    name = "streaming_joined_gemm"

    def steps(self, config: Config, step: Steps) -> None:
        multiply = program("streaming:streaming_joined_gemm", variants=self.variants, **config)
        step.launch(multiply, **self.operands(step))


class StreamingGatedGemm(StreamingGemm, GatedGemm):
    name = "streaming_gated_gemm"

    def steps(self, config: Config, step: Steps) -> None:
        multiply = program("streaming:streaming_gated_gemm", variant=self.variant, **config)
        step.launch(multiply, **self.operands(step))
