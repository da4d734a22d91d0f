"""A plugin's own operators. PyTorch cannot forget an op, so each check has a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch.testing import assert_close

import tileops
from tileops_core.plugin_specs import check_specs
from tileops_core.spec import Output, Spec

EXAMPLE = (Path(__file__).parents[2] / "examples/op/tileops_leaky.py").read_text()
SPECS_ONLY = EXAMPLE.partition("@hookimpl\ndef tileops_backends")[0]


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **plugins):
        for name, source in (plugins or {"leaky": EXAMPLE}).items():
            (tmp_path / f"plugin_{name}.py").write_text(source)
            (record := tmp_path / f"plugin_{name}-1.dist-info").mkdir(exist_ok=True)
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            (record / "entry_points.txt").write_text(f"[tileops]\n{name} = plugin_{name}\n")
        path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
        env = os.environ | {"PYTHONPATH": path, "TILEOPS_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, *map(dedent, arguments)]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_it_has_autograd_compilation_and_export(python):
    program = """
        import torch, tileops
        from torch.testing import assert_close
        leaky, x = tileops.get_op("leaky"), torch.tensor([-2.0, 3.0], requires_grad=True)

        class Model(torch.nn.Module):
            def forward(self, x):
                return leaky(x, slope=0.5)

        for model in (Model(), torch.compile(Model(), backend="aot_eager", fullgraph=True)):
            assert model(x).tolist() == [-1, 3]
            assert torch.autograd.grad(model(x).sum(), x)[0].tolist() == [0.5, 1]
        assert tileops.explain(leaky, x).kernel == "reference"
        torch.export.save(torch.export.export(Model(), (x,)), "leaky.pt2")
    """
    python("-c", program, leaky="from __future__ import annotations\n" + SPECS_ONLY)
    program = """
        import torch, tileops
        tileops.get_op("leaky")
        print(torch.export.load("leaky.pt2").module()(torch.tensor([-4.0, 1.0])).tolist())
    """
    assert python("-c", program) == "[-2.0, 1.0]\n"


@pytest.mark.slow
def test_the_suite_judges_it(python, tmp_path):
    run = ["-m", "tileops", "conformance", "--json", "out.json", "--op", "leaky", "--backend"]
    python(*run, "leaky", "--", "-k", "values or configs or tuning")
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(r["outcome"], r["kernels"]) for r in results] == [("passed", ["leaky: chunked"])] * 4
    wrong = EXAMPLE.replace('source, call.options["slope"]', "source")
    with pytest.raises(AssertionError, match="the largest error"):
        python(*run, "leaky", "--", "-k", "values", leaky=wrong)


@pytest.mark.slow
def test_commands_take_it_by_name(python):
    program = """
        from tileops.cli import main
        assert main(["info"]) == main(["spec", "leaky_backward"]) == 0
        main(["bench", "--op", "leaky", "--workload", "nothing"])
    """
    out = python("-c", "import sys; sys.stderr = sys.stdout\n" + dedent(program))
    assert "ops of plugins: leaky, leaky_backward" in out
    assert "leaky backward 16384x4096" in out and "grad.where(x > 0, slope * grad)" in out
    assert "they are '16384x4096', 'backward 16384x4096'" in out


@pytest.mark.slow
def test_a_clash_names_both_plugins_and_spoils_no_other(python):
    program = """
        import torch, tileops
        print(tileops.get_op("softmax")(torch.zeros(2)).tolist(), tileops.get_op("fine").__name__)
        try:
            tileops.get_op("leaky")
        except ValueError as error:
            print(error)
    """
    plugins = {"a": SPECS_ONLY, "b": SPECS_ONLY, "c": SPECS_ONLY.replace('"leaky', '"softmax')}
    out = python("-c", program, **plugins, d=SPECS_ONLY.replace('"leaky', '"fine'))
    assert out.startswith("[0.5, 0.5] fine\nunknown op 'leaky'")
    assert "the plugin plugin_a and the plugin plugin_b both have an op 'leaky" in out
    assert "TileOPs and the plugin plugin_c both have an op 'softmax" in out


def spec_with(**members):
    def infer(self, x: torch.Tensor):
        return (Output(x.shape, x.dtype),)

    whole = {"name": "op", "infer": infer, "reference": None, "flops": None} | members
    return [type("Mine", (Spec,), {n: x for n, x in whole.items() if x is not ...})()]


def late_tensor(self, n: int, x: torch.Tensor): ...
def reserved(self, x: torch.Tensor, backend: str): ...


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([Spec], "must return a list of Spec instances"),
        (spec_with(flops=...), "Mine has no flops"),
        (spec_with(name="my op"), "must be a public Python name"),
        (spec_with(infer=lambda self, x: ()), "op cannot take `x`"),
        (spec_with(infer=reserved), "op cannot take `backend: str`"),
        (spec_with(infer=late_tensor), "one or more tensors, and then its options"),
    ],
)
def test_a_faulty_spec_is_named(specs, message):
    with pytest.raises(TypeError, match=message):
        check_specs(specs)


def test_get_op_gives_our_own_ops_too():
    assert tileops.get_op("gemm") is tileops.functional.gemm
    backward, out = tileops.get_op("softmax_backward"), torch.tensor([0.25, 0.75])
    assert_close(backward(torch.tensor([1.0, 0.0]), out=out), torch.tensor([0.1875, -0.1875]))
    for args, kwargs in (([out], {}), ([out, out], {"out": out}), ([out, out], {"axis": 0})):
        with pytest.raises(TypeError, match=r"softmax_backward takes \(grad, out, dim\)"):
            backward(*args, **kwargs)
    with pytest.raises(ValueError, match="unknown op 'gem'; the ops are gemm"):
        tileops.get_op("gem")
