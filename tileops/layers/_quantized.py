"""Linear layers with quantised weights."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tileops.functional import gemm_int4, quantize_fp8
from tileops.layers import _frozen
from tileops.layers._fixed import FixedBuffers
from tileops.layers._frozen import BLOCK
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

_INT4_BUFFERS = ("codes", "scales", "layout", "order")


def scale_shape(rows: int, columns: int, per_channel: bool = False) -> tuple[int, int]:
    return (rows, 1) if per_channel else (-(-rows // BLOCK[0]), -(-columns // BLOCK[1]))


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


class QuantizedLinear(FixedBuffers, nn.Linear):
    """It is a `torch.nn.Linear` so that PEFT finds and wraps it."""

    weight: Any
    bias: Any
    mesh: Any = None
    """The device mesh, once `tileops.parallel` has left it one rank's part."""
    compute_dtype = None
    """PEFT casts adapters to this if it is there, and else to the dtype of the codes."""

    def __init__(self, in_features: int, out_features: int) -> None:
        nn.Module.__init__(self)  # `nn.Linear`'s would make a dense weight.
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features)
        return self._product(x, self.bias)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense `[out_features, in_features]` weight."""
        raise NotImplementedError

    @property
    def W_q(self) -> Any:  # noqa: N802
        """Only where this is there does PEFT call `dequantize`, as DoRA must for its norms."""
        return self.weight

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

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


class FP8Linear(QuantizedLinear, BlockScaled):
    """A linear layer with frozen FP8 weights, and DeepSeek-V3's state dict.

    `weight` is e4m3, and `weight_scale_inv` holds a float32 factor for each 128×128 block. A call
    quantises its input in blocks of 1×128. The constructor takes `torch.nn.Linear`'s arguments and
    makes zeros, for `load_state_dict`; `dtype` is the bias's. Scales load from floats, and from
    e8m0 as `float8_e8m0fnu` or `uint8`. Its input and bias get a dense layer's gradients.

    Args:
        pow2_scale: round the input's scales up to powers of two, as a configuration with
            `scale_fmt="ue8m0"` asks. It is no part of the state dict.
        per_channel: `weight_scale_inv` is `[out_features, 1]`, and each token has one scale.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    pow2_scale: bool = False
    per_channel: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        pow2_scale: bool = False,
        per_channel: bool = False,
    ) -> None:
        super().__init__(in_features, out_features)
        check_flag("pow2_scale", pow2_scale)
        check_flag("per_channel", per_channel)
        self.pow2_scale, self.per_channel = pow2_scale, per_channel
        shape = (out_features, in_features)
        self.register_buffer("weight", torch.zeros(shape, dtype=FP8, device=device))
        scales = torch.ones(scale_shape(*shape, per_channel), dtype=torch.float32, device=device)
        self.register_buffer("weight_scale_inv", scales)
        self._set_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, pow2_scale: bool = False, per_channel: bool = False
    ) -> Self:
        """Quantise a layer's weight, on the active backend. The layer stays as it is."""
        weight, bias = _parts(linear)
        block = (1, linear.in_features) if per_channel else BLOCK
        tensors = *quantize_fp8(weight, block, pow2_scale=pow2_scale), bias
        return cls.from_checkpoint(*tensors, pow2_scale=pow2_scale, per_channel=per_channel)

    @classmethod
    def from_checkpoint(
        cls,
        weight: Tensor,
        weight_scale_inv: Tensor,
        bias: Tensor | None = None,
        *,
        pow2_scale: bool = False,
        per_channel: bool = False,
    ) -> Self:
        """Use a checkpoint's tensors of these names, without copying them."""
        check_dtype("weight", weight, (FP8,))
        check_axes("weight", weight, ("out_features", "in_features"))
        n, k = weight.shape
        meaning = "one for each row" if per_channel else "one for each 128×128 block"
        check_shape("weight_scale_inv", weight_scale_inv, scale_shape(n, k, per_channel), meaning)
        layer = cls(k, n, device="meta", pow2_scale=pow2_scale, per_channel=per_channel)
        layer.weight = weight.detach()
        layer.weight_scale_inv = float_scales("weight_scale_inv", weight_scale_inv)
        layer._set_bias(bias)
        return layer

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight.zero_()
        self.weight_scale_inv.fill_(1)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return _frozen.dequantize(self.weight, self.weight_scale_inv, dtype)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = x.device.type
        lowered = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if lowered else x.dtype
        rows = x.reshape(-1, self.in_features)
        span = self.in_features if self.per_channel else BLOCK[1]
        out = _frozen.linear(rows, self.weight, self.weight_scale_inv, span, self.pow2_scale, dtype)
        if bias is not None:
            out = out + bias.to(dtype)
        return out.view(*x.shape[:-1], self.out_features)


class Int4Linear(QuantizedLinear):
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
    def weight(self) -> Int4Weight:  # type: ignore[override]
        return Int4Weight(self.codes, self.scales, self.order, self.layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weight.dequantize(dtype)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return gemm_int4(x, self.weight, bias)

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
    if isinstance(linear, QuantizedLinear):
        raise TypeError(f"linear is quantised already: it is an {type(linear).__name__}")
    return linear.weight.detach(), None if linear.bias is None else linear.bias.detach().clone()
