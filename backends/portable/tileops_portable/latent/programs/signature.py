"""The types of the tensors of a program for latent attention."""

from tileops_portable.attention.programs.shares import scratch_types
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.language import Buffer, optional, strided
from tileops_portable.latent.attention import CODES, ROTARY, SCALES, LatentVariant


def latent_signature(variant: LatentVariant, partials: str = "float32") -> tuple[Buffer, ...]:
    """The types of `q`, `cache`, `scales`, `rotary`, `kv_len`, `block_table`, `out`, `lse`,
    `partials` and `directory`. A packed cache comes as three views."""
    q, _, _, out, lse = head_tensors(variant.attention, variant.dim, variant.v_dim)
    caches = (
        strided("cache", (None, None, variant.dim), variant.dtype),
        optional(1, None),
        optional(1, None),
    )
    if variant.packed:
        codes = strided("cache", (None, None, CODES), "float8_e4m3fn")
        caches = (
            codes,
            strided("scales", (*codes.shape[:2], SCALES), "float32"),
            strided("rotary", (*codes.shape[:2], ROTARY), "bfloat16"),
        )
    lengths = side_tensors(variant.attention)[3:]
    return q, *caches, *lengths, out, lse, *scratch_types(variant.widths[1], partials)
