"""Draw a token from each row of logits. A core has a whole row, and reads it again for each step
of the searches for `top_k` and `top_p`.

The draw then narrows down: to a piece of the row, to a line of that, and to a column.
"""

from collections.abc import Iterable

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.fold import LINES
from tileops_ascend.authoring.language import (
    INF,
    Buffer,
    Expr,
    assign,
    bind,
    ceil_div,
    choose,
    let,
    narrow,
    real,
    serial,
    variable,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.threshold import LOWEST_KEY, PIECE, Search

LINE = PIECE // LINES


def _passing(left: Buffer, weights: Iterable[tuple[Expr, Expr]]) -> Expr:
    """Of (place, weight) pairs, the first at which the sum passes `left`, or else the last that
    has any weight. What comes before it is taken from `left`."""
    found, taken = variable("found"), variable("taken", "float32")
    for place, weight in weights:
        with when(weight > 0, bind(left[0]) >= bind(taken[0])):
            assign(left, left[0] - taken[0])
            assign(taken, weight)
            assign(found, place)
    return let(found[0])


def sample(program: Program) -> None:
    search, Out = Search(program, "logits"), program.matrix("tokens", "int32", 8)
    uniform, row_top_k = program.array("uniform", "float32"), program.indices("row_top_k")
    (top_k,), (nearly,) = program.integers("top_k"), program.reals("nearly")
    options = {
        name: (
            program.array(f"row_{name}", "float32"),
            *program.integers(f"has_{name}"),
            *program.reals(name),
        )
        for name in ("temperature", "top_p", "min_p")
    }

    def option(name: str, row: Expr) -> Expr:
        each, given, default = options[name]
        return choose(given > 0, each[row], default)

    with program.kernel():
        search.allocate()
        values, terms, mask, fold = search.values, search.terms, search.mask, search.fold
        peaks, temperatures = program.floats("peaks temperatures", 1, PIECE)
        token = program.tile("ub", "token", (1, 8), "int32")

        def weigh() -> None:
            """A peak weighs 1, even if it is infinite or the temperature is 0."""
            vector.sub(terms, values, peaks)
            vector.div(terms, terms, temperatures)
            vector.exp(terms, terms)
            mask.compare(values, "LT", peaks)
            mask.choose(terms, terms, 1.0)

        def cut(row: Expr) -> None:
            """Set the threshold."""
            key, k, top_p = variable("key"), row_top_k.read(row, top_k), option("top_p", row)
            assign(key, LOWEST_KEY)
            with when(k > 0, k < search.width):
                search.raise_key(key, row, search.ones, real(k))
            with when(top_p < 1):
                search.set_threshold(key[0])
                search.raise_key(key, row, weigh, bind(search.total(row, weigh) * (top_p * nearly)))
            search.set_threshold(key[0])

        def draw(row: Expr, share: Expr) -> Expr:
            least_weight = bind(option("min_p", row) * nearly)

            def weigh_likely() -> None:
                weigh()
                mask.compare(terms, "GE", least_weight)
                mask.choose(terms, terms, 0.0)

            def weight_of(piece: Expr) -> Expr:
                search.read(row, piece * PIECE)
                weigh_likely()
                search.keep("GE")
                return fold.sum(terms)

            left, flat = variable("left", "float32"), program.view(terms, (PIECE,))
            assign(left, search.total(row, weigh_likely) * share)
            piece = _passing(
                left, ((i, weight_of(i)) for i in serial(ceil_div(search.width, PIECE)))
            )
            weight_of(piece)
            line = _passing(left, ((i, vector.get_one(fold.lines, i)) for i in serial(LINES)))
            column = _passing(
                left, ((i, vector.get_one(flat, line * LINE + i)) for i in serial(LINE))
            )
            return piece * PIECE + line * LINE + column

        with program.core("vector"):
            search.start()
            for row in program.share(search.count):
                vector.fill(peaks, -INF)
                for _ in search.pieces(row):
                    vector.maximum(peaks, peaks, values)
                peak, temperature = fold.max(peaks), option("temperature", row)
                search.set_threshold(let(LOWEST_KEY))
                numbers = search.total(row, search.ones)
                drawn = variable("drawn")
                assign(drawn, -1)
                with when(peak > -INF, numbers >= real(ceil_div(search.width, PIECE) * PIECE)):
                    vector.fill(peaks, peak)
                    vector.fill(temperatures, temperature)
                    cut(row)
                    assign(drawn, draw(row, choose(temperature > 0, uniform[row], 0.0)))
                vector.set_one(program.view(token, (8,)), 0, narrow(drawn[0]))
                order("s", "mte3")
                Out.store(token, row, 1, 1)
                order("mte3", "s")
