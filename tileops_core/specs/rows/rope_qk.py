"""The rotation of an attention layer's keys, together with what goes beside it."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import check_axes, check_flag, check_same_dtype, check_shape
from tileops_core.errors import UnsupportedError
from tileops_core.spec import Backward, Output, Run, Spec
from tileops_core.specs.attention.write_cache import WriteCache
from tileops_core.specs.rows.rms_norm import RMSNorm, check_norm
from tileops_core.specs.rows.rope import Rope

_NORM_OPTIONS = ("eps", "weight_offset")


class RopeQK(Spec):
    """`rope` of `q` and of `k`, after `rms_norm` over each head if there are weights.

    With `whole`, the tables have an entry for each channel that turns, as transformers' do, and a
    pair becomes `(a·cos_a - b·sin_a, b·cos_b + a·sin_b)`. `inverse` gives the transpose of that.
    """

    name = "rope_qk"
    outputs = ("q_out", "k_out")
    constants = ("cos", "sin")
    saved_only_beside = MappingProxyType({"q": "q_weight", "k": "k_weight"})

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        whole: bool = False,
        inverse: bool = False,
    ) -> tuple[Output, ...]:
        check_flag("whole", whole)
        check_shape("sin", sin, tuple(cos.shape), "as cos")
        if whole and (cos.dim() == 0 or cos.shape[-1] % 2):
            raise ValueError(f"whole tables must be [..., 2 * pairs], got {list(cos.shape)}")
        halves = [_half(table, 0) if whole else table for table in (cos, sin)]
        outputs = tuple(Rope().infer(x, *halves, False, inverse)[0] for x in (q, k))  # type: ignore
        check_same_dtype("k", k, "q", q)
        check_shape("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]), "as q, but for its heads")
        if (q_weight is None) != (k_weight is None):
            raise ValueError("q_weight and k_weight must be given together")
        check_norm(q, q_weight, eps, weight_offset)
        check_norm(k, k_weight, eps, weight_offset)
        if q_weight is not None and k_weight is not None:
            check_same_dtype("k_weight", k_weight, "q_weight", q_weight)
        return outputs

    def reference(self, cos: Tensor, sin: Tensor, **given: Any) -> tuple[Tensor, ...]:
        if not given["whole"]:
            cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        first, second = _half(sin, 0), _half(sin, 1)
        signed = torch.cat([second, -first] if given["inverse"] else [-first, second], -1)
        width, results = cos.shape[-1], []
        for name in "qk":
            x, weight = given[name], given[f"{name}_weight"]
            if weight is not None:
                (x,) = RMSNorm().reference(x, weight, *map(given.__getitem__, _NORM_OPTIONS))
            part = x[..., :width]
            turned = part * cos[..., None, :] + part.roll(width // 2, -1) * signed[..., None, :]
            results.append(torch.cat([turned.to(x.dtype), x[..., width:]], -1))
        return tuple(results)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        turning = {name: given[name] for name in ("cos", "sin", "inverse")}
        if given["q_weight"] is not None:
            q, k = (run("rms_norm", **_norm_of(name, given))[0] for name in "qk")
            return run(self.name, q=q, k=k, whole=given["whole"], **turning)
        if given["whole"]:
            return ()
        return tuple(run("rope", x=given[name], **turning)[0] for name in "qk")

    def flops(self, q: Tensor, k: Tensor, **_: Any) -> int:
        return 3 * (q.numel() + k.numel())

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        if backward.needed & set(self.constants):
            raise UnsupportedError("rope_qk gives its tables no gradient; rope does")
        given = backward.arguments
        turning = {name: given[name] for name in ("cos", "sin", "whole")}
        grads = dict(zip("qk", backward.grads, strict=True))
        turned = backward.run(self.name, **grads, **turning, inverse=not given["inverse"])
        found = dict(zip("qk", turned, strict=True))
        for name in "qk" if given["q_weight"] is not None else "":
            found[name], found[f"{name}_weight"] = backward.run(
                "rms_norm_backward", grad=found[name], **_norm_of(name, given)
            )
        return found


class WriteRotated(Spec):
    """`write_cache_` of `rope(k)` into `keys`, and of `v` into `values`, for a cache's own step.
    Its slots never repeat, so nothing looks for that."""

    name = "write_rotated_"
    outputs = ()
    mutates = ("keys", "values")
    checked = ("slots",)
    as_given = ("slots",)

    def infer(
        self,
        keys: Tensor,
        values: Tensor,
        k: Tensor,
        v: Tensor,
        slots: Tensor,
        cos: Tensor,
        sin: Tensor,
    ) -> tuple[Output, ...]:
        check_axes("keys", keys, ("page", "row", "head", "channel"))
        check_shape("values", values, tuple(keys.shape), "as keys")
        for name, tensor in (("values", values), ("k", k), ("v", v)):
            check_same_dtype(name, tensor, "keys", keys)
        Rope().infer(k, cos, sin)
        return WriteCache().infer(keys, k, slots) + WriteCache().infer(values, v, slots)

    def reference(
        self, keys: Tensor, values: Tensor, slots: Tensor, **x: Any
    ) -> tuple[Tensor, ...]:
        wide = torch.promote_types(keys.dtype, torch.float32)
        (k,) = Rope().reference(*(x[n].to(wide) for n in ("k", "cos", "sin")), False, False)  # type: ignore
        write = WriteCache().reference
        return *write(keys, k.to(keys.dtype), slots, None), *write(values, x["v"], slots, None)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        (k,) = run("rope", x=given["k"], cos=given["cos"], sin=given["sin"])
        run("write_cache_", cache=given["keys"], values=k, slots=given["slots"])
        return run("write_cache_", cache=given["values"], values=given["v"], slots=given["slots"])

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield Bound("slots", given["slots"], -1, given["keys"].shape[:2].numel() - 1)

    def flops(self, k: Tensor, **_: Any) -> int:
        return 3 * k.numel()


def _half(table: Tensor, which: int) -> Tensor:
    pairs = table.shape[-1] // 2
    return table[..., which * pairs : (which + 1) * pairs]


def _norm_of(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {option: given[option] for option in _NORM_OPTIONS}
    return {"x": given[name], "weight": given[f"{name}_weight"], **options}
