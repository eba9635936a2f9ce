"""Takes, saves, loads and restores backups. The file name `-` means a standard stream."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import typer

from serviced_sched.agent.saved_state import SavedState
from serviced_sched.cli.direct_store import (
    Access,
    database_file,
    open_folder_or_ask_up,
    open_folder_store,
    retry_until_available,
)
from serviced_sched.cli.key_files import HOW_TO_GET_KEY, KeyPlace, fit_keys, save_keys
from serviced_sched.cli.launch.config import SettingSources, read_data_dir, read_name
from serviced_sched.cli.passphrases import HOW_TO_GIVE, ask_for_new_passphrase, passphrase_to_open
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.units import format_list
from serviced_sched.operations.builds import backup_files
from serviced_sched.security.private_files import replace_private
from serviced_sched.store import backup as backup_file
from serviced_sched.store import layout
from serviced_sched.store.backup import Backup, Copier, decode_cluster, find_missing_records
from serviced_sched.store.backup_keys import has_ca, missing_key_ids
from serviced_sched.store.interface import Store, StoreUnavailable, folder_of
from serviced_sched.store.records import ARTIFACTS
from serviced_sched.store.restore import restorable_records, restore
from serviced_sched.store.zookeeper.config import StoreDenied

if TYPE_CHECKING:
    from serviced_sched.runtime.blob_folder import BlobFolder

STREAM = "-"


_MAX_NAMED = 5


class BackupSummary(TypedDict):
    """What a backup holds. `backup` and `restore` print this as part of their JSON."""

    cluster: str | None
    taken: str
    version: str
    records: dict[str, int]  # The number of records in each folder.
    encrypted: bool
    complete: bool  # Whether it holds the key to every secret and CA in it.
    warnings: list[str]


class RestoreResult(TypedDict):
    """What a restore changed, or would change."""

    replaced: str | None  # The id of the cluster that the store held before.
    restart: Sequence[str]  # The agents that had joined that cluster.
    kept: Sequence[str]  # The access records that the restore left as they were.
    key_file: str | None  # The file that the backup's keys were written to.
    dry_run: bool


def load_backup(name: str, passphrase_file: Path | None = None) -> Backup:
    passphrase = partial(passphrase_to_open, passphrase_file)
    if name == STREAM:
        return backup_file.decode(sys.stdin.buffer, "standard input", passphrase)
    try:
        with Path(name).open("rb") as file:
            return backup_file.decode(file, name, passphrase)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None


def save_backup(name: str, data: bytes, summary: BackupSummary) -> None:
    if name == STREAM:
        typer.echo(data, nl=False)
        return
    try:
        path = Path(os.path.realpath(name))
        _check_replaceable(name, path, summary)
        replace_private(path, data)
    except OSError as error:
        raise BadInput(f"{name}: cannot be written: {error.strerror}") from None


def find_blob_folder(access: Access, options: StoreOptions) -> BlobFolder | None:
    """Returns the folder of the agent whose settings lead to the store, if it runs here."""
    if not (access.settings or access.kind == "folder"):
        return None
    from serviced_sched.runtime.blob_folder import UP_FOLDER, BlobFolder

    if not access.settings:
        return BlobFolder.of_agent(options.folder, UP_FOLDER)
    data_dir, name = read_data_dir(access.settings), read_name(access.settings)
    has_agent = access.settings.identity or os.path.exists(data_dir / f"{name}.state")  # noqa: PTH110 (it never raises)
    return BlobFolder.of_agent(data_dir, name) if has_agent else None


def restore_files(backup: Backup, folder: BlobFolder | None) -> list[str]:
    """Gives the backup's mounted files to this machine's agent. Returns warnings."""
    if not backup.files:
        return []
    if folder and not folder.belongs_to_another_user():
        return backup_files.restore_files(backup, folder)
    return [
        "projects' mounted files are restored only on a scheduler, and as its agent's user; "
        "`status` will name any that no host has"
    ]


def take_backup(
    source: Store | Client,
    key_place: KeyPlace,
    blobs: BlobFolder | None,
    passphrase: str | None,
    *,
    may_ask: bool,
) -> tuple[bytes, Backup]:
    """Returns the bytes of the backup file, and its decoded contents.

    With `may_ask`, it asks for a passphrase if it has none and the cluster has a CA.
    """
    if isinstance(source, Client):
        data, backup = _fetch_backup(source, passphrase)
    else:
        backup = retry_until_available(Copier(source).take)
        backup = backup_files.with_files(backup, blobs) if blobs else backup
        if passphrase:
            keys = key_place.read()
            return backup_file.encrypt(backup, keys, passphrase), backup._replace(keys=keys)
        data = backup_file.encode(backup)
    if may_ask and not passphrase and has_ca(backup.records):
        return take_backup(source, key_place, blobs, ask_for_new_passphrase(), may_ask=False)
    return data, backup


def open_backed_up_folder(folder: Path) -> AbstractContextManager[Store | Client]:
    if not database_file(folder).is_file():
        raise BadInput(f"--data-dir: {folder} holds no store; name the folder that `up` uses")
    return open_folder_or_ask_up(folder)


def check_is_own_cluster(summary: BackupSummary, sources: SettingSources) -> None:
    """Another cluster's records would replace the CA, and so lock out every host."""
    if not sources.identity:
        return
    name = read_name(sources)
    with closing(SavedState(read_data_dir(sources) / f"{name}.state")) as saved:
        own = saved.state.cluster
    if own and summary["cluster"] not in (None, own):
        raise Blocked(
            f"the backup is of cluster {summary['cluster']}, and {name} belongs to cluster {own}, "
            "so nothing was changed. To recover that cluster, run `serviced-sched bootstrap "
            "--restore FILE` on another host, or here after `serviced-sched leave`"
        )


