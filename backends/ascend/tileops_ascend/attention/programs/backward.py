"""Attention's backward pass, in two launches whose sums have a fixed order. The vector cores are
the bound.

In the first a block owns a tile of queries, and in the second a block of keys. The owner's operands
stay in L1 and its gradients in L0C, while the other side's are loaded once for each pair. For
pair `j`:

    cube     products(j+1) = q·k, grad·v      dq += slopes(j)·k   or   dk += slopes(j)ᵀ·q,
    vector   weights(j), slopes(j)                                     dv += weights(j)ᵀ·grad

L0C holds 128 channels of a gradient, so wider heads take the walk again for each 128.

A bias such as the least float32 swallows the scores, and then `lse` is too coarse to give back the
weights. So with a bias, one more walk comes first, to find what each query's weights add up to.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product

from tileops_ascend.attention.programs.bias import Bias
from tileops_ascend.attention.programs.pairs import KEYS, ROWS, Layout, Owner, Pair, Pairs, Span
from tileops_ascend.attention.programs.problem import Problem, Tile
from tileops_ascend.attention.programs.scores import Scores
from tileops_ascend.authoring import vector
from tileops_ascend.authoring.activations import cap_slope
from tileops_ascend.authoring.channels import Channel, Ring
from tileops_ascend.authoring.cube import Cube
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    bind,
    clamp,
    every,
    greatest,
    least,
    let,
    select,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Reader, Writer
from tileops_ascend.authoring.tensors import Matrix
from tileops_ascend.authoring.walk import add_rows

CHANNELS = 128
HALF = ROWS // 2
_LEAST_TOTAL = 0.5
"""A query's weights add up to about 1 or more, or else are all 0."""


class _Tokens:
    """A tensor of `[batch, token, head, channel]`."""

    def __init__(self, program: Program, name: str, dtype: str, width: Expr) -> None:
        self.matrix, self.width = program.matrix(name, dtype), width
        self._layout = Layout(program, name, self.matrix.pitch)

    def part(self, span: Span, channel: Expr, most: int = CHANNELS) -> tuple[Expr, Expr, Expr]:
        """The offset and the size of a copy."""
        return self._layout.offset(span) + channel, span.count, least(self.width - channel, most)


