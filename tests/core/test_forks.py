"""A child that is forked while another thread is at work runs its own calls.

Each scene runs in a new process, since it needs that work not to have been done yet.
"""

import subprocess
import sys

import pytest

STAGE = """
import os, signal, sys, threading, time, torch, tileops
from tileops.backend import cached_build

reached, forked = threading.Event(), threading.Event()
parent = os.getpid()

def pause():
    if os.getpid() == parent and not reached.is_set():
        reached.set()
        forked.wait(2)  # A fork may wait for this thread.

def pause_in(module, name):
    function = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: (pause(), function(*args, **kwargs))[1])

def add(backend="interpreter", rows=3):
    x = torch.ones(rows, 64, dtype=torch.bfloat16)
    with tileops.use_backend(backend):
        assert (tileops.functional.add(x, x) == 2).all()

{scene}

finished = []
thread = threading.Thread(target=lambda: finished.append(work()))
thread.start()
assert reached.wait(120)
if (child := os.fork()) == 0:
    signal.alarm(60)
    work()
    sys.exit()
status = os.waitpid(child, 0)[1]
forked.set()
thread.join()
assert status == 0 and finished, (status, finished)
"""
SCENES = {
    "a plugin builds": """
def work():
    assert cached_build("key", ".txt", lambda path: (pause(), path.write_text("code")), bool)
""",
    "a build has yet to take its lock": """
@tileops.backend.no_fork()
def work():
    pause()
    assert cached_build("key", ".txt", lambda path: path.write_text("code"), bool)
""",
    "kernels are imported": """
class Slow:
    def find_spec(self, name, *rest):
        if name == "tilelang":
            pause()
sys.meta_path.insert(0, Slow())
work = add
""",
    "a program is traced": """
from tilelang.language.eager.builder import Builder
pause_in(Builder, "bind")
work = add
""",
    "a call is tuned": """
from tileops_core.tuning import search
search.search = lambda *arguments: None
pause_in(search, "search")
def work():
    a = torch.ones(80, 256, dtype=torch.bfloat16)
    with tileops.use_backend("interpreter"), tileops.autotune():
        assert (tileops.functional.gemm(a, a) == 256).all()
""",
    "workers are in use": """
from tileops_core.tuning.pool import POOL
def work():
    assert list(POOL.map(lambda worker, item: pause() or item, [1, 2], 2)) == [1, 2]
""",
    "Ascend's compiler is asked": """
from tileops_ascend.simulator import compiler
class Worker:
    is_usable = lambda self: True
    ask = lambda self, request: pause() or {"source": "code"}
compiler._Worker = Worker
def work():
    assert compiler.lower("program", {}) == "code"
""",
    "the emulator runs": """
def work():
    add("hip-sim", rows=1 << 15)
    while os.getpid() == parent and not forked.is_set():
        threading.Timer(0.05, reached.set).start()
        add("hip-sim", rows=1 << 15)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_a_child_runs_though_forked_while(scene, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", STAGE.format(scene=SCENES[scene])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
