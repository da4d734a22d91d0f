"""Tunings on disk. Each is a file of its own, so writers need no lock and lose nothing."""

import json
import os
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tileops_core.disk_cache import cache_dir, digest, write_whole
from tileops_core.plugin import Config
from tileops_core.tuning.problem import Problem

FORMAT_VERSION = 1
_MAX_REMEMBERED = 4096


class Tuning(NamedTuple):
    problem: Problem
    config: Config | None
    """None if the default won. It then stays free to follow each call's exact sizes."""
    complete: bool
    """Whether the time budget covered every candidate."""
    trials: list[dict[str, Any]]
    """Each candidate's `config`, with its `seconds` or why it was `rejected`; the default first."""


class DamagedTuningError(ValueError):
    pass


def read(path: Path) -> Tuning:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format_version is not {FORMAT_VERSION}")
        problem = Problem(*(fields[name] for name in Problem._fields))
        tuning = Tuning(problem, fields["config"], fields["complete"], fields["trials"])
        if not isinstance(tuning.config, dict | None) or path.name != _file_name(problem):
            raise ValueError("its fields do not fit")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedTuningError(f"the tuning file {path} is damaged ({error!r})") from error
    return tuning


def _file_name(problem: Problem) -> str:
    return f"{digest(json.dumps(problem).encode())}.json"


class Tunings:
    """A folder of tunings, and what this process has seen of it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: set[Problem] = set()
        self.made_here: dict[Problem, Tuning] = {}
        self._seen: dict[Problem, Tuning | None] = {}

    def find(self, problem: Problem) -> Tuning | None:
        try:
            return self._seen[problem]
        except KeyError:
            return self.reread(problem)

    def reread(self, problem: Problem) -> Tuning | None:
        if len(self._seen) >= _MAX_REMEMBERED:
            self._seen.clear()
        found = self._seen[problem] = self.made_here.get(problem) or self._read(problem)
        return found

    def _read(self, problem: Problem) -> Tuning | None:
        try:
            return read(self.folder / _file_name(problem))
        except OSError:
            return None
        except DamagedTuningError as error:
            if problem not in self.damaged:
                self.damaged.add(problem)
                warnings.warn(f"{error}; the next tuning replaces it", stacklevel=1)
            return None

    def add(self, tuning: Tuning) -> None:
        self._seen[tuning.problem] = self.made_here[tuning.problem] = tuning
        fields = tuning._asdict()
        document = {"format_version": FORMAT_VERSION, **fields.pop("problem")._asdict(), **fields}
        content = json.dumps(document, indent=1).encode() + b"\n"
        write_whole(self.folder / _file_name(tuning.problem), content, "tunings")


def user_tunings() -> Tunings:
    return _tunings_under(os.environ.get("TILEOPS_CACHE_DIR"))


@lru_cache(maxsize=1)
def _tunings_under(setting: str | None) -> Tunings:
    return Tunings(cache_dir() / f"tunings-v{FORMAT_VERSION}")
