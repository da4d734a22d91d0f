"""Starts a few processes, each of which runs the checks of some files under `ranks/`."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

WORKER = Path(__file__).parent / "ranks/worker.py"
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "checks"),
    [(2, "compiled functions latent layers models quantised ring"), (4, "square_mesh ring")],
)
def test_ranks_agree_with_one_process(ranks, checks, tmp_path):
    logs, workers = [tmp_path / f"{rank}.log" for rank in range(ranks)], []
    with ExitStack() as stack:
        for rank, log in enumerate(logs):
            arguments = map(str, (WORKER, tmp_path / "store", rank, ranks, *checks.split()))
            worker = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | SETTINGS,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        codes = [worker.wait(timeout=600) for worker in workers]
    assert not any(codes), "\n".join(log.read_text() for log in logs)


def test_plain_tensors_need_no_distributed_package():
    script = """
import sys, torch
sys.modules["torch.distributed.tensor"] = None  # Importing it now raises.
import tileops
class Wrapped(torch.Tensor): ...
x = torch.ones(2, 8)
assert tileops.functional.gemm(x.as_subclass(Wrapped), x).tolist() == [[8, 8], [8, 8]]
"""
    environment = os.environ | {"TILEOPS_BACKEND": "reference"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
