"""`tileops check` passes right kernels, and gives a verdict on every kind of wrong one."""

import json
import re
import sys
import textwrap
from dataclasses import replace

import pytest
import torch

from tileops.cli import _check, main
from tileops_conformance.check import worker
from tileops_conformance.check.verdict import Request, Verdict
from tileops_core import benchmark, timing
from tileops_core.cases import Workload
from tileops_core.dispatch import OPERATORS
from tileops_core.plan import record_calls
from tileops_core.registry import registry
from tileops_core.specs import SPECS
from tileops_cuda.toolkit import missing_nvcc

PYTORCH = """
import os, time, torch
from tileops.backend import Kernel, cached_build

class Norm(Kernel):
    name, arguments = "mine", ("x", "eps")

    def decline(self, call):
        return {decline}

    def launcher(self, call, config):
        eps = call.options["eps"]
        {prepare}

        def launch(x, out):
            wide = x.double()
            out.copy_(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps))
            {after}

        return launch

kernel = Norm()
"""
TILELANG = """
import math
import tilelang.language as T
from tileops.backend import Program
from tileops_portable.authoring import TileKernel

def norm(dtype, fixed_eps):
    rows, width = T.dynamic("rows"), T.dynamic("width")

    @T.prim_func
    def program(
        x: T.Tensor((rows, width), dtype), out: T.Tensor((rows, width), dtype), eps: T.float32
    ):
        with T.Kernel(rows, threads=128) as row:
            squares = T.alloc_fragment((1024,), "float32")
            total = T.alloc_fragment((1,), "float32")
            for i in T.Parallel(1024):
                value = T.cast(x[row, i], "float32")
                squares[i] = {square}
            T.reduce_sum(squares, total, dim=0)
            for i in T.Parallel(1024):
                out[row, i] = T.cast(x[row, i], "float32") * T.rsqrt(total[0] / width + {eps})

    return program

class kernel(TileKernel):
    name, arguments = "mine", ("x", "eps")

    def decline(self):
        return "it is too wide" if self.first.shape[-1] > {widest} else super().decline()

    def steps(self, config, step):
        shape, eps = (math.prod(self.first.shape[:-1]), self.first.shape[-1]), self.options["eps"]
        step.launch(
            Program.of(norm, dtype=self.dtype, fixed_eps={fixed}),
            x=step.copy_of(self.first).view(shape),
            out=step.write(self.outputs["out"], shape),
            eps=float(eps),
        )
"""


def pytorch(**changes):
    return PYTORCH.format(**{"decline": None, "prepare": "", "after": "", **changes})


def tilelang(**changes):
    right = {"square": "value * value", "eps": "eps", "fixed": None, "widest": 1024}
    return TILELANG.format(**right | changes)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path / "mine.py"


@pytest.fixture
def judge(file, monkeypatch, request):
    """In this process, which is quicker. Programs are cached by their module's name."""
    monkeypatch.setattr(worker, "_MODULE", f"checked_{abs(hash(request.node.nodeid))}")

    def run(source, op="rms_norm", backend="interpreter", arch=None, seed=0):
        file.write_text(source)
        verdict = Verdict()
        worker.judge_file(Request(op, file, backend, arch, seed, 40), verdict, lambda doing: None)
        return verdict

    return run


@pytest.fixture
def command(file, capsys):
    def run(source, *options):
        file.write_text(source)
        path = file.with_suffix(".json")
        status = main(["check", "rms_norm", str(file), "--json", str(path), *options])
        return status, json.loads(path.read_text()), capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("source", [pytorch(), tilelang()], ids=["PyTorch", "TileLang"])
def test_a_right_kernel_passes(judge, source):
    verdict = judge(source)
    assert (verdict.failure, verdict.passed) == (None, True)
    assert verdict.served > 30 and "it does not take weight" in verdict.declined
    assert verdict.speed_not_judged == "backend 'interpreter' runs on no GPU"


