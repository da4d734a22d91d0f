"""Transformers' loss for causal language models, on `cross_entropy` and `linear_cross_entropy`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from tileops.functional import cross_entropy, linear_cross_entropy
from tileops.integrations.transformers._fallback import Part, attempt, leave
from tileops.integrations.transformers._linear import Linear
from tileops.integrations.transformers._style import is_bare, member
from tileops.layers._plain import is_plain_tensor


def has_known_loss(model: Any) -> bool:
    """Whether it would call `ForCausalLMLoss`, which is also the default for an unknown type."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    by_type = LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    function = getattr(model, "_loss_function", by_type)
    known = function is ForCausalLMLoss or isinstance(function, CausalLoss)
    return known and code is not None and "loss_function" in code.co_names


class CausalLoss(Part):
    """A model's `loss_function`. It makes no float32 copy of the logits."""

    def __call__(
        self, logits: Tensor, labels: Any, vocab_size: int, *args: Any, **given: Any
    ) -> Any:
        loss = None
        if args or not is_plain_tensor(logits):
            leave(self, "its logits are not a plain tensor, or its options come by position")
        else:
            rows = logits.reshape(-1, vocab_size)
            loss = self.of(cross_entropy, (rows,), labels, given, out_dtype=torch.float32)
        return ForCausalLMLoss(logits, labels, vocab_size, *args, **given) if loss is None else loss

    def of(
        self,
        function: Callable[..., Tensor],
        tensors: tuple[Tensor, ...],
        labels: Tensor,
        given: dict[str, Any],
        **options: Any,
    ) -> Tensor | None:
        """`given` holds transformers' keywords, and `options` the op's."""
        ignored, items = given.get("ignore_index", -100), given.get("num_items_in_batch")
        target = given.get("shift_labels")
        if target is None:
            target = F.pad(labels[..., 1:], (0, 1), value=ignored)
        target = target.reshape(-1).to(tensors[0].device)
        options |= {"ignore_index": ignored, "reduction": "mean" if items is None else "sum"}
        loss = attempt(self, function, *tensors, target, **options)
        if loss is None or items is None:
            return loss
        return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def fused_loss(
    model: Any, hidden: Tensor, labels: Any, scale: Any, cap: Any, given: dict[str, Any]
) -> Tensor | None:
    """None if the model must form its logits."""
    head, loss = model.lm_head, model.__dict__.get("_loss_function")
    if labels is None or not model.training or not isinstance(loss, CausalLoss):
        return None
    if not (is_bare(head, Linear) and is_plain_tensor(hidden) and isinstance(scale, int | float)):
        return leave(loss, "its head has hooks, an adapter or shards, so the logits are formed")
    tensors = hidden.flatten(0, -2), member(head, "weight")
    options = {"bias": member(head, "bias"), "logit_scale": scale, "softcap": cap}
    return loss.of(linear_cross_entropy, tensors, labels, given, **options)
