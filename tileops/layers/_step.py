"""One forward pass's share of a paged cache.

A step may read, in a layer, only tokens that its own sequences stored there, and may write only
to pages that they own now. Every layer goes through `Step._visit`, which checks both on the host.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tileops.functional import write_cache_
from tileops.layers._places import Places, Span
from tileops.layers._progress import Progress

if TYPE_CHECKING:
    from tileops.layers._pages import PagedCache

MAX_DECODED = 16
"""The most new tokens in a sequence that count as decoding."""

Result = TypeVar("Result")
Earlier = tuple[tuple[Progress, ...], ...]
"""For each layer, the steps that must have stored their tokens there first."""


class Run(NamedTuple):
    """Neighbouring sequences that each decode `each` tokens, or one sequence that prefills."""

    sequence: int
    token: int
    batch: int
    each: int
    prefilled_length: int | None
    """None when decoding, which depends on no length that the host knows."""


class Step:
    """The places of one forward pass's `T` new tokens, in the order of their `B` sequences."""

    def __init__(
        self,
        cache: "PagedCache[Any]",
        spans: dict[int, Span],
        places: Places,
        earlier: Earlier,
        max_length: int | None,
    ) -> None:
        self._cache, self._spans, self._places = cache, spans, places
        self._earlier, self._max_length = earlier, max_length
        self._progress = Progress(len(earlier))
        self._runs = _runs(spans.values())
        counts = {run.each for run in self._runs}
        self._most_new, self._uniform = max(counts, default=0), len(counts) == 1
        self._rectangular = len(counts - {0}) <= 1
        self._places_seen = False
        self._stale: str | None = None
        self._revoked: list[Span] = []
        """Spans that the tensors still name, though their pages may change owner."""
        self._graph_layers: set[int] = set()
        self._register()

    @property
    def slots(self) -> Tensor:
        """`[T]`, for `write_cache_`. Whoever reads this must store the tokens in every layer."""
        self._check_valid()
        self._progress.trusted = True
        return self._places.slots

    @property
    def positions(self) -> Tensor:
        """`[T]`, each token's place in its sequence."""
        self._places_seen = True
        return self._places.positions

    @property
    def cu_seqlens(self) -> Tensor:
        """`[B + 1]`, the boundaries of the new tokens."""
        return self._places.cu_seqlens

    @property
    def kv_len(self) -> Tensor:
        """`[B]`, new tokens included."""
        self._places_seen = True
        return self._places.kv_len

    @property
    def block_table(self) -> Tensor:
        """`[B, max_pages]`, each sequence's pages in order, and then -1."""
        self._check_valid()
        self._places_seen = True
        return self._places.block_table

    def copy_(self, later: Self) -> Self:
        """Become a later step, in this one's tensors, to replay a CUDA graph.

        Both must come from one cache, with the same `max_length`, and decode the same counts in
        the same order. A `CacheStep` whose counts differ among themselves takes any mix of as many
        tokens in as many sequences.
        """
        if not isinstance(later, Step):
            raise TypeError(f"copy_ takes what the cache's append returns, got {type(later)}")
        if later._cache is not self._cache:
            raise ValueError("copy_ needs a step of the same cache, got one of another")
        later._check_valid()
        if later._pools()[0] is not self._pools()[0]:
            raise ValueError("the cache was moved or cast after this step was made; capture again")
        # No Python runs at a replay, so check now for the layers that this step has been through.
        self._graph_layers.update(layer for layer, done in enumerate(self._progress.done) if done)
        for layer in self._graph_layers:
            later._check_past(layer)
        table, later_table = self._places.block_table, later._places.block_table
        if not self._runs_like(later) or later_table.shape != table.shape:
            raise ValueError(
                f"copy_ needs decode steps (up to {MAX_DECODED} tokens a sequence) with the same "
                f"counts and max_length, got {later._summary()} for {self._summary()}"
            )
        self._places.copy_(later._places)
        self._spans, self._earlier, self._progress = later._spans, later._earlier, later._progress
        self._most_new, self._rectangular = later._most_new, later._rectangular
        self._stale, self._revoked = None, []
        self._progress.trusted = True
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """If the block raised, take this step's tokens out of the cache."""
        if kind is not None:
            self._cache._take_back(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._summary()})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _revoked=[*state["_revoked"]])
        self._register()

    def _register(self) -> None:
        self._cache._steps.add(self)

    def _runs_like(self, other: Self) -> bool:
        """Whether the kernels that this step launches would serve the other."""
        return other._runs == self._runs

    def _pools(self) -> tuple[Tensor, ...]:
        """One for each layer."""
        raise NotImplementedError

    def _visit(
        self, layer: int, module: int | None, work: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Run `work`, which stores this step's tokens in `layer`, and record how that went."""
        if not 0 <= layer < len(self._earlier):
            raise ValueError(f"the cache has layers 0..{len(self._earlier) - 1}, got layer {layer}")
        if is_compiling():  # These writes take effect once the graph has run.
            self._check_valid()
            self._check_past(layer)
            result = work(*arguments)
        else:
            try:
                self._check_valid()
                self._check_past(layer)
                if module is not None:
                    self._progress.check_unshared(layer, module)
                result = work(*arguments)
            except BaseException:
                self._progress.fail(layer)
                raise
        self._progress.finish(layer, module)
        return result

    def _check_valid(self) -> None:
        if self._stale is not None:
            raise ValueError(f"this step is no longer valid, as {self._stale}; append again")

    def _check_past(self, layer: int) -> None:
        for progress in self._earlier[layer]:
            if progress.stored(layer):
                continue
            if is_compiling():
                advice = "Truncate its sequences to their lengths before that step"
            elif self._cache._replace_dropped(self, layer):
                return
            else:
                lengths = self._cache._stored_lengths(self, layer)
                advice = "Call " + ", ".join(f"truncate{pair}" for pair in lengths.items())
            raise ValueError(
                f"an earlier step never stored its tokens in layer {layer} of the cache: it "
                f"failed, was dropped, or has yet to run. {advice}, and append from there. "
                "`with cache.append(counts) as step:` does so whenever its block raises"
            )

    def _check_rows(self, x: Tensor) -> None:
        """Unless it has only one, each row of `[B, S, ...]` must be one sequence's tokens."""
        if x.dim() != 3 or x.shape[0] == 1 or x.numel() == 0:
            return
        if not (self._rectangular and x.shape[1] == self._each()):
            counts = "other counts" if is_compiling() else self._summary()
            raise ValueError(
                f"x has {x.shape[0]} rows of {x.shape[1]} tokens, but the step has {counts}; "
                "give unequal counts as [token, hidden]"
            )

    def _each(self) -> int:
        """The largest count. From shapes where possible, which compile to fewer graphs."""
        places = self._places
        return places.tokens // places.batch if self._uniform else self._most_new

    def _summary(self) -> str:
        counts = [span.count for span in self._spans.values()]
        return f"counts {counts} and a block_table of {list(self._places.block_table.shape)}"

    def _store(self, pool: Tensor, values: Tensor, scale: Tensor | None = None) -> Tensor:
        """Returns the pool to read from, through which a backward pass raises."""
        if values.requires_grad:  # The cache itself must not keep their graph alive.
            pool = pool.detach()
        return write_cache_(pool, values, self._places.slots, scale=scale)

    def _disarm(self) -> None:
        """Stop a graph that holds these tensors from reaching pages that have been given up."""
        with torch.inference_mode():  # They may have been made in it.
            self._places.revoke(self._revoked)
        self._revoked = []


def _runs(spans: Iterable[Span]) -> tuple[Run, ...]:
    runs: list[Run] = []
    for each, group in groupby(spans, lambda span: span.count):
        alike = [*group]
        if each > MAX_DECODED:
            runs += (Run(span.row, span.token, 1, each, span.start + each) for span in alike)
        else:
            runs.append(Run(alike[0].row, alike[0].token, len(alike), each, None))
    return tuple(runs)
