"""Discovery by entry point, and one plugin's effect on the others."""

import sys
from importlib.metadata import EntryPoint

import pytest
import torch

import tileops
from tileops.functional import gemm, softmax
from tileops_core.registry import Registry

X = torch.ones(2, 8)
HEADER = "from tileops.backend import Backend, hookimpl\n@hookimpl\ndef tileops_backends():\n    "
KERNEL = """from tileops.backend import Kernel
kernel = type("K", (Kernel,), {"launcher": 0, "name": "k", "arguments": ("x", "wieght")})()
"""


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
        (returning("bad", version=99), "needs plugin interface 99, .* has 1; upgrade TileOPs"),
        (returning("bad", version=0), "needs plugin interface 0, .* has 1; upgrade the plugin"),
        (returning("bad", 2, "streams=4"), "'streams'.*another plugin interface than 1"),
        ("from tileops.backend import Stream", "'Stream'.*another plugin interface"),
        (HEADER.replace("()", "(host)") + "return []", "host.*another plugin interface"),
        (returning("bad", version="'1'"), "interface_version must be int"),
        (returning("bad", extra="aliases='xy'"), "aliases must be a tuple"),
        (returning("bad", extra="extends=Backend"), "extends must be str"),
        (returning("bad", extra="kernels={'gemm': 'm:k'}"), "must be a list: 'm:k'"),
        (returning("bad", extra="kernels={'rmsnorm': []}"), "'rmsnorm'.* you mean 'rms_norm'"),
        (KERNEL + returning("bad", extra="kernels={'rms_norm': [kernel]}"), "you mean 'weight'"),
        (returning("bad", extra="abilities={}"), "abilities must be"),
        (returning("bad", extra="extends='cdua'"), "extends 'cdua', and no backend"),
        (returning("bad", extra="aliases=('auto',)"), "'auto', which is already taken by TileOPs"),
        (returning("bad", extra="aliases=('After',)"), "taken by the plugin plugin_after"),
        (returning("bad", extra="probe=lambda: exit('no card')"), "probe failed.*no card"),
        (returning("bad", extra="aliases=('Reference',)"), "'reference', which is already taken"),
        (returning("bad", extra="probe=lambda: 1 / 0"), "probe failed: ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_spoils_only_itself(discover, source, reason):
    registry = discover(after=returning("after"), bad=source, zlast=returning("zlast"))
    available = {info.name for info in registry.describe() if info.available}
    assert available == {"reference", "after", "zlast"}
    with pytest.raises(tileops.BackendUnavailableError, match=reason):
        registry.require("bad")


def test_a_refused_backend_is_found_by_its_own_name_and_spares_its_siblings(discover):
    versions = {"First": 1, "Future": 2, "Last": 1}
    backends = "Backend(name=n, interface_version=v, device_type='cpu', aliases=(n + 's',))"
    registry = discover(vendor=f"{HEADER}return [{backends} for n, v in {versions}.items()]")
    assert [registry.require(name).name for name in ("first", "last")] == ["First", "Last"]
    for name in ("future", "Futures"):
        with pytest.raises(tileops.BackendUnavailableError, match=r"plugin_vendor needs .* 2"):
            registry.require(name)


@pytest.mark.filterwarnings("error")
def test_a_contested_name_stays_with_its_first_owner_and_warns_once(discover):
    registry = discover(b=returning("Same"), a=returning("same"), c=returning("other"))
    clash = "plugin_b wants the name 'same', which is already taken by the plugin plugin_a"
    (refused,) = (info for info in registry.describe() if info.name == "Same")
    assert not refused.available and clash in refused.reason
    registry.require("other")
    with pytest.warns(UserWarning, match=clash):
        assert registry.require("same").name == "same"
    registry.require("same")


def test_our_broken_plugin_is_not_called_uninstalled(monkeypatch):
    monkeypatch.setitem(sys.modules, "tileops_cuda", None)
    registry = Registry([EntryPoint("cuda", "tileops_cuda", "tileops")])
    for name in ("cuda", "cuda-sm80"):
        with pytest.raises(tileops.BackendUnavailableError, match="tileops_cuda failed to load"):
            registry.require(name)


def test_our_uninstalled_plugin_says_how_to_get_it(discover):
    with pytest.raises(tileops.BackendUnavailableError, match=r"tileops-ascend .*\[ascend\]"):
        discover().require("npu")


def test_auto_without_a_plugin_for_the_device_gives_the_reasons(discover):
    with pytest.raises(tileops.BackendUnavailableError, match=r"(?s)cuda tensors.*tileops-cuda"):
        discover().automatic("cuda")


BROKEN_KERNELS = [
    ("import no_such_compiler", "no_such_compiler"),
    ("raise SystemExit('no driver')", "no driver"),
    ("", "no attribute 'kernel'"),
    (KERNEL, "k lists the argument 'x', and there is none"),
    ("from tileops.backend import Kernel as kernel", "must be an instance of Kernel"),
    (
        "from tileops.backend import Kernel\nkernel = type('K', (Kernel,), {'launcher': 0})()",
        "must set name and arguments",
    ),
]


@pytest.fixture
def lazy_kernel(tmp_path, monkeypatch, source):
    (tmp_path / "lazy_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "lazy_module:kernel"
    sys.modules.pop("lazy_module", None)


@pytest.mark.parametrize(("source", "reason"), BROKEN_KERNELS)
def test_a_broken_kernel_spoils_only_its_op(add_backend, right_kernel, lazy_kernel, reason):
    add_backend("lazy", {"gemm": [lazy_kernel], "softmax": [right_kernel("softmax")]})
    message = f"backend 'lazy' cannot load its gemm kernel 'lazy_module:kernel': .*{reason}"
    with tileops.use_backend("lazy"):
        assert softmax(X).eq(1 / 8).all()
        with pytest.raises(tileops.BackendUnavailableError, match=message):
            gemm(X, X)
    with tileops.use_backend("lazy", fallback="reference"), pytest.warns(match=message):
        assert gemm(X, X).eq(8).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("source", "reason"), BROKEN_KERNELS)
def test_a_broken_extension_warns_once_and_spares_its_base(add_backend, lazy_kernel, reason):
    add_backend("extra", {"gemm": [lazy_kernel]}, extends="reference")
    with pytest.warns(match=f"'extra' cannot load .*{reason}.*'reference' runs without it"):
        assert gemm(X, X).eq(8).all()
    assert gemm(X[:1], X).eq(8).all()
    assert reason in tileops.explain(gemm, X, X).declined["extra"]


def test_an_extension_gets_only_its_own_type_of_device(add_backend, right_kernel):
    kernels = {"gemm": [right_kernel("gemm", "for_cuda")]}
    add_backend("extra", kernels, extends="reference", device_type="cuda")
    assert tileops.explain(gemm, X, X).kernel == "reference"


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
    add_backend(
        "absent", {"gemm": [right_kernel("gemm", "never")]}, extends="base", probe=lambda: "no"
    )
    assert tileops.explain(gemm, X[:1], X).kernel == "gemv"
    route = tileops.explain(gemm, X, X)
    assert (route.backend, route.kernel) == ("base", "right")
    assert set(route.declined) == {"gemv"}
