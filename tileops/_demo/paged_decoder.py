"""A Llama's weights in `tileops.layers`, on a paged cache."""

from typing import Any

from torch import Tensor, nn

from tileops import layers
from tileops_core.errors import UnsupportedError

_PAGE = 16


class PagedDecoder(nn.Module):
    def __init__(self, stock: Any, capacity: int) -> None:
        super().__init__()
        config, width = stock.config, stock.config.hidden_size
        if config.model_type != "llama":
            raise UnsupportedError(
                f"only a Llama is built from the layers, not {config.model_type}"
            )
        heads = config.num_attention_heads, config.num_key_value_heads
        theta = config.rope_parameters["rope_theta"]

        def block(index: int) -> nn.ModuleDict:
            attention = layers.GroupedQueryAttention(
                width, *heads, rope_theta=theta, layer_idx=index, device="meta"
            )
            mlp = layers.GatedMLP(width, config.intermediate_size, device="meta")
            names = ("input_layernorm", "post_attention_layernorm")
            norms = {name: layers.RMSNorm(width, config.rms_norm_eps) for name in names}
            return nn.ModuleDict({"self_attn": attention, "mlp": mlp, **norms})

        self.embed_tokens = stock.model.embed_tokens
        self.layers: Any = nn.ModuleList(map(block, range(config.num_hidden_layers)))
        self.norm = layers.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = layers.Linear(width, config.vocab_size, bias=False, device="meta")
        weights = stock.model.state_dict() | {"lm_head.weight": stock.lm_head.weight}
        self.load_state_dict(weights, assign=True)
        sizes = (-(-capacity // _PAGE), _PAGE, heads[1], config.head_dim)
        self.cache = layers.PagedKVCache(*sizes, num_layers=len(self.layers)).to(
            stock.lm_head.weight
        )

    def forward(self, tokens: Tensor, step: layers.CacheStep) -> Tensor:
        """The last token's logits."""
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block.self_attn(block.input_layernorm(x), step, residual=x)
            x = block.mlp(block.post_attention_layernorm(x), residual=x)
        return self.lm_head(self.norm(x[-1:]))
