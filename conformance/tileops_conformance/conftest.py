"""Turn the specs' cases into tests, and declines into outcomes."""

import gc
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock
from uuid import uuid4

import pytest

import tileops
from tileops_conformance.report import DECLINED
from tileops_conformance.target import TARGET, Target
from tileops_conformance.trial import Trial
from tileops_core.cases import Check
from tileops_core.plan import record_calls
from tileops_core.registry import device_of
from tileops_core.routing import EMPTY_KERNEL
from tileops_core.specs import SPECS
from tileops_core.tuning import store


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    target = metafunc.config.stash.get(TARGET, None)
    if target is None:
        pytest.fail("name a backend: pytest --pyargs tileops_conformance --backend NAME", False)
    (marker,) = metafunc.definition.iter_markers("tileops_check")
    metafunc.parametrize("trial", list(_trials(target, *marker.args)))


def _trials(target: Target, check: Check | None) -> Iterator[object]:
    """With no `check`, one for each op."""
    for op in target.ops:
        if check is None:
            first = next(iter(SPECS[op].cases()))
            yield pytest.param(Trial(SPECS[op], first, first.dtypes[0], target.device), id=op)
            continue
        forward_only = target.forward_only(op)
        for case in SPECS[op].cases():
            if check not in case.checks:
                continue
            marks = [getattr(pytest.mark, case.kind)]
            if case.is_large or check is Check.STREAMS:
                marks.append(pytest.mark.hardware)
            for dtype in target.dtypes(case):
                trial = Trial(SPECS[op], case, dtype, target.device, forward_only)
                yield pytest.param(trial, id=trial.id, marks=marks)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    target, trial = pyfuncitem.config.stash[TARGET], pyfuncitem.funcargs["trial"]
    assert isinstance(trial, Trial)
    pyfuncitem.user_properties.append(("tileops_op", trial.spec.name))
    on_hardware_only = pyfuncitem.get_closest_marker("hardware") is not None
    if on_hardware_only and target.device.type == "cpu":
        pytest.skip("needs an accelerator")
    if on_hardware_only and trial.case.is_large and not trial.hardware.has.large_cases:
        pytest.skip("the device declares no room for large cases")
    with (
        tileops.use_backend(target.backend.name),
        mock.patch.dict(os.environ, TILEOPS_CHECK="0", TILEOPS_AUTOTUNE="0"),
        _without_the_users_tunings(),
        record_calls() as served,
    ):
        try:
            return (yield)
        except tileops.UnsupportedError as error:
            if not target.may_decline(trial.id, error):
                raise AssertionError(
                    f"declined, and not in allowed_declines.toml: {error}"
                ) from None
            # The message's other lines are its preamble and its advice.
            reasons = [line.strip() for line in str(error).splitlines() if line.startswith(" ")]
            pytest.skip(DECLINED + ("; ".join(reasons) or str(error)))
        finally:
            kernels = sorted(f"{s.op}: {s.kernel}" for s in served if s.kernel != EMPTY_KERNEL)
            pyfuncitem.user_properties.append(("tileops_kernels", kernels))
            if on_hardware_only:  # Other workers share the device's memory.
                trial.hardware.empty_cache()


@contextmanager
def _without_the_users_tunings() -> Iterator[None]:
    tunings = store.Tunings(Path(_scratch().name, uuid4().hex))  # Only a tuning makes the folder.
    with mock.patch.object(store, "user_tunings", lambda: tunings):
        yield


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections() -> Iterator[None]:
    """Every collection would visit all that PyTorch has imported, and pytest ends with five."""
    gc.collect()
    gc.freeze()
    yield
    gc.collect()
    gc.freeze()


def pytest_unconfigure() -> None:
    _scratch().cleanup()
    _scratch.cache_clear()


def pytest_runtest_teardown(item: pytest.Item) -> None:
    """After a fault such as an illegal address, a process's every later test would fail too."""
    try:
        device_of(item.config.stash[TARGET].device).synchronize()
    except RuntimeError:
        if hasattr(item.config, "workerinput"):
            os._exit(1)  # pytest-xdist starts another worker.
        item.session.shouldfail = "the device is unusable after this test; with -n the run goes on"
