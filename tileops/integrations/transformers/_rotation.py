"""Transformers' `apply_rotary_pos_emb`, with any norm of each head before it, on `rope_qk`."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.phi3 import modeling_phi3

from tileops.functional._fused import rope_qk
from tileops.integrations.transformers._fallback import Part, attempt, leave, offer
from tileops.integrations.transformers._norms import Norm, terms_of
from tileops.integrations.transformers._style import is_bare
from tileops.layers._plain import is_plain_tensor
from tileops_core.torch_private import any_autocast_enabled

FUNCTION = "apply_rotary_pos_emb"
ROTATION_PART = "_tileops_rotation"
"""In an attention module's `__dict__`: the `Part` that says why a rotation was left."""


class Rotation(NamedTuple):
    function: Any
    whole: bool
    """Whether its tables have an entry for each channel, and not for each pair."""
    keeps_dtype: bool
    """If not, wider tables widen the result."""


def recognise(function: Any) -> Rotation | None:
    """Models that pair their channels in other ways have the same name, and often the same code
    but for a helper's."""
    known = _KNOWN.get(_code_of(function) or ())
    return known and Rotation(function, *known)


def _code_of(function: Any) -> tuple[Any, ...] | None:
    """With that of the functions that it calls. None if another library has replaced one."""
    if isinstance(function, nn.Module):  # Transformers wraps it, so that `kernels` can swap it.
        cells = type(function).forward.__closure__ or ()
        function = next(
            (c.cell_contents for c in cells if inspect.isfunction(c.cell_contents)), None
        )
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers"):
        return None
    code = function.__code__
    called = [function.__globals__.get(name) for name in code.co_names]
    helpers = [_code_of(each) for each in called if inspect.isfunction(each)]
    constants = tuple(repr(each) for each in code.co_consts[bool(function.__doc__) :])
    return (
        None
        if None in helpers
        else (code.co_code, constants, code.co_names, *helpers, function.__defaults__)
    )


_KNOWN = {
    code: form
    for file, form in (
        (modeling_llama, (True, False)),
        (modeling_phi3, (True, False)),
        (modeling_olmo2, (True, True)),
        (modeling_gpt_oss, (False, False)),
    )
    if (code := _code_of(getattr(file, FUNCTION)))
}


def rotate(module: Any, function: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """`q` and `k` are `[B, H, S, D]`."""
    part: Part = module.__dict__.get(ROTATION_PART) or _UNPATCHED
    if reason := _obstacle(module, function, q, k, cos, sin):
        turned = leave(part, reason)
    else:
        tensors = q.transpose(1, 2), k.transpose(1, 2), cos, sin
        turned = attempt(part, rope_qk, *tensors, whole=module.known_rotation.whole)
    if turned is None:
        return function(q, k, cos, sin)
    return turned[0].transpose(1, 2), turned[1].transpose(1, 2)


def norm_and_rotate(
    module: Any, function: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_first: bool
) -> Any:
    """The results are `[B, H, S, D]`. So are the norms' inputs, if `heads_first`."""
    norms = module.q_norm, module.k_norm
    if all(is_bare(norm, Norm) for norm in norms) and not _obstacle(
        module, function, q, k, cos, sin
    ):
        of_q, of_k = terms_of(norms[0], q), terms_of(norms[1], k)
        if of_q and of_k and of_q[1:] == of_k[1:]:
            rows = (q.transpose(1, 2), k.transpose(1, 2)) if heads_first else (q, k)
            terms = (of_q[0], of_k[0], *of_q[1:])
            turned = offer(rope_qk, *rows, cos, sin, *terms, whole=module.known_rotation.whole)
            if turned is not None:
                return turned[0].transpose(1, 2), turned[1].transpose(1, 2)
    q, k = norms[0](q), norms[1](k)
    if not heads_first:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    return rotate(module, function, q, k, cos, sin)


def _obstacle(module: Any, function: Any, *tensors: Tensor) -> str | None:
    known, (q, k, cos, _) = module.known_rotation, tensors
    swapped = isinstance(function, nn.Module) and "forward" in function.__dict__
    if function is not known.function or swapped:
        return "its function has been replaced"
    if not all(map(is_plain_tensor, tensors)) or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
        return "its tensors are not plain ones with a batch, a sequence and heads"
    if cos.dtype is not q.dtype and not (known.keeps_dtype or any_autocast_enabled()):
        return "its tables have another dtype than the queries"
    return None


_UNPATCHED = Part()
