"""Each token's best experts, and the gradient of their weights. A tile's rows are whole tokens.

The best that is left is found by two reductions: its merit, and then the least index that has it.
"""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    INF,
    Buffer,
    Expr,
    clamp,
    floor_div,
    let,
    real,
    serial,
    when,
)
from tileops_ascend.authoring.mask import Mask
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import ANY, Place, Reader, Writer
from tileops_ascend.authoring.walk import Walk

TOKENS, EXPERTS = SHAPE = (8, 512)
_TINY = 1e-20


class _Scores:
    def __init__(self, program: Program) -> None:
        self._program, self._logits = program, program.any_floats("logits")
        self.walk = Walk(program, *SHAPE)
        self.k, self.sigmoid, self.renormalize = program.integers("k sigmoid renormalize")
        (self.scale,) = program.reals("scale")

    def allocate(self) -> None:
        program = self._program
        self.reader, self.mask = (
            Reader(program, "x_in", SHAPE, ANY),
            Mask(program, TOKENS * EXPERTS),
        )
        self.values, self.columns = program.floats("scores columns", *SHAPE)
        (self.by_row,) = program.floats("by_row", TOKENS)
        program.will_reduce(self.values)

    def start(self) -> None:
        vector.pattern(self._program, self.columns, real, lambda row: 0.0)

    def place(self, band: Place) -> Place:
        return Place(band.column, 0, band.columns, self.walk.width)

    def lower_tail(self, out: Buffer, x: Buffer) -> None:
        self.mask.compare(self.columns, "LT", real(self.walk.width))
        self.mask.choose(out, x, -INF)

    def find(self, logits: Buffer, scratch: Buffer, band: Place) -> None:
        values = self.values
        self.reader.read(logits, *self.place(band).of(self._logits))
        self.lower_tail(logits, logits)
        with when(self.sigmoid > 0):
            vector.mul(scratch, logits, -1.0)
            vector.exp(scratch, scratch)
            vector.add(scratch, scratch, 1.0)
            vector.fill(values, 1.0)
            vector.div(values, values, scratch)
        with when(self.sigmoid == 0):
            vector.row_max(self.by_row, logits)
            vector.sub_by_row(values, logits, self.by_row)
            vector.exp(values, values)
            vector.row_sum(self.by_row, values)
            vector.div_by_row(values, values, self.by_row)

    def total(self, out: Buffer, chosen: Buffer) -> None:
        vector.row_sum(out, chosen)
        vector.add(out, out, _TINY)


class _Picker:
    """Takes the best of each row. A column's key is minus its index, and -inf once it is taken."""

    def __init__(self, program: Program, mask: Mask) -> None:
        self._mask, (self.spare,) = mask, program.floats("spare", *SHAPE)
        self.merit, self.key = program.floats("best_merit best_key", TOKENS)

    def find(self, merits: Buffer, keys: Buffer) -> None:
        """Leaves the mask set for all the other columns."""
        vector.row_max(self.merit, merits)
        vector.repeat_column(self.spare, self.merit)
        self._mask.compare(merits, "GE", self.spare)
        self._mask.choose(self.spare, keys, -INF)
        vector.row_max(self.key, self.spare)
        vector.sub_by_row(self.spare, keys, self.key)
        vector.absolute(self.spare, self.spare)
        self._mask.compare(self.spare, "GT", 0.5)

    def take(self, merits: Buffer, keys: Buffer) -> None:
        self.find(merits, keys)
        self._mask.choose(merits, merits, -INF)
        self._mask.choose(keys, keys, -INF)


