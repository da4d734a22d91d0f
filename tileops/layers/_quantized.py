"""Linear layers with quantised weights."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tileops.functional import gemm_fp8, gemm_int4, quantize_fp8
from tileops.layers._fixed import FixedBuffers
from tileops.layers._sizes import check_sizes, check_width
from tileops.quant import Int4Weight
from tileops.quant._int4 import check_layout
from tileops_core.checks import (
    FLOATS,
    FP8,
    INDICES,
    check_axes,
    check_dtype,
    check_flag,
    check_shape,
)
from tileops_core.specs.int4 import packing

BLOCK = (128, 128)
_INT4_BUFFERS = ("codes", "scales", "layout", "order")


def scale_shape(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // BLOCK[0]), -(-columns // BLOCK[1])


def float_scales(name: str, scales: Tensor) -> Tensor:
    """As float32. A byte `b` is e8m0, which is `2 ** (b - 127)`, or NaN for 255."""
    check_dtype(name, scales, (*FLOATS, torch.float8_e8m0fnu, torch.uint8))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.detach().float()


class BlockScaled(FixedBuffers):
    """Loads its float32 buffers named `*_scale_inv` from any format that checkpoints use."""

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        keys = [prefix + name for name in self._buffers if name.endswith("_scale_inv")]
        decoded = {key: float_scales(key, state[key]) for key in keys if key in state}
        super()._load_from_state_dict({**state, **decoded}, prefix, *rest)


class _QuantizedLinear(FixedBuffers):
    bias: Tensor | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features

    def reset_parameters(self) -> None:
        """Make zeros, as the constructor does."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _set_bias(self, bias: Tensor | None) -> None:
        if bias is not None:
            check_dtype("bias", bias, FLOATS)
            check_shape("bias", bias, (self.out_features,), "out_features")
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))


class FP8Linear(_QuantizedLinear, BlockScaled):
    """A linear layer for inference, with DeepSeek-V3's FP8 weights and state dict.

    `weight` is e4m3, and `weight_scale_inv` holds a float32 factor for each 128×128 block. A call
    quantises its input in blocks of 1×128. The constructor takes `torch.nn.Linear`'s arguments and
    makes zeros, for `load_state_dict`; `dtype` is the bias's. Scales load from floats, and from
    e8m0 as `float8_e8m0fnu` or `uint8`.

    Args:
        pow2_scale: round the input's scales up to powers of two, as a configuration with
            `scale_fmt="ue8m0"` asks. It is no part of the state dict.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    pow2_scale: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        pow2_scale: bool = False,
    ) -> None:
        super().__init__(in_features, out_features)
        check_flag("pow2_scale", pow2_scale)
        self.pow2_scale = pow2_scale
        shape = (out_features, in_features)
        self.register_buffer("weight", torch.zeros(shape, dtype=FP8, device=device))
        scales = torch.ones(scale_shape(*shape), dtype=torch.float32, device=device)
        self.register_buffer("weight_scale_inv", scales)
        self._set_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, pow2_scale: bool = False) -> Self:
        """Quantise a layer's weight, on the active backend. The layer stays as it is."""
        weight, bias = _parts(linear)
        codes, scales = quantize_fp8(weight, BLOCK, pow2_scale=pow2_scale)
        return cls.from_checkpoint(codes, scales, bias, pow2_scale=pow2_scale)

    @classmethod
    def from_checkpoint(
        cls,
        weight: Tensor,
        weight_scale_inv: Tensor,
        bias: Tensor | None = None,
        *,
        pow2_scale: bool = False,
    ) -> Self:
        """Use a checkpoint's tensors of these names, without copying them."""
        check_dtype("weight", weight, (FP8,))
        check_axes("weight", weight, ("out_features", "in_features"))
        blocks = scale_shape(*weight.shape)
        check_shape("weight_scale_inv", weight_scale_inv, blocks, "one for each 128×128 block")
        layer = cls(weight.shape[1], weight.shape[0], device="meta", pow2_scale=pow2_scale)
        layer.weight = weight.detach()
        layer.weight_scale_inv = float_scales("weight_scale_inv", weight_scale_inv)
        layer._set_bias(bias)
        return layer

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight.zero_()
        self.weight_scale_inv.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features)
        device = x.device.type
        lowered = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if lowered else x.dtype
        codes, scales = quantize_fp8(x.reshape(-1, self.in_features), pow2_scale=self.pow2_scale)
        out = gemm_fp8(codes, self.weight, scales, self.weight_scale_inv, out_dtype=dtype)
        if self.bias is not None:
            out = out + self.bias.to(dtype)
        return out.view(*x.shape[:-1], self.out_features)