PAST_THE_END = "out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()"
BUILD = "cached_build(str(eps), '.txt', lambda path: path.write_text(''), str)"
WRONG = {
    "a hard-coded option": (pytorch(prepare="eps = 1e-6"), "wrong", "error is"),
    "a hard-coded option in TileLang": (tilelang(eps="1e-6"), "wrong", "error is"),
    "some widths": (pytorch(after="out[..., 200:] *= x.shape[-1] % 16 != 8"), "wrong", "200.."),
    "some widths in TileLang": (tilelang(widest=1 << 20), "wrong", "error is"),
    "an overflow": (tilelang(square='T.cast(value * value, "float16")'), "wrong", "got 0 for"),
    "a write past the end": (pytorch(after=PAST_THE_END), "wrong", "wrote past the end of out"),
    "a changed input": (pytorch(after="x.data.zero_()"), "wrong", "the input x was changed"),
    "a compile for each value": (pytorch(prepare=BUILD), "storm", "values of eps"),
    "a program for each value": (tilelang(fixed="eps", eps="fixed_eps"), "storm", "values of eps"),
    "an exception": (pytorch(after="x.missing"), "error", "has no attribute 'missing'"),
    "a fault in decline": (pytorch(decline="call.missing"), "error", "has no attribute 'missing'"),
    "a refused construct": (tilelang(square="T.shfl_xor(value, 1)"), "error", "mine.py"),
    "no call taken": (pytorch(decline="'never'"), "declines", "it declines every call"),
    "bad syntax": ("def kernel(:", "import", "SyntaxError"),
    "no kernel": ("", "import", "must define `kernel`"),
    "not a kernel": ("kernel = print", "import", "must be an instance of Kernel"),
    "a misspelt argument": (pytorch().replace('"eps")', '"esp")'), "import", "mean 'eps'?"),
    "an exit": ("raise SystemExit(0)", "import", "SystemExit"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "kind", "words"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_fails(judge, source, kind, words):
    verdict = judge(source)
    assert (verdict.passed, verdict.failure.kind) == (False, kind)
    assert words in verdict.failure.message


def test_a_fault_that_no_case_shows_is_shrunk_to_a_call_that_can_be_pasted(judge):
    source = pytorch(after="out[..., -1] *= not 130 < x.shape[-1] < 250")
    verdict, pasted = judge(source), {}
    exec(verdict.failure.code, pasted)
    assert "sizes=" in verdict.failure.code
    assert pasted["arguments"]["x"].shape[-1] == pasted["arguments"]["x"].numel() == 131
    assert judge(source).failure == verdict.failure, "a seed gives the same calls again"


@pytest.mark.slow
def test_a_backward_op_gets_the_calls_of_its_forward(judge, made_up_clock, monkeypatch):
    rows = Workload("rows", lambda make: {"x": make.randn(4, 64)}, backend="interpreter")
    passes = [rows, replace(rows, name="backward rows", backward=True)]
    monkeypatch.setattr(SPECS["softmax"], "workloads", lambda: passes)
    source = textwrap.dedent("""
        from tileops_portable.authoring import RowOperator

        class kernel(RowOperator):
            name, arguments = "mine", ("grad", "out", "dim")
            term = staticmethod(lambda math, grad, out: grad * out)
            result = staticmethod(lambda math, total, grad, out: out * (grad - total))
    """)
    verdict = judge(source, "softmax_backward")
    assert verdict.passed and verdict.served > 40
    (speed,) = verdict.speeds
    assert speed.workload == "softmax backward rows"
    assert (speed.kernel.seconds, speed.shipped.seconds) == (2e-6, 1e-6)


@pytest.mark.compile
def test_it_compiles_for_an_architecture_that_is_not_here(judge, missing_toolchain):
    if missing := missing_nvcc():
        missing_toolchain(missing)
    (function,) = judge(tilelang(), arch="sm_90").functions
    assert function.name == "norm_kernel" and function.spilled_bytes == 0
    assert 8 < function.registers < 64 and function.shared_bytes > 0


@pytest.mark.compile
def test_a_right_kernel_that_does_not_fit_the_architecture_fails(judge, missing_toolchain):
    if missing := missing_nvcc():
        missing_toolchain(missing)
    staged = "big = T.alloc_shared((32768,), 'float32'); T.clear(big); squares = "
    source = tilelang(square="value * value + big[i]").replace("squares = ", staged)
    verdict = judge(source, arch="sm_86")
    assert (verdict.right, verdict.passed, verdict.failure.kind) == (True, False, "compile")
    assert "bytes of shared memory" in verdict.failure.message


@pytest.fixture
def made_up_clock(monkeypatch):
    """The checked kernel takes 2 µs, and all else 1."""

    def clock(contenders, *args, **kwargs):
        with record_calls() as served:
            next(iter(contenders.values()))()
        ours = 2e-6 if any(call.kernel == "mine" for call in served) else 1e-6
        return dict.fromkeys(contenders, 1e-6) | {"TileOPs": ours}

    monkeypatch.setattr(timing, "device_seconds", clock)
    monkeypatch.setattr(benchmark, "measure_peaks", lambda device: benchmark.Peaks(4e9, 1e12))
    monkeypatch.setattr(worker, "_UNTIMED", ())
    yield
    registry.cache_clear()  # The kernel was timed as a backend.
    for operator in OPERATORS.values():
        operator.plans.clear()


@pytest.mark.parametrize(("floor", "passed"), [(0.5, True), (0.6, False)])
def test_speed_is_judged_beside_the_shipped_kernel(
    judge, made_up_clock, monkeypatch, capsys, floor, passed
):
    peers = {"peer": lambda x: torch.nn.functional.rms_norm(x, x.shape[-1:])}
    plain = Workload("plain", lambda make: {"x": make.randn(8, 125)}, peers, floor)
    plain = replace(plain, backend="interpreter")
    weighted = replace(plain, name="weighted", peers={})
    weighted = replace(weighted, arguments=lambda m: {"x": m.randn(8, 8), "weight": m.randn(8)})
    monkeypatch.setattr(SPECS["rms_norm"], "workloads", lambda: [plain, weighted])
    verdict = judge(pytorch())
    timed, declined = verdict.speeds
    assert (verdict.right, verdict.passed, verdict.speed_not_judged) == (True, passed, None)
    # It reads and writes 2,000 bytes, which takes 1 µs at the peak.
    assert (timed.kernel.roofline_share, timed.shipped.roofline_share) == pytest.approx((0.5, 1))
    assert declined.declined == "it does not take weight"
    _check._show(verdict, None)
    assert re.search(r"plain +50% \(2.0 µs\) +100% \(1.0 µs\) +m", capsys.readouterr().out)


@pytest.mark.slow
def test_the_command_gives_one_verdict_twice(command):
    status, found, printed = command(pytorch(after="print('noise')"), "--backend", "interpreter")
    assert (status, found["format"], found["passed"], found["failure"]) == (0, 1, True, None)
    assert f"Right: yes; {found['served']} calls were right" in printed
    assert "Speed: not judged" in printed and "noise" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [("time.sleep(1000)", "hang", "no answer in 2 seconds"), ("os.abort()", "crash", "SIGABRT")],
)
def test_a_hang_and_a_crash_get_a_verdict(command, statement, kind, words):
    status, found, printed = command(pytorch(after=statement), "--timeout", "2")
    assert (status, found["passed"], found["failure"]["kind"]) == (1, False, kind)
    assert words in printed and "In rms_norm(x=" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file missing.py"),
        (["mine.py", "--json", "mine.py"], "would overwrite mine.py"),
        (["mine.py", "--arch", "sm_11"], "the architectures are sm_80"),
        (["mine.py", "--arch", "z80"], "no installed backend compiles for 'z80'"),
        (["mine.py", "--backend", "cdua"], "unknown backend 'cdua'"),
    ],
)
def test_a_wrong_command_is_refused(file, monkeypatch, capsys, arguments, message):
    file.write_text(pytorch())
    monkeypatch.chdir(file.parent)
    assert main(["check", "rms_norm", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert file.read_text() == pytorch()
