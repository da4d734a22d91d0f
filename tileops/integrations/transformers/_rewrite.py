"""Fuse across a model's modules, by changing a few lines of its own `forward`.

Attention, residual additions and the loss are written out in each model's code, a little
differently in each, and again in each release. So nothing here copies a `forward`. A rule finds
some neighbouring statements, and puts in their place a call that does the same: by one op where
that is exact, and else by calling the same modules. All other lines stay the model's.
"""

import ast
import inspect
import linecache
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import CellType, CodeType, FunctionType
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel

from tileops.integrations.transformers import _latent_lines, _recurrent_lines, _rotation
from tileops.integrations.transformers._feed_forward import mlp_and_add
from tileops.integrations.transformers._linear import project
from tileops.integrations.transformers._loss import fused_loss
from tileops.integrations.transformers._norms import add_and_norm
from tileops.integrations.transformers._own_attention import attention_method

Rule = tuple[re.Pattern[str], Any]


def _rule(statements: str, replacement: Any) -> Rule:
    """For statements in a function's own body, as `ast.unparse` writes them, less its indent."""
    return re.compile(f"^{textwrap.dedent(statements).strip()}$", re.MULTILINE), replacement


# A statement's start that leaves `x` alone, and always reaches the call that follows.
_ASSIGNS = r"(?!(?P=x) )(?!.* (?:if|and|or|for) )\w+ = [\w.(]*?"
_TURN = (
    r"(?P<tables>\w+, \w+ = \w+\n)"
    r"(?P=q), (?P=k) = apply_rotary_pos_emb\((?P=q), (?P=k), (?P<by>\w+, \w+)\)"
)
_NORMED = r"\g<q>, \g<k> = self._norm_and_rotate(apply_rotary_pos_emb, \g<q>, \g<k>, \g<by>, {})"

_PROJECTIONS = _rule(
    rf"""
    (?=.*self\.q_proj\((?P<x>\w+)\))(?P<q>{_ASSIGNS})self\.q_proj\((?P=x)\)(?P<q_end>.*)
    (?P<k>{_ASSIGNS})self\.k_proj\((?P=x)\)(?P<k_end>.*)
    (?P<v>{_ASSIGNS})self\.v_proj\((?P=x)\)(?P<v_end>.*)
    """,
    r"_qkv = self._project(\g<x>, self.q_proj, self.k_proj, self.v_proj)\n"
    r"\g<q>_qkv[0]\g<q_end>\n\g<k>_qkv[1]\g<k_end>\n\g<v>_qkv[2]\g<v_end>\ndel _qkv",
)
_ROTATIONS = (
    _rule(  # Qwen 3's.
        rf"""
        (?P<q>\w+) = self\.q_norm\((?P<of_q>[\w.\[\]]+\(\w+\))\)\.transpose\(1, 2\)
        (?P<k>\w+) = self\.k_norm\((?P<of_k>[\w.\[\]]+\(\w+\))\)\.transpose\(1, 2\)
        (?P<rest>\w+ = _qkv\[2\][^=\n]*\ndel _qkv\n){_TURN}
        """,
        r"\g<q> = \g<of_q>\n\g<k> = \g<of_k>\n\g<rest>\g<tables>" + _NORMED.format(False),
    ),
    _rule(  # Gemma 3's.
        rf"""
        (?P<q>\w+) = self\.q_norm\((?P=q)\)
        (?P<k>\w+) = self\.k_norm\((?P=k)\)
        {_TURN}
        """,
        r"\g<tables>" + _NORMED.format(True),
    ),
    _rule(
        r"( *\w+, \w+) = apply_rotary_pos_emb\((\w+, \w+, \w+, \w+)\)",
        r"\1 = self._rotate(apply_rotary_pos_emb, \2)",
    ),
)
_RESIDUALS = (
    _rule(
        r"""
        (?P<x>\w+) = (?P<sum>\w+) \+ (?P<term>(?P=x)(?: \* self\.\w+)?|self\.\w+\((?P=x)\))
        (?P=sum) = (?P=x)
        (?P=x) = (?P<norm>self\.\w+)\((?P=x)\)
        """,
        r"\g<x>, \g<sum> = self._add_and_norm(\g<norm>, \g<term>, \g<sum>)",
    ),
    _rule(
        r"""
        (?P<x>\w+) = self\.mlp\((?P=x)\)
        (?P=x) = (?!(?P=x) )(?P<sum>\w+) \+ (?P=x)
        """,
        r"\g<x> = self._mlp_and_add(self.mlp, \g<x>, \g<sum>)",
    ),
)


def _loss_first(found: re.Match[str]) -> str:
    if re.search(r"\blogits\b", found.string[found.end() :].replace("logits=logits", "")):
        return found[0]  # Something else needs them.
    scale, cap = f"1.0{found['scale'] or ''}", found["cap"] or "None"
    return (
        f"_hidden, logits = {found['hidden']}, None\n"
        f"loss = self._fused_loss(_hidden, labels, {scale}, {cap}, kwargs)\n"
        "if loss is None:\n"
        + textwrap.indent(f"logits = self.lm_head(_hidden){found['own']}", "    ")
    )


