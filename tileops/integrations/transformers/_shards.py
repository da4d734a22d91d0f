"""A checkpoint's safetensors files, read a tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

Slices = dict[str, Any]
"""Each tensor by name, unread. `[...]` reads one."""

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}


def dtype_of(stored: Any) -> torch.dtype | str:
    """A dtype that no format here uses keeps safetensors' name."""
    return _DTYPES.get(stored.get_dtype(), stored.get_dtype())


@contextmanager
def open_shards(name: str, hub: dict[str, Any]) -> Iterator[Slices]:
    """`hub` holds transformers' options for finding and downloading files."""
    index = cached_file(
        name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub
    )
    listed = _read_index(index) if index else {}
    slices: Slices = {}
    with ExitStack() as stack:
        for shard in sorted({*listed.values()}) or [SAFE_WEIGHTS_NAME]:
            path = cached_file(name, shard, **hub)
            if path is None:
                raise OSError(f"{name} has no file {shard}")
            try:
                # Mapped pages would count as the process's memory, beside the layers' own.
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except SafetensorError as error:
                raise OSError(f"cannot read {path}: {error}") from None
            held = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            for key in (key for key, place in listed.items() if place == shard):
                if key not in held:
                    raise ValueError(f"{shard} lacks {key}, which the index lists there")
            slices |= {key: each for key, each in held.items() if listed.get(key, shard) == shard}
        yield slices


def _read_index(path: str) -> dict[str, str]:
    try:
        listed = json.loads(Path(path).read_bytes())["weight_map"]
        if all(isinstance(shard, str) for shard in listed.values()):
            return listed
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise OSError(f"{path} must be JSON with a weight_map from tensors to files")
