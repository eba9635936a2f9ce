"""Opening a cluster's store from a command."""

import inspect
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from serviced_sched.cli.commands.agent import DEFAULT_ROOT, agent
from serviced_sched.cli.launching.agent_settings import Sources, ensemble_of
from serviced_sched.cli.launching.security_settings import security_of
from serviced_sched.cli.launching.zookeeper_settings import open_zookeeper
from serviced_sched.client import Client
from serviced_sched.client.locating import running_up
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.membership import FORMAT_VERSION
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING, cluster_in
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper.security import StoreDenied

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
            # Another member may get past a failed handshake, but none takes a wrong password.
            patiently(lambda: store.read([layout.CLUSTER]), final=security.locked_out(root))
        except StoreDenied:
            raise
        except StoreUnavailable as error:
            raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error
        yield f"in ZooKeeper at {hosts}, under {root}", store


def patiently(attempt: Callable[[], T], final: StoreDenied | None = None) -> T:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return attempt()
        except StoreUnavailable as error:
            if time.monotonic() > deadline or (final and str(error) == str(final)):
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
