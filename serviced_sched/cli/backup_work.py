"""What `backup` and `restore` do, apart from their options and their wording."""

import io
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from serviced_sched.cli import store_access
from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.store import backup_file, layout, restoring
from serviced_sched.store.backup import Copier, cluster_in, lacking
from serviced_sched.store.backup_file import Backup
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.validation import folder_of
from serviced_sched.store.zookeeper.security import StoreDenied

_MAX_NAMED = 5


def take(source: Store | Client) -> tuple[bytes, Backup]:
    """The file, and what is in it."""
    if not isinstance(source, Client):
        backup = store_access.patiently(Copier(source).take)
        return backup_file.encode(backup), backup
    data = source.backup()
    try:
        return data, backup_file.decode(io.BytesIO(data), f"the answer of {source.server}")
    except BadInput as error:  # which is not the user's
        raise Unreachable(str(error)) from None


def take_from_folder(folder: Path) -> tuple[bytes, Backup]:
    if not store_access.database_file(folder).is_file():
        raise BadInput(f"--data-dir: {folder} holds no store; name the folder that `up` uses")
    with store_access.in_folder_or_its_up(folder) as source:
        return take(source)


def restore(store: Store, backup: Backup, replace: bool, dry_run: bool) -> dict[str, Any]:
    try:
        outcome = restoring.restore(store, backup, replace=replace, dry_run=dry_run)
    except StoreDenied:
        raise
    except StoreUnavailable as error:
        raise Unreachable(f"{error}; run the same command again, which carries on") from error
    return {
        "replaced": outcome.replaced or None,
        "restart": outcome.strangers,
        "kept": outcome.kept,
        "dry_run": dry_run,
    }


def restore_into_folder(
    folder: Path, backup: Backup, replace: bool, dry_run: bool
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        creates = not store_access.database_file(folder).exists()
        with store_access.in_folder(Path(scratch) if dry_run and creates else folder) as store:
            return restore(store, backup, replace, dry_run)


def summary(backup: Backup) -> dict[str, Any]:
    """Raises BadInput if it could not be restored."""
    records = restoring.restorable(backup)
    cluster = cluster_in(records[layout.CLUSTER])
    counts = Counter(map(folder_of, records))
    warnings = []
    if not cluster:
        warnings.append(f"{layout.CLUSTER} is unreadable; once restored, restart every agent")
    if absent := {key for keys in lacking(records).values() for key in keys}:
        warnings.append(f"assignments refer to records that the store lacked: {_some(absent)}")
    if foreign := backup.records.keys() - records.keys():
        warnings.append(f"not restored, as no store takes their name or size: {_some(foreign)}")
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


def _some(keys: set[str]) -> str:
    more = f" and {len(keys) - _MAX_NAMED} more" if len(keys) > _MAX_NAMED else ""
    return ", ".join(sorted(keys)[:_MAX_NAMED]) + more
