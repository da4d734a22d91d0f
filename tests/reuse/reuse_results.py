"""A pytest plugin for `make test`: after an edit to kernels' programs, run only what it can affect.

A test's result is reused if the programs that it launched, and those that they import, are
unchanged. An edit to any other file, another package, or another setting runs everything.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata

import pytest

from tileops_core.disk_cache import write_output
from tileops_core.dispatch import OPERATORS
from tileops_core.steps.steps import PROGRAM_LOG

PROGRAM_FILE = re.compile(r"backends/\w+/(?P<package>tileops_\w+/\w+/programs)/(?P<stem>\w+)\.py")
SETTINGS = ("TILEOPS_", "HYPOTHESIS_", "CI")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        raise pytest.UsageError("results cannot be reused under pytest-xdist")
    config.pluginmanager.register(Reuse(config, Checkout(config.invocation_params.dir)))


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Checkout:
    def __init__(self, root):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(command, cwd=root, text=True).split("\0")
        files = {name: (root / name).read_bytes() for name in names if (root / name).is_file()}
        self.root, self.files = root, files
        self.programs = {n: text.decode() for n, text in files.items() if PROGRAM_FILE.match(n)}
        self.all_else = digest(
            sorted((name, name in self.programs or text) for name, text in files.items()),
            sorted((each.name or "", each.version or "") for each in metadata.distributions()),
            sorted(item for item in os.environ.items() if item[0].startswith(SETTINGS)),
            sys.version,
        )
        self.named_in, self.version = cache(self._named_in), cache(self._version)

    def _named_in(self, text):
        """The programs' files whose package and name are both in a text. A few too many is safe."""
        words = set(re.findall(r"\w+", text))
        matches = map(PROGRAM_FILE.match, self.programs)
        return frozenset(
            file.string
            for file in matches
            if file["package"].replace("/", ".") in text and file["stem"] in words | {"__init__"}
        )

    def _version(self, files):
        """Of those files, and all that they import."""
        while more := set().union(*(self.named_in(self.programs[name]) for name in files)) - files:
            files |= more
        return digest([self.programs[name] for name in sorted(files)])


class Reuse:
    def __init__(self, config, checkout):
        self.config, self.checkout = config, checkout
        name = digest(config.invocation_params.args)
        self.file = checkout.root / "build" / "reused" / f"{name}.json"
        stored = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.results = {
            test: result
            for test, result in stored.get(checkout.all_else, {}).items()
            if checkout.version(frozenset(result["files"])) == result["version"]
        }
        self.reused, self.reports, self.of_fixtures = 0, [], {}
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        config.add_cleanup(self.log.close)
        os.environ[PROGRAM_LOG] = self.log.name  # A test's own processes write there too.

    def launched(self, since):
        self.log.seek(since)
        return frozenset().union(*map(self.checkout.named_in, set(self.log)))

    def mark(self):
        """A place in the log, after which every call is planned, and so logged, anew."""
        for operator in OPERATORS.values():
            operator.plans.clear()
        return self.log.seek(0, os.SEEK_END)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        self.of_collection = self.launched(0)
        # Reused ones go first, since a test that runs leaves fixtures for the next to tear down.
        items.sort(key=lambda item: item.nodeid not in self.results)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        if fixturedef.scope == "function":
            return (yield)
        start = self.mark()
        try:
            return (yield)
        finally:
            self.of_fixtures.setdefault(fixturedef.argname, set()).update(self.launched(start))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if item.nodeid not in self.results:
            return None
        for data in self.results[item.nodeid]["reports"]:
            report = item.ihook.pytest_report_from_serializable(config=self.config, data=dict(data))
            if isinstance(report.longrepr, list):  # A skip's place and reason.
                report.longrepr = tuple(report.longrepr)
            item.ihook.pytest_runtest_logreport(report=report)
        self.reused += 1
        return True

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_recorded(self, item):
        if item.nodeid in self.results or item.get_closest_marker("reads_programs"):
            return (yield)
        start, self.reports = self.mark(), []
        done = yield
        if not any(report.failed for report in self.reports):
            files = self.launched(start).union(
                self.of_collection,
                self.checkout.named_in(item.path.read_text()),
                *(self.of_fixtures.get(name, ()) for name in item.fixturenames),
            )
            plain = self.config.hook.pytest_report_to_serializable
            self.results[item.nodeid] = {
                "files": sorted(files),
                "version": self.checkout.version(files),
                "reports": [plain(config=self.config, report=each) for each in self.reports],
            }
        return done

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_sessionfinish(self):
        # A file that was edited meanwhile may have been tested in either form.
        if Checkout(self.checkout.root).files == self.checkout.files:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            write_output(self.file, json.dumps({self.checkout.all_else: self.results}).encode())

    def pytest_terminal_summary(self, terminalreporter):
        if self.reused:
            terminalreporter.write_line(f"{self.reused} results were reused: no edit affects them")
