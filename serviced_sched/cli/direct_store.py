"""Opens a cluster's store without an agent, for `init`, `backup`, `restore` and `up`."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from serviced_sched.cli.launch.config import (
    SettingSources,
    read_ensemble,
    read_name,
    read_zookeeper_security,
    uses_own_ensemble,
)
from serviced_sched.cli.launch.flags import INSTALLED_CONFIG
from serviced_sched.cli.launch.process import silence_store_log
from serviced_sched.cli.launch.stores import open_store
from serviced_sched.cli.own_host import find_host_of_context, find_joined_host
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.cli.target import Target
from serviced_sched.client import Client
from serviced_sched.client.config import find_running_up
from serviced_sched.client.destination import is_cluster_chosen
from serviced_sched.model.cluster import DEFAULT_SETTINGS, FORMAT_VERSION
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING, decode_cluster
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper.config import LockedOut, StoreDenied

T = TypeVar("T")

_CONNECT_TIMEOUT = 10.0
_RETRY_INTERVAL = 0.05


class Access(NamedTuple):
    """How a command reaches its cluster. The kind is None if nothing says how."""

    kind: Literal["zookeeper", "folder", "agent"] | None
    settings: SettingSources | None = None  # They lead to ZooKeeper, and only that kind has them.


def choose_access(options: StoreOptions, target: Target, *, needs_store: bool = False) -> Access:
    """Follows the options. Without any, a scheduler's host reaches its own cluster."""
    kind = options.choose_access(target)
    config = options.config
    if not config and (variable := os.environ.get("SERVICED_SCHED_CONFIG")):
        config = Path(variable)
    host = None
    if kind == "folder" and not database_file(options.folder).exists():
        host = find_joined_host(None, data_dir=options.data_dir)
    elif kind == "zookeeper" and config and not (options.zookeeper or options.root):
        host = find_joined_host(config)
    elif not kind and not target.token_file:
        host = _find_own_host(needs_store)
    if host:
        return Access("zookeeper", host)
    flags = {"zookeeper": options.zookeeper, "root": options.root}
    return Access(kind, SettingSources(flags, config) if kind == "zookeeper" else None)


def _find_own_host(needs_store: bool) -> SettingSources | None:
    """Returns nothing if the user has chosen a cluster that may not be this host's."""
    if needs_store and (host := find_host_of_context()):
        return host
    if is_cluster_chosen(None, None) or find_running_up() or not os.path.exists(INSTALLED_CONFIG):  # noqa: PTH110 (it never raises)
        return None
    return find_joined_host(INSTALLED_CONFIG)


@contextmanager
def connect_to_zookeeper(sources: SettingSources, *, to_write: bool) -> Iterator[tuple[str, Store]]:
    """Connects with an agent's settings, and yields the store's location as text and the store."""
    if sources.identity and sources.identity.enrolment().role == "worker":
        raise Blocked(
            f"{read_name(sources)} is a worker, which cannot reach the store; "
            "run this on a scheduler"
        )
    if not uses_own_ensemble(sources.identity):
        fix = (
            "start the schedulers; if most of them are gone for good, run `serviced-sched recover`"
        )
    elif to_write and read_zookeeper_security(sources).user == "worker":
        raise Unreachable(
            "the workers' password to ZooKeeper may not change the cluster; use a scheduler's "
            "--config, or set zookeeper-scheduler-password-file"
        )
    else:
        fix = f"check that ZooKeeper runs at {read_ensemble(sources)[0]}"
    silence_store_log()
    store, name = open_store(sources, _CONNECT_TIMEOUT)
    with closing(store):
        try:
            retry_until_available(lambda: store.read([layout.CLUSTER]))
        except StoreDenied:
            raise
        except StoreUnavailable as error:
            raise Unreachable(f"{error}; {fix}") from error
        yield f"in {name}", store


def retry_until_available(attempt: Callable[[], T]) -> T:
    """Calls `attempt` until the store answers, or raises its last error when the time is up."""
    deadline = time.monotonic() + _CONNECT_TIMEOUT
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
    """Opens the folder's SQLite file, and creates the folder and the file if they are missing."""
    make_private_folder(folder)
    try:
        return SqliteDatabase(database_file(folder))
    except BadInput as error:
        raise BadInput(f"--data-dir: {error}") from None


@contextmanager
def open_folder_store(folder: Path) -> Iterator[Store]:
    with closing(open_database(folder)) as database, closing(database.connect()) as store:
        yield store


@contextmanager
def open_folder_or_ask_up(folder: Path) -> Iterator[Store | Client]:
    """Yields the folder's store, or a client of the running `up` that has locked it."""
    try:
        database = open_database(folder)
    except BadInput:
        if not (target := find_running_up()):
            raise
        with Client(*target) as client:
            folder_of_up = Path(client.status()["store"].removeprefix("SQLite in "))
            if folder_of_up.resolve() != folder.resolve():
                raise
            yield client
    else:
        with closing(database), closing(database.connect()) as store:
            yield store


def check_usable(store: Store) -> None:
    """Makes the checks that an agent would make, before a command changes the store directly."""
    record = store.read([layout.CLUSTER]).get(layout.CLUSTER)
    if not (cluster := record and decode_cluster(record.data)):
        return  # An agent will write or repair the cluster's record.
    if cluster.format > FORMAT_VERSION:
        raise BadInput("a newer version has used this store; upgrade serviced-sched")
    if cluster.id == RESTORING:
        raise Blocked(
            "this store is being restored; let `restore` finish, or run it again "
            "(or `bootstrap --restore`, if that began it)"
        )


def make_private_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be made a folder: {error.strerror}") from None


def initialise_zookeeper(
    sources: SettingSources, texts: Mapping[str, str], dry_run: bool
) -> tuple[str, Mapping[str, object]]:
    """Stores the first settings, and returns the store's location as text and the settings."""
    with connect_to_zookeeper(sources, to_write=True) as (where, store):
        return f"{where},", retry_until_available(
            lambda: _store_first_settings(store, texts, dry_run)
        )


def initialise_folder(
    folder: Path, texts: Mapping[str, str], dry_run: bool
) -> Mapping[str, object]:
    if dry_run and not database_file(folder).exists():  # Opening it would create it.
        from serviced_sched.operations.setting_values import settings_by_name, update_settings

        return settings_by_name(update_settings(DEFAULT_SETTINGS, texts))
    with open_folder_or_ask_up(folder) as source:
        return (
            source.init(texts, dry_run=dry_run)
            if isinstance(source, Client)
            else _store_first_settings(source, texts, dry_run)
        )


def _store_first_settings(
    store: Store, texts: Mapping[str, str], dry_run: bool
) -> Mapping[str, object]:
    # These load the planner, which `backup` and `restore` do not need.
    from serviced_sched.operations.runner import Operations
    from serviced_sched.operations.settings import SettingsRequest, configure

    check_usable(store)
    cache = StoreCache(store, time.time, lambda: None)
    request = SettingsRequest(texts, init=True, dry_run=dry_run)
    return Operations(store, cache, time.time).run(configure, request)
