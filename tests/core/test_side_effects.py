"""Using TileOPs leaves the process's settings as they were."""

import subprocess
import sys

import pytest
import torch
from torch._functorch import config

from tileops_core.cases import compiled_peer

SCRIPT = """
import logging, multiprocessing, random, signal, numpy, torch

def settings():
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "numpy": numpy.geterr(),
        "logging": (logging.root.level, logging.root.handlers[:]),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGALRM)],
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
        "products": (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark),
    }

before = settings()
import tileops
a = torch.ones(80, 256, dtype=torch.bfloat16)
with tileops.use_backend("interpreter"), tileops.autotune():
    tileops.functional.gemm(a, a)
assert tileops.cache_info().tunings == 1
changed = [name for name, value in settings().items() if value != before[name]]
assert not changed, changed
"""


@pytest.mark.slow
def test_importing_calling_and_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_a_compiled_peer(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    with config.patch(donated_buffer=True):
        assert compiled_peer(lambda x: x + 1)(x=1) == 2
        assert config.donated_buffer
