"""Python runs this first in each process of `make test` and `make check`.

The tests start hundreds of processes. Each imports a million objects, and would spend a third of
its life in collecting garbage among them: as they arrive, and again at its exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
