"""The lines of DeepSeek's attention and indexer that `_latent.py` stands in for.

Each rule is a pattern of statements and their replacement, as `_rewrite.py` takes them.
"""

import re
import textwrap
from types import FunctionType
from typing import Any

from torch import Tensor
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from tileops.integrations.transformers import _latent
from tileops.integrations.transformers._own_attention import eager_function

_EXPAND = r"(?P<expand>key_states, value_states = self\.expand_kv\((?P<latents>\w+, \w+)\))\n"
_SELECT = r"(?P<select>(?:(?:topk_indices = |if self\.indexer is not None:|else:|    ).*\n)+)"
_ATTEND = (
    r"attention_interface: Callable = ALL_ATTENTION_FUNCTIONS\.get_interface\(.*\)\n"
    r"attn_output, attn_weights = attention_interface\(self, query_states, key_states, "
    r"value_states, attention_mask, dropout=0\.0 if not self\.training else "
    r"self\.attention_dropout, scaling=self\.scaling, {}\*\*kwargs\)"
)
_MASK = r"attention_mask = build_attention_mask_from_topk\(.*\)\n"
_SCORED = r"((?s:.*self\._score\(.*\n))"
_CACHE_5_17 = (
    r"if past_key_values is not None:\n    key_states, value_states = "
    r"past_key_values\.update\(key_states, value_states, self\.layer_idx\)\n"
)
_MASK_5_17 = (
    r"sparse_indices = None\nif self\.config\._attn_implementation in \('eager', 'sdpa'\):\n"
    r"(?:    .*\n)+else:\n    sparse_indices = topk_indices\n"
)


def _attending(function: str, arguments: str, caches: bool = False) -> Any:
    """With `caches`, the cache takes the latents, as it does in later releases."""

    def lines(found: re.Match[str]) -> str:
        latents, own = found["latents"], f"{found['expand']}\n{found['own']}"
        update = f"past_key_values.update({latents}, self.layer_idx)"
        return (
            f"if past_key_values is not None:\n    {latents} = {update}\n" * caches
            + found.groupdict().get("select", "")
            + f"attn_output = self.{function}(query_states, {latents}, {arguments}, kwargs)\n"
            + f"attn_weights = None\nif attn_output is None:\n{textwrap.indent(own, '    ')}"
        )

    return lines


def _scoring(found: re.Match[str]) -> str:
    own = textwrap.indent(found["products"] + found["sum"], "    ")
    scores = found["scores"]
    return f"{found['weights']}{scores} = self._score(q, k, weights)\nif {scores} is None:\n{own}"


_ATTENTION = (
    (f"{_EXPAND}(?P<own>{_ATTEND.format('')})", _attending("_decode", "attention_mask")),
    (
        f"{_EXPAND}{_SELECT}(?P<own>{_MASK}{_ATTEND.format('indices=topk_indices, ')})",
        _attending("_attend_sparsely", "topk_indices, None"),
    ),
    (
        f"{_EXPAND}{_CACHE_5_17}{_SELECT}"
        f"(?P<own>{_MASK_5_17}{_ATTEND.format('indices=sparse_indices, ')})",
        _attending("_attend_sparsely", "topk_indices, attention_mask", caches=True),
    ),
)
_INDEXER = (
    (
        r"(?P<products>scores = torch\.matmul\(q\.float\(\), k\.transpose\(-1, -2\)\.float\(\)"
        r"\.unsqueeze\(1\)\)(?:\nscores = F\.relu\(scores \* self\.softmax_scale\)|"
        r" \* self\.softmax_scale\nscores = F\.relu\(scores\))\n)"
        r"(?P<weights>(?:weights = (?!.*scores).*\n)+)"
        r"(?P<sum>(?P<scores>\w+) = torch\.matmul\(weights\.unsqueeze\(-2\), scores\)"
        r"\.squeeze\(-2\))",
        _scoring,
    ),
    (_SCORED + r"return select_indexer_tokens\((.*)\)", r"\1return self._select_tokens(\2)"),
    (
        _SCORED + r"topk = min\(self\.index_topk, index_scores\.shape\[-1\]\)\n"
        r"return index_scores\.topk\(topk, dim=-1\)\.indices\.to\(torch\.int32\)",
        r"\1return self._best(index_scores, self.index_topk)",
    ),
)
_FUNCTIONS = {
    "_decode": _latent.decode,
    "_attend_sparsely": _latent.attend_sparsely,
    "_score": _latent.score,
    "_best": staticmethod(_latent.best),
}
_OPS = {"_attend_sparsely": "sparse_mla", "_score": "index_scores"}


def rules(original: type, names: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    """For a class whose `forward` uses these names."""
    if "expand_kv" in names:
        return _ATTENTION if _skipped_code(original) == _KNOWN_CODE else ()
    return _INDEXER if "weights_proj" in names else ()


def members(changed: FunctionType) -> dict[str, Any]:
    """What a changed `forward` needs of its class. `own_op` is the op that `report` names."""
    names = changed.__code__.co_names
    found: dict[str, Any] = {name: _FUNCTIONS[name] for name in names if name in _FUNCTIONS}
    if "_select_tokens" in names:
        select = _with_our_topk(changed.__globals__["select_indexer_tokens"])
        found["_select_tokens"] = staticmethod(select)
    return found | {"own_op": next((_OPS[name] for name in names if name in _OPS), None)}


def _with_our_topk(select: FunctionType) -> FunctionType:
    """A copy, which keeps the model's own account of padding and packing."""
    own: Any = select.__globals__.get("select_topk_indices")

    def topk(scores: Tensor, count: int, *args: Any, **kwargs: Any) -> Tensor:
        found = _latent.best_or_none(scores, count)
        return own(scores, count, *args, **kwargs) if found is None else found.long()

    scope = {**select.__globals__, "select_topk_indices": topk}
    del scope["__name__"]  # Or `torch.compile` would look the names up in that module.
    return FunctionType(select.__code__, scope, None, select.__defaults__, select.__closure__)


def _skipped_code(kind: type) -> list[object]:
    """Of the functions that are no longer called, less their docstrings."""
    functions = getattr(kind, "expand_kv", None), eager_function(kind)
    codes = filter(None, (getattr(each, "__code__", None) for each in functions))
    return [(c.co_code, c.co_names, [x for x in c.co_consts if type(x) is not str]) for c in codes]


_KNOWN_CODE = _skipped_code(DeepseekV3Attention)
