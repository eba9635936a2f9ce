"""Opening a cluster's store from a command.

Storing a cluster's settings before any of its agents runs.

Reading and writing the file that `backup` and `restore` are given. `-` is a standard stream.

What `backup` and `restore` do, apart from their options and their wording.
"""

import inspect
import io
import logging
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import typer

from serviced_sched.cli.commands.agent import agent
from serviced_sched.cli.launch.config import Sources, ensemble_of, open_zookeeper, security_of
from serviced_sched.cli.launch.flags import DEFAULT_ROOT
from serviced_sched.client import Client
from serviced_sched.client.config import running_up
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.operations.initialising import initialise
from serviced_sched.operations.services import Operations
from serviced_sched.store import backup as backup_file
from serviced_sched.store import layout
from serviced_sched.store import restore as restoring
from serviced_sched.store.backup import RESTORING, Backup, Copier, cluster_in, lacking
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Store, StoreUnavailable, folder_of
from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper.config import LockedOut, StoreDenied

T = TypeVar("T")

_PATIENCE = 10.0
_RETRY_INTERVAL = 0.05
_SILENCE = logging.NullHandler()


@contextmanager
def in_zookeeper(
    hosts: str | None, root: str | None, config: Path | None, *, to_write: bool
) -> Iterator[tuple[str, Store]]:
    """Found as an agent would find it, and connected. Gives where that is, too."""
    if not config and (variable := os.environ.get("SERVICED_SCHED_CONFIG")):
        config = Path(variable)
    flags = dict.fromkeys(inspect.signature(agent).parameters.keys() - {"context", "config"})
    sources = Sources(flags | {"zookeeper": hosts, "root": root}, config)
    hosts, root = ensemble_of(sources, DEFAULT_ROOT)
    security = security_of(sources)
    if to_write and security.user == "worker":
        raise Unreachable(
            "the workers' password to ZooKeeper may not change the cluster; use a scheduler's "
            "--config, or set zookeeper-scheduler-password-file"
        )
    # The store logs what it also raises, and with no handler Python would print that too.
    logging.getLogger("serviced_sched.store").addHandler(_SILENCE)
    with closing(open_zookeeper(sources, _PATIENCE)) as store:
        try:
            retry_until_available(lambda: store.read([layout.CLUSTER]))
        except StoreDenied:
            raise
        except StoreUnavailable as error:
            raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error
        yield f"in ZooKeeper at {hosts}, under {root}", store


def retry_until_available(attempt: Callable[[], T]) -> T:
    """Calls `attempt` until the store answers, or raises its last error when the time is up."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return attempt()
        except LockedOut:
            # A handshake may succeed with another member, but none accepts a wrong password.
            raise
        except StoreUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_INTERVAL)


def database_file(folder: Path) -> Path:
    return folder / "store.sqlite"


def open_database(folder: Path) -> SqliteDatabase:
    """Creates it if need be."""
    make_private_folder(folder)
    try:
        return SqliteDatabase(database_file(folder))
    except BadInput as error:
        raise BadInput(f"--data-dir: {error}") from None


@contextmanager
def in_folder(folder: Path) -> Iterator[Store]:
    with closing(open_database(folder)) as database, closing(database.connect()) as store:
        yield store


@contextmanager
def in_folder_or_its_up(folder: Path) -> Iterator[Store | Client]:
    """A running `up` holds its file against everyone else, so it must be asked instead."""
    try:
        database = open_database(folder)
    except BadInput:
        if not (target := running_up()):
            raise
        with Client(*target) as client:
            own = Path(client.status()["store"].removeprefix("SQLite in "))
            if own.resolve() != folder.resolve():
                raise
            yield client
    else:
        with closing(database), closing(database.connect()) as store:
            yield store


def check_usable(store: Store) -> None:
    """Before a command changes it, with no agent to have checked."""
    record = store.read([layout.CLUSTER]).get(layout.CLUSTER)
    if not (cluster := record and cluster_in(record.data)):
        return  # an agent will write it, or mend it
    if cluster.format > FORMAT_VERSION:
        raise BadInput("a newer version has used this store; upgrade serviced-sched")
    if cluster.id == RESTORING:
        raise Blocked("this store is being restored; let `restore` finish, or run it again")


def make_private_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be made a folder: {error.strerror}") from None


def initialise_zookeeper(
    hosts: str | None, root: str | None, config: Path | None, texts: Mapping[str, str]
) -> tuple[str, Any]:
    """Returns where that is, and the settings."""
    with in_zookeeper(hosts, root, config, to_write=True) as (where, store):
        return f"{where},", retry_until_available(lambda: _store(store, texts))


def initialise_folder(folder: Path, texts: Mapping[str, str]) -> Any:
    with in_folder_or_its_up(folder) as reached:
        return reached.init(texts) if isinstance(reached, Client) else _store(reached, texts)


def _store(store: Store, texts: Mapping[str, str]) -> Any:
    check_usable(store)
    cache = StoreCache(store, time.time, lambda: None)
    return initialise(Operations(store, cache, time.time), cache, texts)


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


_MAX_NAMED = 5


def take(source: Store | Client) -> tuple[bytes, Backup]:
    """The file, and what is in it."""
    if not isinstance(source, Client):
        backup = retry_until_available(Copier(source).take)
        return backup_file.encode(backup), backup
    data = source.backup()
    try:
        return data, backup_file.decode(io.BytesIO(data), f"the answer of {source.server}")
    except BadInput as error:  # which is not the user's
        raise Unreachable(str(error)) from None


def take_from_folder(folder: Path) -> tuple[bytes, Backup]:
    if not database_file(folder).is_file():
        raise BadInput(f"--data-dir: {folder} holds no store; name the folder that `up` uses")
    with in_folder_or_its_up(folder) as source:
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
        creates = not database_file(folder).exists()
        with in_folder(Path(scratch) if dry_run and creates else folder) as store:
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
