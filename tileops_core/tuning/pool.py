"""The worker processes, which are kept for a while because one takes seconds to start."""

import atexit
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tileops_core.compiling.queue import start_python
from tileops_core.tuning.background import fulfil
from tileops_core.tuning.worker import Job

TIMED_OUT = "it did not finish in time"
# An idle worker holds a context on the device.
_IDLE_SECONDS = 30
# A worker's timer cannot hold just any number.
_LONGEST_JOB = 86_400
_SERVE = "import gc; gc.disable(); from tileops_core.tuning.worker import serve; serve()"

Item = TypeVar("Item")
Result = TypeVar("Result")


class Worker:
    """Starts its process at the first job, and anew after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def ask(self, job: Job, seconds: float) -> str | None:
        """Why the job failed, or None."""
        if seconds <= 0 or self._closed:
            return TIMED_OUT
        try:
            request = pickle.dumps((job, min(seconds, _LONGEST_JOB)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            return f"it cannot be sent to another process: {error}"
        process = self._process = self._process or start_python(_SERVE, {"TILEOPS_AUTOTUNE": "0"})
        assert process.stdin and process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            failure: str | None = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError):
            status = process.wait()
            failure = TIMED_OUT if status == -signal.SIGALRM else f"it crashed (status {status})"
        if failure:  # A fault on the device would fail every later job too.
            self._stop()
        return failure

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)  # With any compiler that it has started.


class Pool:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._in_use = threading.RLock()
        self._closer: threading.Timer | None = None

    def map(
        self, work: Callable[[Worker, Item], Result], items: Sequence[Item], most: int
    ) -> Iterator[Result]:
        """`work(worker, item)` for each item, side by side, with the results in order."""
        count = min(len(items), len(os.sched_getaffinity(0)), most)
        with self._in_use:
            if self._closer is not None:
                self._closer.cancel()
            self._workers += [Worker() for _ in range(count - len(self._workers))]
            results = [Future[Result]() for _ in items]
            waiting = iter([*zip(results, items, strict=True)])

            def drain(worker: Worker) -> None:
                for result, item in waiting:
                    fulfil(result, partial(work, worker, item))

            # Daemons, unlike an executor's threads, let a process end in the middle of a search.
            for worker in self._workers[:count]:
                threading.Thread(target=drain, args=(worker,), daemon=True).start()
            try:
                yield from (result.result() for result in results)
            except BaseException:  # Or an interrupt would wait for the compilers.
                self.close()
                raise
            self._closer = threading.Timer(_IDLE_SECONDS, self.close)
            self._closer.daemon = True
            self._closer.start()

    def close(self) -> None:
        with self._in_use:
            self.abandon()

    def abandon(self) -> None:
        """Even while another thread uses them."""
        while self._workers:
            self._workers.pop().close()


POOL = Pool()
atexit.register(POOL.abandon)
# A child must not talk to its parent's workers.
os.register_at_fork(after_in_child=lambda: Pool.__init__(POOL))
