"""Draw a benchmark run: its ratios to the best peers, its roofline, and `gemm` against M."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import cycle, product
from pathlib import Path
from typing import Any, Protocol

from matplotlib import colormaps, style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tileops.cli._bench_results import Run
from tileops.cli._common import printable, write_file
from tileops_core.benchmark import Result

_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # Names may hold a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "tileops",  # Or the file's ids are random.
}
_WIDTH, _ROW_HEIGHT = 10.0, 0.17  # Inches.
_RANDOM = "random shapes"
_FASTER, _SLOWER, _GREY = "#0072b2", "#d55e00", "#666666"


class Chart(Protocol):
    def height(self) -> float: ...

    def draw(self, axes: Axes) -> None: ...


def save(path: Path, charts: Sequence[Chart], description: str | None = None) -> None:
    """One above another. The same run gives the same bytes, with one version of matplotlib."""
    metadata = {
        ".svg": {"Date": None, "Creator": None, "Description": description},
        ".pdf": {"CreationDate": None},
    }.get(path.suffix.lower())
    heights = [chart.height() for chart in charts]
    with style.context(["default", _STYLE]):
        figure = Figure((_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(charts), height_ratios=heights, squeeze=False)
        for chart, part in zip(charts, parts.flat, strict=True):
            chart.draw(part.subplots())
        picture = BytesIO()
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=120, metadata=metadata)
    write_file(path, picture.getvalue())


@dataclass
class Ratios:
    """A bar for each workload with a peer, from 1 to its ratio, and a line for each that failed."""

    run: Run

    def rows(self) -> list[Result]:
        shown = [result for result in self.run.results if result.ratio or result.failure]
        return sorted(shown, key=lambda result: result.host)

    def height(self) -> float:
        return 1.2 + _ROW_HEIGHT * len(self.rows())

    def draw(self, axes: Axes) -> None:
        rows = self.rows()
        compared = sum(bool(row.ratio) for row in rows)
        axes.set_title(_title(self.run, "the best peer's time over ours", compared, "with a peer"))
        ratios = [row.ratio or 1.0 for row in rows]
        colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.barh(range(len(rows)), [r - 1 for r in ratios], 0.7, left=1, color=colours)
        axes.set_xscale("log", base=2)
        axes.set_xlim(min([0.6, *ratios]) / 1.2, max([1.7, *ratios]) * 1.2)
        axes.set_ylim(len(rows) - 0.3, -0.8)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.tick_params(top=True, labeltop=len(rows) > 20)
        axes.set_yticks([])
        axes.set_xlabel("slower ← 1× → faster")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", color="#dddddd")
        axes.set_axisbelow(True)
        beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
        for index, row in enumerate(rows):
            if index % 2:
                axes.axhspan(index - 0.5, index + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
            axes.text(-0.015, index, printable(f"{row.op} {row.workload}"), ha="right", **beside)
            verdict = f"{row.ratio:.2f}× {printable(row.best_peer)}" if row.ratio else "FAILED"
            if row.floor_met is False:
                verdict += ", under its floor"
            bad = row.failure or row.floor_met is False
            axes.text(1.015, index, verdict, color=_SLOWER if bad else "black", **beside)


@dataclass
class Roofline:
    """Each workload's rate against its operations per byte, under the card's measured peaks."""

    run: Run

    def height(self) -> float:
        return max(6.0, 1.2 + 0.19 * len(self.points()))  # Room for the legend.

    def points(self) -> dict[str, list[tuple[float, float]]]:
        """By op; for a single op, by workload."""
        one_op = len({result.op for result in self.run.results}) == 1
        points: dict[str, list[tuple[float, float]]] = {}
        for row in self.run.results:
            if row.seconds and row.flops and row.nbytes and not row.host:
                label = f"{row.op} {row.workload}" if one_op else row.op
                point = row.flops / row.nbytes, row.flops / row.seconds / 1e12
                points.setdefault(printable(label), []).append(point)
        return points

    def draw(self, axes: Axes) -> None:
        points = self.points()
        intensities = [x for some in points.values() for x, _ in some]
        which = "that time arithmetic on the device"
        axes.set_title(_title(self.run, "roofline", len(intensities), which))
        bandwidth = self.run.peaks.bytes_per_second / 1e12
        peak = self.run.peaks.flops_per_second / 1e12
        ridge = peak / bandwidth
        low, high = min([ridge / 8, *intensities]) / 2, max([ridge * 8, *intensities]) * 2
        axes.loglog([low, ridge, high], [low * bandwidth, peak, peak], color="black")
        axes.plot([ridge, 2 * ridge, high], [peak, 2 * peak, 2 * peak], "--", color=_GREY)
        axes.text(
            0.015,
            0.98,
            f"Solid: a copy at {bandwidth * 1e3:,.0f} GB/s, and bfloat16 products at {peak:,.0f} "
            "TFLOP/s\nDashed: twice that rate, for FP8 and 2:4 sparse products",
            transform=axes.transAxes,
            va="top",
        )
        looks = cycle(product("os^Dv", map(colormaps["tab10"], range(10))))
        for (label, some), (marker, colour) in zip(points.items(), looks, strict=False):
            axes.plot(*zip(*some, strict=True), marker, color=colour, mfc="none", label=label)
        axes.set_ylim(top=8 * peak)
        axes.set(xlim=(low, high), xlabel="operations per byte", ylabel="TFLOP/s")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_locator(ticker.NullLocator())
        axes.grid(color="#dddddd")
        if points:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0.2)


@dataclass
class AgainstRows:
    """`gemm`'s ratio against M: a line for each weight of the grid, and the random shapes."""

    run: Run

    def height(self) -> float:
        return 4.5

    def points(self) -> dict[str, list[tuple[int, float]]]:
        points: dict[str, list[tuple[int, float]]] = {}
        for row in self.run.results:
            found = re.fullmatch(r"(grid|random) (\d{1,9})x(\d+)x(\d+)", row.workload)
            if found and row.op == "gemm" and row.ratio:
                label = f"N={found[3]}, K={found[4]}" if found[1] == "grid" else _RANDOM
                points.setdefault(label, []).append((int(found[2]), row.ratio))
        return {label: sorted(some) for label, some in points.items()}

    def draw(self, axes: Axes) -> None:
        axes.set_title(f"{printable(self.run.header['card'])}: the best peer's time over gemm's")
        for label, some in self.points().items():
            look: dict[str, Any] = {"color": _GREY, "linestyle": ""} if label == _RANDOM else {}
            axes.plot(*zip(*some, strict=True), marker=".", label=label, **look)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_major_formatter("{x:.2f}×")
        axes.set_xlabel("M, the rows of a")
        axes.grid(color="#dddddd")
        if self.points():
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0.2)


def charts_of(run: Run) -> list[Chart]:
    against_rows = AgainstRows(run)
    return [*([against_rows] if against_rows.points() else []), Roofline(run), Ratios(run)]


def _title(run: Run, subject: str, shown: int, which: str) -> str:
    title, total = f"{printable(run.header['card'])}: {subject}", len(run.results)
    return title if shown == total else f"{title}\nfor the {shown} of {total} workloads {which}"
