"""Reading and writing the file that `backup` and `restore` are given. `-` is a standard stream."""

import os
import sys
import tempfile
from pathlib import Path

import typer

from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.store import backup_file, layout
from serviced_sched.store.backup import cluster_in
from serviced_sched.store.backup_file import Backup

STREAM = "-"


def load(name: str) -> Backup:
    if name == STREAM:
        return backup_file.decode(sys.stdin.buffer, "standard input")
    try:
        with Path(name).open("rb") as file:
            return backup_file.decode(file, name)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None


def save(name: str, data: bytes, cluster: str | None) -> None:
    """`cluster` is the id of the cluster that the backup holds, if that is readable."""
    if name == STREAM:
        typer.echo(data, nl=False)
        return
    try:
        path = Path(os.path.realpath(name))
        _check_replaceable(name, path, cluster)
        _replace(path, data)
    except OSError as error:
        raise BadInput(f"{name}: cannot be written: {error.strerror}") from None


def _check_replaceable(name: str, path: Path, cluster: str | None) -> None:
    if not Path(name).exists():
        return
    if not path.is_file():
        raise BadInput(f"{name}: is not a regular file; name one, or - for standard output")
    with path.open("rb") as file:
        if path.stat().st_size and not backup_file.looks_like_one(file):
            raise BadInput(f"{name}: exists, and is not a backup; name another file")
        earlier = cluster_in(backup_file.find_record(file, layout.CLUSTER) or b"")
    if earlier and earlier.id != cluster:
        raise Blocked(
            f"{name}: is a backup of cluster {earlier.id}, but the store holds cluster "
            f"{cluster or '(unreadable)'}, so the file is left as it is. If the store was wiped, "
            "`restore` this file; otherwise name another"
        )


def _replace(path: Path, data: bytes) -> None:
    """Even across a power cut, the path holds the earlier file or the whole new one."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".backup-")  # of mode 0600
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
