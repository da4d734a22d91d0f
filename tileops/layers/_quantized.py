"""Linear layers with quantised weights."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tileops.functional import gemm_fp8, gemm_int4, quantize_fp8
from tileops.layers._fixed import FixedBuffers
from tileops.layers._sizes import check_sizes, check_width
from tileops.quant import Int4Weight
from tileops_core.checks import FLOATS, FP8, check_axes, check_dtype, check_shape

BLOCK = (128, 128)
_INT4_BUFFERS = ("codes", "scales", "layout", "order")


def scale_shape(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // BLOCK[0]), -(-columns // BLOCK[1])


class _QuantizedLinear(FixedBuffers):
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _set_bias(self, bias: Tensor | None) -> None:
        if bias is not None:
            check_dtype("bias", bias, FLOATS)
            check_shape("bias", bias, (self.out_features,), "out_features")
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))


class FP8Linear(_QuantizedLinear):
    """A linear layer for inference, with DeepSeek-V3's FP8 weights and state dict.

    `weight` is e4m3, and `weight_scale_inv` holds a float32 factor for each 128×128 block. A call
    quantises its input in blocks of 1×128. The constructor takes `torch.nn.Linear`'s arguments and
    makes zeros, for `load_state_dict`; `dtype` is the bias's.
    """

    weight: Tensor
    weight_scale_inv: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features)
        shape = (out_features, in_features)
        self.register_buffer("weight", torch.zeros(shape, dtype=FP8, device=device))
        scales = torch.ones(scale_shape(*shape), dtype=torch.float32, device=device)
        self.register_buffer("weight_scale_inv", scales)
        self._set_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> Self:
        """Quantise a layer's weight, on the active backend. The layer stays as it is."""
        weight, bias = _parts(linear)
        return cls.from_checkpoint(*quantize_fp8(weight, BLOCK), bias)

    @classmethod
    def from_checkpoint(
        cls, weight: Tensor, weight_scale_inv: Tensor, bias: Tensor | None = None
    ) -> Self:
        """Use a checkpoint's tensors of these names, without copying them."""
        check_dtype("weight", weight, (FP8,))
        check_axes("weight", weight, ("out_features", "in_features"))
        blocks = scale_shape(*weight.shape)
        check_shape("weight_scale_inv", weight_scale_inv, blocks, "one for each 128×128 block")
        layer = cls(weight.shape[1], weight.shape[0], device="meta")
        layer.weight, layer.weight_scale_inv = weight.detach(), weight_scale_inv.detach().float()
        layer._set_bias(bias)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        codes, scales = quantize_fp8(x.reshape(-1, self.in_features))
        out = gemm_fp8(codes, self.weight, scales, self.weight_scale_inv, out_dtype=dtype)
        if self.bias is not None:
            out = out + self.bias.to(dtype)
        return out.view(*x.shape[:-1], self.out_features)


class Int4Linear(_QuantizedLinear):
    """A linear layer with a frozen `tileops.quant.Int4Weight`. Its input and bias get gradients.

    The state dict holds TileOPs's packing, with the packing's version, and loading one takes over
    its group size. The constructor takes `torch.nn.Linear`'s arguments and makes zeros, for
    `load_state_dict`; `dtype` is the bias's.
    """

    codes: Tensor
    scales: Tensor
    layout: Tensor
    order: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 128,
    ) -> None:
        super().__init__(in_features, out_features)
        dense = torch.empty(out_features, in_features, dtype=dtype, device="meta")
        shapes = Int4Weight.quantize(dense, group_size)._tensors()
        self._hold(
            {n: torch.zeros(t.shape, dtype=t.dtype, device=device) for n, t in shapes.items()}
        )
        self._set_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_weight(cls, weight: Int4Weight, bias: Tensor | None = None) -> Self:
        """Use a weight and a bias, without copying them."""
        if not isinstance(weight, Int4Weight):
            raise TypeError(f"weight must be an Int4Weight, got {type(weight).__name__}")
        layer = cls(weight.shape[1], weight.shape[0], device="meta", group_size=-1)
        layer._hold(weight._tensors())
        layer._set_bias(bias)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, group_size: int = 128) -> Self:
        """Quantise a layer's weight with `Int4Weight.quantize`. The layer stays as it is."""
        weight, bias = _parts(linear)
        return cls.from_weight(Int4Weight.quantize(weight, group_size), bias)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        version: int,
    ) -> Self:
        """Read a checkpoint's tensors of these names, as `Int4Weight.from_gptq` does."""
        weight = Int4Weight.from_gptq(qweight, qzeros, scales, g_idx, version=version)
        return cls.from_weight(weight, bias)

    @classmethod
    def from_awq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> Self:
        """Read a checkpoint's tensors of these names, as `Int4Weight.from_awq` does."""
        return cls.from_weight(Int4Weight.from_awq(qweight, qzeros, scales), bias)

    @property
    def weight(self) -> Int4Weight:
        return Int4Weight(self.codes, self.scales, self.order, self.layout)

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features)
        return gemm_int4(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.weight.group_size}"

    def _hold(self, tensors: Mapping[str, Tensor]) -> None:
        for name in _INT4_BUFFERS:
            self.register_buffer(name, tensors.get(name))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        given = {name: state[prefix + name] for name in _INT4_BUFFERS if prefix + name in state}
        whole = given.keys() >= {"codes", "scales", "layout"}
        if whole and Int4Weight._from_tensors(given).shape == self.weight.shape:
            # Groups and their order belong to the saved weight, so make room for them.
            held, device = self.weight._tensors(), self.codes.device
            fresh = {name: torch.empty_like(saved, device=device) for name, saved in given.items()}
            kept = {n: t for n, t in held.items() if n in given and t.shape == given[n].shape}
            self._hold(fresh | kept)
        super()._load_from_state_dict(state, prefix, *rest)


def _parts(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
    return linear.weight.detach(), None if linear.bias is None else linear.bias.detach().clone()
