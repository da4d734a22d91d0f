"""Count the outcomes, show them, and write them as JSON."""

import json
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest

from tileops_conformance.target import Target
from tileops_core.disk_cache import write_output
from tileops_core.provenance import commit, versions

FORMAT_VERSION = 1
OUTCOMES = ("passed", "failed", "declined", "not_run")
_FILTERS = {
    "ops": "tileops_op",
    "keywords": "keyword",
    "markers": "markexpr",
    "deselect": "deselect",
    "ignore": "ignore",
    "ignore_glob": "ignore_glob",
    "last_failed": "lf",
    "stepwise": "stepwise",
}
DECLINED = "declined: "
"""Starts the reason of a skip that is a decline."""


class Report:
    """A pytest plugin. It reads only test reports, which pytest-xdist's workers forward."""

    def __init__(self, target: Target, config: pytest.Config) -> None:
        self._target, self._filter = target, _filter_of(config)
        json_path = config.getoption("tileops_json")
        self._json_path = None if json_path is None else Path(json_path).absolute()
        self._results: dict[str, dict[str, Any]] = {}
        self._ran_nothing = False

    def pytest_report_header(self) -> str:
        return f"tileops conformance: {self._target.backend.name} on {self._device()}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties = dict(report.user_properties)
        if "tileops_op" not in properties and not report.failed:
            return
        if report.passed and report.when != "call":
            return
        name = report.nodeid.rpartition("::")[2]
        if self._results.get(name, {}).get("outcome") == "failed":
            return  # The first failure is the cause of any other.
        outcome, reason = _outcome(report)
        self._results[name] = {
            "test": name,
            # A crashed worker's report has no properties.
            "op": properties.get("tileops_op")
            or name.partition("[")[2].partition("-")[0].rstrip("]"),
            "outcome": outcome,
            "reason": reason,
            "kernels": properties.get("tileops_kernels", []),
        }

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.getoption("collectonly"):
            return
        if session.exitstatus == pytest.ExitCode.OK and not self._kernels():
            self._ran_nothing = True
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._json_path is not None:
            document = self._document(session.exitstatus == pytest.ExitCode.OK)
            try:
                self._json_path.parent.mkdir(parents=True, exist_ok=True)
                write_output(self._json_path, json.dumps(document, indent=1).encode() + b"\n")
            except OSError as error:
                print(f"\ncannot write {self._json_path}: {error.strerror}", file=sys.stderr)
                session.exitstatus = 2  # A refusal, as from the other commands.

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._results:
            return
        write = terminalreporter.write_line
        terminalreporter.section(f"conformance of {self._target.backend.name}")
        rows = {op: self._counts(op) for op in self._target.ops} | {"total": self._counts()}
        write(" " * 24 + "".join(f"{outcome.replace('_', ' '):>10}" for outcome in OUTCOMES))
        for label, counts in rows.items():
            write(f"{label:<24}" + "".join(f"{count:>10}" for count in counts.values()))
        reasons = Counter(
            (result["outcome"].replace("_", " "), result["reason"])
            for result in self._results.values()
            if result["outcome"] in ("declined", "not_run")
        )
        for (outcome, reason), count in sorted(reasons.items()):
            write(f"{count} {outcome}: {reason}")
        for kernel, count in self._kernels().items():
            write(f"{count} passed on {kernel}")
        if self._filter:
            write(f"A partial run, which cannot show that the backend conforms: {self._filter}")
        if self._ran_nothing:
            write("FAILED: the backend ran nothing; no test passed on one of its kernels", red=True)

    def _counts(self, op: str | None = None) -> dict[str, int]:
        found = Counter(r["outcome"] for r in self._results.values() if op in (None, r["op"]))
        return {outcome: found[outcome] for outcome in OUTCOMES}

    def _kernels(self) -> dict[str, int]:
        passed = [result for result in self._results.values() if result["outcome"] == "passed"]
        return dict(sorted(Counter(k for result in passed for k in result["kernels"]).items()))

    def _device(self) -> str:
        return ", ".join(self._target.backend.devices()) or self._target.device.type

    def _document(self, passed: bool) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "backend": self._target.backend.name,
            "device": self._device(),
            "versions": versions() | _plugin_versions(),
            "commit": commit(),
            "passed": passed,
            "filter": self._filter,
            "conforms": passed and not self._filter,
            "counts": self._counts(),
            "ops": {op: self._counts(op) for op in self._target.ops},
            "kernels": self._kernels(),
            "results": [self._results[name] for name in sorted(self._results)],
        }


def _filter_of(config: pytest.Config) -> dict[str, Any]:
    """The options that leave tests out, and any argument that names only a part of the suite."""
    found = {label: config.getoption(name, None) for label, name in _FILTERS.items()}
    whole = {__package__, str(Path(__file__).parent)}
    if not whole & {name for arg in config.args for name in (arg, str(Path(arg).absolute()))}:
        found["tests"] = config.args
    return {label: value for label, value in found.items() if value}


def _outcome(report: pytest.TestReport) -> tuple[str, str | None]:
    if report.passed:
        return "passed", None
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        return "failed", crash.message if crash else report.longreprtext
    assert isinstance(report.longrepr, tuple)
    reason = report.longrepr[2].removeprefix("Skipped: ")
    return "declined" if reason.startswith(DECLINED) else "not_run", reason.removeprefix(DECLINED)


def _plugin_versions() -> dict[str, str]:
    entries = metadata.entry_points(group="tileops")
    return dict(sorted((entry.dist.name, entry.dist.version) for entry in entries if entry.dist))
