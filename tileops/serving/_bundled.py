"""The calls whose programs a bundle holds."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch

from tileops.functional import attention, attention_varlen, write_cache_
from tileops.integrations.transformers import _twin, patch
from tileops.serving._server import Server
from tileops_core.compiling.listing import rehearsal
from tileops_core.plugin import Call

_CPU = torch.device("cpu")
# A bundle takes every configuration of a call, so these need only reach every kernel and option.
_BATCHES = (1, 2, 9, 33, 128)
_LENGTHS = (1, 2, 5, 9, 17, 33, 130, 600, 4100)
_MOST_TOKENS = 8200
_TRAINED = ((1, 8), (1, 24), (2, 64), (2, 2048))
_BATCHING_PAGE = 256
_LORA_RANKS = (16, 64)


def serving_calls(config: Any, dtype: torch.dtype, page_sizes: list[int] | None) -> list[Call]:
    server = Server(config, dtype, _CPU, page_sizes, rehearsing=True)
    return server.list_calls(
        [s for s in product(_BATCHES, _LENGTHS) if s[0] * s[1] <= _MOST_TOKENS]
    )


def batching_calls(config: Any, dtype: torch.dtype) -> list[Call]:
    """The attention of transformers' continuous batching, on its default pages."""
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    span = getattr(config, "sliding_window", None)
    options: dict[str, Any] = {
        "causal": True,
        "softcap": getattr(config, "attn_logit_softcapping", None),
    }
    pool = torch.empty(64, _BATCHING_PAGE, key_heads, width, dtype=dtype)
    with rehearsal() as calls:
        for rows, batch in product(_LENGTHS + _BATCHES, _BATCHES):
            q, cu = pool.new_empty(rows, heads, width), torch.zeros(batch + 1, dtype=torch.int32)
            for keys, window in product((rows, 1 << 14), {None, span and (span - 1, 0)}):
                k = pool.flatten(0, 1)[:keys]
                attention_varlen(q, k, k, cu, cu, rows, keys, window=window, **options)
            lengths, table = cu.new_zeros(rows), cu.new_zeros(rows, batch)
            write_cache_(pool, q[:, :key_heads].contiguous(), lengths.long())
            attention(q[:, None], pool, pool, kv_len=lengths, block_table=table, **options)
    return calls


def training_calls(config: Any, dtype: torch.dtype) -> list[Call]:
    """Of every weight, also as float32 under autocast, and of LoRA if PEFT is installed."""
    calls = []
    for (weights, lora), fused in product([*_ways_to_train(dtype)], (False, True)):
        model = patch(_twin.twin_of(config, weights, lora), fused_loss=fused)
        with rehearsal() as found, torch.autocast("cpu", dtype, weights != dtype):
            for shape in _TRAINED:
                tokens = torch.zeros(shape, dtype=torch.long)
                for padding, packed in ((0, False), (1, False), (0, True)):
                    _twin.train(model, tokens, padding, packed)
        calls += found
    return calls + [replace(call, deterministic=True) for call in calls if "attention" in call.op]


def _ways_to_train(dtype: torch.dtype) -> Iterator[tuple[torch.dtype, Any]]:
    yield from ((dtype, None), (torch.float32, None))
    if find_spec("peft"):
        from peft import LoraConfig

        for rank in _LORA_RANKS:
            yield dtype, LoraConfig(r=rank, target_modules="all-linear")
