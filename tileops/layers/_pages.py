"""The bookkeeping of a paged cache: which pages each sequence holds, whatever is in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from tileops.functional import write_cache_
from tileops.layers._sizes import check_sizes
from tileops_core.checks import check_count

MAX_DECODED = 16
"""The most new tokens in a sequence that count as decoding."""


class CacheFullError(RuntimeError):
    """A cache's `append` needs more pages than are free. The cache is as it was."""


class Run(NamedTuple):
    """Neighbouring sequences that each decode `each` tokens, or one sequence that prefills."""

    sequence: int
    token: int
    batch: int
    each: int
    prefilled_length: int | None
    """None when decoding, which depends on no length that the host knows."""


@dataclass(frozen=True, eq=False)
class Step:
    """The places of one forward pass's `T` new tokens, in the order of their `B` sequences."""

    slots: Tensor
    """`[T]`, for `write_cache_`."""
    positions: Tensor
    """`[T]`, each token's place in its sequence."""
    cu_seqlens: Tensor
    """`[B + 1]`, the boundaries of the new tokens."""
    kv_len: Tensor
    """`[B]`, new tokens included."""
    block_table: Tensor
    _most_new: int
    _runs: tuple[Run, ...] = field(repr=False)

    def copy_(self, later: Self) -> Self:
        """Overwrite this step's tensors with a later decode step's, to replay a CUDA graph.

        Both must have the same token counts, in the same order, and the same `max_length`.
        """
        if later._runs != self._runs or later.block_table.shape != self.block_table.shape:
            raise ValueError(
                f"copy_ needs decode steps (up to {MAX_DECODED} tokens a sequence) with the same "
                f"counts and max_length, got {later._summary()} for {self._summary()}"
            )
        for name in ("slots", "positions", "cu_seqlens", "kv_len", "block_table"):
            getattr(self, name).copy_(getattr(later, name))
        return self

    def _summary(self) -> str:
        counts = [run.each for run in self._runs for _ in range(run.batch)]
        return f"counts {counts} and a block_table of {list(self.block_table.shape)}"

    def _store(self, pool: Tensor, values: Tensor) -> Tensor:
        """Returns the pool to read from, through which a backward pass raises."""
        if values.requires_grad:  # The cache itself must not keep their graph alive.
            pool = pool.detach()
        return write_cache_(pool, values, self.slots)


def check_layer(layer: int, layers: int) -> None:
    if not 0 <= layer < layers:
        raise ValueError(f"the cache has layers 0..{layers - 1}, got layer {layer}")


@dataclass
class _Sequence:
    length: int = 0
    pages: list[int] = field(default_factory=list)


StepT = TypeVar("StepT", bound=Step)


