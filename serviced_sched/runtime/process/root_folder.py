"""Builds a process's private root folder, with its files and the links to its volumes."""

import os
import posixpath
from contextlib import suppress
from itertools import permutations
from pathlib import Path

from serviced_sched.model.names import check_name
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.common import TaskFile, files_of, missing_data
from serviced_sched.runtime.data_folders import (
    check_mounted,
    claim_folder,
    create_disk,
    delete_tree,
)
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.process.launch import Account


def build_root(root: Path, task: Task, app_volumes: Path, account: Account | None) -> None:
    """Builds the folder from scratch, so that nothing is left of an interrupted attempt."""
    _refuse_nesting(root, task)
    delete_tree(root)
    _make_private(root, account)
    for file in files_of(task):
        _write_file(_make_parents(root, file.target, account), file)
    for volume in task.volumes:
        _make_parents(root, volume.target, account).symlink_to(source_of(volume, app_volumes))


def make_enterable(folder: Path) -> None:
    """Creates the folder and its parents, so that other users can enter them but not list them."""
    if not folder.is_dir():
        make_enterable(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)


def _path_in_root(root: Path, target: str) -> Path:
    # As in a real root folder, ".." cannot lead out of it.
    relative = posixpath.normpath(f"/{target}").lstrip("/")
    if not relative:
        raise RuntimeFailure(f"target {target} is the root itself; name a path beneath it")
    return root / relative


def _refuse_nesting(root: Path, task: Task) -> None:
    """Refuses a target within another, since a file below a link would be outside the root."""
    targets = [volume.target for volume in task.volumes] + [file.target for file in files_of(task)]
    for inner, outer in permutations(targets, 2):
        if _path_in_root(root, inner).is_relative_to(_path_in_root(root, outer)):
            raise RuntimeFailure(
                f"target {inner} lies within {outer}, which only a container allows; move one"
            )


def _make_parents(root: Path, target: str, account: Account | None) -> Path:
    path = _path_in_root(root, target)
    for parent in reversed(path.relative_to(root).parents):
        _make_private(root / parent, account)
    return path


def _make_private(folder: Path, account: Account | None) -> None:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        if account:
            os.chown(folder, account.uid, account.gid)


def _write_file(path: Path, file: TaskFile) -> None:
    path.write_bytes(file.content)
    try:
        # Zero is the default, and here means the agent's own user or group.
        os.chown(path, file.uid or -1, file.gid or -1)
    except PermissionError as error:
        raise RuntimeFailure(
            f"cannot give {file.target} to {file.uid}:{file.gid}: "
            "only an agent that runs as root can"
        ) from error
    path.chmod(file.mode)


def prepare_mounts(task: Task, app_volumes: Path, cluster: str, account: Account | None) -> None:
    """Checks and creates the mounts' sources. Data can go missing, so each run needs this."""
    for volume in task.volumes:
        source = source_of(volume, app_volumes)
        check_mounted(volume)
        if volume.must_exist and not source.exists():
            raise missing_data(str(source))
        if volume.size:
            create_disk(volume, cluster, 0o700, (account.uid, account.gid) if account else None)
        elif volume.type == "volume":
            make_enterable(app_volumes)
            claim_folder(source, cluster, adopted=volume.adopted)
            _make_private(source, account)
        elif volume.create and not source.exists():
            make_enterable(source.parent)
            _make_private(source, account)
        elif not source.exists():
            raise RuntimeFailure(f"bind source {volume.source} does not exist on this host")


def source_of(volume: Volume, app_volumes: Path) -> Path:
    if volume.type == "bind":
        return Path(volume.source)
    for part in volume.source.split("."):  # an instance's own volume is NAME.INDEX
        check_name(part)
    return app_volumes / volume.source
