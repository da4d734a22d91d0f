"""Work that no call waits for, done one piece at a time."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any


def fulfil(result: Future[Any], work: Callable[[], Any]) -> None:
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)


class Background(dict[Hashable, Future[Any]]):
    """Each key's latest piece. An executor would keep the process from ending until all is done."""

    def __init__(self) -> None:
        self.clear()
        self._turn, self._here = threading.Lock(), threading.local()

    def start(self, key: Hashable, work: Callable[[], Any]) -> Future[Any]:
        def run() -> None:
            self._here.working = True
            with self._turn:
                fulfil(result, work)

        result = self[key] = Future[Any]()
        threading.Thread(target=run, daemon=True).start()
        return result

    def is_here(self) -> bool:
        return hasattr(self._here, "working")

    def finish(self) -> None:
        wait([*self.values()])
        with self._turn:  # The callbacks have run too.
            pass


BACKGROUND = Background()
os.register_at_fork(after_in_child=lambda: Background.__init__(BACKGROUND))
