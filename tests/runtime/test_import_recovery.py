"""An import that is interrupted at any step leaves all the old files or all the new ones."""

import os
from itertools import count
from pathlib import Path

import pytest

from serviced_sched.runtime.helper import imports, kernel

OLD = {"a": "old", "folder/b": "old", "gone": "old"}
NEW = {"a": "new", "folder/c": "new", "added": "new"}


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr(kernel, "sync_file_system", lambda _: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def fill(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def files():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def survives(work, steps):
    """Returns whether the work finishes within so many changes of names."""
    left = count(steps, -1)

    def limited(function):
        def call(*arguments):
            if next(left) <= 0:
                raise Crash
            function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(os, name, limited(getattr(os, name)))
        try:
            work()
        except Crash:
            return False
    return True


@pytest.mark.parametrize("steps_of_recovery", [0, 1, 3])
def test_a_crash_at_each_step(tmp_path, monkeypatch, steps_of_recovery):
    outcomes, is_done = [], False
    while not is_done:
        fill(top := tmp_path / str(len(outcomes)), OLD)
        top.chmod(0o755)
        monkeypatch.chdir(top)
        imports.begin()
        fill(imports.UNPACKED, NEW)
        imports.UNPACKED.chmod(0o750)
        options = imports.REPLACE, imports.DESCRIBED
        is_done = survives(lambda: imports.commit(".", *options), len(outcomes))  # noqa: B023
        survives(imports.recover, steps_of_recovery)
        imports.recover()
        outcomes.append((files(), top.stat().st_mode & 0o777))
        assert not imports.UNPACKED.parent.exists()
    kept = outcomes.count((OLD, 0o755))
    assert 3 < kept < len(outcomes) - 3
    assert outcomes[kept:] == [(NEW, 0o750)] * (len(outcomes) - kept)


def test_files_that_appear_meanwhile_are_not_replaced_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports.begin()
    fill(imports.UNPACKED, NEW)
    fill(tmp_path, OLD)
    with pytest.raises(LookupError, match="something wrote to the volume"):
        imports.commit(".")
    imports.recover()
    assert files() == OLD


def test_a_tree_that_is_deeper_than_any_path_is_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imports.begin()
    os.chdir(imports.UNPACKED)
    for _ in range(40):
        Path("x" * 255).mkdir()
        os.chdir("x" * 255)
    os.chdir(tmp_path)
    imports.recover()
    assert list(tmp_path.iterdir()) == []
