"""Storing a cluster's settings before any of its agents runs."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serviced_sched.api.initialising import initialise
from serviced_sched.api.operations import Operations
from serviced_sched.cli import store_access
from serviced_sched.client import Client
from serviced_sched.store.interface import Store
from serviced_sched.store.mirror import Mirror


def in_zookeeper(
    hosts: str | None, root: str | None, config: Path | None, texts: Mapping[str, str]
) -> tuple[str, Any]:
    """Returns where that is, and the settings."""
    with store_access.in_zookeeper(hosts, root, config, to_write=True) as (where, store):
        return f"{where},", store_access.patiently(lambda: _store(store, texts))


def in_folder(folder: Path, texts: Mapping[str, str]) -> Any:
    with store_access.in_folder_or_its_up(folder) as reached:
        return reached.init(texts) if isinstance(reached, Client) else _store(reached, texts)


def _store(store: Store, texts: Mapping[str, str]) -> Any:
    store_access.check_usable(store)
    mirror = Mirror(store, time.time, lambda: None)
    return initialise(Operations(store, mirror, time.time), mirror, texts)
