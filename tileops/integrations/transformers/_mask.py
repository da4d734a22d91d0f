"""What a model passes around in place of its attention mask."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import sdpa_mask


@dataclass(eq=False)
class Mask:
    """A mask in `attention`'s terms, with no entry for each pair of query and key.

    Positions count from the first key passed. To a model that computes with its mask, it is the
    tensor that eager attention would have got.
    """

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device | str
    causal: bool
    window: tuple[int, int] | None = None
    first_query: int | Tensor = 0
    config: Any = None
    skippable: bool = False
    """Whether transformers would let SDPA do without a mask, if there is no padding."""
    tokens: Tensor | None = None
    """`[B, keys]`, False at padding."""
    padding: Literal["span", "right", "any"] = "span"
    """`span`: `kv_start` and `kv_len` say it all. `right`: so they do, but some queries lie past
    `kv_len`. `any`: only `tokens` says which keys count."""
    kv_start: Tensor | None = None
    kv_len: Tensor | None = None
    bounds: Tensor | None = None
    """The cumulative lengths of packed sequences, with the batch's rows laid end to end."""
    restarts: list[Tensor | None] | None = None
    """A list if `position_ids` may yet show packing. The first layer leaves the bounds in it."""
    pattern: Tensor | None = None
    """The whole boolean mask, if the fields above cannot describe it."""
    used: Tensor | None = None
    """The tensor that the model has computed with, and may have changed."""
    kept: dict[str, Any] | None = None
    """What one layer has built for the next."""

    def boolean(self, may_skip: bool) -> Tensor | None:
        """SDPA's mask, which is None where its `is_causal` says the same."""
        if self.pattern is not None:
            return self.pattern
        batch, _, queries, keys = self.shape
        left, right = self.reach()
        skip = may_skip and self.skippable
        return sdpa_mask(
            batch_size=batch,
            q_length=queries,
            kv_length=keys,
            q_offset=self.first_query,
            mask_function=lambda row, head, q, k: (k >= q - left) & (k <= q + right),
            attention_mask=self.tokens,
            local_size=None if self.window is None else self.window[0] + self.causal,
            allow_is_causal_skip=skip and self.causal,
            allow_is_bidirectional_skip=skip and not self.causal,
            device=self.device,
        )

    def reach(self) -> tuple[int, int]:
        """How far a query sees behind and ahead of its position."""
        everything = self.shape[2] + self.shape[3]
        return self.window or (everything, 0 if self.causal else everything)

    def blind(self) -> Tensor:
        """`[B, queries, 1, 1]`: whether a query sees nothing but padding."""
        assert self.tokens is not None
        _, _, queries, keys = self.shape
        left, right = self.reach()
        positions = torch.arange(queries, device=self.device) + self.first_query
        before = F.pad(self.tokens.cumsum(1), (1, 0))
        low, high = (positions - left).clamp(0, keys), (positions + right + 1).clamp(0, keys)
        return (before[:, low] == before[:, high])[..., None, None]

    def once(self, name: str, build: Any) -> Any:
        """`build()`, kept for later layers. A compiler merges the repeats by itself."""
        if is_compiling():
            return build()
        if self.kept is None:
            self.kept = {}
        if name not in self.kept:
            self.kept[name] = build()
        return self.kept[name]

    # The rest makes it pass for a tensor.

    @property
    def ndim(self) -> int:
        """Transformers takes anything but 2 to mean that the mask is already prepared."""
        return 4

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Attention moves the lengths to its own device, so only a cast needs the tensor."""
        casts = any(isinstance(x, torch.dtype | Tensor) for x in (*args, *kwargs.values()))
        return self.tensor().to(*args, **kwargs) if casts or self.used is not None else self

    def tensor(self) -> Tensor:
        if self.used is None:
            seen = within_sequences(self.boolean(may_skip=False), self.bounds, self.shape)
            self.used = additive(seen, self.dtype)
        return self.used

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    __hash__ = object.__hash__


def _forward_operators() -> None:
    """Python looks operators up on the class, and never asks `__getattr__` for them."""
    binary = ("add", "sub", "mul", "truediv", "and", "or")
    for name in (*binary, "eq", "ne", "lt", "le", "gt", "ge", "neg", "getitem", "setitem"):
        apply = getattr(operator, f"__{name}__")
        setattr(Mask, f"__{name}__", lambda mask, *args, apply=apply: apply(mask.tensor(), *args))
        if name in binary:
            setattr(Mask, f"__r{name}__", lambda mask, x, apply=apply: apply(x, mask.tensor()))


_forward_operators()


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """Eager attention's form of a boolean mask."""
    return torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def within_sequences(mask: Any, bounds: Tensor | None, shape: tuple[int, ...]) -> Any:
    """A boolean or additive mask that also hides each packed sequence from the others."""
    if bounds is None:
        return mask
    batch, _, length, _ = shape
    rows = torch.arange(batch * length, device=mask.device, dtype=bounds.dtype)
    sequence = torch.searchsorted(bounds.to(mask.device), rows, right=True).view(batch, 1, length)
    same = sequence[..., None] == sequence[..., None, :]
    if mask.dtype is torch.bool:
        return mask & same
    return torch.where(same, mask, torch.finfo(mask.dtype).min)
