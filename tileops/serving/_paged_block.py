"""One of each of `tileops.layers` that a model needs, at its sizes, on a paged cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from tileops.functional import add_rms_norm
from tileops.integrations.transformers import report
from tileops.layers import (
    DeepSeekSparseAttention,
    GatedMLP,
    GroupedQueryAttention,
    MoE,
    MultiHeadLatentAttention,
    PagedKVCache,
    PagedLatentCache,
    RMSNorm,
)
from tileops_core.specs.latent.packing import LATENT, WIDTH

CacheMaker = Callable[..., PagedKVCache | PagedLatentCache]
"""Takes the number of pages, their size, a device and a dtype."""

_LATENT_SIZES = (
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
_INDEXER_SIZES = ("index_n_heads", "index_head_dim", "index_topk")


class PagedBlock(nn.Module):
    """Made from a patched model, whose experts it takes over: a second set might not fit."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config, dtype = model.config, model.dtype
        self.is_latent = hasattr(config, "kv_lora_rank")
        self.is_sparse = hasattr(config, "index_topk")
        attentions, self.cache_makers = (
            _latent(config, self.is_sparse) if self.is_latent else _grouped(config)
        )
        self.norm = RMSNorm(config.hidden_size, 1e-6, dtype=dtype)
        self.attentions = nn.ModuleList(attentions).to(dtype)
        dense = GatedMLP(config.hidden_size, config.intermediate_size, dtype=dtype)
        self.mlps = nn.ModuleList([dense, *_mixtures(model)])

    def forward(self, x: Tensor, step: Any) -> None:
        for attention in self.attentions:
            normed, _ = add_rms_norm(attention(self.norm(x), step), x, self.norm.weight)
        for mlp in self.mlps:
            mlp(normed)
        self.mlps[0](normed, residual=x)  # As an attention layer's last product with a residual.


def _grouped(config: Any) -> tuple[list[nn.Module], list[CacheMaker]]:
    heads, span = config.num_attention_heads, getattr(config, "sliding_window", None)
    kinds = dict.fromkeys(getattr(config, "layer_types", None) or ["sliding_attention"])
    attentions = [
        GroupedQueryAttention(
            config.hidden_size,
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None),
            bias=bool(getattr(config, "attention_bias", False)),
            window=(span - 1, 0) if span and kind == "sliding_attention" else None,
            softcap=getattr(config, "attn_logit_softcapping", None),
            layer_idx=index,
        )
        for index, kind in enumerate(kinds)
    ]
    first = attentions[0]
    sizes: dict[str, Any] = {"num_kv_heads": first.num_kv_heads, "head_dim": first.head_dim}
    cache = partial(PagedKVCache, num_layers=len(attentions), **sizes)
    return [*attentions], [cache]


def _latent(config: Any, sparse: bool) -> tuple[list[nn.Module], list[CacheMaker]]:
    names = _LATENT_SIZES + _INDEXER_SIZES if sparse else _LATENT_SIZES
    attention = (DeepSeekSparseAttention if sparse else MultiHeadLatentAttention)(
        config.hidden_size,
        config.num_attention_heads,
        bias=bool(getattr(config, "attention_bias", False)),
        rope_interleave=getattr(config, "rope_interleave", True),
        **{name: getattr(config, name) for name in names},
    )
    width = config.kv_lora_rank + config.qk_rope_head_dim
    cache = partial(
        PagedLatentCache, width=width, index_head_dim=config.index_head_dim if sparse else None
    )
    packs = sparse and (config.kv_lora_rank, width) == (LATENT, WIDTH)
    return [attention], [cache, partial(cache, fp8=True)] if packs else [cache]


def _mixtures(model: Any) -> Iterator[MoE]:
    """`MoE` routes in other dtypes than transformers does, so it needs programs of its own."""
    config, replaced = model.config, report(model).replaced
    for name, block in list(model.named_modules()):
        if (replaced.get(f"{name}.gate"), replaced.get(f"{name}.experts")) != ("moe_route", "moe"):
            continue
        routing: dict[str, Any] = {"renormalize": getattr(config, "norm_topk_prob", True)}
        if hasattr(block.gate, "e_score_correction_bias"):
            routing |= {"scoring": "sigmoid", "scale": config.routed_scaling_factor}
            routing |= {"groups": config.n_group, "top_groups": config.topk_group}
        count, hidden, width = block.experts.down_proj.shape
        layer = MoE(
            hidden,
            width,
            count,
            block.gate.top_k,
            activation=block.experts.activation,
            device="meta",
            dtype=model.dtype,
            **routing,
        )
        layer.gate.to_empty(device=model.device).load_state_dict(block.gate.state_dict())
        layer.experts.load_state_dict(block.experts.state_dict(), assign=True)
        layer.shared_experts = getattr(block, "shared_experts", None)
        block.experts = layer.experts
        yield layer