def restore_into_store(
    store: Store, backup: Backup, key_place: KeyPlace, replace: bool, dry_run: bool
) -> RestoreResult:
    """Saves the backup's keys where the agents read them, and then restores its records."""
    try:
        outcome = restore(store, backup, replace=replace, dry_run=True)
        cluster = decode_cluster(backup.records[layout.CLUSTER])
        is_rollback = cluster is not None and cluster.id == outcome.replaced
        backup, key_file = fit_keys(backup, key_place, is_rollback)
        if not dry_run:
            if key_file:
                save_keys(key_file, backup.keys or ())
            outcome = restore(store, backup, replace=replace)
    except StoreDenied:
        raise
    except StoreUnavailable as error:
        raise Unreachable(f"{error}; run the same command again to continue") from error
    return {
        "replaced": outcome.replaced or None,
        "restart": outcome.old_agents,
        "kept": outcome.kept,
        "key_file": str(key_file) if key_file else None,
        "dry_run": dry_run,
    }


def restore_into_folder(
    folder: Path, backup: Backup, key_place: KeyPlace, replace: bool, dry_run: bool
) -> RestoreResult:
    with tempfile.TemporaryDirectory() as scratch:
        creates = not database_file(folder).exists()
        with open_folder_store(Path(scratch) if dry_run and creates else folder) as store:
            return restore_into_store(store, backup, key_place, replace, dry_run)


def summarize(backup: Backup) -> BackupSummary:
    """Describes a backup. Raises BadInput if it could not be restored."""
    records = restorable_records(backup)
    cluster = decode_cluster(records[layout.CLUSTER])
    counts = Counter(map(folder_of, records))
    warnings = backup_files.warnings_of_backup(backup)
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
    return {
        "cluster": cluster.id if cluster else None,
        "taken": backup.taken,
        "version": backup.version,
        "records": dict(sorted(counts.items())),
        "encrypted": backup.keys is not None,
        "complete": not missing_key_ids(records, backup.keys or ()),
        "warnings": warnings,
    }


def steps_for_images(summary: BackupSummary) -> list[str]:
    """Returns what is left to do after a restore, for apps that were deployed from source."""
    step = (
        "A backup holds no built images. Once the hosts are back, `status` names the apps that "
        "have lost theirs; run `apply` in each one's project folder."
    )
    return [step] if ARTIFACTS.folder in summary["records"] else []


def _fetch_backup(client: Client, passphrase: str | None) -> tuple[bytes, Backup]:
    data, name = client.backup(passphrase), f"the answer of {client.server}"
    try:
        return data, backup_file.decode(io.BytesIO(data), name, lambda: passphrase or "")
    except BadInput as error:  # The agent sent the bad data, so this is not the user's mistake.
        raise Unreachable(str(error)) from None


def _check_replaceable(name: str, path: Path, summary: BackupSummary) -> None:
    if not Path(name).exists():
        return
    if not path.is_file():
        raise BadInput(f"{name}: is not a regular file; name one, or - for standard output")
    with path.open("rb") as file:
        file_format = backup_file.read_format(file)
        if path.stat().st_size and file_format is None:
            raise BadInput(f"{name}: exists, and is not a backup; name another file")
        earlier = decode_cluster(backup_file.find_record(file, layout.CLUSTER) or b"")
    if earlier and earlier.id != (cluster := summary["cluster"]):
        raise Blocked(
            f"{name}: is a backup of cluster {earlier.id}, but the store holds cluster "
            f"{cluster or '(unreadable)'}, so the file is left as it is. If the store was wiped, "
            "`restore` this file; otherwise name another"
        )
    if (file_format or 0) > backup_file.PLAIN_FORMAT and not (
        summary["encrypted"] and summary["complete"]
    ):
        raise Blocked(
            f"{name}: is an encrypted backup, which may hold the only copy of the secrets' key. "
            "This backup would lack the key, so the file is left as it is; "
            f"{HOW_TO_GET_KEY if summary['encrypted'] else HOW_TO_GIVE}, or name another file"
        )


def _format_keys(keys: set[str]) -> str:
    return format_list(sorted(keys), _MAX_NAMED)
