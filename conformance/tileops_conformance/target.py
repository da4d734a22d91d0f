"""The backend and the ops under test."""

import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from typing import get_args

import pytest
import torch

from tileops_conformance.generated import forward_of
from tileops_core.cases import Case, Kind
from tileops_core.dispatch import all_operators, find_operator
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.plugin import Backend
from tileops_core.reference import REFERENCE
from tileops_core.registry import registry
from tileops_core.routing import no_kernel_for
from tileops_core.specs import OWN_OPS, SPECS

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
        name = config.getoption("tileops_backend")
        if name == "auto":
            raise pytest.UsageError("name one backend, not 'auto'; `tileops info` lists them")
        try:
            named = [find_operator(op).spec.name for op in config.getoption("tileops_op") or ()]
            backend = registry().require(name)
        except (ValueError, BackendUnavailableError) as error:
            raise pytest.UsageError(str(error)) from error
        # A plugin's op is no concern of a backend that does not offer it.
        offered = (
            op for op in all_operators() if op in OWN_OPS or registry().kernels(backend, op)[0]
        )
        ops = tuple(dict.fromkeys(named or offered))
        for op in ops:
            try:
                SPECS[op].cases()
            except AttributeError as error:
                raise pytest.UsageError(f"{op} has no cases: {error}") from error
        return cls(backend, ops)

    @property
    def device(self) -> torch.device:
        return torch.device(self.backend.device_type or "cpu")

    def dtypes(self, case: Case) -> tuple[torch.dtype, ...]:
        """The case's dtypes, and on the reference the wide ones that only it takes."""
        if self.backend is not REFERENCE or case.then:
            return case.dtypes
        wide = (torch.float32,) if case.cancels else (torch.float32, torch.float64)
        return tuple(dict.fromkeys((*case.dtypes, *wide)))

    @property
    def absent_ops(self) -> set[str]:
        """Those that one of our own backends is known to lack."""
        offers = ALLOWED_DECLINES.get(self.backend.name, {}).get("offers", OWN_OPS)
        return set(OWN_OPS) - set(offers)

    def forward_only(self, op: str) -> bool:
        """Whether the backend is known to lack a part of the op's backward pass."""
        return any(forward_of(SPECS[absent]) is SPECS[op] for absent in self.absent_ops)

    def may_decline(self, case_id: str, error: UnsupportedError) -> bool:
        """Our own backends may decline, of our own ops, only what is listed."""
        patterns = ALLOWED_DECLINES.get(self.backend.name)
        if case_id.partition("-")[0] not in OWN_OPS:
            return True
        if patterns is None or any(no_kernel_for(op) in str(error) for op in self.absent_ops):
            return True
        return any(fnmatchcase(case_id, pattern) for pattern in patterns)
