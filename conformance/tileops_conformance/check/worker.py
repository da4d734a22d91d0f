"""Check a file's kernel in a process of its own, so that a hang or a crash gets a verdict too."""

import importlib.machinery
import importlib.util
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tileops_conformance import generated, storms
from tileops_conformance.check import cost
from tileops_conformance.check.verdict import Request, Verdict
from tileops_conformance.judge import Failure, Judge, describe_error
from tileops_core.dispatch import find_operator
from tileops_core.kernel_tables import check_arguments
from tileops_core.plugin import Call, Kernel
from tileops_core.registry import registry
from tileops_core.routing import Route, decline_reason
from tileops_core.spec import Spec

_MODULE = "tileops_checked_file"
_UNTIMED = ("cpu",)
_START_SECONDS = 300
_SHRINKING_CALLS = 30
"""Tries at a smaller form of a fixed case that failed."""


def check(request: Request, timeout: float) -> Verdict:
    """`timeout` is in seconds, for each call with its compilation."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    verdict, doing, limit = Verdict(), Failure("crash", "", "the start"), float(_START_SECONDS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        worker = context.Process(target=_work, args=(request, Path(folder), theirs))
        worker.start()
        theirs.close()
        try:
            while ours.poll(limit):
                verdict, doing = ours.recv()
                if doing is None:
                    return verdict
                limit = timeout if doing.kind != "import" else max(timeout, _START_SECONDS / 10)
            ended = replace(doing, kind="hang", message=f"it gave no answer in {limit:g} seconds")
        except EOFError:
            worker.join()
            ended = replace(doing, kind="crash", message=_cause(worker.exitcode or 0))
        finally:
            worker.kill()
            worker.join()
    # A wrong result that was being shrunk says more.
    verdict.failure = verdict.failure or ended
    return verdict


def _cause(code: int) -> str:
    how = f"with status {code}" if code >= 0 else f"by {signal.Signals(-code).name}"
    return f"it ended the process {how}"


def _work(request: Request, folder: Path, parent: Connection) -> None:
    os.dup2(2, 1)  # What the kernel prints must not mix with the verdict.
    # An empty cache: the drafts of a kernel are not worth keeping.
    os.environ.update(TILEOPS_CACHE_DIR=str(folder), TILEOPS_AUTOTUNE="0", TILEOPS_CHECK="0")
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(folder))
    verdict = Verdict()
    judge_file(request, verdict, lambda doing: parent.send((verdict, doing)))
    parent.send((verdict, None))


def judge_file(request: Request, verdict: Verdict, announce: Callable[[Failure], None]) -> None:
    spec, backend = find_operator(request.op).spec, registry().require(request.backend)
    device = torch.device(backend.device_type or "cpu")
    announce(doing := Failure("import", "", f"the import of {request.file}"))
    try:
        kernel = registry().as_kernel(found := _import(request.file), spec.name, backend)
        check_arguments(found, [spec.name])
        doing = Failure("error", "", "the planning of a call")
        served = _judge_results(spec, kernel, device, request, verdict, announce)
        if verdict.failure is not None:
            return
        announce(doing := Failure("compile", "", f"compiling for {request.arch or backend.name}"))
        verdict.functions = cost.functions(spec, kernel, served, request.arch)
        if device.type in _UNTIMED:
            verdict.speed_not_judged = f"backend {backend.name!r} runs on no GPU"
            return
        announce(doing := Failure("error", "", "the timing"))
        for speed in cost.speeds(spec, kernel, backend, device):
            verdict.speeds.append(speed)
            announce(doing)
        timed = any(speed.declined is None for speed in verdict.speeds)
        verdict.speed_not_judged = None if timed else "it takes no workload of this op"
    except (Exception, SystemExit) as error:
        verdict.failure = verdict.failure or replace(doing, message=describe_error(error))


def _judge_results(
    spec: Spec,
    kernel: Kernel,
    device: torch.device,
    request: Request,
    verdict: Verdict,
    announce: Callable[[Failure], None],
) -> list[Call]:
    """Returns the calls that the kernel served."""

    def choose(call: Call) -> Route:
        reason = decline_reason(kernel, spec, call)
        return Route(call, "checked", *((None, {kernel.name: reason}) if reason else (kernel, {})))

    def note_progress() -> None:
        verdict.failure, verdict.served = judge.failure, len(judge.served)
        verdict.declined = dict(judge.declined)

    def before(call: Failure) -> None:
        note_progress()
        announce(call)

    judge = Judge(spec, device, choose, before)
    if failed := next(filter(judge.fails, judge.fixed()), None):
        judge.search([failed], _SHRINKING_CALLS, request.seed)
    else:
        judge.search(generated.starts_of(spec), request.calls, request.seed)
    if judge.failure is None and not judge.served:
        judge.failure = Failure("declines", "it declines every call")
    verdict.right = judge.failure is None
    if verdict.right:
        judge.failure = storms.option_storm(judge, judge.served) or storms.size_storm(judge)
    note_progress()
    return [call for _, call in judge.served]


def _import(file: Path) -> object:
    sys.path.insert(0, str(file.resolve().parent))
    loader = importlib.machinery.SourceFileLoader(_MODULE, str(file))
    found = importlib.util.spec_from_file_location(_MODULE, file, loader=loader)
    assert found is not None
    sys.modules[_MODULE] = module = importlib.util.module_from_spec(found)
    # From the source: Python's own cache misses an edit that keeps the size, within a second.
    exec(loader.source_to_code(file.read_bytes(), file), vars(module))
    if not hasattr(module, "kernel"):
        raise NameError(f"{file} must define `kernel`: a Kernel, or a tile kernel's class")
    return module.kernel
