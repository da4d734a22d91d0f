"""The programs that this process wants built, in order of need, and the server that builds them."""

import atexit
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import count
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from tileops_core.disk_cache import count_event, is_writable
from tileops_core.forks import no_fork
from tileops_core.plugin import Call
from tileops_core.steps.steps import Program

_MOST_WORKERS = 16
_SPARE_WORKERS = 2
"""For a program that a call is waiting for, while the others are busy."""
_IDLE_SECONDS = 30
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    # Compilers make and free large blocks all the time. Keeping them saves a tenth of their time.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456",
}


class Builder(Protocol):
    """A `Loader` whose programs another process can build, with no device. It must pickle."""

    def needs_building(self, program: Program) -> bool:
        """Whether loading it would compile it, and another process could do that instead."""

    def import_compiler(self) -> None: ...

    def build(self, program: Program) -> object:
        """Leave it in the cache."""


class Need(IntEnum):
    NOW = 0
    SLOW = 1
    """It takes so long that it should start before those that are needed sooner."""
    SOON = 2
    LIKELY = 3


Job = tuple[Builder, Program]


def worker_count() -> int:
    setting = os.environ.get("TILEOPS_COMPILE_JOBS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) <= 256):
        raise ValueError(f"TILEOPS_COMPILE_JOBS must be a number from 0 to 256, got {setting!r}")
    return int(setting) if setting else min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


class Queue:
    def __init__(self) -> None:
        self.failures: dict[Job, str] = {}
        self._waiting: dict[Job, Need] = {}
        self._running: dict[int, Job] = {}
        self._numbers, self._finished, self._workers = count(), 0, 0
        self._changed = threading.Condition()
        self._server: subprocess.Popen[bytes] | None = None
        self._folder, self._ready = "", False

    def add(self, target: Builder, programs: Iterable[Program], need: Need) -> None:
        jobs = [(target, program) for program in programs if target.needs_building(program)]
        with self._changed:
            for job in jobs:
                if job not in self.failures and job not in self._running.values():
                    self._waiting[job] = min(need, self._waiting.get(job, need))
            self._feed()
            self._changed.notify_all()

    def wait(self, target: Builder, programs: Sequence[Program]) -> None:
        """Until each is built, or has failed. The bar counts all that is in the queue."""
        with no_fork():
            from tileops_core.tuning.progress import Progress

        wanted = {(target, program) for program in programs}
        bar = Progress(desc="TileOPs is compiling", unit="program", leave=False, delay=1)
        with self._changed, bar:
            start = self._finished
            while not wanted.isdisjoint([*self._waiting, *self._running.values()]):
                bar.total = self._finished - start + len(self._waiting) + len(self._running)
                bar.update(self._finished - start - bar.n)
                self._changed.wait(1)

    def _feed(self) -> None:
        while self._waiting:
            job = min(self._waiting, key=self._waiting.__getitem__)
            server = self._server or self._start()
            spare = _SPARE_WORKERS if self._waiting[job] == Need.NOW else 0
            # Until it is ready, there is time to find more urgent jobs.
            if len(self._running) >= (self._workers + spare if self._ready else 1):
                return
            del self._waiting[job]
            self._running[number := next(self._numbers)] = job
            assert server.stdin
            with suppress(OSError):  # It has died, as `_listen` will find.
                server.stdin.write(pickle.dumps((number, *job)))
                server.stdin.flush()

    def _start(self) -> subprocess.Popen[bytes]:
        self._workers, self._folder = max(worker_count(), 1), tempfile.mkdtemp(prefix="tileops-")
        self._ready, most = False, self._workers + _SPARE_WORKERS
        # Collecting garbage would take a fifth of the imports' time.
        code = f"import gc; gc.disable(); from {__package__}.server import serve; serve({most})"
        self._server = start_python(code, {**_ENVIRONMENT, "TMPDIR": self._folder})
        threading.Thread(target=self._listen, args=(self._server,), daemon=True).start()
        return self._server

    def _listen(self, server: Any) -> None:
        with suppress(OSError, EOFError, ValueError):
            while True:
                number, failure, compiles = pickle.load(server.stdout)
                with self._changed:
                    job = self._running.pop(number, None)
                    if job and failure:
                        self.failures[job] = failure
                    elif compiles:
                        count_event("compiles")
                    self._finished, self._ready = self._finished + bool(job), True
                    self._feed()
                    self._changed.notify_all()
                    if not self._changed.wait_for(lambda: self._running, _IDLE_SECONDS):
                        return self.close()
        with self._changed:
            if self._server is server:
                left = [*self._waiting, *self._running.values()]
                self.failures |= dict.fromkeys(left, "the compiling process has ended")
                self.close()

    def close(self) -> None:
        with self._changed:
            server, self._server = self._server, None
            self._waiting.clear()
            self._running.clear()
            self._changed.notify_all()
            if server is not None:
                with suppress(OSError):
                    os.killpg(server.pid, signal.SIGKILL)
                server.wait()
                shutil.rmtree(self._folder, ignore_errors=True)


def start_python(code: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Not by multiprocessing: a fork cannot use the device, and a spawn runs the user's script."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        start_new_session=True,
    )


QUEUE = Queue()
atexit.register(QUEUE.close)
os.register_at_fork(after_in_child=lambda: Queue.__init__(QUEUE))

FORECASTS: WeakKeyDictionary[Any, Callable[[Any, Builder, Call], None]] = WeakKeyDictionary()
"""For a model, a function that starts to queue its other programs when a call lacks one."""


def prepare(target: object, programs: Sequence[Program], call: Call) -> None:
    """Before they are loaded. With no model to foresee more, or after a failure, loading compiles
    them in this process."""
    if not FORECASTS or not hasattr(target, "needs_building"):
        return
    builder: Any = target
    missing = [program for program in programs if builder.needs_building(program)]
    if missing and worker_count() and is_writable():
        QUEUE.add(builder, missing, Need.NOW)
        for model, forecast in list(FORECASTS.items()):
            forecast(model, builder, call)
        QUEUE.wait(builder, missing)