class PagedCache(nn.Module, Generic[StepT]):
    """A subclass adds its pools, and says how to make its kind of step."""

    def __init__(self, num_pages: int, page_size: int, num_layers: int) -> None:
        super().__init__()
        check_sizes(num_pages=num_pages, page_size=page_size, num_layers=num_layers)
        self._num_layers = num_layers
        self._num_pages, self._page_size = num_pages, page_size
        self._free_pages = list(reversed(range(num_pages)))
        self._sequences: dict[int, _Sequence] = {}
        self._next_id = 0

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    def length(self, sequence: int) -> int:
        return self._find(sequence).length

    def allocate(self) -> int:
        """Start an empty sequence and return its id, which is never used again."""
        sequence, self._next_id = self._next_id, self._next_id + 1
        self._sequences[sequence] = _Sequence()
        return sequence

    def append(self, counts: Mapping[int, int], *, max_length: int | None = None) -> StepT:
        """Make room for `counts[sequence]` more tokens in each sequence, or in none of them.

        Pass the result to every layer, which stores its keys and values there. It is valid until
        one of its sequences is truncated or freed.

        Args:
            max_length: make the block table wide enough for that many tokens, so that steps keep
                one shape for a CUDA graph. A longer sequence is refused.

        Raises:
            CacheFullError: if too few pages are free.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to token counts, got {counts!r}")
        for sequence, count in counts.items():
            check_count(f"the count for sequence {sequence}", count)
        before = [self._find(sequence) for sequence in counts]
        lengths = [old.length + count for old, count in zip(before, counts.values(), strict=True)]
        longest = max(lengths, default=0)
        if max_length is not None:
            check_count("max_length", max_length, least=longest)
        needed = sum(map(self._pages_for, lengths)) - sum(len(old.pages) for old in before)
        if needed > self.free_pages:
            raise CacheFullError(
                f"the KV cache is full: this step needs {needed} more pages of {self._page_size} "
                f"tokens, and {self.free_pages} of {self._num_pages} are free. Nothing was "
                "appended; free a sequence or append fewer tokens"
            )
        fresh = reversed(self._free_pages)
        after = []
        for old, length in zip(before, lengths, strict=True):
            added = [next(fresh) for _ in range(self._pages_for(length) - len(old.pages))]
            after.append(_Sequence(length, old.pages + added))
        # First, as it may run out of device memory.
        step = self._describe(before, after, self._pages_for(max_length or longest))
        del self._free_pages[self.free_pages - needed :]
        self._sequences.update(zip(counts, after, strict=True))
        return step

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens, as when drafted ones are rejected."""
        found = self._find(sequence)
        check_count("length", length)
        if length > found.length:
            raise ValueError(f"length must be at most the sequence's {found.length}, got {length}")
        kept = self._pages_for(length)
        self._free_pages += reversed(found.pages[kept:])
        self._sequences[sequence] = _Sequence(length, found.pages[:kept])

    def free(self, sequence: int) -> None:
        """End a sequence, and return its pages to the pool."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def extra_repr(self) -> str:
        return f"{self.free_pages} of {self._num_pages} pages of {self._page_size} tokens free"

    def _find(self, sequence: int) -> _Sequence:
        if sequence not in self._sequences:
            raise ValueError(f"sequence {sequence!r} was never allocated here, or has been freed")
        return self._sequences[sequence]

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _describe(self, before: list[_Sequence], after: list[_Sequence], width: int) -> StepT:
        device, size = next(self.buffers()).device, self._page_size

        def indices(values: list[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        added = [range(old.length, new.length) for old, new in zip(before, after, strict=True)]
        slots = [
            new.pages[position // size] * size + position % size
            for new, positions in zip(after, added, strict=True)
            for position in positions
        ]
        table = [new.pages + [-1] * (width - len(new.pages)) for new in after]
        return self._step(
            slots=indices(slots),
            positions=indices([position for positions in added for position in positions]),
            cu_seqlens=indices([0, *accumulate(map(len, added))]),
            kv_len=indices([new.length for new in after]),
            block_table=indices(table).view(len(after), width),
            _most_new=max(map(len, added), default=0),
            _runs=_runs(added),
        )

    def _step(self, **places: Any) -> StepT:
        raise NotImplementedError

    def _add_pools(self, name: str, *row: int, **factory: Any) -> None:
        # A tensor for each layer: Inductor copies the whole of one to write into a slice of it.
        for layer in range(self._num_layers):
            pool = torch.empty(self._num_pages, self._page_size, *row, **factory)
            self.register_buffer(f"_{name}_{layer}", pool, persistent=False)

    def _pools(self, name: str) -> tuple[Tensor, ...]:
        return tuple(getattr(self, f"_{name}_{layer}") for layer in range(self._num_layers))


def _runs(added: list[range]) -> tuple[Run, ...]:
    runs: list[Run] = []
    token = 0
    for sequence, positions in enumerate(added):
        each = len(positions)
        if each > MAX_DECODED:
            runs.append(Run(sequence, token, 1, each, positions.stop))
        elif runs and runs[-1].each == each:
            runs[-1] = runs[-1]._replace(batch=runs[-1].batch + 1)
        else:
            runs.append(Run(sequence, token, 1, each, None))
        token += each
    return tuple(runs)
