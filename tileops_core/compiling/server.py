"""A process that imports a compiler once, and forks workers that build programs into the cache.

It reads pickled jobs from the process that started it. It answers each with its number, any reason
for a failure, and whether it had to compile. Its first answer, for no job, says that it is ready.
It never opens a device, which a fork could not inherit.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from tileops_core.disk_cache import cache_info


def serve(workers: int) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Compilers print.
    os.nice(5)  # The user's job goes first.

    def answer(number: int | None, done: Future[bool] | None) -> None:
        error = done and done.exception()
        reason = error and f"{type(error).__name__}: {str(error)[-600:]}"
        answers.write(pickle.dumps((number, reason, done and not error and done.result())))
        answers.flush()

    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    with suppress(Exception):
        number, target, program = pickle.load(sys.stdin.buffer)
        target.import_compiler()
        gc.freeze()  # Or each worker's first collection would copy all of the memory.
        gc.enable()
        answer(None, None)
        while True:
            pool.submit(_build, target, program).add_done_callback(partial(answer, number))
            number, target, program = pickle.load(sys.stdin.buffer)
    os.killpg(0, signal.SIGKILL)  # The user's process has ended, or a worker has crashed.


def _build(target: Any, program: Any) -> bool:
    before = cache_info().compiles
    target.build(program)
    return cache_info().compiles > before
