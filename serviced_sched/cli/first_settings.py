"""Storing a cluster's settings before any of its agents runs."""

import inspect
import os
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from serviced_sched.api.initialising import initialise
from serviced_sched.api.operations import Operations
from serviced_sched.cli.agent import DEFAULT_ROOT, agent
from serviced_sched.cli.agent_settings import Sources, ensemble_of
from serviced_sched.client import Client
from serviced_sched.client.locating import running_up
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.membership import FORMAT_VERSION, Cluster
from serviced_sched.store import layout
from serviced_sched.store.interface import Store, StoreUnavailable
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper import ZooKeeperStore

_PATIENCE = 10.0
_RETRY_INTERVAL = 0.05


def in_zookeeper(
    hosts: str | None, root: str | None, config: Path | None, texts: Mapping[str, str]
) -> tuple[str, Any]:
    """Found as an agent would find it. Returns where that is, and the settings."""
    if not config and (variable := os.environ.get("SERVICED_SCHED_CONFIG")):
        config = Path(variable)
    flags = dict.fromkeys(inspect.signature(agent).parameters.keys() - {"context", "config"})
    sources = Sources(flags | {"zookeeper": hosts, "root": root}, config)
    hosts, root = ensemble_of(sources, DEFAULT_ROOT)
    deadline = time.monotonic() + _PATIENCE
    with closing(ZooKeeperStore(hosts, root, _PATIENCE)) as store:
        while True:  # it connects in the background
            try:
                return f"in ZooKeeper at {hosts}, under {root},", _store(store, texts)
            except StoreUnavailable as error:
                if time.monotonic() > deadline:
                    raise Unreachable(f"{error}; check that ZooKeeper runs at {hosts}") from error
                time.sleep(_RETRY_INTERVAL)


def in_folder(folder: Path, texts: Mapping[str, str]) -> Any:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = SqliteDatabase(folder / "store.sqlite")
    except OSError as error:
        raise BadInput(f"{folder}: cannot be made a folder: {error.strerror}") from None
    except BadInput as error:
        if target := running_up():  # which may be what holds the file
            with Client(*target) as client:
                own = Path(client.status()["store"].removeprefix("SQLite in "))
                if own.resolve() == folder.resolve():
                    return client.init(texts)
        raise BadInput(f"--data-dir: {error}") from None
    with closing(database), closing(database.connect()) as store:
        return _store(store, texts)


def _store(store: Store, texts: Mapping[str, str]) -> Any:
    record = store.read([layout.CLUSTER]).get(layout.CLUSTER)
    if record and layout.decode(record.data, Cluster).format > FORMAT_VERSION:
        raise BadInput("a newer version has used this store; upgrade serviced-sched")
    mirror = Mirror(store, time.time, lambda: None)
    return initialise(Operations(store, mirror, time.time), mirror, texts)