_LOSS = _rule(
    r"""
    logits = self\.lm_head\((?P<hidden>\w+(?:\[[\w:, ]+\])?)\)(?P<own>(?:
    logits = logits(?P<scale> [*/] self\.[\w.]+))?(?:
    if (?P<cap>self\.[\w.]+) is not None:
        logits = logits / (?P=cap)
        logits = torch\.tanh\(logits\)
        logits = logits \* (?P=cap))?
    loss = None
    if labels is not None:
        loss = self\.loss_function\((?:logits=)?logits, (?:labels=)?labels, [\w.=]+, \*\*kwargs\))
    """,
    _loss_first,
)


class Rewritten(nn.Module):
    """Goes in front of the model's own class, and keeps its name for FSDP and checkpoints."""

    original: ClassVar[Any]
    known_rotation: ClassVar[_rotation.Rotation | None]
    """None unless it has taken over every rotation in `forward`."""

    _project = staticmethod(project)
    _add_and_norm = staticmethod(add_and_norm)
    _mlp_and_add = staticmethod(mlp_and_add)
    _rotate = _rotation.rotate
    _norm_and_rotate = _rotation.norm_and_rotate
    _fused_loss = fused_loss


def rewritten_members(original: type[nn.Module]) -> dict[str, Any] | None:
    """Those of a class derived from `Rewritten` and `original`. None if no rule applies."""
    known, inner = original.forward, inspect.unwrap(original.forward)
    if not isinstance(inner, FunctionType):
        return None
    rotation, names = None, inner.__code__.co_names
    if issubclass(original, PreTrainedModel):
        rules: tuple[Rule, ...] = (_LOSS,)
    elif attention_method(original):
        # With a choice of functions, as in DeepSeek's, the known one may never be called.
        if {name for name in names if name.startswith("apply_ro")} == {_rotation.FUNCTION}:
            rotation = _rotation.recognise(inner.__globals__.get(_rotation.FUNCTION))
        rules = (_PROJECTIONS, *(_ROTATIONS if rotation else ()))
    else:
        rules = _RESIDUALS if "self_attn" in names else ()
    recurrent_rules, recurrent_members = _recurrent_lines.recognise(inner, _as_method)
    rules += tuple(_rule(*r) for r in (*_latent_lines.rules(original, names), *recurrent_rules))
    changed = _changed(inner, rules) if rules else None
    rewritten = changed and _decorated_as(known, changed)
    if changed is None or rewritten is None:
        return None

    @wraps(known)  # `Trainer` and `generate` read its signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = original.forward  # Another library may have replaced it since.
        return (rewritten if current is known else current)(self, *args, **kwargs)

    rotates = {"_rotate", "_norm_and_rotate"} & set(changed.__code__.co_names)
    place = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    place |= _latent_lines.members(changed) | recurrent_members
    return {**place, "forward": forward, "known_rotation": rotation if rotates else None}


def _as_method(function: FunctionType, rules: _recurrent_lines.Rules) -> FunctionType | None:
    return _changed(function, tuple(_rule(*each) for each in rules), adds_self=True)


def _changed(
    function: FunctionType, rules: tuple[Rule, ...], adds_self: bool = False
) -> FunctionType | None:
    code = function.__code__
    private = any(
        re.match(r"_\w+__\w", name) for name in code.co_names
    )  # Only its class has these.
    if code.co_freevars or private or code not in _compiled_file(code.co_filename):
        return None
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(tree, ast.FunctionDef)
    statements = tree.body[ast.get_docstring(tree) is not None :]
    body = before = "\n".join(map(ast.unparse, statements))
    for pattern, replacement in rules:
        body = pattern.sub(replacement, body)
    if body == before or (code.co_varnames[:1] == ("self",)) == adds_self:
        return None
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    if adds_self:
        bare.insert(0, inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD))
    source = f"def forward{inspect.Signature(bare)}:\n{textwrap.indent(body, '    ')}\n"
    name = f"<{function.__module__}.{function.__qualname__}, fused by TileOPs>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # For tracebacks.
    made: dict[str, FunctionType] = {}
    exec(compile(source, name, "exec"), function.__globals__, made)
    made["forward"].__defaults__ = function.__defaults__
    made["forward"].__kwdefaults__ = function.__kwdefaults__
    return made["forward"]


@cache
def _compiled_file(name: str) -> frozenset[CodeType]:
    """A function is among these only if its file is there, and is still what was imported."""

    def within(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from within(constant)

    return frozenset(
        within(compile("".join(linecache.getlines(name)), name, "exec", dont_inherit=True))
    )


def _decorated_as(outer: Any, inner: FunctionType) -> Callable[..., Any] | None:
    """`inner`, inside copies of the wrappers that make up `outer`."""
    wrapped = getattr(outer, "__wrapped__", None)
    if wrapped is None:
        return inner
    cells = getattr(outer, "__closure__", None) or ()
    holds = [cell == CellType(wrapped) for cell in cells]
    within = _decorated_as(wrapped, inner) if any(holds) else None
    if within is None:
        return None
    closure = tuple(
        CellType(within) if own else cell for cell, own in zip(cells, holds, strict=True)
    )
    copy = FunctionType(outer.__code__, outer.__globals__, None, outer.__defaults__, closure)
    copy.__kwdefaults__ = outer.__kwdefaults__
    return copy
