"""A mixture of experts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tileops.functional import gemm, moe, moe_route, quantize_fp8
from tileops.layers import _frozen
from tileops.layers._fixed import FixedBuffers, refuse_codes
from tileops.layers._frozen import BLOCK
from tileops.layers._mlp import GatedMLP
from tileops.layers._plain import forwards_of, has_own_ops, is_plain
from tileops.layers._quantized import BlockScaled, FP8Linear, QuantizedLinear, scale_shape
from tileops.layers._sizes import check_sizes, check_width
from tileops_core.checks import FP8, check_choice, check_count, check_flag
from tileops_core.dispatch import OPERATORS
from tileops_core.specs.rows.activation_backward import ACTIVATIONS

_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """In float32 or wider, since rounded logits tie. `weight` may be wider than `x`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if has_own_ops(weight):
        return F.linear(x.to(weight.dtype), weight).to(wide)
    rounded = weight.to(x.dtype)
    logits = gemm(x, rounded, out_dtype=wide)
    if weight.itemsize > x.itemsize:  # Tensor cores take 16 bits, so add what rounding lost.
        logits = logits + gemm(x, (weight - rounded).detach().to(x.dtype), out_dtype=wide)
    return logits


class Router(FixedBuffers):
    """Gives the logits, weights and expert ids, as transformers' routers do."""

    e_score_correction_bias: Tensor | None

    def __init__(
        self, hidden_size: int, experts: int, k: int, options: dict[str, Any], **factory: Any
    ) -> None:
        super().__init__()
        self.top_k, self._options = k, options
        self.weight = _parameter(experts, hidden_size, **factory)
        bias = None
        if options["scoring"] == "sigmoid":
            bias = torch.zeros(experts, dtype=torch.float32, device=self.weight.device)
        self.register_buffer("e_score_correction_bias", bias)
        logits = torch.empty(1, experts, device="meta")
        OPERATORS["moe_route"].spec.infer(logits=logits, bias=None, k=k, **options)

    def reset_parameters(self) -> None:
        _initialise(self.weight)
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = router_logits(x, self.weight)
        ids, weights = moe_route(
            logits, self.top_k, bias=self.e_score_correction_bias, **self._options
        )
        return logits, weights, ids

    def extra_repr(self) -> str:
        shown = {"top_k": self.top_k, **self._options}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class Experts(BlockScaled):
    """Has the parameters of `MixtralExperts`, or as FP8 buffers those of `FP8Experts`."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    down_proj_scale_inv: Tensor
    pow2_scale: bool = False

    def __init__(
        self, count: int, hidden: int, width: int, activation: str, fp8: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.activation = activation
        device = factory["device"]
        for name, shape in (("gate_up_proj", (2 * width, hidden)), ("down_proj", (hidden, width))):
            if fp8:
                scales = torch.ones(count, *scale_shape(*shape), dtype=torch.float32, device=device)
                self._hold(name, torch.zeros(count, *shape, dtype=FP8, device=device), scales)
            else:
                self.register_parameter(name, _parameter(count, *shape, **factory))

    @property
    def fp8(self) -> bool:
        return self.down_proj.dtype is FP8

    def reset_parameters(self) -> None:
        for name in _EXPERT_WEIGHTS:
            if self.fp8:
                getattr(self, name).zero_()
                getattr(self, f"{name}_scale_inv").fill_(1)
            else:
                _initialise(getattr(self, name))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._mix(x, ids, weights, partial(getattr, self))

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, get: Callable[[str], Any]) -> Tensor:
        """`get` gives a tensor by its name. `tileops.parallel` passes one rank's part."""
        matrices = get("gate_up_proj"), get("down_proj")
        if not self.fp8:
            return moe(x, *matrices, ids, weights, activation=self.activation)
        held = *matrices, self.gate_up_proj_scale_inv, self.down_proj_scale_inv
        return _frozen.experts(x, ids, weights, held, self.activation, self.pow2_scale)

    def quantize_(self) -> None:
        # Both before either is replaced, so that an error leaves the layer whole.
        found = {name: _quantized(getattr(self, name), self.pow2_scale) for name in _EXPERT_WEIGHTS}
        for name, (codes, scales) in found.items():
            delattr(self, name)
            self._hold(name, codes, scales)

    def extra_repr(self) -> str:
        count, hidden, width = self.down_proj.shape
        return f"{count} of {hidden}×{width}, activation={self.activation}, fp8={self.fp8}"

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        refuse_codes(self, state, prefix, "an MoE made with fp8=True")
        super()._load_from_state_dict(state, prefix, *rest)

    def _hold(self, name: str, codes: Tensor, scales: Tensor) -> None:
        self.register_buffer(name, codes)
        self.register_buffer(f"{name}_scale_inv", scales)


