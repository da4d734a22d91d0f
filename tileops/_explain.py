"""`tileops.explain`."""

import inspect
from collections.abc import Callable
from typing import Any

from tileops import functional
from tileops._arguments import spec_arguments
from tileops._get_op import get_op
from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS
from tileops_core.explain import Explanation, explain_call


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which kernel would serve `function(*args, **kwargs)`, and why others would not.

    TileOPs' own kernels also list their programs, their scratch, and any copies that they make.
    `function` comes from `tileops.functional` or `get_op`, or is an instance from `tileops.ops`.
    Nothing is compiled or launched.
    """
    if isinstance(function, _Op):
        function, kwargs = function._function, {**function._options, **kwargs}
    name = getattr(function, "__name__", "")
    if name not in OPERATORS or get_op(name) is not function:
        raise TypeError(
            f"explain needs a function of tileops.functional ({', '.join(functional.__all__)}) "
            f"or of get_op, or an instance from tileops.ops, got {function!r}"
        )
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    public = name in functional.__all__
    return explain_call(OPERATORS[name], spec_arguments(arguments) if public else arguments)
