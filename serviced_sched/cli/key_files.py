"""Carries the secrets' keys from the agents' file into a backup, and back."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from serviced_sched.cli.direct_store import Access
from serviced_sched.cli.launch.config import keys_in_environment, read_keys, read_secret_keys
from serviced_sched.cli.passphrases import HOW_TO_GIVE
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.security.private_files import write_private
from serviced_sched.store.backup import Backup
from serviced_sched.store.backup_keys import has_ca, missing_key_ids, reencrypt

HOW_TO_GET_KEY = "ask an agent that has the key, or give the store's options and --secret-key-file"


class KeyPlace(NamedTuple):
    """Where the agents read their keys. With no file, that can only be a variable."""

    file: Path | None
    of_host: tuple[str, ...] = ()  # all the keys that a joined scheduler has

    def read(self) -> tuple[str, ...]:
        if not self.file:
            found = keys_in_environment()
        else:
            found = read_keys(self.file) if os.path.lexists(self.file) else ()
        return tuple(dict.fromkeys((*self.of_host, *found)))


def find_key_place(access: Access, options: StoreOptions, file: Path | None) -> KeyPlace:
    if (sources := access.settings) and (identity := sources.identity):
        return KeyPlace(file or identity.secret_key_file, read_secret_keys(sources, identity))
    if sources:
        return KeyPlace(file or sources.parse_path("secret_key_file", Path))
    if file:
        raise BadInput(
            "--secret-key-file goes with --zookeeper or --config; an agent and `up` have their own"
        )
    return KeyPlace(options.folder / "secret-key" if access.kind == "folder" else None)


def fit_keys(backup: Backup, place: KeyPlace, is_rollback: bool) -> tuple[Backup, Path | None]:
    """Returns the backup to restore, and the file that must be given its keys first, if any.

    No key is ever overwritten, because it may be the only copy of another cluster's key.
    """
    if not backup.keys:
        return backup, None
    if not (present := place.read()):
        return backup, place.file
    if not missing_key_ids(backup.records, present) - missing_key_ids(backup.records, backup.keys):
        return backup, None
    if is_rollback:  # The cluster has changed its key since, and its agents have only the new one.
        return backup._replace(records=reencrypt(backup.records, backup.keys, present)), None
    raise Blocked(
        f"{place.file or 'SERVICED_SCHED_SECRET_KEY'} holds another key than the backup needs, so "
        "nothing was changed; move that key away, or name a new file with --secret-key-file"
    )


def save_keys(file: Path, keys: Sequence[str]) -> None:
    try:
        write_private(file, "".join(f"{key}\n" for key in keys))
    except OSError as error:
        raise BadInput(f"{file}: cannot be written: {error.strerror}") from None


def warnings_of_backup(backup: Backup) -> list[str]:
    """Returns a warning if the file cannot recover its cluster alone."""
    if not missing_key_ids(backup.records, backup.keys or ()):
        return []
    fix = HOW_TO_GIVE if backup.keys is None else HOW_TO_GET_KEY
    return [
        f"{_key_is_missing(backup)}, so this file alone cannot recover the cluster; "
        f"to include the key, {fix}"
    ]


def warnings_of_restore(backup: Backup, place: KeyPlace) -> list[str]:
    """Returns a warning if the agents may be left without the key."""
    if backup.keys is None:  # The key file is not needed then, and may be unreadable to this user.
        missing = missing_key_ids(backup.records, ())
    elif backup.keys and not (place.file or place.read()):
        return [
            "the backup's key for secrets is saved nowhere; if the agents have lost theirs, "
            "restore with --secret-key-file FILE"
        ]
    else:
        missing = missing_key_ids(backup.records, (*backup.keys, *place.read()))
    return [f"{_key_is_missing(backup)}; the agents need their own copy"] if missing else []


def _key_is_missing(backup: Backup) -> str:
    what = "the CA and the secrets" if has_ca(backup.records) else "secrets"
    return f"{what} are encrypted, and their key is not in the backup"
