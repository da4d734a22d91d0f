"""Linear layers on `gemm`: PyTorch's, GPT-2's, and those that PEFT has given a LoRA adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from tileops import layers
from tileops.functional import gemm
from tileops.functional._fused import joined_gemm, low_rank_gemm
from tileops.integrations.transformers._fallback import attempt, offer
from tileops.integrations.transformers._style import Style, is_bare, member
from tileops.layers._fused import can_add, is_rows
from tileops.layers._plain import has_hooks
from tileops_core.torch_private import any_autocast_enabled


class Linear(Style, layers.Linear):
    op = "gemm"

    def fused(self, input: Tensor) -> Tensor | None:
        return _multiply(self, input, trans_b=True)


class Conv1D(Style):
    op = "gemm"

    def fused(self, x: Tensor) -> Tensor | None:
        return _multiply(self, x, trans_b=False)


def _multiply(module: Style, x: Tensor, trans_b: bool) -> Tensor | None:
    weight, bias = member(module, "weight"), member(module, "bias")
    if x.dim() != 1:
        return attempt(module, gemm, x, weight, bias, trans_b=trans_b)
    out = attempt(module, gemm, x[None], weight, bias, trans_b=trans_b)
    return None if out is None else out[0]


class LoraLinear(Style):
    """Whatever is not one plain, active adapter runs on PEFT's code, which calls our layers."""

    op = "low_rank_gemm"

    def fused(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if args or kwargs else self.adapted(x, None)

    def adapted(self: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
        downs = member(self, "lora_A")._modules
        active = [name for name in self.active_adapters if name in downs]
        if self.disable_adapters or self.merged or len(active) != 1 or not is_rows(x):
            return None
        (name,) = active
        base, down, up = (
            member(self, "base_layer"),
            downs[name],
            member(self, "lora_B")._modules[name],
        )
        if name in self.lora_variant or not all(is_bare(each, Linear) for each in (base, down, up)):
            return None
        weights = [member(each, "weight") for each in (base, down, up)]
        # PEFT would work in float32 here, where a young adapter's gradient does not underflow.
        narrowed = x.dtype is torch.float16 is not weights[1].dtype and not any_autocast_enabled()
        scale = self.scaling[name]
        if narrowed or member(up, "bias") is not None or not isinstance(scale, int | float):
            return None
        if residual is not None and not can_add(residual, x, weights[0]):
            return None
        dropout = member(self, "lora_dropout")._modules[name]
        dropped = x if type(dropout) is nn.Identity and not has_hooks(dropout) else dropout(x)
        rest = (member(base, "bias"), residual, None if dropped is x else dropped, float(scale))
        return offer(low_rank_gemm, x, *weights, *rest)


def project(x: Tensor, *modules: Any) -> tuple[Tensor, ...]:
    """Each of three layers' results."""
    if is_rows(x) and all(is_bare(each, Linear) for each in modules):
        tensors = [member(each, name) for name in ("weight", "bias") for each in modules]
        results = offer(joined_gemm, x, *tensors)
        if results is not None:
            return results
    return tuple([each(x) for each in modules])


def project_and_add(module: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return module(x)
    out = None
    if is_bare(module, LoraLinear):
        out = module.adapted(x, residual)
    elif is_bare(module, Linear) and is_rows(x) and can_add(residual, x, member(module, "weight")):
        out = offer(gemm, x, member(module, "weight"), member(module, "bias"), residual=residual)
    return residual + module(x) if out is None else out
