"""A paged cache's sequences and steps, whatever its pages hold."""

import gc
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from tileops.layers._allocator import Allocator
from tileops.layers._places import Places, Span
from tileops.layers._progress import Appended, CachedSequence, Progress
from tileops.layers._sizes import check_sizes
from tileops.layers._step import Earlier, Step
from tileops_core.checks import check_count

_MAX_TOKENS = 2**31 - 1  # Slots and lengths are int32.
_MAX_LAYERS = 10_000
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

StepT = TypeVar("StepT", bound=Step)


class CacheFullError(RuntimeError):
    """A cache's `append` needs more pages than are free. The cache is as it was."""


class _LiveSteps(WeakSet[Step]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of the cache has none of the original's steps.


class PagedCache(nn.Module, Generic[StepT]):
    """A subclass adds its pools, and names its kind of step."""

    _step_type: type[StepT]

    def __init__(self, num_pages: int, page_size: int, num_layers: int) -> None:
        super().__init__()
        check_sizes(num_pages=num_pages, page_size=page_size, num_layers=num_layers)
        _check_at_most("num_pages * page_size", num_pages * page_size, _MAX_TOKENS)
        _check_at_most("num_layers", num_layers, _MAX_LAYERS)
        self._num_layers = num_layers
        self._allocator = Allocator(num_pages, page_size)
        self._sequences: dict[int, CachedSequence] = {}
        self._steps = _LiveSteps()
        self._next_id = 0
        # Stands in where a step waits for no other, so that both compile to the same graph.
        self._no_wait = (Progress(num_layers, done=True),)

    @property
    def free_pages(self) -> int:
        return self._allocator.free_pages

    def length(self, sequence: int) -> int:
        """The tokens appended so far, whether or not their steps have run."""
        found = self._find(sequence)
        if found.unsettled:
            found.unsettled[-1].progress.relied_on = True
        return found.length

    def allocate(self) -> int:
        """Start an empty sequence and return its id, which is never used again."""
        sequence, self._next_id = self._next_id, self._next_id + 1
        self._sequences[sequence] = CachedSequence()
        return sequence

    def fork(self, sequence: int) -> int:
        """Start a sequence with the same tokens, and return its id.

        The two share their pages, and whichever first writes in one takes a copy. The tokens' steps
        must have run, and are no longer valid.
        """
        found = self._find(sequence)
        stored = [found.first_unstored(layer) for layer in range(self._num_layers)]
        if max(stored) < found.length or any(each.progress.failed for each in found.unsettled):
            raise ValueError(
                f"a step of sequence {sequence} failed or has yet to run; run it before forking, "
                f"or call truncate({sequence}, {min(stored)})"
            )
        self._revoke(sequence, 0, "forked")
        child = self.allocate()
        self._allocator.share(found, self._sequences[child])
        for each in (found, self._sequences[child]):
            each.freeze(stored)
        return child

    def append(self, counts: Mapping[int, int], *, max_length: int | None = None) -> StepT:
        """Make room for `counts[sequence]` more tokens in each sequence, or in none of them.

        Pass the result to every layer, which stores its keys and values there. Use it in a `with`
        block, and its tokens are taken back if the block raises. It is valid until its tokens are
        truncated, forked or freed, or the cache is moved.

        Args:
            max_length: make the block table wide enough for that many tokens, so that steps keep
                one shape for a CUDA graph. A longer sequence is refused.

        Raises:
            CacheFullError: if too few pages are free.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to token counts, got {counts!r}")
        allocator, held = self._allocator, [self._find(sequence) for sequence in counts]
        spans, tokens, longest, needed = {}, 0, 0, 0
        for row, ((sequence, count), found) in enumerate(zip(counts.items(), held, strict=True)):
            if type(count) is not int or count < 0:
                check_count(f"the count for sequence {sequence}", count)
            start = found.next_start()
            spans[sequence] = Span(row, tokens, start, count)
            tokens, longest = tokens + count, max(longest, start + count)
            needed += allocator.pages_for(start + count) - len(found.pages)
        if max_length is not None:
            check_count("max_length", max_length, least=longest)
            _check_at_most("max_length", max_length, _MAX_TOKENS)
        growing = [found for found, count in zip(held, counts.values(), strict=True) if count]
        copying = allocator.must_copy(growing)
        needed += len(copying)
        if needed > self.free_pages:
            raise CacheFullError(
                f"the KV cache is full: this step needs {needed} more pages of "
                f"{allocator.page_size} tokens, and {self.free_pages} of {allocator.num_pages} are "
                "free. Nothing was appended; free a sequence or append fewer tokens"
            )
        free_before = self.free_pages
        for (sequence, span), found in zip(spans.items(), held, strict=True):
            if span.start < found.length:  # Its last step failed.
                self.truncate(sequence, span.start)
        earlier = self._settle(growing)
        for step in self._steps:
            if step._revoked:
                step._disarm()
        allocator.prepare(needed + self.free_pages - free_before, self._wipe)
        if copying:
            allocator.unshare(copying, self._copy_rows)
        return self._grow(held, spans, earlier, longest, max_length)

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens, as when drafted ones are rejected."""
        found = self._find(sequence)
        check_count("length", length)
        if length > found.length:
            raise ValueError(f"length must be at most the sequence's {found.length}, got {length}")
        self._revoke(sequence, length, "truncated or freed")
        del found.unsettled[bisect_left(found.unsettled, length, key=lambda each: each.start) :]
        self._allocator.shrink(found, length)
        self.length(sequence)  # The caller counts on the tokens that are left.

    def free(self, sequence: int) -> None:
        """End a sequence, and return its pages to the pool."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def extra_repr(self) -> str:
        pages, size = self._allocator.num_pages, self._allocator.page_size
        return f"{self.free_pages} of {pages} pages of {size} tokens free"

    def _find(self, sequence: int) -> CachedSequence:
        if sequence not in self._sequences:
            raise ValueError(f"sequence {sequence!r} was never allocated here, or has been freed")
        return self._sequences[sequence]

    def _revoke(self, sequence: int, start: int, what: str) -> None:
        """End the steps that would write in this sequence from `start` on."""
        for step in self._steps:
            span = step._spans.get(sequence)
            if span and span.count and span.start + span.count > start:
                step._stale = f"one of its sequences was {what}"
                step._revoked.append(span)

    def _settle(self, growing: list[CachedSequence]) -> Earlier:
        """Forget the steps that every layer has stored, and list those that some layer lacks.

        A sequence's last step speaks for the others, since it could run only after them.
        """
        last = {found.unsettled[-1].progress for found in growing if found.unsettled}
        waits: dict[int, list[Progress]] = {}
        for progress in [*last]:
            progress.check_visitors()
            if layers := progress.unstored_layers():
                last.remove(progress)
            for layer in layers:
                waits.setdefault(layer, []).append(progress)
        for found in growing:
            if found.unsettled and found.unsettled[-1].progress in last:
                found.unsettled.clear()
        return tuple(tuple(waits.get(layer, self._no_wait)) for layer in range(self._num_layers))

    def _grow(
        self,
        held: list[CachedSequence],
        spans: dict[int, Span],
        earlier: Earlier,
        longest: int,
        max_length: int | None,
    ) -> StepT:
        allocator, pairs = self._allocator, [*zip(held, spans.values(), strict=True)]
        try:
            for found, span in pairs:
                allocator.grow(found, span.start + span.count)
            device = next(self.buffers()).device
            places = Places.of(allocator, held, spans.values(), max_length or longest, device)
            step = self._step_type(self, spans, places, earlier, max_length)
        except BaseException:  # The device may be out of memory.
            for found, span in pairs:
                allocator.shrink(found, span.start)
            raise
        for found, span in pairs:
            if span.count:
                found.unsettled.append(Appended(span.start, span.count, step._progress))
        return step

    def _wipe(self, pages: list[int]) -> None:
        """Set every bit, which is NaN in every format: a token that was never stored shows."""
        index = torch.tensor(pages, device=next(self.buffers()).device)
        with torch.inference_mode():  # The pools may have been made in it.
            for pool in self.buffers():
                words = _WORDS[math.gcd(pool.stride(0) * pool.itemsize, 8)]
                pool.view(len(pool), -1).view(words).index_fill_(0, index, -1)

    def _copy_rows(self, sources: list[int], targets: list[int]) -> None:
        slots = torch.tensor([sources, targets], device=next(self.buffers()).device)
        with torch.inference_mode():
            for pool in self.buffers():
                rows = pool.view(pool.shape[:2].numel(), -1)
                rows = rows.view(_WORDS[math.gcd(rows.shape[1] * rows.itemsize, 8)])
                rows.index_copy_(0, slots[1], rows.index_select(0, slots[0]))

    def _take_back(self, step: Step) -> None:
        for sequence, span in step._spans.items():
            found = self._sequences.get(sequence)
            if found and span.count and span.start < found.length:
                self.truncate(sequence, span.start)

    def _replace_dropped(self, step: Step, layer: int) -> bool:
        """If `step` is a second try at one that no layer has seen, put it in that one's place.

        `append` cannot tell that from a step appended ahead, but a layer can: it is running the
        later step first.
        """
        if step._places_seen or not step._progress.untouched:
            return False
        starts, replaced = {}, set()
        for sequence, span in step._spans.items():
            if not span.count:
                continue
            found = self._sequences[sequence]
            if found.length != span.start + span.count:
                return False
            starts[sequence] = found.first_unstored(layer)
            if starts[sequence] < span.start:
                start, count, dropped = found.unsettled[-2]
                same = (start, count, span.start) == (starts[sequence], span.count, start + count)
                if not same or not dropped.untouched:
                    return False
                replaced.add(dropped)
        if step._spans.keys() - self._sequences.keys() or self._may_yet_run(replaced):
            return False
        for sequence, start in starts.items():
            self.truncate(sequence, start)
        counts = {sequence: span.count for sequence, span in step._spans.items()}
        step.__setstate__(vars(self.append(counts, max_length=step._max_length)))
        return True

    def _may_yet_run(self, records: set[Progress]) -> bool:
        """Whether the caller still holds a valid step with one of these records."""

        def held() -> bool:
            return any(step._progress in records and not step._stale for step in self._steps)

        # A traceback holds the step that it passed through: while its exception is being handled,
        # and often in a reference cycle afterwards.
        if sys.exception() or not held():
            return False
        gc.collect()
        return held()

    def _stored_lengths(self, step: Step, layer: int) -> dict[int, int]:
        """For the step's sequences that lack earlier tokens in `layer`, how many they do have."""
        growing = {sequence: span for sequence, span in step._spans.items() if span.count}
        lengths = {each: self._sequences[each].first_unstored(layer) for each in growing}
        return {each: length for each, length in lengths.items() if length < growing[each].start}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = [*self.buffers()]
        try:
            return super()._apply(fn, recurse)
        finally:
            if any(old is not new for old, new in zip(before, self.buffers(), strict=True)):
                self._allocator.forget_wiping()
                for step in self._steps:
                    step._stale = "the cache was moved or cast"

    def _add_pools(self, name: str, *row: int, **factory: Any) -> None:
        # A tensor for each layer: Inductor copies the whole of one to write into a slice of it.
        shape = (self._allocator.num_pages, self._allocator.page_size, *row)
        for layer in range(self._num_layers):
            pool = torch.empty(shape, **factory)
            self.register_buffer(f"_{name}_{layer}", pool, persistent=False)

    def _pools(self, name: str) -> tuple[Tensor, ...]:
        pools: dict[str, Any] = self._buffers  # Ten times quicker than attributes.
        return tuple([pools[f"_{name}_{layer}"] for layer in range(self._num_layers)])


def _check_at_most(name: str, value: int, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}")
