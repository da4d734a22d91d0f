"""The backend and the ops under test."""

import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from typing import get_args

import pytest
import torch

from tileops_core.cases import Case, Kind
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.plugin import Backend
from tileops_core.reference import REFERENCE
from tileops_core.registry import registry
from tileops_core.routing import no_kernel_for
from tileops_core.specs import SPECS

MARKERS = (*get_args(Kind), "hardware")
TARGET = pytest.StashKey["Target"]()
ALLOWED_DECLINES = tomllib.loads(
    resources.files("tileops_conformance").joinpath("allowed_declines.toml").read_text()
)


@dataclass(frozen=True)
class Target:
    backend: Backend
    ops: tuple[str, ...]

    @classmethod
    def from_options(cls, config: pytest.Config) -> "Target":
        ops = tuple(dict.fromkeys(config.getoption("tileops_op") or SPECS))
        if unknown := [op for op in ops if op not in SPECS]:
            raise pytest.UsageError(f"unknown op {unknown[0]!r}; the ops are {', '.join(SPECS)}")
        name = config.getoption("tileops_backend")
        if name == "auto":
            raise pytest.UsageError("name one backend, not 'auto'; `tileops info` lists them")
        try:
            return cls(registry().require(name), ops)
        except (ValueError, BackendUnavailableError) as error:
            raise pytest.UsageError(str(error)) from error

    @property
    def device(self) -> torch.device:
        return torch.device(self.backend.device_type or "cpu")

    def dtypes(self, case: Case) -> tuple[torch.dtype, ...]:
        """The case's dtypes, and on the reference the wide ones that only it takes."""
        if self.backend is not REFERENCE or case.then:
            return case.dtypes
        return tuple(dict.fromkeys((*case.dtypes, torch.float32, torch.float64)))

    @property
    def absent_ops(self) -> set[str]:
        """Those that one of our own backends is known to lack."""
        return set(SPECS) - set(ALLOWED_DECLINES.get(self.backend.name, {}).get("offers", SPECS))

    @property
    def forward_only(self) -> bool:
        return all(op in self.absent_ops for op in SPECS if op.endswith("_backward"))

    def may_decline(self, case_id: str, error: UnsupportedError) -> bool:
        """A third party may decline anything, and our own backends only what is listed."""
        patterns = ALLOWED_DECLINES.get(self.backend.name)
        if patterns is None or any(no_kernel_for(op) in str(error) for op in self.absent_ops):
            return True
        return any(fnmatchcase(case_id, pattern) for pattern in patterns)
