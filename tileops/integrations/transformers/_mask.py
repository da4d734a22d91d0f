"""Transformers' mask hook: say a mask in `attention`'s terms, or refuse it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils.import_utils import is_tracing

from tileops_core.errors import UnsupportedError

_HOLES = (
    "an attention_mask with holes (padding between a row's tokens); pad on the left to generate"
)
_PATTERN = "this attention pattern (packed sequences, chunks, image blocks or a custom function)"


class Mask(NamedTuple):
    """Not a tensor, so that a model which computes with its mask fails instead of misreading it."""

    causal: bool
    window: tuple[int, int] | None
    keys: int
    q_len: Tensor | None = None
    kv_start: Tensor | None = None
    kv_len: Tensor | None = None

    @property
    def ndim(self) -> int:
        """Transformers takes anything but 2 to mean that the mask is already prepared."""
        return 4


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f'TileOPs attention cannot serve {what}. Call model.set_attn_implementation("eager") to '
        "run attention in PyTorch; linear layers and norms stay on TileOPs."
    )


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Runs once a forward pass for each type of layer. The arguments are transformers'."""
    if isinstance(attention_mask, Mask):  # `generate` prepares a static cache's mask in advance.
        return attention_mask
    if use_vmap:
        raise refusal(_PATTERN)
    causal = allow_is_bidirectional_skip is None  # Only bidirectional masks pass it.
    window = None
    if local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    mask = Mask(causal, window, kv_length)

    # Transformers allows a skip only if it has added nothing to the pattern but a window or chunks.
    skippable = allow_is_causal_skip or allow_is_bidirectional_skip
    plain = causal_mask_function if causal else bidirectional_mask_function
    chunked = getattr(config, "attention_chunk_size", None) is not None
    if mask_function is not plain and (chunked or not skippable):
        queries = torch.arange(q_length, device=device) + q_offset
        _check_pattern(mask, mask_function, batch_size, queries, kv_offset)

    # From here, positions count from the first key passed. A static cache has unused keys at the
    # end, and an offset tensor that it changes later, which this subtraction copies.
    first_query = q_offset - kv_offset
    positional = causal or window is not None
    end = first_query + q_length if positional else kv_length
    if attention_mask is not None:
        tokens = _token_keys(attention_mask, kv_offset, kv_length)
        if isinstance(end, Tensor) or is_tracing(tokens) or not tokens[:, :end].all():
            kv_start, kv_len = _span(tokens & (torch.arange(kv_length, device=device) < end))
            q_len = (kv_len - first_query).clamp(0, q_length).int() if positional else None
            return Mask(causal, window, kv_length, q_len, kv_start, kv_len)
    if not isinstance(end, Tensor) and end == kv_length:
        return mask
    kv_len = (torch.zeros(batch_size, dtype=torch.int32, device=device) + end).int()
    return Mask(causal, window, kv_length, kv_len=kv_len)


def _token_keys(attention_mask: Tensor, kv_offset: int, kv_length: int) -> Tensor:
    """Which of the keys passed are tokens. Those past the mask's end are not."""
    if attention_mask.dim() != 2:
        raise refusal(f"an attention_mask of shape {list(attention_mask.shape)}")
    tokens = attention_mask[:, kv_offset : kv_offset + kv_length]
    missing = kv_length - tokens.shape[1]
    return F.pad(tokens, (0, missing)) if missing else tokens


def _span(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's one run of tokens starts and stops."""
    start = tokens.int().argmax(1)
    stop = start + tokens.sum(1)
    beyond = torch.arange(tokens.shape[1], device=tokens.device) >= stop[:, None]
    _require(~(tokens & beyond).any(), _HOLES)
    return start.int(), stop.int()


def _check_pattern(
    mask: Mask, function: Callable[..., Tensor], batch_size: int, queries: Tensor, kv_offset: int
) -> None:
    """Compare `function` with `mask` on both sides of both ends of each query's keys.

    Transformers' own patterns give a query one run of keys, so its ends decide it.
    """
    left, right = mask.window or (mask.keys + kv_offset, 0 if mask.causal else mask.keys)
    queries = queries[None, None, :, None]
    low, high = queries - left, queries + right
    keys = torch.cat([low - 1, low, high, high + 1], -1).clamp(kv_offset, kv_offset + mask.keys - 1)
    rows = torch.arange(batch_size, device=queries.device)[:, None, None, None]
    visible = function(rows, torch.zeros_like(rows[:1]), queries, keys)
    _require((visible == ((keys >= low) & (keys <= high))).all(), _PATTERN)


def _require(condition: Tensor, what: str) -> None:
    if is_tracing(condition):  # A graph cannot read a value on the host.
        torch._assert_async(condition, f"TileOPs attention cannot serve {what}")
    elif not condition:
        raise refusal(what)
