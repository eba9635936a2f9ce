"""A process's private root folder, with its files and the links to its volumes."""

import os
import posixpath
import shutil
from contextlib import suppress
from itertools import permutations
from pathlib import Path

from serviced_sched.model.names import check_name
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.conventions import File, files_of
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.process.launch import Account


def build_root(root: Path, task: Task, app_volumes: Path, account: Account | None) -> None:
    """Starts afresh, so nothing is left of an attempt that was cut short."""
    _refuse_nesting(root, task)
    delete_tree(root)
    _make_private(root, account)
    for file in files_of(task):
        _write_file(_place(root, file.target, account), file)
    for volume in task.volumes:
        _place(root, volume.target, account).symlink_to(_source(volume, app_volumes, account))


def make_passable(folder: Path) -> None:
    """Create it and its parents so that a copy run as another user can pass, but not list."""
    if not folder.is_dir():
        make_passable(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)


def delete_tree(top: Path) -> None:
    """Follows no link, and is not put off by folders that a process has made read-only."""
    if not top.exists():
        return
    top.chmod(0o700)
    for parent, folders, _ in os.walk(top):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink() and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                folder.chmod(0o700)
    shutil.rmtree(top)


def _beneath(root: Path, target: str) -> Path:
    # As at a real root, ".." leads nowhere.
    relative = posixpath.normpath(f"/{target}").lstrip("/")
    if not relative:
        raise RuntimeFailure(f"target {target} is the root itself; name a path beneath it")
    return root / relative


def _refuse_nesting(root: Path, task: Task) -> None:
    """What is put beneath a link would land outside the root."""
    targets = [volume.target for volume in task.volumes] + [file.target for file in files_of(task)]
    for inner, outer in permutations(targets, 2):
        if _beneath(root, inner).is_relative_to(_beneath(root, outer)):
            raise RuntimeFailure(
                f"target {inner} lies within {outer}, which only a container allows; move one"
            )


def _place(root: Path, target: str, account: Account | None) -> Path:
    path = _beneath(root, target)
    for parent in reversed(path.relative_to(root).parents):
        _make_private(root / parent, account)
    return path


def _make_private(folder: Path, account: Account | None) -> None:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        if account:
            os.chown(folder, account.uid, account.gid)


def _write_file(path: Path, file: File) -> None:
    path.write_bytes(file.content)
    try:
        # Zero is the default, and here means the agent's own.
        os.chown(path, file.uid or -1, file.gid or -1)
    except PermissionError as error:
        raise RuntimeFailure(
            f"cannot give {file.target} to {file.uid}:{file.gid}: "
            "only an agent that runs as root can"
        ) from error
    path.chmod(file.mode)


def _source(volume: Volume, app_volumes: Path, account: Account | None) -> Path:
    if volume.type == "bind":
        if not Path(volume.source).exists():
            raise RuntimeFailure(f"bind source {volume.source} does not exist on this host")
        return Path(volume.source)
    for part in volume.source.split("."):  # an instance's own volume is NAME.INDEX
        check_name(part)
    source = app_volumes / volume.source
    make_passable(app_volumes)
    _make_private(source, account)
    return source
