"""Draw valid calls of any op with Hypothesis, and shrink one that fails."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from random import Random
from typing import Any, cast

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from torch import Tensor

from tileops_conformance.variation import RESULT_CHECKS, VIEWS, Variation, cases_by_name, elements
from tileops_core.cases import HALVES, Case, Check, Inputs
from tileops_core.devices import CPU
from tileops_core.spec import Spec
from tileops_core.specs import SPECS

SHRINKING_SECONDS = 20
_DRAWS_FOR_A_CALL, _BYTES_FOR_A_DRAW = 20, 4096
_LARGEST_BASE = 1 << 20
_SIZES = st.integers(1, 160) | st.integers(1, 40).map(lambda n: 8 * n) | st.integers(1, 4200)
_FLOATS = st.sampled_from([0.0, 1.0, 1e-6, 1e-3]) | st.integers(-64, 64).map(lambda n: n / 16)
_SCALES = st.sampled_from([4.0, 0.25, 32.0, 2.0**-6, 0.0])
_SPIKES = st.sampled_from([0.0, 20.0, -20.0, 100.0, -100.0, 2000.0, -2000.0])


class _OutOfTimeError(BaseException):
    """Passes through Hypothesis."""


class _FailedError(Exception):
    pass


def search(
    starts: Sequence[Variation],
    wanted: Callable[[Variation], bool],
    fails: Callable[[Variation], bool],
    count: int,
    seed: int,
) -> None:
    """Try `count` `wanted` variations of the `starts`. After a failure, try smaller ones."""
    outcomes: dict[str, bool] = {}
    seconds_left = float("inf")  # Only calls count: Hypothesis may stop to read all source.

    @hypothesis.settings(
        database=InMemoryExampleDatabase(),
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.reuse, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(_variations(starts))
    def attempt(drawn: Variation) -> None:
        nonlocal seconds_left
        if seconds_left <= 0:
            raise _OutOfTimeError
        start, variation = time.monotonic(), drawn.settled(wanted)
        if (key := repr(variation)) not in outcomes and variation.is_valid() and wanted(variation):
            outcomes[key] = fails(variation)
        seconds_left -= time.monotonic() - start
        if outcomes.get(key):
            raise _FailedError

    # Hypothesis' own draws favour the constants in whatever source is loaded, so a seed would not
    # give the same calls twice. It draws from these bytes instead, and then shrinks as usual.
    fuzz, source = cast(Any, attempt).hypothesis.fuzz_one_input, Random(seed)
    try:
        for _ in range(count * _DRAWS_FOR_A_CALL):
            if len(outcomes) < count:
                fuzz(source.randbytes(_BYTES_FOR_A_DRAW))
    except _FailedError:
        seconds_left = SHRINKING_SECONDS
        with suppress(_FailedError, _OutOfTimeError):
            attempt()


def size_of(variation: Variation) -> tuple[int, int]:
    return elements(variation.arguments()), len(repr(variation))


def starts_of(spec: Spec) -> list[Variation]:
    """The op's ordinary cases. For a backward op, those of its forward: changing a saved output
    by itself would make a call that never happens."""
    forward = forward_of(spec)
    source, wanted = (forward, Check.GRADIENTS) if forward else (spec, RESULT_CHECKS)
    usable = {
        name: case
        for name, case in cases_by_name(source).items()
        if case.checks & wanted and not (case.hardware or case.gives_nan or case.overflows)
    }
    ordinary = {n: c for n, c in usable.items() if c.kind in ("basic", "ragged", "no_keys")}
    others = {n: c for n, c in usable.items() if c.kind in ("views", "extreme")}
    return [
        Variation(spec.name, name, case.dtypes[0], forward.name if forward else None)
        for name, case in (ordinary or others).items()
    ]


def forward_of(spec: Spec) -> Spec | None:
    """The op with the longest name that a backward op's name starts with."""
    named = (s for s in SPECS.values() if s.gradients and spec.name.startswith(f"{s.name}_"))
    found = max(named, key=lambda other: len(other.name), default=None)
    return found if spec.name.endswith("_backward") else None


@st.composite
def _variations(draw: st.DrawFn, starts: Sequence[Variation]) -> Variation:
    start = draw(st.sampled_from(starts))
    spec, case = start.source, start.base
    dtype = draw(st.sampled_from([*dict.fromkeys([start.dtype, *case.dtypes, *HALVES])]))
    given = _arguments(case, dtype)
    hypothesis.assume(elements(given) <= _LARGEST_BASE)
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    fixed = {*spec.as_given, *spec.checked, *spec.constants}
    data = [name for name, x in tensors.items() if x.dtype == dtype and name not in fixed]
    tied = {size for name in spec.as_given if name in tensors for size in tensors[name].shape}
    sizes = sorted({size for x in tensors.values() for size in x.shape} - {0, 1, *tied})
    options = [name for name in spec.option_names if name not in spec.as_given]

    def some(names: Sequence[Any], values: Callable[[Any], st.SearchStrategy[Any]]) -> Any:
        # Drawn even where it is not used, so that shrinking one choice leaves the others alone.
        drawn = {name: (draw(st.booleans()), draw(values(name))) for name in names}
        return {name: value for name, (used, value) in drawn.items() if used}

    def one(names: Sequence[str], values: st.SearchStrategy[Any]) -> Any:
        return some([draw(st.sampled_from(names))] if names else [], lambda _: values)

    # A size shrinks towards 1, and all else towards the case's own value.
    resized = {size: (draw(st.booleans()), draw(_SIZES)) for size in sizes}
    return Variation(
        *(start.op, start.case, dtype, start.forward),
        options=some(options, lambda name: _option(spec, name)),
        sizes={old: new for old, (kept, new) in resized.items() if not kept and new != old},
        scales=one(data, _SCALES),
        spikes=one(data, _SPIKES),
        views=one([n for n, x in tensors.items() if x.dim() > 1], st.sampled_from([*VIEWS])),
    )


def _arguments(case: Case, dtype: torch.dtype) -> dict[str, Any]:
    return case.arguments(Inputs(dtype, CPU))


@cache
def _option(spec: Spec, name: str) -> st.SearchStrategy[Any]:
    """The values that the op's cases use, and others of their type. The spec's rules sift them."""
    seen = [*dict.fromkeys(_values_in_cases(spec)[name])]
    by_type: dict[type, st.SearchStrategy[Any]] = {
        bool: st.booleans(),
        float: _FLOATS,
        int: st.integers(-4, 4) | st.integers(1, 130),
        tuple: st.tuples(*[st.integers(0, 4) | st.integers(-1, 130)] * 2),
    }
    others = [strategy for kind, strategy in by_type.items() if kind in map(type, seen)]
    return st.one_of(st.sampled_from(seen), *others)


@cache
def _values_in_cases(spec: Spec) -> dict[str, tuple[Any, ...]]:
    def calls() -> Iterator[tuple[Any, ...]]:
        for case in cases_by_name(spec).values():
            if not case.hardware and case.kind not in ("huge", "bad_values"):
                yield spec.split(_arguments(case, case.dtypes[0]))[1]

    return dict(zip(spec.option_names, zip(*calls(), strict=True), strict=True))
