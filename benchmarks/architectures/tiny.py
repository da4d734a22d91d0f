"""A tiny model of any architecture, from its default configuration."""

import copy
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY, WIDTH, HEADS, HEAD = 128, 64, 4, 16
_MOST_PARAMETERS = 30_000_000
# The fields that get each size.
_SIZES = {
    VOCABULARY: """
        vocab_size vocab_size_per_layer_input decoder_vocab_size encoder_hash_byte_group_vocab
        max_position_embeddings n_positions max_seq_len max_target_positions intermediate_size
        ffn_dim n_inner d_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm
        feed_forward_size block_ff_dim dim_ff
    """,
    WIDTH: """
        hidden_size n_embd d_model d_embed emb_dim embed_dim embedding_size embedding_dim
        word_embed_proj_dim lru_width input_embedding_size output_embedding_size
        hidden_size_global moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        expert_intermediate_size projection_dim out_hidden_size attention_hidden_size
        shared_experts_intermediate_size adapter_in_dim adapter_out_dim
        adapter_input_size adapter_output_size mlp_only_intermediate_size
    """,
    # With few heads, many of an indexer's scores would tie at 0.
    32: """
        q_lora_rank kv_lora_rank o_lora_rank image_size index_n_heads
    """,
    HEAD: """
        head_dim global_head_dim swa_head_dim swa_v_head_dim d_kv d_head dim_head kv_channels
        v_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        index_head_dim indexer_head_dim mamba_d_state state_size ssm_state_size
        hidden_size_per_layer_input laurel_rank router_hidden_size
    """,
    8: """
        qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size mamba_chunk_size chunk_size
        index_topk
    """,
    6: """
        sliding_window sliding_window_size attention_chunk_size attention_window_size window_size
        local_attention
    """,
    HEADS: """
        num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads
        n_mamba_heads mamba_num_heads indexer_n_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num
    """,
    2: """
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts
        linear_num_key_heads o_groups
    """,
    1: """
        n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers
    """,
    0: """
        num_kv_shared_layers num_nextn_predict_layers
    """,
}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_decoder_layers",
    "num_encoder_layers",
    "num_blocks",
)
_KEY_HEADS = ("num_key_value_heads", "swa_num_key_value_heads", "num_kv_heads", "kv_n_heads")
_EXPERTS_USED = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "top_k_experts",
)
# Sizes that depend on others, and fields that a default configuration leaves out.
_MAMBA = {"mamba_d_head": 32}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_hidden_layers": 3}
_ZAMBA_LAYERS = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ROTATION = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
_CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {**_ROTATION, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": WIDTH, "hidden_size": WIDTH, "moe_top_k": HEADS},
    },
    "deepseek_v2": {"num_experts_per_tok": HEADS},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
    },
    "dots1": {"n_routed_experts": HEADS, "num_experts_per_tok": HEADS, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": HEAD},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": {**_MAMBA, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": None, "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 32},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    # It reseeds its dropout from the clock, so two stock runs would differ.
    "reformer": {
        "axial_pos_embds": False,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | _ZAMBA_LAYERS,
    "zamba2": _ZAMBA | _ZAMBA_LAYERS | {"mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
}


def tiny_config(model_type: str, all_experts: bool = False, **changes: Any) -> Any:
    """With `all_experts` every token uses each one, so that rounding cannot change the routing."""
    default = CONFIG_MAPPING[model_type]()
    return _shrink(default, all_experts, changes)


def _shrink(config: Any, all_experts: bool, changes: dict[str, Any]) -> Any:
    fields = {name: x for name, x in config.to_dict().items() if not name.startswith("_")}
    for name in ("transformers_version", "model_type", "per_layer_config", "output_attentions"):
        fields.pop(name, None)
    depth = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), None)
    depth = depth or getattr(config, "num_hidden_layers", None)
    by_layer = {n: x for n, x in fields.items() if isinstance(x, list) and len(x) == depth}
    kept = _one_of_each_kind(by_layer)
    heads = fields.get("num_attention_heads")
    for name, value in list(fields.items()):
        if isinstance(
            part := getattr(config, name, None) if name in config.sub_configs else None,
            PreTrainedConfig,
        ):
            fields[name] = _shrink(part, all_experts, {})
        elif name in by_layer:
            fields[name] = [_smaller(name, value[layer], all_experts) for layer in kept]
        elif name in _DEPTHS and value is not None:
            fields[name] = len(kept)
        elif name in _KEY_HEADS and value is not None:
            fields[name] = HEADS if value == heads else HEADS // 2
        else:
            fields[name] = _smaller(name, value, all_experts)
    if fields.get("qk_rope_head_dim") and "head_dim" in fields:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    if "is_decoder" in fields and not fields.get("is_encoder_decoder"):
        fields["is_decoder"] = True
    return type(config)(**fields | _CHANGES.get(config.model_type, {}) | changes)


def _one_of_each_kind(by_layer: dict[str, list[Any]]) -> list[int]:
    """The layers to keep: at least two."""
    kinds = [x for name, x in by_layer.items() if "type" in name or "rope" in name]
    firsts: dict[str, int] = {}
    for layer, kind in enumerate(zip(*kinds, strict=True)):
        firsts.setdefault(repr(kind), layer)
    found = list(firsts.values())[:4]
    return found if len(found) > 1 else [0, 0]


def _smaller(name: str, value: Any, all_experts: bool) -> Any:
    if name.endswith(("token_id", "token_index")) and value is not None:
        first = value[0] if isinstance(value, list) else value
        return first if name == "pad_token_id" and first < 3 else _token(name)
    if type(value) is not int or name not in _SHRUNK or value <= 1:
        return value
    return HEADS if all_experts and name in _EXPERTS_USED else _SHRUNK[name]


def _token(name: str) -> int:
    """Text uses the ids from 8."""
    known = ("pad", "bos", "eos", "image", "video", "audio")
    return known.index(word) if (word := name.partition("_")[0]) in known else 7


def tiny_model(config: Any, auto: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Equal configurations give equal weights, which both 16-bit types hold exactly."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(copy.deepcopy(config), dtype=torch.float32, **options)
        for weight in model.parameters():
            if weight.is_floating_point():
                # The default weights are too small, and the norms too plain, to show a mistake.
                spread = 0.1 if weight.dim() < 2 else 0.7 * max(weight.shape[-1], WIDTH) ** -0.5
                noisy = weight.data + spread * torch.randn(weight.shape)
                weight.data.copy_(noisy.bfloat16().half())
    return model.eval()


def check_size(config: Any) -> None:
    """A size that has a name of its own may have been missed, and could fill the memory."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"shrinking its sizes still leaves {size:,} parameters")