class Int4Linear(_QuantizedLinear):
    """A linear layer with a frozen `tileops.quant.Int4Weight`. Its input and bias get gradients.

    The state dict holds TileOPs's packing, with the packing's version, and loading one takes over
    its group size and its order of columns. The constructor takes `torch.nn.Linear`'s arguments
    and makes zeros, for `load_state_dict`; `dtype` is the bias's.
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
        group_size: int | None = None,
        carry: bool = True,
    ) -> Self:
        """Read a checkpoint's tensors of these names, as `Int4Weight.from_gptq` does."""
        weight = Int4Weight.from_gptq(
            qweight, qzeros, scales, g_idx, version=version, group_size=group_size, carry=carry
        )
        return cls.from_weight(weight, bias)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
    ) -> Self:
        """Read a checkpoint's tensors of these names, as `Int4Weight.from_awq` does."""
        weight = Int4Weight.from_awq(qweight, qzeros, scales, group_size=group_size)
        return cls.from_weight(weight, bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.codes.zero_()
        self.scales.zero_()
        self.order = None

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Every layer has the key, so that a loader which goes by a new layer's keys keeps it.
        if self.order is None:
            destination[prefix + "order"] = self._unshuffled(self.codes.device)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Any of the tensors may come alone, as from a checkpoint in several files."""
        given = {name: state[prefix + name] for name in _INT4_BUFFERS if prefix + name in state}
        for name in given.keys() & {"codes", "scales"}:  # Loading would cast them without a word.
            check_dtype(prefix + name, given[name], (torch.int32,))
        if "layout" in given:
            check_layout(given["layout"])
            version, *sizes = given["layout"].shape
            if version == 1 and given.keys() == {"codes", "scales", "layout"}:
                given["order"] = self._unshuffled(given["codes"].device)
            given["layout"] = given["layout"].new_empty(packing.VERSION, *sizes)
        fits = all(self._fits(name, tensor) for name, tensor in given.items())
        if fits and "order" in given:
            _check_order(prefix + "order", given["order"])
        if fits and "layout" in given:
            self._regroup(given["layout"].shape[3])
        if self.order is None:
            self.order = self._unshuffled(self.codes.device)
        try:
            state = {**state, **{prefix + name: tensor for name, tensor in given.items()}}
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            # The kernels are faster with no order.
            if self.order.is_meta or self.order.equal(self._unshuffled(self.order.device)):
                self.order = None

    def _fits(self, name: str, tensor: Tensor) -> bool:
        """Whether it is for a layer of these sizes. PyTorch reports those that are not."""
        if name == "layout":
            return tensor.shape[1:3] == (self.out_features, self.in_features)
        return name != "order" or tensor.shape == (self.in_features,)

    def _regroup(self, group_size: int) -> None:
        """Make room for a saved weight's groups."""
        sizes = self.out_features, self.in_features, group_size
        packing.check_group_size(group_size, self.in_features)
        self.layout = self.layout.new_empty(packing.VERSION, *sizes, 0)
        if (shape := packing.packed_shapes(*sizes)[1]) != self.scales.shape:
            self.scales = self.scales.new_zeros(shape)

    def _unshuffled(self, device: torch.device) -> Tensor:
        return torch.arange(self.in_features, dtype=torch.int32, device=device)


def _check_order(name: str, order: Tensor) -> None:
    check_dtype(name, order, INDICES)
    if not order.is_meta and not order.sort().values.equal(
        torch.arange(len(order), dtype=order.dtype, device=order.device)
    ):
        raise ValueError(f"{name} must hold each of 0..{len(order) - 1} once")


def _parts(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
    return linear.weight.detach(), None if linear.bias is None else linear.bias.detach().clone()
