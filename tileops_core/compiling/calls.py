"""A call as one line of JSON, so that an error can name it in a `tileops build` command."""

from typing import Any

import msgspec
import torch

from tileops_core.plugin import Call, TensorMeta

Layout = tuple[str, tuple[int, ...], tuple[int, ...], bool]
"""A tensor's dtype, shape and strides, and whether it is aligned."""


class Written(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    op: str
    tensors: dict[str, Layout]
    options: dict[str, Any] = {}
    deterministic: bool = False


def call_text(call: Call) -> str:
    tensors = {
        name: (str(t.dtype), t.shape, t.stride, t.aligned) for name, t in call.tensors.items()
    }
    options = {name: value for name, value in call.options.items() if value is not None}
    written = Written(call.op, tensors, options, call.deterministic)
    return msgspec.json.encode(written, enc_hook=str).decode()


def read_call(text: str) -> tuple[Written, dict[str, Any]]:
    """With its arguments by name. The tensors have no data."""
    written = msgspec.json.decode(text, type=Written)
    arguments = {name: _option(value) for name, value in written.options.items()}
    for name, (dtype, shape, stride, aligned) in written.tensors.items():
        arguments[name] = TensorMeta(shape, stride, _option(dtype), aligned).stand_in()
    return written, arguments


def _option(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_option, value))
    named = isinstance(value, str) and vars(torch).get(value.removeprefix("torch."))
    return named if isinstance(named, torch.dtype) else value
