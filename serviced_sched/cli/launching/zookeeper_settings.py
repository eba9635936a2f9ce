"""How an agent's settings lead to ZooKeeper, for agents and for commands that go there directly."""

import logging
import threading

from serviced_sched.cli.commands.agent import DEFAULT_ROOT
from serviced_sched.cli.launching.agent_settings import Sources, ensemble_of
from serviced_sched.cli.launching.security_settings import security_of
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper.security import Security
from serviced_sched.store.zookeeper.store import ZooKeeperStore

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


def open_zookeeper(sources: Sources, session_timeout: float) -> ZooKeeperStore:
    """With whatever TLS and credentials the settings hold. It connects in the background."""
    hosts, root = ensemble_of(sources, DEFAULT_ROOT)
    return ZooKeeperStore(hosts, root, session_timeout, security_of(sources))


def guard(store: ZooKeeperStore, security: Security, stopping: threading.Event) -> None:
    """What an agent does about its passwords when it starts."""
    if security.user and not security.ca_file:
        log.warning("the password to ZooKeeper travels in clear; set zookeeper-ca-file for TLS")
    if security.user == "scheduler":  # apart, so that a large tree does not hold up the election
        threading.Thread(target=_protect, args=(store, stopping), daemon=True).start()


def _protect(store: ZooKeeperStore, stopping: threading.Event) -> None:
    pause = _FIRST_PAUSE
    while not stopping.wait(pause):
        try:
            repaired = store.protect()
        except StoreUnavailable:  # the store logs why
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            log.info("checked the ACLs in ZooKeeper, and changed %d", repaired)
            return
