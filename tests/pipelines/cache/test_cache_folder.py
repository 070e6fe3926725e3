"""The cache under processes that share it, fill it, cannot write it or die in it."""

import functools
import os
import pathlib
import resource
import signal

import pytest

import stepwell
from stepwell.pipelines.backends.cpu import objects
from stepwell.pipelines.cache.eviction import size_limit
from stepwell.pipelines.cache.store import CompiledObject, ObjectCache, cache_key
from support.forking import exit_status, in_child, start_child
from support.serving import check_layer, layer

NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    return tmp_path


def compile_and_run():
    check_layer(stepwell.compile(layer(3)), 3)


def entry(number):
    """It takes one block."""
    return CompiledObject(f"{number:04}".encode() * 1000, {})


def partials(folder):
    return list(folder.rglob("*.partial"))


def test_processes_that_write_and_evict_at_once_read_only_whole_entries(folder, monkeypatch):
    def churn(start):
        cache = ObjectCache()
        for number in (n % 60 for n in range(start, start + 300)):
            assert cache.get(cache_key(number)) in (None, entry(number))
            cache.put(cache_key(number), entry(number))

    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "160K")
    children = [start_child(functools.partial(churn, start)) for start in range(3)]
    assert list(map(exit_status, children)) == [0, 0, 0]
    assert 30 <= len(list((folder / "objects").iterdir())) <= 40 + len(children)
    assert not partials(folder)


def test_the_least_recently_used_entries_go_and_nothing_else(folder, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "160K")
    cache, entries = ObjectCache(), folder / "objects"
    entries.mkdir()
    (foreign := entries / "notes.txt").touch()
    os.utime(foreign, (0, 0))
    for number in range(100):
        cache.put(cache_key(number), entry(number))
        os.utime(entries / cache_key(number), (number + 1, number + 1))
        assert cache.get(cache_key(0)) == entry(0)
        assert len(list(entries.iterdir())) <= 40 + 1
    kept = [number for number in range(1, 100) if cache.get(cache_key(number))]
    assert len(kept) >= 35 and kept == list(range(kept[0], 100))
    assert foreign.exists()


@pytest.mark.parametrize(
    ("text", "size"), [("", 2**32), ("4096", 4096), ("500m", 500 << 20), (" 1.5 GiB", 3 << 29)]
)
def test_the_limit_is_written_as_sizes_are(text, size, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", text)
    assert size_limit() == size


@pytest.mark.parametrize("text", ["-1", "big", "2X", "9" * 400])
def test_a_limit_that_is_no_size_is_refused(text, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", text)
    with pytest.raises(stepwell.UsageError, match="STEPWELL_CACHE_SIZE"):
        compile_and_run()


def test_a_limit_of_0_turns_the_cache_off(folder, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")
    compile_and_run()
    assert not list(folder.iterdir())


def test_a_full_disk_only_costs_time(folder):
    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        compile_and_run()

    assert in_child(with_no_room) == 0
    assert [path for path in folder.rglob("*") if path.is_file()] == []


def test_a_read_only_cache_is_read(folder, monkeypatch):
    def as_another_user():
        os.chdir(folder)  # which that user could not reach by its path
        monkeypatch.setenv("STEPWELL_CACHE_DIR", ".")
        if os.getuid() == 0:
            os.setuid(NOBODY)
        cache = ObjectCache()
        cache.put(cache_key(2), entry(2))
        assert [cache.get(cache_key(n)) for n in (1, 2)] == [entry(1), None]

    mask = os.umask(0o022)
    ObjectCache().put(cache_key(1), entry(1))
    os.umask(mask)
    for path in folder, *folder.iterdir():
        path.chmod(0o555)
    assert in_child(as_another_user) == 0


def test_a_kill_in_mid_compile_leaves_nothing_for_long(folder, monkeypatch):
    def die_before_renaming():
        def generate(*arguments):
            monkeypatch.setattr(pathlib.Path, "replace", lambda *_: signal.raise_signal(9))
            return b"half"

        monkeypatch.setattr(objects, "generate", generate)
        compile_and_run()

    assert in_child(die_before_renaming) == -signal.SIGKILL
    assert partials(folder)
    compile_and_run()
    assert not partials(folder)
