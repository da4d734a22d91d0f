"""`gemm_int4` with up to a few hundred tokens on Hopper."""

from collections.abc import Iterator, Sequence

from tileops.backend import Config, Steps
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.int4.mma import FEW_TOKENS, program
from tileops_cuda.int4.teams import DEPTH, ROWS, Cut, Team
from tileops_portable.authoring import ceil_div
from tileops_portable.int4.kernel import TiledGemmInt4
from tileops_portable.matmul.gemm import ALIGN, partial_products

MOST_TOKENS = 512
TEAMS = {
    4: Team(64, 4, loaders=2, resident=1),
    3: Team(128, 3, loaders=1, resident=1),
    2: Team(128, 2, loaders=2, resident=1),
}
"""By their consumers."""
_MOST_SLICES = 8
_CANDIDATES = 2
"""Of each team."""


class TeamGemmInt4(HopperKernel, TiledGemmInt4):
    name = "hopper_team_gemm_int4"

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and not FEW_TOKENS < self.m <= MOST_TOKENS:
            return f"it is the fastest only from {FEW_TOKENS + 1} to {MOST_TOKENS} rows"
        return reason or (None if self.k else "it needs at least one column")

    def cut(self, config: Config) -> Cut:
        return Cut(TEAMS[config["consumers"]], config["tokens"], config["parts"], self.span(DEPTH))

    def choices(self, team: Team) -> Iterator[Config]:
        fewest = ceil_div(self.m, team.tokens)
        least = min(self.m, team.widths[0])
        for tokens in sorted(
            {max(ceil_div(self.m, fewest * more), least) for more in (1, 2, 3, 4)}
        ):
            for cut in Cut(team, tokens, 1, self.span(DEPTH)).partings(ROWS):
                tile = {"consumers": team.consumers, "tokens": tokens, "parts": cut.parts}
                filling = self.target.processors // self._tiles(cut)
                for slices in sorted({1, max(1, min(filling, _MOST_SLICES))}):
                    yield tile | {"slices": slices}

    def _tiles(self, cut: Cut) -> int:
        return ceil_div(self.m, cut.tokens) * max(1, ceil_div(self.n, cut.rows))

    def _time(self, config: Config) -> float:
        """Microseconds, less the launch's own, as fitted to times on an H200."""
        cut, slices = self.cut(config), config["slices"]
        expanding = 0.11 + 0.05 / cut.team.consumers
        step = (expanding + 0.16 * cut.width / 128) * cut.rows / ROWS + 0.07 * cut.tokens / 128
        finishing = 1.8 + 0.8 * cut.parts * cut.rows * cut.tokens / 128**2
        waves = ceil_div(self._tiles(cut) * slices, self.target.processors)
        adding = 2.2 + slices * self.m * self.n / 1e6 if slices > 1 else 0
        return waves * (ceil_div(self.k, DEPTH * slices) * step + finishing) + adding

    def configs(self) -> Sequence[Config]:
        """Each program has some, so compiling one call's serves any number of rows."""
        best = (sorted(self.choices(team), key=self._time) for team in TEAMS.values())
        return sorted((config for some in best for config in some[:_CANDIDATES]), key=self._time)

    def steps(self, config: Config, step: Steps) -> None:
        cut, steps = self.cut(config), ceil_div(self.k, DEPTH * config["slices"])
        step.launch(
            program("team:team_gemm_int4", **self.static, span=cut.span, team=cut.team),
            **self.operands(step, ALIGN),
            partials=partial_products(step, ceil_div(self.k, DEPTH * steps), self.m, self.n),
            steps=steps,
            **cut.share(self.n),
        )
