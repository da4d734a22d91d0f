"""Discovery by entry point, and one plugin's effect on the others."""

import sys
from importlib.metadata import EntryPoint

import pytest
import torch

import tileops
from tileops.functional import gemm
from tileops_core.registry import Registry

X = torch.ones(2, 8)
HEADER = "from tileops.backend import Backend, hookimpl\n@hookimpl\ndef tileops_backends():\n    "


def returning(name, version=1, extra=""):
    fields = f"name={name!r}, interface_version={version}, device_type='cpu', {extra}"
    return f"{HEADER}return [Backend({fields})]"


@pytest.fixture
def discover(tmp_path, monkeypatch):
    """Makes a registry of plugins with the given sources."""
    modules = []

    def make(**sources):
        modules.extend(f"plugin_{name}" for name in sources)
        for module, source in zip(modules, sources.values(), strict=True):
            (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return Registry(EntryPoint(name, f"plugin_{name}", "tileops") for name in sources)

    yield make
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_toolchain", "no_such_toolchain"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit('no driver')", "no driver"),
        ("", "no @hookimpl tileops_backends"),
        (HEADER + "raise OSError('no device node')", "no device node"),
        (HEADER + "return ['not a backend']", "must return a list of Backend"),
        (returning("bad", version=99), "needs plugin interface 99"),
        (returning("bad", extra="aliases=('Reference',)"), "'reference' is already taken"),
        (returning("bad", extra="probe=lambda: 1 / 0"), "probe failed: ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_spoils_only_itself(discover, source, reason):
    registry = discover(after=returning("after"), bad=source, zlast=returning("zlast"))
    available = {info.name for info in registry.describe() if info.available}
    assert available == {"reference", "after", "zlast"}
    with pytest.raises(tileops.BackendUnavailableError, match=reason):
        registry.require("bad")


def test_our_uninstalled_plugin_says_how_to_get_it(discover):
    with pytest.raises(tileops.BackendUnavailableError, match=r"tileops-ascend .*\[ascend\]"):
        discover().require("npu")


def test_auto_without_a_plugin_for_the_device_gives_the_reasons(discover):
    with pytest.raises(tileops.BackendUnavailableError, match=r"(?s)cuda tensors.*tileops-cuda"):
        discover().automatic("cuda")


def test_kernels_are_imported_when_their_op_is_called(discover):
    registry = discover(lazy=returning("lazy", extra="kernels={'gemm': ['no_such_module:k']}"))
    backend = registry.require("lazy")
    assert registry.kernels(backend, "rms_norm") == ([], {})
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        registry.kernels(backend, "gemm")


def test_an_extension_goes_in_front_of_its_base(add_backend, right_kernel):
    def decline(call):
        return "one row only" if call.tensors["a"].shape[0] > 1 else None

    add_backend("base", aliases=("alias",), auto=True)
    add_backend(
        "extra",
        {"gemm": [right_kernel("gemm", "gemv", decline=decline)]},
        extends="alias",
        auto=True,
    )
    add_backend("broken", {"gemm": ["no_such_module:kernel"]}, extends="base")
    add_backend(
        "absent", {"gemm": [right_kernel("gemm", "never")]}, extends="base", probe=lambda: "no"
    )
    assert tileops.explain(gemm, X[:1], X).kernel == "gemv"
    route = tileops.explain(gemm, X, X)
    assert (route.backend, route.kernel) == ("base", "right")
    assert set(route.declined) == {"gemv", "broken"}
