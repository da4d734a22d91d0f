"""Linear attention, the gated delta rule, and their backwards."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import check_flag
from tileops_core.spec import Backward, Output, Spec
from tileops_core.specs.attention.rules import check_like
from tileops_core.specs.subquadratic import layouts, recurrence
from tileops_core.specs.subquadratic.packing import edge_bounds


class _Recurrent(Spec):
    added: tuple[str, ...] = ("cu_seqlens",)
    checked = ("cu_seqlens",)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        return edge_bounds(given["cu_seqlens"], given["q"].shape[1])

    def added_form(self, tensors: Mapping[str, Any]) -> str | None:
        if "log_decay" in tensors and len(tensors["log_decay"].shape) == 4:
            return "a decay for each channel"
        return "grouped heads" if tensors["q"].shape[2] != tensors["v"].shape[2] else None


class _Forward(_Recurrent):
    outputs = ("out", "final_state")
    autocast = ("q", "k", "v")
    backward_cost = 3.0

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        return layouts.forward(**arguments)


class LinearAttention(_Forward):
    """`S_t = exp(log_decay_t) S_{t-1} + k_tᵀ v_t` and `out_t = scale q_t S_t`."""

    name = "linear_attention"

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        scale: float | None = None,
    ) -> tuple[Output, ...]:
        return recurrence.check_call(q, k, v, state, cu_seqlens, scale, log_decay=log_decay)

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grad, grad_state = backward.grads
        found = backward.run(
            "linear_attention_backward",
            grad=grad,
            grad_state=grad_state,
            decay_gradient="log_decay" in backward.needed,
            **backward.arguments,
        )
        return dict(zip(self.tensor_names, found, strict=False))

    def flops(self, q: Tensor, v: Tensor, **_: Any) -> int:
        """Each token writes the state once and reads it once."""
        return 4 * v.numel() * q.shape[3]


_FORWARD = LinearAttention()


class LinearAttentionBackward(_Recurrent):
    """The gradients of `linear_attention`. Without `decay_gradient`, `dlog_decay` is empty."""

    name = "linear_attention_backward"
    outputs = ("dq", "dk", "dv", "dlog_decay", "dstate")

    def infer(
        self,
        grad: Tensor,
        grad_state: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        scale: float | None = None,
        decay_gradient: bool = False,
    ) -> tuple[Output, ...]:
        out, final = _FORWARD.infer(q, k, v, log_decay, state, cu_seqlens, scale)
        check_like(out, "as the forward's output", grad=grad)
        check_like(final, "as the forward's final state", grad_state=grad_state)
        check_flag("decay_gradient", decay_gradient)
        dlog_decay = Output((0,), q.dtype)
        if decay_gradient:
            if log_decay is None:
                raise ValueError("log_decay is required with decay_gradient, got None")
            dlog_decay = Output(log_decay.shape, log_decay.dtype)
        dstate = final if state is None else Output(state.shape, state.dtype)
        return *(Output(x.shape, x.dtype) for x in (q, k, v)), dlog_decay, dstate

    def reference(self, decay_gradient: bool, **arguments: Any) -> tuple[Tensor, ...]:
        *dqkv, dlog_decay, dstate = layouts.backward(self._by_token, **arguments)
        return *dqkv, dlog_decay if decay_gradient else dlog_decay.new_zeros(0), dstate

    def _by_token(
        self,
        grad: Tensor,
        grad_state: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None,
        state: Tensor | None,
        scale: float | None,
    ) -> tuple[Tensor, ...]:
        dq, dk, dv, dlog_decay = map(torch.zeros_like, (q, k, v, q[..., 0]))
        tokens, pull = recurrence.tokens_of(q, k, v, log_decay), grad_state.to(q.dtype)
        first = recurrence.first_state(k, v, log_decay, state)
        for t, before, after in recurrence.backwards(tokens, first):
            token, row = tokens[t], recurrence.scale_of(q, scale) * grad[:, t, :, None]
            pull = pull + token.q.mT * row
            dq[:, t] = (row @ after.mT)[:, :, 0]
            dk[:, t] = (token.v @ pull.mT)[:, :, 0]
            dv[:, t] = (token.k @ pull)[:, :, 0]
            pull = (token.decay * pull).to(q.dtype)
            dlog_decay[:, t] = (pull * before).sum((2, 3))
        return dq, dk, dv, dlog_decay, pull

    def flops(self, **arguments: Any) -> int:
        return int(_FORWARD.backward_cost * _FORWARD.flops(**arguments))


class GatedDeltaRule(_Forward):
    """With `S' = exp(log_decay_t) S_{t-1}`, `S_t = S' + beta_t k_tᵀ (v_t - k_t S')`, and
    `out_t = scale q_t S_t`."""

    name = "gated_delta_rule"
    added = ("cu_seqlens", "normalize_qk")

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        scale: float | None = None,
        normalize_qk: bool = False,
    ) -> tuple[Output, ...]:
        check_flag("normalize_qk", normalize_qk)
        return recurrence.check_call(
            q, k, v, state, cu_seqlens, scale, log_decay=log_decay, beta=beta
        )

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grad, grad_state = backward.grads
        found = backward.run(
            "gated_delta_rule_backward", grad=grad, grad_state=grad_state, **backward.arguments
        )
        return dict(zip(self.tensor_names, found, strict=False))

    def flops(self, q: Tensor, v: Tensor, **_: Any) -> int:
        """Each token writes the state once and reads it twice."""
        return 6 * v.numel() * q.shape[3]


_DELTA_RULE = GatedDeltaRule()


class GatedDeltaRuleBackward(_Recurrent):
    """The gradients of `gated_delta_rule`."""

    name = "gated_delta_rule_backward"
    added = GatedDeltaRule.added
    outputs = ("dq", "dk", "dv", "dlog_decay", "dbeta", "dstate")

    def infer(
        self,
        grad: Tensor,
        grad_state: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        scale: float | None = None,
        normalize_qk: bool = False,
    ) -> tuple[Output, ...]:
        out, final = _DELTA_RULE.infer(
            q, k, v, log_decay, beta, state, cu_seqlens, scale, normalize_qk
        )
        check_like(out, "as the forward's output", grad=grad)
        check_like(final, "as the forward's final state", grad_state=grad_state)
        dstate = final if state is None else Output(state.shape, state.dtype)
        return *(Output(x.shape, x.dtype) for x in (q, k, v, log_decay, beta)), dstate

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        return layouts.backward(self._by_token, **arguments)

    def _by_token(
        self,
        grad: Tensor,
        grad_state: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor | None,
        scale: float | None,
    ) -> tuple[Tensor, ...]:
        dq, dk, dv, dlog_decay, dbeta = map(torch.zeros_like, (q, k, v, log_decay, beta))
        tokens, pull = recurrence.tokens_of(q, k, v, log_decay, beta), grad_state.to(q.dtype)
        first = recurrence.first_state(k, v, log_decay, state)
        for t, before, after in recurrence.backwards(tokens, first):
            token, row = tokens[t], recurrence.scale_of(q, scale) * grad[:, t, :, None]
            faded, pull = (token.decay * before).to(q.dtype), pull + token.q.mT * row
            miss, felt = token.v - token.k @ faded, token.k @ pull
            written, of_v = ((beta[:, t, :, None, None] * x).to(q.dtype) for x in (miss, felt))
            dq[:, t] = (row @ after.mT)[:, :, 0]
            dk[:, t] = (written @ pull.mT - of_v @ faded.mT)[:, :, 0]
            dv[:, t], dbeta[:, t] = of_v[:, :, 0], (felt * miss).sum((2, 3))
            pull = (token.decay * (pull - token.k.mT * of_v)).to(q.dtype)
            dlog_decay[:, t] = (pull * before).sum(3 if log_decay.dim() == 4 else (2, 3))
        return dq, dk, dv, dlog_decay, dbeta, pull

    def flops(self, **arguments: Any) -> int:
        return int(_DELTA_RULE.backward_cost * _DELTA_RULE.flops(**arguments))
