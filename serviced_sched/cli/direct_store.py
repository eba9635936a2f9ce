"""Opens a cluster's store without an agent, for `init`, `backup`, `restore` and `up`."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from serviced_sched.cli.launch.config import (
    SettingSources,
    open_zookeeper,
    read_ensemble,
    read_zookeeper_security,
)
from serviced_sched.cli.store_options import StoreOptions
from serviced_sched.client import Client
from serviced_sched.client.config import find_running_up
from serviced_sched.model.cluster import FORMAT_VERSION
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
_NULL_HANDLER = logging.NullHandler()


def read_agent_settings(options: StoreOptions) -> SettingSources:
    config = options.config
    if not config and (variable := os.environ.get("SERVICED_SCHED_CONFIG")):
        config = Path(variable)
    return SettingSources({"zookeeper": options.zookeeper, "root": options.root}, config)


@contextmanager
def connect_to_zookeeper(options: StoreOptions, *, to_write: bool) -> Iterator[tuple[str, Store]]:
    """Connects with an agent's settings, and yields the store's location as text and the store."""
    sources = read_agent_settings(options)
    hosts, root = read_ensemble(sources)
    security = read_zookeeper_security(sources)
    if to_write and security.user == "worker":
        raise Unreachable(
            "the workers' password to ZooKeeper may not change the cluster; use a scheduler's "
            "--config, or set zookeeper-scheduler-password-file"
        )
    # The store logs each error that it raises. With no handler, Python would print it twice.
    logging.getLogger("serviced_sched.store").addHandler(_NULL_HANDLER)
    with closing(open_zookeeper(sources, _CONNECT_TIMEOUT)) as store:
        try:
            retry_until_available(lambda: store.read([layout.CLUSTER]))
        except StoreDenied:
            raise
        except StoreUnavailable as error:
            raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error
        yield f"in ZooKeeper at {hosts}, under {root}", store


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
        raise Blocked("this store is being restored; let `restore` finish, or run it again")


def make_private_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be made a folder: {error.strerror}") from None


def initialise_zookeeper(
    options: StoreOptions, texts: Mapping[str, str]
) -> tuple[str, Mapping[str, object]]:
    """Stores the first settings, and returns the store's location as text and the settings."""
    with connect_to_zookeeper(options, to_write=True) as (where, store):
        return f"{where},", retry_until_available(lambda: _store_first_settings(store, texts))


def initialise_folder(folder: Path, texts: Mapping[str, str]) -> Mapping[str, object]:
    with open_folder_or_ask_up(folder) as source:
        return (
            source.init(texts)
            if isinstance(source, Client)
            else _store_first_settings(source, texts)
        )


def _store_first_settings(store: Store, texts: Mapping[str, str]) -> Mapping[str, object]:
    # These load the planner, which `backup` and `restore` do not need.
    from serviced_sched.operations.runner import Operations
    from serviced_sched.operations.settings import SettingsRequest, configure

    check_usable(store)
    cache = StoreCache(store, time.time, lambda: None)
    return Operations(store, cache, time.time).run(configure, SettingsRequest(texts, init=True))
