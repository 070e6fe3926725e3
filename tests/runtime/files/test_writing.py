"""Replacing files and bundles: beside readers and other writers, and under a kill."""

import itertools
import os
import signal
import stat
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stepwell
from stepwell.runtime.bundles import bundle
from stepwell.runtime.files.writing import replacing
from stepwell.runtime.origin import Origin
from support.forking import exit_status, in_child, start_child
from support.models import graph

FOLDER = Path("bundle")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = os.umask(0o022)
    yield
    os.umask(mask)


def save(version, folder=FOLDER):
    """Two versions share some of their files' names."""
    files = {"common": version.encode(), f"only-{version}": b""}
    bundle.write_bundle(folder, replace(Origin(), name=version), {}, files, [version.encode()])


def loaded_version():
    found = bundle.read_bundle(FOLDER)
    assert found.files["common"] == found.weights.tobytes() == found.origin.name.encode()
    return found.origin.name


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def before_step(number, action, patch):
    """Call `action` once, just before that change to the file system."""
    steps = itertools.count()

    def watched(function):
        def call(*arguments, **options):
            if next(steps) == number:
                action()
            return function(*arguments, **options)

        return call

    for name in "fsync", "mkdir", "rename", "replace", "rmdir", "unlink":
        patch.setattr(os, name, watched(getattr(os, name)))


@pytest.mark.parametrize("path", ["build/../mine", "link/../../mine", "mine/new/..", "alias"])
def test_a_folder_is_guarded_by_every_path(path):
    Path("mine").mkdir()
    Path("mine/thesis").write_text("the only copy")
    Path("deep/down").mkdir(parents=True)
    Path("link").symlink_to("deep/down")
    Path("alias").symlink_to("mine")
    with pytest.raises(stepwell.UsageError, match="would be lost"):
        save("a", Path(path))
    assert os.listdir("mine") == ["thesis"]


def test_the_working_directory_survives_a_save():
    model = stepwell.compile(graph("float[1] x", "y = Neg (x)").model)
    for _ in range(2):
        model.save(".")
        assert stepwell.load(os.getcwd()).run({"x": np.ones(1, "f4")})["y"] == -1


@pytest.mark.parametrize("exists", [True, False])
def test_a_kill_at_any_step_leaves_a_whole_bundle_and_nothing_for_long(exists, monkeypatch):
    def killed_save():
        before_step(step, lambda: signal.raise_signal(signal.SIGKILL), monkeypatch)
        save("new")

    seen = set()
    for step in itertools.count():
        save("old")
        names = sorted(os.listdir(FOLDER))
        assert os.listdir() == ["bundle"] and len(names) == 5
        if not exists:
            FOLDER.rename(f"../{Path.cwd().name}-{step}")
        status = in_child(killed_save)
        seen.add(loaded_version() if FOLDER.exists() else "none")
        if status != -signal.SIGKILL:
            break
    assert status == 0 and seen == {"old" if exists else "none", "new"}


@pytest.mark.parametrize("name", ["common", "only-old", "old.weights"])
def test_a_save_in_the_middle_of_a_load(name, monkeypatch):
    def interrupted(folder, wanted):
        if wanted == name:
            monkeypatch.setattr(bundle, "open_current", usual)
            save("new")
        return usual(folder, wanted)

    save("old")
    usual = bundle.open_current
    monkeypatch.setattr(bundle, "open_current", interrupted)
    assert loaded_version() == "new"


def test_processes_save_and_load_at_once():
    def churn(version):
        for _ in range(15):
            save(version)
            assert all(loaded_version() in "abc" for _ in range(10))

    children = [start_child(lambda version=version: churn(version)) for version in "abc"]
    assert list(map(exit_status, children)) == [0, 0, 0]
    assert os.listdir() == ["bundle"] and len(os.listdir(FOLDER)) == 5


def test_only_an_abandoned_draft_is_removed():
    def killed():
        with replacing(Path("killed")):
            signal.raise_signal(signal.SIGKILL)

    with replacing(Path("live")) as file:
        assert in_child(killed) == -signal.SIGKILL and len(os.listdir()) == 2
        save("a")
        file.write(b"whole")
    assert sorted(os.listdir()) == ["bundle", "live"] and Path("live").read_text() == "whole"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_has_its_permissions_from_the_first_byte(mode):
    (path := Path("out")).touch()
    path.chmod(mode)
    owner = (65534, 65534) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(path, *owner)
    with replacing(path) as file:
        assert mode_of(file.fileno()) == mode
    assert (mode_of(path), path.stat().st_uid, path.stat().st_gid) == (mode, *owner)


def test_an_access_control_list_is_kept():
    """It lets one user read, and so the mode has bits that seem to be the group's."""
    entries = [(1, 6, -1), (2, 4, 65534), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I" + "HHi" * 5, 2, *itertools.chain(*entries))
    Path("out").touch()
    try:
        os.setxattr("out", name := "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")
    with replacing(Path("out")):
        pass
    assert os.getxattr("out", name) == acl


def test_a_bundle_keeps_its_permissions_under_new_names():
    save("old")
    assert {mode_of(path) for path in FOLDER.iterdir()} == {0o644}
    FOLDER.chmod(0o750)
    (FOLDER / "old.weights").chmod(0o600)
    save("new")
    paths = FOLDER, FOLDER / "common", FOLDER / "new.weights"
    assert list(map(mode_of, paths)) == [0o750, 0o644, 0o600]
