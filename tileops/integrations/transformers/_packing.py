"""Find where packed sequences start, and refuse them if the model cannot keep them apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.utils import import_utils
from transformers.utils.import_utils import is_tracing

from tileops.integrations.transformers._mask import Mask
from tileops_core.errors import UnsupportedError

# A graph that cannot count its sequences has room for this many, beside one for each row and one
# for every so many tokens. Each costs the kernel a little, even if it is empty.
_SPARE_SEQUENCES, _TOKENS_PER_SEQUENCE = 16, 128
_TOO_MANY = "TileOPs has no room for so many packed sequences in a graph; pass cu_seq_lens_q and _k"
_RECURRENT = (
    "this model's recurrent or convolutional layers would carry one packed sequence into the "
    "next; put each sequence in a row of its own"
)
_RECURRENT_LAYERS = ("linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "recurrent")


def bounds_of(starts: Tensor, may_count: bool) -> Tensor | None:
    """From `[B, S - 1]`, which says whether each token but a row's first starts a sequence.

    Counting the sequences breaks a compiled graph, which `may_count` allows outside the layers.
    """
    traced = is_tracing(starts)
    if not traced and not may_count and not starts.any():
        return None
    edges = F.pad(starts, (1, 0), value=True).flatten()
    if not traced or (may_count and is_dynamo_compiling()):
        bounds = F.pad(edges, (0, 1), value=True).nonzero()[:, 0].int()
        torch._check(bounds.shape[0] > 1)  # The compiler cannot know.
        return bounds if traced or bounds.shape[0] > starts.shape[0] + 1 else None
    room = starts.shape[0] + _SPARE_SEQUENCES + edges.shape[0] // _TOKENS_PER_SEQUENCE
    begun = edges.cumsum(0)
    torch._assert_async(begun[-1] <= room, _TOO_MANY)
    return torch.searchsorted(begun, torch.arange(1, room + 2, device=edges.device)).int()


def find_bounds(
    mask: Mask, given: dict[str, Any], position_ids: Tensor | None, recurrences_pack: bool
) -> tuple[Tensor, Tensor] | None:
    """The queries' and the keys' bounds, if sequences are packed. `given` is the hook's kwargs.

    With `recurrences_pack`, the model's recurrent layers honour the bounds that it is given.
    """
    of_queries: Any = given.get("cu_seq_lens_q")
    of_keys: Any = given.get("cu_seq_lens_k")
    _, _, queries, keys = mask.shape
    explicit = (of_queries is not None or of_keys is not None) and _is_over_text(mask)
    if explicit:
        if keys != queries:
            raise UnsupportedError(
                "TileOPs cannot keep packed sequences apart in a static cache or after cached "
                "tokens; pass cu_seq_lens_q with use_cache=False"
            )
        of_queries = (of_keys if of_queries is None else of_queries).to(mask.device)
        of_keys = of_queries if of_keys is None else of_keys.to(mask.device)
    elif mask.restarts is not None and position_ids is not None:
        of_queries = of_keys = _restart_bounds(mask, position_ids)
    else:
        of_queries = of_keys = mask.bounds
    if of_queries is None:
        return None
    kept_apart = (explicit and recurrences_pack) or recurrences_take_bounds(given)
    if count_recurrent_layers(mask.config) and not kept_apart:
        whole_rows = (of_queries % queries == 0).all()
        if is_tracing(whole_rows):
            torch._assert_async(whole_rows, _RECURRENT)
        elif not whole_rows:
            raise UnsupportedError(_RECURRENT)
    return of_queries, of_keys


def _is_over_text(mask: Mask) -> bool:
    """Models pass the text's bounds on to their image and audio encoders as well."""
    config = mask.config
    return hasattr(config, "vocab_size") and not getattr(config, "is_encoder_decoder", False)


def _restart_bounds(mask: Mask, position_ids: Tensor) -> Tensor | None:
    """With a cache or a mask, transformers ignores packing, though `position_ids` show it."""
    assert mask.restarts is not None
    if mask.restarts:
        return mask.restarts[0]
    if position_ids.shape[1:] != (mask.shape[3],):
        return None
    starts = (position_ids[:, 1:] == 0).expand(mask.shape[0], -1).to(mask.device)
    if mask.tokens is not None:  # Padding often has position 0, and so has the token after it.
        starts = starts & mask.tokens[:, 1:] & (mask.tokens.cumsum(1)[:, :-1] > 0)
    bounds = bounds_of(starts, may_count=False)
    if not is_dynamo_compiling():
        mask.restarts.append(bounds)
    return bounds


def count_recurrent_layers(config: Any) -> int:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return len([kind for kind in kinds or () if kind in _RECURRENT_LAYERS])


def recurrences_take_bounds(given: dict[str, Any]) -> bool:
    """Transformers' own recurrences ignore these arguments, and other packages' honour them."""
    bounds = given.get("cu_seq_lens_q")
    marked = bounds is not None and bounds.is_cuda and given.get("seq_idx") is not None
    return marked and _has_recurrence_kernels()


@torch.compiler.assume_constant_result
def _has_recurrence_kernels() -> bool:
    scans = (
        import_utils.is_flash_linear_attention_available()
        or import_utils.is_mamba_2_ssm_available()
    )
    return bool(scans and import_utils.is_causal_conv1d_available())
