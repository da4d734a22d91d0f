"""The suite's command-line options.

pytest reads no options from a conftest that `--pyargs` finds, so this module is a `pytest11` entry
point. It is loaded into everyone's test runs, and does nothing unless they name the suite.
"""

import pytest

_SHORT_OPTIONS = ("--backend", "--op", "--json", "--calls", "--programs", "--seed")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tileops", "TileOPs conformance (--pyargs tileops_conformance)")
    group.addoption("--tileops-backend", metavar="NAME", help="or --backend: the backend to test")
    group.addoption(
        "--tileops-op", metavar="NAME", action="append", help="or --op: test this op; repeatable"
    )
    group.addoption("--tileops-json", metavar="FILE", help="or --json: write the results here")
    group.addoption(
        "--tileops-calls", type=int, metavar="N", help="or --calls: generate so many for each op"
    )
    group.addoption(
        "--tileops-programs",
        type=int,
        metavar="N",
        help="or --programs: let an op's generated calls compile only so many more",
    )
    group.addoption("--tileops-seed", type=int, default=0, help="or --seed: of generated calls")


def pytest_load_initial_conftests(args: list[str]) -> None:
    # Renamed and not registered, because other plugins have options of these names.
    if any(__package__ in arg and not arg.endswith(__name__) for arg in args):
        args[:] = [
            f"--tileops-{arg[2:]}" if arg.partition("=")[0] in _SHORT_OPTIONS else arg
            for arg in args
        ]


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("tileops_backend") is None:
        return
    from tileops_conformance.report import Report
    from tileops_conformance.target import MARKERS, TARGET, Target

    target = config.stash[TARGET] = Target.from_options(config)
    for marker in MARKERS:
        config.addinivalue_line("markers", f"{marker}: a kind of TileOPs conformance case")
    config.addinivalue_line("markers", "tileops_check(check): run on the cases that ask for it")
    if not hasattr(config, "workerinput"):  # Under pytest-xdist, only the controller reports.
        config.pluginmanager.register(Report(target, config))
