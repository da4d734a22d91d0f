"""Give a model the quantised layers that its configuration names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from tileops.layers import FP8Linear, Int4Linear, Linear, MoE
from tileops.layers._quantized import BLOCK
from tileops_core.specs.int4.packing import check_group_size

# The latent layers read `kv_b_proj` as a matrix, and checkpoints hold the other two unquantised.
_KEPT = ("kv_b_proj", "weights_proj", "lm_head")
_FP8_FIELDS = {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0")}


class Quantisation:
    """Made from a configuration's `quantization_config`. Raises if TileOPs lacks that format."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._method = str(fields.get("quant_method")).lower()
        self._pow2_scale = fields.get("scale_fmt") == "ue8m0"
        self._convert: Callable[[nn.Linear], nn.Module]
        if self._method == "fp8" and fields.get("weight_block_size") in (BLOCK, list(BLOCK)):
            for name, known in _FP8_FIELDS.items():
                if fields.get(name) not in (None, *known):
                    raise ValueError(
                        f"its quantization_config's {name} must be {' or '.join(known)}, "
                        f"got {fields[name]!r}"
                    )
            self._convert = partial(FP8Linear.from_linear, pow2_scale=self._pow2_scale)
        elif self._method in ("gptq", "awq") and fields.get("bits") == 4:
            size, shuffled = fields.get("group_size", 128), bool(fields.get("desc_act"))
            self._convert = partial(_int4_like, group_size=size, shuffled=shuffled)
        else:
            raise ValueError(
                "its quantization_config must be fp8 in blocks of 128×128, or gptq or awq of "
                f"4 bits, got {dict(fields)}; run other layers inside `with tileops.autotune():`"
            )

    def apply(self, model: nn.Module) -> None:
        # Children first, so that shared experts are converted as other linear layers are.
        for module in reversed(list(model.modules())):
            if isinstance(module, MoE):
                if self._method != "fp8":
                    raise ValueError(f"TileOPs has FP8 experts, and none for {self._method}")
                module.experts.pow2_scale = self._pow2_scale
                module.quantize_fp8_()
            for name, child in module.named_children():
                # Routers stay: some subclass `Linear`, and some are too narrow to pack.
                if type(child) is Linear and name not in _KEPT and child.out_features % 8 == 0:
                    setattr(module, name, self._convert(child))


def _int4_like(linear: nn.Linear, group_size: int, shuffled: bool) -> Int4Linear:
    """Of the same sizes, from a random checkpoint. GPTQ's and AWQ's are alike once loaded."""
    (n, k), device = linear.weight.shape, linear.weight.device
    group_size = k if group_size == -1 else group_size
    check_group_size(group_size, k)
    columns = torch.randperm(k, device=device) if shuffled else torch.arange(k, device=device)
    g_idx = columns // group_size
    groups = int(g_idx.max()) + 1
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device=device)
    scales = linear.weight.new_full((groups, n), k**-0.5 / 8)
    checkpoint = words((k // 8, n)), words((groups, n // 8)), scales, g_idx, linear.bias
    return Int4Linear.from_gptq(*checkpoint, version=2)
