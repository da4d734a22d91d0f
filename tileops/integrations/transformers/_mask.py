"""Transformers' mask hook: say a mask in `attention`'s terms, or refuse it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

from tileops_core.errors import UnsupportedError

_HOLES = (
    "an attention_mask with holes (padding between a row's tokens); pad on the left to generate"
)
_PATTERN = "this attention pattern (chunks, image blocks or a custom function)"
_CAPTURED_PACKING = (
    "packing that only position_ids show, in a CUDA graph; pass cu_seq_lens_q and _k"
)
_TRACED_PACKING = "position_ids that restart, with a cache on, in a graph; pass use_cache=False"


class Mask(NamedTuple):
    """Not a tensor, so that a model which computes with its mask fails instead of misreading it."""

    causal: bool
    window: tuple[int, int] | None
    keys: int
    q_len: Tensor | None = None
    kv_start: Tensor | None = None
    kv_len: Tensor | None = None
    bounds: Tensor | None = None
    """The cumulative lengths of packed sequences, with the batch's rows laid end to end."""
    restarts: list[Tensor | None] | None = None
    """A list if `position_ids` may yet show packing. The first layer leaves the bounds in it."""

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
    first_step = not isinstance(q_offset, Tensor) and q_offset == 0 and q_length == kv_length
    packable = first_step and causal and attention_mask is None and not chunked
    if mask_function is not plain and (chunked or not skippable):
        rows = torch.arange(batch_size, device=device)[:, None, None, None]
        queries = (torch.arange(q_length, device=device) + q_offset)[None, None, :, None]
        sees = partial(mask_function, rows, torch.zeros_like(rows[:1]))
        if packable:
            return _packed(mask, sees, queries, batch_size)
        _check_pattern(mask, sees, queries, kv_offset)
    elif packable:
        return Mask(causal, window, kv_length, restarts=[])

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


def restart_bounds(found: list[Tensor | None], position_ids: Tensor, batch: int) -> Tensor | None:
    """With a cache on, transformers makes no mask for packing, though `position_ids` show it."""
    if not found:
        starts = position_ids[:, 1:] == 0
        if is_tracing(starts):  # Counting them here would break the graph inside a layer.
            _require(~starts.any(), _TRACED_PACKING)
            return None
        found.append(_bounds(starts.expand(batch, -1)) if starts.any() else None)
    return found[0]


def _packed(mask: Mask, sees: Callable[..., Tensor], queries: Tensor, batch_size: int) -> Mask:
    """A sequence starts at each query that cannot see the token before it."""
    starts = ~sees(queries, (queries - 1).clamp(min=0)).expand(batch_size, 1, -1, 1)
    _check_pattern(mask, sees, queries, 0, (queries * starts).cummax(2).values)
    starts = starts[:, 0, 1:, 0]
    if not is_compiling() and is_cuda_stream_capturing():  # Counting them is a host read.
        _require(~starts.any(), _CAPTURED_PACKING)
        return mask
    return Mask(mask.causal, mask.window, mask.keys, bounds=_bounds(starts))


def _bounds(starts: Tensor) -> Tensor:
    """From `[B, S - 1]`, which says whether each token but a row's first starts a sequence."""
    edges = F.pad(F.pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True)
    bounds = edges.nonzero()[:, 0].int()
    torch._check(bounds.shape[0] > 1)  # The compiler cannot know.
    return bounds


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
    mask: Mask,
    sees: Callable[..., Tensor],
    queries: Tensor,
    kv_offset: int,
    first: Tensor | int = 0,
) -> None:
    """Compare `sees` with `mask` on both sides of both ends of each query's keys.

    Transformers' own patterns give a query one run of keys, so its ends decide it. `first` is
    where each query's sequence starts.
    """
    left, right = mask.window or (mask.keys + kv_offset, 0 if mask.causal else mask.keys)
    low, high = torch.broadcast_tensors((queries - left).clamp(min=first), queries + right)
    keys = torch.cat([low - 1, low, high, high + 1], -1).clamp(kv_offset, kv_offset + mask.keys - 1)
    _require((sees(queries, keys) == ((keys >= low) & (keys <= high))).all(), _PATTERN)


def _require(condition: Tensor, what: str) -> None:
    if is_tracing(condition):  # A graph cannot read a value on the host.
        torch._assert_async(condition, f"TileOPs attention cannot serve {what}")
    elif not condition:
        raise refusal(what)
