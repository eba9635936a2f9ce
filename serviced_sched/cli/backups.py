"""Takes, saves, loads and restores backups. The file name `-` means a standard stream."""

import io
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import typer

from serviced_sched.cli.direct_store import (
    database_file,
    open_folder_or_ask_up,
    open_folder_store,
    retry_until_available,
)
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.units import format_list
from serviced_sched.store import backup as backup_file
from serviced_sched.store import layout
from serviced_sched.store.backup import Backup, Copier, decode_cluster, find_missing_records
from serviced_sched.store.interface import Store, StoreUnavailable, folder_of
from serviced_sched.store.restore import restorable_records, restore
from serviced_sched.store.zookeeper.config import StoreDenied

STREAM = "-"


_MAX_NAMED = 5


class BackupSummary(TypedDict):
    """What a backup holds. `backup` and `restore` print this as part of their JSON."""

    cluster: str | None
    taken: str
    version: str
    records: dict[str, int]  # The number of records in each folder.
    warnings: list[str]


class RestoreResult(TypedDict):
    """What a restore changed, or would change."""

    replaced: str | None  # The id of the cluster that the store held before.
    restart: Sequence[str]  # The agents that had joined that cluster.
    kept: Sequence[str]  # The access records that the restore left as they were.
    dry_run: bool


def load_backup(name: str) -> Backup:
    if name == STREAM:
        return backup_file.decode(sys.stdin.buffer, "standard input")
    try:
        with Path(name).open("rb") as file:
            return backup_file.decode(file, name)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None


def save_backup(name: str, data: bytes, cluster: str | None) -> None:
    """Writes a backup. `cluster` is the id of the cluster in it, or None if that is unreadable."""
    if name == STREAM:
        typer.echo(data, nl=False)
        return
    try:
        path = Path(os.path.realpath(name))
        _check_replaceable(name, path, cluster)
        _replace(path, data)
    except OSError as error:
        raise BadInput(f"{name}: cannot be written: {error.strerror}") from None


def take_backup(source: Store | Client) -> tuple[bytes, Backup]:
    """Returns the bytes of the backup file, and its decoded contents."""
    if not isinstance(source, Client):
        backup = retry_until_available(Copier(source).take)
        return backup_file.encode(backup), backup
    data = source.backup()
    try:
        return data, backup_file.decode(io.BytesIO(data), f"the answer of {source.server}")
    except BadInput as error:  # The agent sent the bad data, so this is not the user's mistake.
        raise Unreachable(str(error)) from None


def take_backup_from_folder(folder: Path) -> tuple[bytes, Backup]:
    if not database_file(folder).is_file():
        raise BadInput(f"--data-dir: {folder} holds no store; name the folder that `up` uses")
    with open_folder_or_ask_up(folder) as source:
        return take_backup(source)


def restore_into_store(store: Store, backup: Backup, replace: bool, dry_run: bool) -> RestoreResult:
    try:
        outcome = restore(store, backup, replace=replace, dry_run=dry_run)
    except StoreDenied:
        raise
    except StoreUnavailable as error:
        raise Unreachable(f"{error}; run the same command again to continue") from error
    return {
        "replaced": outcome.replaced or None,
        "restart": outcome.old_agents,
        "kept": outcome.kept,
        "dry_run": dry_run,
    }


def restore_into_folder(
    folder: Path, backup: Backup, replace: bool, dry_run: bool
) -> RestoreResult:
    with tempfile.TemporaryDirectory() as scratch:
        creates = not database_file(folder).exists()
        with open_folder_store(Path(scratch) if dry_run and creates else folder) as store:
            return restore_into_store(store, backup, replace, dry_run)


def summarize(backup: Backup) -> BackupSummary:
    """Describes a backup. Raises BadInput if it could not be restored."""
    records = restorable_records(backup)
    cluster = decode_cluster(records[layout.CLUSTER])
    counts = Counter(map(folder_of, records))
    warnings = []
    if not cluster:
        warnings.append(f"{layout.CLUSTER} is unreadable; once restored, restart every agent")
    if missing_keys := {key for keys in find_missing_records(records).values() for key in keys}:
        warnings.append(
            f"assignments refer to records that the store lacked: {_format_keys(missing_keys)}"
        )
    if unrestorable := backup.records.keys() - records.keys():
        warnings.append(
            f"not restored, as no store accepts their name or size: {_format_keys(unrestorable)}"
        )
    if counts[layout.SECRETS]:
        warnings.append(
            "secrets are encrypted, and their key is not in the backup; keep a copy of the agents' "
            "--secret-key-file, or of `secret-key` in the folder of `up`"
        )
    return {
        "cluster": cluster.id if cluster else None,
        "taken": backup.taken,
        "version": backup.version,
        "records": dict(sorted(counts.items())),
        "warnings": warnings,
    }


def _check_replaceable(name: str, path: Path, cluster: str | None) -> None:
    if not Path(name).exists():
        return
    if not path.is_file():
        raise BadInput(f"{name}: is not a regular file; name one, or - for standard output")
    with path.open("rb") as file:
        if path.stat().st_size and not backup_file.is_backup_file(file):
            raise BadInput(f"{name}: exists, and is not a backup; name another file")
        earlier = decode_cluster(backup_file.find_record(file, layout.CLUSTER) or b"")
    if earlier and earlier.id != cluster:
        raise Blocked(
            f"{name}: is a backup of cluster {earlier.id}, but the store holds cluster "
            f"{cluster or '(unreadable)'}, so the file is left as it is. If the store was wiped, "
            "`restore` this file; otherwise name another"
        )


def _replace(path: Path, data: bytes) -> None:
    """Replaces a file atomically, so that even a power cut leaves the old or the new file."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".backup-")  # Its mode is 0600.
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


def _format_keys(keys: set[str]) -> str:
    return format_list(sorted(keys), _MAX_NAMED)
