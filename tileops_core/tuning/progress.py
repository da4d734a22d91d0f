"""The tuner's progress bar."""

from tqdm import tqdm

from tileops_core.forks import ProcessLock


class Progress(tqdm):
    monitor_interval = 0  # Or a thread would outlive the bar.


# tqdm's own lock can cross a fork, and making it fixes multiprocessing's start method for good.
Progress.set_lock(ProcessLock())
