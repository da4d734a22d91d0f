"""Give a model the quantised layers that its configuration names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tileops._checkpoints.formats import read_format
from tileops._checkpoints.schemes import Float8, Int4, Scheme, check_experts
from tileops.integrations.transformers._experts import GptOssExperts
from tileops.layers import FP8Linear, Int4Linear, Linear, MoE
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import PackedExperts
from tileops.quant import Int4Weight
from tileops.quant._int4 import columns_in_group
from tileops_core.specs.experts.gate import Gate

# The latent layers read `kv_b_proj` as a matrix, and checkpoints hold the other two unquantised.
_KEPT = ("kv_b_proj", "weights_proj", "lm_head")


class Quantisation:
    """Made from a configuration's `quantization_config`. Raises if TileOPs lacks that format."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._format = read_format(fields)
        self._packed: dict[nn.Module, nn.Module] = {}

    def apply(self, model: nn.Module) -> None:
        """Only a transformers model has the names that the configuration's exceptions go by."""
        named, usual = hasattr(model, "config"), self._format.usual
        # Children first, so that shared experts are converted as other linear layers are.
        for path, module in reversed(list(model.named_modules())):
            if isinstance(module, MoE) and isinstance(usual, Float8):
                check_experts(usual)
                module.experts.pow2_scale = usual.pow2_scale
                module.quantize_fp8_()
            for name, child in module.named_children():
                if packed := self._in_4_bits(child):
                    setattr(module, name, packed)
                scheme = self._format.scheme(f"{path}.{name}") if named else usual
                # Routers stay: some subclass `Linear`, and some are too narrow to pack.
                linear = getattr(child, "original", type(child)) in (Linear, nn.Linear)
                if scheme and linear and name not in _KEPT and child.out_features % 8 == 0:
                    setattr(module, name, _like(child, scheme))

    def _in_4_bits(self, experts: Any) -> nn.Module | None:
        """Zeros, since only the calls matter. A patched model and its layers share one module."""
        usual = self._format.usual
        if isinstance(experts, Experts) and isinstance(usual, Int4):
            check_experts(usual)
            layout: Any = experts.down_proj.shape, Gate(experts.activation), (usual.group_size,) * 2
        elif isinstance(experts, GptOssExperts) and self._format.mxfp4:
            layout = experts.down_proj.mT.shape, experts.gate(experts), None, True
        else:
            return None
        if experts not in self._packed:
            factory = {"device": experts.down_proj.device, "dtype": experts.down_proj.dtype}
            self._packed[experts] = PackedExperts(*layout, **factory)
        return self._packed[experts]


def _like(linear: Any, scheme: Scheme) -> nn.Module:
    """The layer that a checkpoint would give. All 4-bit formats are alike once loaded."""
    (n, k), device = linear.weight.shape, linear.weight.device
    if device.type == "meta" and isinstance(scheme, Int4):  # There are no values to pack.
        layer = scheme.empty(
            n, k, bias=linear.bias is not None, device=device, dtype=linear.weight.dtype
        )
        layer.order = layer._unshuffled(device) if scheme.shuffled else None
        return layer
    if isinstance(scheme, Float8):
        options = {"pow2_scale": scheme.pow2_scale, "per_channel": scheme.per_channel}
        return FP8Linear.from_linear(linear, **options)
    assert isinstance(scheme, Int4)
    columns = (torch.randperm if scheme.shuffled else torch.arange)(k, device=device)
    g_idx = columns // columns_in_group(scheme.group_size, k)
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    scales = linear.weight.new_full((scheme.groups(k), n), k**-0.5 / 8)
    weight = Int4Weight._from_codes(codes, scales, torch.full_like(scales, 8), g_idx, None)
    return Int4Linear.from_weight(weight, linear.bias)
