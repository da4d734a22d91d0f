"""Turn one vector core's rows of products into scores: scale, cap and mask them.

A mask is a ceiling of +inf or -inf on each score. Key `c` of a block is no further ahead than row
`r` may see if `c·group - r` is below a bound, and no further behind if it is above another. So no
row needs its token's number, and a block that no edge crosses needs no mask at all.
"""

from collections.abc import Callable

from tileops_ascend.attention.programs.problem import Block, Problem, Tile
from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import cap
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import INF, Buffer, Expr, clamp, let, real, when
from tileops_ascend.authoring.program import Program


class Scores:
    def __init__(self, program: Program, problem: Problem) -> None:
        self._program, self._problem = program, problem
        self._scale, self.softcap = program.reals("scale softcap")

    def allocate(self, scratch: Buffer) -> None:
        """`scratch` has the scores' shape. It may share bytes with a tile that MTE2 fills."""
        self.scratch, (self._rows, self._keys) = scratch, map(int, scratch.shape)
        self._key_numbers, self._ceiling = self._program.floats("key_numbers ceiling", self._keys)
        (self.row_numbers,) = self._program.floats("row_numbers", self._rows)

    def start(self) -> None:
        for numbers in (self._key_numbers, self.row_numbers):
            vector.set_each(numbers, real)

    def scale(self, values: Buffer) -> None:
        """With a cap, the parameter `scale` already holds the factor `2 / softcap`."""
        vector.mul(values, values, self._scale)
        with when(self.softcap > 0):
            cap(values, self.scratch, self.softcap)
            order("v", "mte2")

    def mask(self, values: Buffer, tile: Tile, block: Block, first_row: Expr) -> None:
        problem, group = self._problem, self._problem.group
        ahead = block.start - tile.sequence.position
        highest = let(first_row - (ahead - problem.right) * group)
        too_low = let(first_row - (ahead + problem.left + 1) * group)
        with when(highest < (block.count - 1) * group):
            self._bound(values, highest, keep_above=False)
        with when(too_low > -self._rows):
            self._bound(values, too_low, keep_above=True)
        with when(block.count < self._keys):
            vector.add(self._ceiling, self._key_numbers, real(-block.count))
            vector.repeat_row(self.scratch, self._ceiling)
            self._limit(values, 0.5, -INF)

    def mask_each(self, values: Buffer, is_kept: Callable[[Expr], Expr]) -> None:
        """Hide the keys for which `is_kept` gives 0, and not 1."""
        vector.set_each(self._ceiling, lambda key: real(is_kept(key)))
        vector.repeat_row(self.scratch, self._ceiling)
        self._limit(values, -0.5, INF)

    def _bound(self, values: Buffer, bound: Expr, keep_above: bool) -> None:
        group = self._problem.group
        near = clamp(bound, -self._rows, self._keys * group)  # So that float32 holds it exactly.
        vector.mul(self._ceiling, self._key_numbers, real(group))
        vector.add(self._ceiling, self._ceiling, real(-near))
        vector.repeat_row(self.scratch, self._ceiling)
        vector.sub_by_row(self.scratch, self.scratch, self.row_numbers)
        self._limit(values, -0.5, INF if keep_above else -INF)

    def _limit(self, values: Buffer, shift: float, infinity: float) -> None:
        """The scratch holds whole numbers, which the shift keeps from 0."""
        vector.add(self.scratch, self.scratch, shift)
        vector.mul(self.scratch, self.scratch, infinity)
        vector.minimum(values, values, self.scratch)
        order("v", "mte2")
