import errno
import multiprocessing
import os
import time
from pathlib import Path

import pytest

import tileops
from tileops.backend import cache_dir, cached_build

CONTENT = b"kernel" * 500_000


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key="key", build=lambda path: path.write_bytes(CONTENT)):
    """Whether the right content came, and the compiles and disk hits that it took."""
    before = tileops.cache_info()
    content = cached_build(key, ".so", build, Path.read_bytes)
    after = tileops.cache_info()
    return content == CONTENT, after.compiles - before.compiles, after.disk_hits - before.disk_hits


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_each_key_is_built_once():
    assert [fetch(), fetch(), fetch("other")] == [(True, 1, 0), (True, 0, 1), (True, 1, 0)]


@pytest.mark.parametrize("damage", [b"", CONTENT[:100], CONTENT[::-1]], ids=len)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    fetch()
    (entry,) = files(cache)
    entry.write_bytes(damage)
    assert [fetch(), fetch()] == [(True, 1, 0), (True, 0, 1)]


def test_a_failed_build_leaves_nothing(cache):
    def build(path):
        path.write_bytes(CONTENT[:100])
        raise RuntimeError("the compiler crashed")

    with pytest.raises(RuntimeError, match="crashed"):
        fetch(build=build)
    assert fetch() == (True, 1, 0)


def test_a_read_only_cache_still_serves_and_builds(monkeypatch):
    fetch()
    make_folder = os.mkdir

    # Permissions would not stop root.
    def refuse(path, *arguments):
        if Path(path).is_relative_to(cache_dir()):
            raise OSError(errno.EROFS, "Read-only file system")
        make_folder(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)
    assert fetch() == (True, 0, 1)
    with pytest.warns(UserWarning, match="Read-only.*TILEOPS_CACHE_DIR"):
        assert fetch("other") == (True, 1, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_of_four_processes_one_builds(cache):
    context = multiprocessing.get_context("fork")
    all_asking, results = context.Barrier(4), context.Queue()

    def build(path):
        time.sleep(0.5)
        path.write_bytes(CONTENT)

    def race():
        all_asking.wait(30)
        results.put(fetch(build=build))

    racers = [context.Process(target=race) for _ in range(4)]
    for racer in racers:
        racer.start()
    assert sorted(results.get(timeout=60) for _ in racers) == [(True, 0, 1)] * 3 + [(True, 1, 0)]
    for racer in racers:
        racer.join()
    assert len(files(cache)) == 1
    assert fetch() == (True, 0, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_builder_that_dies_leaves_no_lock():
    builder = multiprocessing.get_context("fork").Process(
        target=fetch, kwargs={"build": lambda path: os._exit(1)}
    )
    builder.start()
    builder.join()
    assert (builder.exitcode, fetch()) == (1, (True, 1, 0))


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("TILEOPS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_dir() == tmp_path / "tileops"