def route(program: Program) -> None:
    scores, Bias = _Scores(program), program.matrix("bias", "float32", EXPERTS)
    Weights, Ids = program.matrix("weights", "float32"), program.matrix("ids", "int32")
    biased, groups, top_groups = program.integers("biased groups top_groups")

    with program.kernel():
        scores.allocate()
        mask, columns, by_row = scores.mask, scores.columns, scores.by_row
        picker = _Picker(program, mask)
        # The results' tiles first serve the choice of groups.
        merits, keys, weights, ids, group_of = program.floats(
            "merits keys chosen picks group", *SHAPE
        )
        bias, biases = (
            program.floats("bias_row", 1, EXPERTS)[0],
            Reader(program, "bias_in", (1, EXPERTS), "float32"),
        )
        whole_ids = program.view(picker.spare, SHAPE, "int32")

        def without_nan(out: Buffer, x: Buffer) -> None:
            mask.compare(x, "GT", -INF)
            mask.choose(out, x, -INF)
            scores.lower_tail(out, out)

        def add_bias(out: Buffer) -> None:
            vector.repeat_row(out, bias)
            vector.add(out, out, scores.values)

        def put(results: Buffer, values: Buffer, labels: Buffer, label: Expr) -> None:
            vector.repeat_column(picker.spare, values)
            mask.compare(labels, "EQ", real(label))
            mask.choose(results, picker.spare, results)

        def leave_out_groups() -> None:
            """Their `keys` become -inf, and the others' are made."""
            members, sums = weights, ids
            vector.fill(sums, -INF)
            for group in serial(groups):
                add_bias(members)
                without_nan(members, members)
                vector.mul(keys, columns, -1.0)
                mask.compare(group_of, "EQ", real(group))
                mask.choose(members, members, -INF)
                picker.take(members, keys)
                vector.row_max(by_row, members)
                vector.add(by_row, by_row, picker.merit)
                put(sums, by_row, group_of, group)
            without_nan(sums, sums)
            vector.mul(members, group_of, -1.0)
            for _ in serial(top_groups):
                picker.take(sums, members)
            vector.mul(keys, columns, -1.0)
            mask.compare(members, "EQ", -INF)
            mask.choose(keys, keys, -INF)
            mask.choose(merits, merits, -INF)

        with program.core("vector"):
            scores.start()
            vector.fill(bias, 0.0)
            with when(biased > 0):
                biases.read(bias, Bias, 0, 1, scores.walk.width)
            with when(top_groups < groups):
                size = floor_div(scores.walk.width, groups)
                vector.pattern(
                    program, group_of, lambda c: real(floor_div(c, size)), lambda row: 0.0
                )
            for band in scores.walk.bands():
                scores.find(merits, keys, band)
                with when(biased > 0):
                    add_bias(merits)
                without_nan(merits, merits)
                vector.mul(keys, columns, -1.0)
                with when(top_groups < groups):
                    leave_out_groups()
                vector.fill(weights, 0.0)
                vector.fill(ids, 0.0)
                for choice in serial(scores.k):
                    picker.take(merits, keys)
                    vector.fill(picker.spare, 0.0)
                    mask.choose(picker.spare, picker.spare, scores.values)
                    vector.row_sum(by_row, picker.spare)
                    put(weights, by_row, columns, choice)
                    vector.mul(by_row, picker.key, -1.0)
                    put(ids, by_row, columns, choice)
                with when(scores.renormalize > 0):
                    scores.total(by_row, weights)
                    vector.div_by_row(weights, weights, by_row)
                vector.mul(weights, weights, scores.scale)
                vector.convert(whole_ids, ids)
                order("v", "mte3")
                for target, tile in ((Weights, weights), (Ids, whole_ids)):
                    target.store(tile, band.column * target.pitch, band.columns, scores.k)
                order("mte3", "v")


def route_backward(program: Program) -> None:
    scores, Out = _Scores(program), program.any_floats("dlogits")
    grad, ids = program.array("grad", "float32"), program.indices("ids")

    with program.kernel():
        scores.allocate()
        writer, values, by_row = Writer(program, "y", SHAPE, ANY), scores.values, scores.by_row
        grads, chosen, scratch = program.floats("grads chosen scratch", *SHAPE)
        (total,) = program.floats("total", TOKENS)

        def spread(band: Place) -> None:
            """Put each gradient, and a 1, in its expert's column."""
            vector.fill(grads, 0.0)
            vector.fill(chosen, 0.0)
            order("v", "s")
            for row in serial(band.columns):
                for choice in serial(scores.k):
                    pair = let((band.column + row) * scores.k + choice)
                    at = row * EXPERTS + clamp(ids.read(pair), 0, EXPERTS - 1)
                    for tile, value in ((grads, grad[pair]), (chosen, 1.0)):
                        vector.set_one(program.view(tile, (TOKENS * EXPERTS,)), at, value)
            order("s", "v")

        def weigh_grads() -> None:
            vector.mul(scratch, grads, values)
            vector.row_sum(by_row, scratch)

        with program.core("vector"):
            scores.start()
            for band in scores.walk.bands():
                scores.find(grads, scratch, band)
                spread(band)
                vector.mul(grads, grads, scores.scale)
                with when(scores.renormalize > 0):
                    vector.mul(scratch, chosen, values)
                    scores.total(total, scratch)
                    weigh_grads()
                    vector.div(by_row, by_row, total)
                    vector.sub_by_row(grads, grads, by_row)
                    vector.mul(grads, grads, chosen)
                    vector.div_by_row(grads, grads, total)
                with when(scores.sigmoid > 0):
                    vector.mul(scratch, values, -1.0)
                    vector.add(scratch, scratch, 1.0)
                    vector.mul(grads, grads, scratch)
                with when(scores.sigmoid == 0):
                    weigh_grads()
                    vector.sub_by_row(grads, grads, by_row)
                vector.mul(grads, grads, values)
                writer.write(grads, *scores.place(band).of(Out))
