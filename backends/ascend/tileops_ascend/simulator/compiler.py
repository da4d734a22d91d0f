"""Lower programs with tilelang-ascend under qemu, in one process: it takes seconds to start."""

import atexit
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tileops.backend import no_fork
from tileops_ascend.simulator.layout import Toolchain


class _Worker:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*Toolchain().python, str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        atexit.register(self.stop)

    def is_usable(self) -> bool:
        """Not after a fork, nor after an interrupt has reached it."""
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, request: Mapping[str, Any]) -> dict[str, str]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        self._log.seek(0)
        raise RuntimeError(f"tilelang-ascend crashed on {request}:\n{self._log.read()[-4000:]}")

    def stop(self) -> None:
        if self._owner == os.getpid():
            atexit.unregister(self.stop)
            self._process.kill()
            self._process.communicate()
            self._log.close()


_lock = threading.Lock()
_worker: _Worker | None = None


def lower(program: str, static: Mapping[str, Any], target: str = "pto", **options: str) -> str:
    """What `authoring.lowering.lower` returns."""
    global _worker
    with no_fork(), _lock:
        if _worker is None or not _worker.is_usable():
            _worker = _Worker()
        try:
            reply = _worker.ask({"program": program, "static": static, "target": target, **options})
        except BaseException:
            # After an interrupt, its next reply would be to this request.
            broken, _worker = _worker, None
            broken.stop()
            raise
    if "error" in reply:
        raise RuntimeError(f"cannot lower {program} with {static}:\n{reply['error']}")
    return reply["source"]
