"""A pool of key and value pages, shared by many sequences."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tileops.functional import attention, attention_varlen, write_cache_
from tileops.layers._sizes import check_sizes
from tileops_core.checks import check_count


class CacheFullError(RuntimeError):
    """`PagedKVCache.append` needs more pages than are free. The cache is as it was."""


@dataclass(frozen=True, eq=False)
class CacheStep:
    """Where one forward pass's new tokens go, for every layer. `PagedKVCache.append` makes it.

    The `T` tokens are in the order of their `B` sequences. All index tensors are int32.
    """

    keys: tuple[Tensor, ...] = field(repr=False)
    values: tuple[Tensor, ...] = field(repr=False)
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

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Store the new tokens' `k` and `v`, and attend over all that their sequences hold.

        `q`, `k` and `v` are `[T, head, channel]`; the options are those of `attention`.
        """
        self._check(layer, k.shape, v.shape)
        keys, values = self.keys[layer], self.values[layer]
        if k.requires_grad or v.requires_grad:  # The pool must not keep their graph alive.
            keys, values = keys.detach(), values.detach()
        write_cache_(keys, k, self.slots)
        write_cache_(values, v, self.slots)
        options |= {"kv_len": self.kv_len, "block_table": self.block_table, "return_lse": False}
        batch, tokens = self.kv_len.shape[0], self.slots.shape[0]
        out: Tensor
        if tokens == batch * self._most_new:  # Equal counts can reach the decode kernels.
            out = attention(q.unflatten(0, (batch, self._most_new)), keys, values, **options)
            return out.flatten(0, 1)
        room = self.block_table.shape[1] * keys.shape[1]
        out = attention_varlen(
            q, keys, values, self.cu_seqlens, None, self._most_new, room, **options
        )
        return out

    def _check(self, layer: int, k_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> None:
        if not 0 <= layer < len(self.keys):
            raise ValueError(f"the cache has layers 0..{len(self.keys) - 1}, got layer {layer}")
        for name, shape, pool in (("k", k_shape, self.keys), ("v", v_shape, self.values)):
            needed = (self.slots.shape[0], *pool[layer].shape[2:])
            if tuple(shape) != needed:
                raise ValueError(
                    f"this step of the cache takes {name} of shape {list(needed)} (new tokens, "
                    f"key heads, head size), got {list(shape)}"
                )


@dataclass
class _Sequence:
    length: int = 0
    pages: list[int] = field(default_factory=list)


class PagedKVCache(nn.Module):
    """Keys and values for all layers of a model, in pages that sequences take as they grow.

    `keys[layer]` and `values[layer]` are `[num_pages, page_size, num_kv_heads, channel]`. They
    follow `.to()`, and are left out of the state dict. Not safe to change from several threads.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        num_layers: int = 1,
        v_head_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        check_sizes(num_pages=num_pages, page_size=page_size, num_layers=num_layers)
        check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim, v_head_dim=v_head_dim)
        # A tensor for each layer: Inductor copies the whole of one to write into a slice of it.
        for layer in range(num_layers):
            for name, width in (("keys", head_dim), ("values", v_head_dim)):
                shape = (num_pages, page_size, num_kv_heads, width)
                pool = torch.empty(shape, device=device, dtype=dtype)
                self.register_buffer(f"_{name}_{layer}", pool, persistent=False)
        self._num_pages, self._page_size = num_pages, page_size
        self._free_pages = list(reversed(range(num_pages)))
        self._sequences: dict[int, _Sequence] = {}
        self._next_id = 0

    @property
    def keys(self) -> tuple[Tensor, ...]:
        return tuple(self.buffers())[::2]

    @property
    def values(self) -> tuple[Tensor, ...]:
        return tuple(self.buffers())[1::2]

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

    def append(self, counts: Mapping[int, int]) -> CacheStep:
        """Make room for `counts[sequence]` more tokens in each sequence, or in none of them.

        Pass the result to every layer, which stores its keys and values there. It is valid until
        one of its sequences is truncated or freed.

        Raises:
            CacheFullError: if too few pages are free.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to token counts, got {counts!r}")
        for sequence, count in counts.items():
            check_count(f"the count for sequence {sequence}", count)
        before = [self._find(sequence) for sequence in counts]
        lengths = [old.length + count for old, count in zip(before, counts.values(), strict=True)]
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
        step = self._describe(before, after)  # First, as it may run out of device memory.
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

    def _describe(self, before: list[_Sequence], after: list[_Sequence]) -> CacheStep:
        keys, size = self.keys, self._page_size

        def indices(values: list[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=keys[0].device)

        added = [range(old.length, new.length) for old, new in zip(before, after, strict=True)]
        slots = [
            new.pages[position // size] * size + position % size
            for new, positions in zip(after, added, strict=True)
            for position in positions
        ]
        width = max((len(new.pages) for new in after), default=0)
        table = [new.pages + [-1] * (width - len(new.pages)) for new in after]
        return CacheStep(
            keys,
            self.values,
            slots=indices(slots),
            positions=indices([position for positions in added for position in positions]),
            cu_seqlens=indices([0, *accumulate(map(len, added))]),
            kv_len=indices([new.length for new in after]),
            block_table=indices(table).view(len(after), width),
            _most_new=max(map(len, added), default=0),
        )