class _Backward:
    def __init__(self, program: Program, dtype: str, owns_keys: bool, slices: int) -> None:
        self.program, self.dtype, self.owns_keys = program, dtype, owns_keys
        self.slices = slices
        """The most runs of `CHANNELS` in a head."""
        problem = Problem(program, ROWS)
        dim, v_dim = problem.dim, problem.v_dim
        widths = {"q": dim, "grad": v_dim, "k": dim, "v": v_dim}
        widths |= {"dk": dim, "dv": v_dim} if owns_keys else {"dq": dim, "out": v_dim}
        self.tensors = {name: _Tokens(program, name, dtype, size) for name, size in widths.items()}
        self.pairs, self.scores = Pairs(program, problem), Scores(program, problem)
        self.bias = Bias(program, problem)
        # A query's pull is grad·out, less the gradient of its lse. The first launch finds it.
        names = ("lse", "pulls", "totals", "grad_lse", "sink_terms")
        self.by_query = {name: program.matrix(name, "float32", HALF) for name in names}
        self.layout, self.sinks = Layout(program, "lse", 1), program.array("sinks", "float32")
        self.has_sinks, self.has_grad_lse = program.integers("has_sinks has_grad_lse")
        self.factor, self.inverse_cap, self.lowest = program.reals("factor inverse_cap lowest")
        self.products = Ring(program, "product_ring", "cube", (2 * ROWS, KEYS), "float32", depth=2)
        self.slopes = Ring(program, "slope_ring", "vector", (2 * ROWS, KEYS), dtype, depth=2)
        self.gradients = ("dk", "dv") if owns_keys else ("dq",)

    def owners(self) -> Iterator[Owner]:
        return self.pairs.by_keys() if self.owns_keys else self.pairs.by_queries()

    def walks(self) -> Iterator[Expr]:
        """The first channel of each. It is negative for the one that adds up the weights."""
        widest = reduce(greatest, (self.tensors[name].width for name in self.gradients))
        first = 0 if self.owns_keys else select(self.bias.given > 0, -CHANNELS, 0)
        return every(first, widest, CHANNELS)

    def cube_side(self) -> None:
        program, tensors, owns_keys = self.program, self.tensors, self.owns_keys
        cube = Cube(program, self.dtype)
        sides = [(("q", "grad"), (ROWS, CHANNELS)), (("k", "v"), (KEYS, CHANNELS))]
        (own_names, own), (passing_names, passing) = sides[::-1] if owns_keys else sides
        owned = cube.in_l1("owned", *[own] * (2 * self.slices))
        lag = int(self.slices <= 2)  # L1 has no room for a second pair of wider heads.
        feeds = [cube.in_l1(f"feed_{n}", *[passing] * (2 * self.slices)) for n in range(lag + 1)]
        slopes = cube.in_l1("slopes_l1", *[(ROWS, KEYS)] * len(self.gradients))
        products = cube.in_l0c("products_l0c", (ROWS, KEYS), (ROWS, KEYS))
        totals = cube.in_l0c("totals", *[own] * len(self.gradients))

        def slices(names: tuple[str, ...]) -> Iterator[tuple[int, str, int]]:
            """A branch for each that the tensors have: its tile's number, and its first channel."""
            for index, (name, at) in enumerate(
                product(names, range(0, self.slices * CHANNELS, CHANNELS))
            ):
                with when(tensors[name].width > at):
                    yield index, name, at

        def load(stage: Channel, names: tuple[str, ...], span: Span) -> None:
            with stage.fill():
                for index, name, at in slices(names):
                    tensors[name].matrix.load(stage.tiles[index], *tensors[name].part(span, at))
            stage.acquire()

        def score(feed: Channel, pair: Pair, turn: Expr) -> None:
            load(feed, passing_names, pair.queries if owns_keys else pair.keys)
            queries, keys = (feed, owned) if owns_keys else (owned, feed)
            with products.fill():
                for index, _, at in slices(passing_names):
                    factors = queries.tiles[index], keys.tiles[index]
                    cube.multiply(
                        products.tiles[index // self.slices], *factors, at == 0, trans_b=True
                    )
            with products.drain(), self.products.fill() as ring:
                for index, sums in enumerate(products.tiles):
                    ring.store(sums, self.products.offset(turn, index * ROWS), ROWS, KEYS)

        def add_up(feed: Channel, turn: Expr, channel: Expr) -> None:
            with slopes.fill(), self.slopes.drain() as ring:
                for index, tile in enumerate(slopes.tiles):
                    ring.load(tile, self.slopes.offset(turn, index * ROWS), ROWS, KEYS)
            with slopes.drain():
                for index, _, at in slices(passing_names[: len(self.gradients)]):
                    sums, factor = (stage.tiles[index // self.slices] for stage in (totals, slopes))
                    with when(channel == at):
                        cube.multiply(sums, factor, feed.tiles[index], turn == 0, owns_keys)
            feed.release()

        def walk(owner: Owner, channel: Expr) -> None:
            with totals.fill():
                for first in every(0, owner.pairs + lag, len(feeds)):
                    for index, feed in enumerate(feeds):
                        step = let(first + index)
                        with when(step < owner.pairs):
                            score(feed, owner.pair(step), step)
                        with when(step >= lag, step < owner.pairs + lag):
                            add_up(feeds[index - lag], step - lag, channel)
            with totals.drain():
                for sums, name in zip(totals.tiles, self.gradients, strict=True):
                    with when(channel >= 0, tensors[name].width > channel):
                        tensors[name].matrix.store(sums, *tensors[name].part(owner.span, channel))

        with program.core("cube"):
            for owner in self.owners():
                with when(owner.pairs > 0):
                    load(owned, own_names, owner.span)
                    for channel in self.walks():
                        walk(owner, channel)
                    owned.release()

    def vector_side(self) -> None:
        program, shape = self.program, (HALF, KEYS)
        products = Channel(program, "mte2", "v", *program.floats("products dweights", *shape))
        rounded = (program.tile("ub", f"for_{name}", shape, self.dtype) for name in self.gradients)
        slopes = Channel(program, "v", "mte3", *rounded)
        scores, dweights = products.tiles
        (scratch,) = program.floats("spare", *shape)
        self.lse, self.pull, self.total, self.term = program.floats("shift pull total term", HALF)
        self.reader = Reader(program, "row_in", (1, HALF), "float32")
        self.scores.allocate(scratch)
        find_pulls = None if self.owns_keys else _Pulls(self)

        def differentiate(pair: Pair, turn: Expr, channel: Expr) -> None:
            skipped = let(program.half * HALF)
            with products.fill(), self.products.drain() as ring:
                for index, tile in enumerate(products.tiles):
                    ring.load(tile, self.products.offset(turn, index * ROWS + skipped), *shape)
            with products.drain():
                vector.sub_by_row(dweights, dweights, self.pull)
                self.scores.scale(scores)
                with when(self.scores.softcap > 0):
                    cap_slope(scratch, scores, self.inverse_cap)
                    vector.mul(dweights, dweights, scratch)
                first_row = let(pair.tile.row + skipped)
                self.bias.apply(scores, scratch, pair.tile, pair.block, first_row)
                self.scores.mask(scores, pair.tile, pair.block, first_row)
                vector.sub_by_row(scores, scores, self.lse)
                vector.exp(scores, scores)
                if not self.owns_keys:
                    with when(channel < 0):
                        add_rows(self.total, scores, self.term)
                with when(channel >= 0, self.bias.given > 0):
                    vector.maximum(self.term, self.total, _LEAST_TOTAL)
                    vector.div_by_row(scores, scores, self.term)
                vector.mul(dweights, dweights, scores)
                vector.mul(dweights, dweights, self.factor)
                with slopes.fill():
                    for tile, values in zip(slopes.tiles, (dweights, scores), strict=False):
                        vector.convert(tile, values)
            with slopes.drain(), self.slopes.fill() as ring:
                for index, tile in enumerate(slopes.tiles):
                    ring.store(tile, self.slopes.offset(turn, index * ROWS + skipped), *shape)

        with program.core("vector"):
            self.scores.start()
            for owner in self.owners():
                if find_pulls and owner.tile:
                    find_pulls(owner.tile, owner.span)
                for channel in self.walks():
                    for turn in serial(owner.pairs):
                        pair = owner.pair(turn)
                        if self.owns_keys:
                            self._read_statistics(self.own_half(pair.queries))
                        differentiate(pair, turn, channel)
                if find_pulls:
                    with when(self.bias.given > 0):
                        find_pulls.write(self.total, "totals", self.own_half(owner.span))

    def _read_statistics(self, rows: Span) -> None:
        self.read_lse(rows)
        self.read(self.pull, "pulls", rows)
        with when(self.bias.given > 0):
            self.read(self.total, "totals", rows)

    def own_half(self, span: Span) -> Span:
        skipped = self.program.half * HALF
        return span._replace(first=span.first + skipped, count=clamp(span.count - skipped, 0, HALF))

    def place(self, name: str, rows: Span) -> tuple[Matrix, Expr, Expr, Expr]:
        return self.by_query[name], self.layout.offset(rows), 1, rows.count

    def read(self, out: Buffer, name: str, rows: Span) -> None:
        with when(rows.count == 0):
            vector.fill(out, 0.0)
        with when(rows.count > 0):
            self.reader.read(self.program.view(out, (1, HALF)), *self.place(name, rows))

    def read_lse(self, rows: Span) -> None:
        """A finite one gives a query with no keys weights of 0, and not NaN."""
        self.read(self.lse, "lse", rows)
        vector.maximum(self.lse, self.lse, self.lowest)


class _Pulls:
    """Finds a tile's pulls, and its terms of the sinks' gradient. Padding has those too."""

    def __init__(self, backward: _Backward) -> None:
        self._backward, program, shape = backward, backward.program, (HALF, KEYS)
        self._reader = Reader(program, "x_in", shape, backward.dtype)
        self._writer = Writer(program, "row_out", (1, HALF), "float32")
        self._factors = program.floats("grads outs", *shape)
        program.will_reduce(self._factors[0])

    def __call__(self, tile: Tile, queries: Span) -> None:
        own, term, (grads, outs) = self._backward, self._backward.term, self._factors
        live = own.own_half(queries)
        rows = own.own_half(queries._replace(count=tile.sequence.rows - tile.row))
        vector.fill(own.pull, 0.0)
        vector.fill(own.total, 0.0)
        with when(live.count > 0):
            for channel in every(0, own.tensors["out"].width, KEYS):
                for values, tensor in ((grads, own.tensors["grad"]), (outs, own.tensors["out"])):
                    self._reader.read(values, tensor.matrix, *tensor.part(live, channel, KEYS))
                vector.mul(grads, grads, outs)
                add_rows(own.pull, grads, term)
        with when(own.has_grad_lse > 0):
            own.read(term, "grad_lse", rows)
            vector.sub(own.pull, own.pull, term)
        self.write(own.pull, "pulls", live)
        with when(own.has_sinks > 0):
            own.read_lse(rows)
            vector.fill(term, bind(own.sinks[tile.head]))
            vector.sub(term, term, own.lse)
            vector.exp(own.total, term)
            vector.mul(term, own.total, own.pull)
            vector.mul(term, term, -1.0)
            self.write(term, "sink_terms", rows)
        own.read_lse(live)

    def write(self, values: Buffer, name: str, rows: Span) -> None:
        with when(rows.count > 0):
            flat = self._backward.program.view(values, (1, HALF))
            self._writer.write(flat, *self._backward.place(name, rows))


def attention_backward(program: Program, dtype: str, owns_keys: bool, slices: int) -> None:
    backward = _Backward(program, dtype, owns_keys, slices)
    with program.kernel():
        backward.cube_side()
        backward.vector_side()
