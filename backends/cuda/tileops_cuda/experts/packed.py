"""The products of experts in 4 bits, on Hopper."""

import math
from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_cuda.int4.teams import DEPTH, ROWS, Cut, Team
from tileops_portable.authoring import ceil_div, round_up, vector_of
from tileops_portable.experts.gate import gate_numbers
from tileops_portable.experts.packed import MXFP4_GROUP, as_words
from tileops_portable.experts.pairs import MoeDispatch
from tileops_portable.int4.kernel import TILE_ROWS
from tileops_portable.matmul.gemm import ALIGN
from tileops_portable.matmul.grouped import GroupedGemm

program = programs_in("tileops_cuda.experts.programs")
FEW_PAIRS = 256
"""So many are sorted and copied by one launch, in blocks of `LANES` threads."""
LANES = 128
LONGEST_ROW = 1 << 14
"""A tile's scales of MXFP4 must fit in shared memory beside its ring."""
# With the tallest group that each serves. Two blocks share a processor, so that one works while
# the other starts or ends.
_TEAMS = (8, Team(8, 3, loaders=1, resident=2)), (40, Team(32, 2, loaders=1, resident=2))
_TALL_TEAM = Team(128, 3, loaders=1, resident=1)
_LEAST_FILL = 7 / 8


class FewDispatch(MoeDispatch):
    """A step of `moe`, for `FEW_PAIRS` and rows of whole vectors."""

    def steps(self, config: Config, step: Steps) -> None:
        dtypes = {"dtype": self.dtype, "id_dtype": self.dtype_of("ids")}
        step.launch(
            program("dispatch:dispatch_few", **dtypes, paired=self.options["paired"]),
            x=step.read(self.first, align=ALIGN),
            ids=step.read(self.inputs["ids"], (self.pairs,)),
            **{**self.outputs, "places": self.outputs["places"].view((self.pairs,))},
            k=self.k,
        )


def stack_of(step: Steps, codes: View, scales: View) -> dict[str, View]:
    """A `TeamProduct`'s `b` and `b_scale`. In MXFP4, each expert's scales become one row."""
    shape = scales.shape
    if scales.dtype == torch.uint8:
        shape = shape[0], math.prod(shape[1:])
    return {"b": as_words(step, codes), "b_scale": step.read(scales, shape, vector_of(scales))}


class TeamProduct(GroupedGemm):
    """A step of `moe`, with any `bias`. The first also has the flat `ids`, and a gate's `form`.
    `b` and `b_scale` are in MXFP4, or with a `group_size` in INT4."""

    def prepare(self) -> None:
        super().prepare()
        group_size, form = self.options["group_size"], self.options["form"]
        self.k = self.first.shape[1]
        self.span = group_size and (DEPTH if group_size >= self.k else math.gcd(group_size, DEPTH))
        self.weight_rows = self.n * (form.halves if form else 1)

    def _cuts(self) -> list[Cut]:
        """By rising number of parts."""
        team = next((team for most, team in _TEAMS if self.tall_group <= most), _TALL_TEAM)
        tokens = min(team.tokens, round_up(self.tall_group, _TALL_TEAM.widths.step), self.m)
        groups = 0 if self.span else self.k // MXFP4_GROUP
        # Each half of a gate's tile needs whole runs of paired columns, or aligned scales.
        step = TILE_ROWS if self.span is None and self.options["form"] is None else ROWS
        return Cut(team, tokens, 1, self.span, groups).partings(step)

    def configs(self) -> Sequence[Config]:
        """Tall tiles are the fastest, if there are nearly enough for every processor."""
        cuts, used = self._cuts(), max(min(self.m, self.groups), self.m // _TALL_TEAM.tokens)
        wanted = _LEAST_FILL * cuts[0].team.resident * self.target.processors
        enough = (cut for cut in cuts if used * ceil_div(self.weight_rows, cut.rows) >= wanted)
        return [{"parts": next(enough, cuts[-1]).parts}]

    def steps(self, config: Config, step: Steps) -> None:
        (cut,) = (cut for cut in self._cuts() if cut.parts == config["parts"])
        bias = self.inputs.get("bias")
        static = {"span": self.span, "form": self.options["form"], "biased": bias is not None}
        dtypes = {"dtype": self.dtype, "id_dtype": self.dtype_of("ids")}
        step.launch(
            program("packed:team_experts", **dtypes, **static, team=cut.team),
            a=self.first,
            codes=self.b,
            scales=self.inputs["b_scale"],
            offsets=self.inputs["offsets"],
            ids=self.inputs.get("ids"),
            bias=step.read(bias),
            out=self.outputs["out"],
            group_size=min(self.options["group_size"] or self.k, self.k),
            **gate_numbers(self.options),
            tiles=self.most_rows(cut.tokens),
            **cut.share(self.weight_rows),
        )