class MoE(nn.Module):
    """A router and its experts. No call waits for the device, so it goes into a CUDA graph.

    It takes the state dict of `MixtralSparseMoeBlock` and `Qwen3MoeSparseMoeBlock`, and with
    `scoring="sigmoid"` and shared experts that of `DeepseekV3MoE`.

    Args:
        intermediate_size: the width of one expert.
        top_k: how many experts each token goes to.
        scoring, renormalize, scale, groups, top_groups: as in `tileops.functional.moe_route`.
            With `"sigmoid"`, the float32 buffer `gate.e_score_correction_bias` is its `bias`.
        num_shared_experts: how many more experts take every token.
        fp8: make empty FP8 experts, shared ones too, for `load_state_dict`. They are frozen.
        pow2_scale: as in `FP8Linear`, for all experts once they are in FP8.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str = "silu",
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
        num_shared_experts: int = 0,
        fp8: bool = False,
        pow2_scale: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        check_sizes(num_experts=num_experts, top_k=top_k)
        check_count("num_shared_experts", num_shared_experts)
        check_choice("activation", activation, ACTIVATIONS)
        check_flag("pow2_scale", pow2_scale)
        self.hidden_size = hidden_size
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        routing = {"scoring": scoring, "renormalize": renormalize, "scale": scale}
        routing |= {"groups": groups, "top_groups": top_groups}
        self.gate = Router(hidden_size, num_experts, top_k, routing, **factory)
        self.experts = Experts(
            num_experts, hidden_size, intermediate_size, activation, fp8, **factory
        )
        self.experts.pow2_scale = pow2_scale
        self.shared_experts = None
        if width := num_shared_experts * intermediate_size:
            self.shared_experts = GatedMLP(hidden_size, width, activation=activation, **factory)
            if fp8:
                for name, linear in self._shared_linears():
                    sizes = linear.in_features, linear.out_features
                    empty = FP8Linear(*sizes, bias=False, device=device, pow2_scale=pow2_scale)
                    setattr(self.shared_experts, name, empty)

    def reset_parameters(self) -> None:
        """Initialise the router and all experts as the constructor does, as after `to_empty`."""
        for module in self.modules():
            if module is not self and (reset := getattr(module, "reset_parameters", None)):
                reset()

    def forward(self, x: Tensor) -> Tensor:
        """`x` is `[..., hidden_size]`, and so is the result."""
        check_width(x, self.hidden_size)
        tokens = x.reshape(-1, self.hidden_size)
        _, weights, ids = self.gate(tokens)
        out = self.experts(tokens, ids, weights)
        if self.shared_experts is not None:
            out = out + self.shared_experts(tokens)
        return out.view(x.shape)

    def quantize_fp8_(self) -> Self:
        """Quantise the experts in place, on the active backend, as `fp8=True` holds them."""
        for name, linear in self._shared_linears():
            # Its class may be one of `patch`'s. An adapter shows by the tensors that it adds.
            adapted = linear.state_dict().keys() - {"weight", "bias"}
            if adapted or not is_plain(linear, forwards_of(type(linear))):
                raise ValueError(
                    f"shared_experts.{name} has a hook, an adapter or a tensor subclass, which "
                    "quantising would drop; add it afterwards"
                )
        convert = partial(FP8Linear.from_linear, pow2_scale=self.experts.pow2_scale)
        shared = {name: convert(linear) for name, linear in self._shared_linears()}
        if not self.experts.fp8:
            self.experts.quantize_()
        for name, quantized in shared.items():
            setattr(self.shared_experts, name, quantized)
        return self

    def _shared_linears(self) -> list[tuple[str, nn.Linear]]:
        children = () if self.shared_experts is None else self.shared_experts.named_children()
        linears = [(name, child) for name, child in children if isinstance(child, nn.Linear)]
        return [(name, child) for name, child in linears if not isinstance(child, QuantizedLinear)]


def _parameter(*shape: int, **factory: Any) -> nn.Parameter:
    return nn.Parameter(_initialise(torch.empty(shape, **factory)))


def _initialise(weight: Tensor) -> Tensor:
    bound = weight.shape[-1] ** -0.5  # As in `torch.nn.Linear`.
    return nn.init.uniform_(weight, -bound, bound)


def _quantized(matrices: Tensor, pow2_scale: bool) -> tuple[Tensor, Tensor]:
    pairs = (quantize_fp8(each, BLOCK, pow2_scale=pow2_scale) for each in matrices.detach())
    codes, scales = zip(*pairs, strict=True)
    return torch.stack(codes), torch.stack(scales)
