"""How an agent's settings lead to ZooKeeper, for agents and for commands that go there directly."""

from serviced_sched.cli.agent import DEFAULT_ROOT
from serviced_sched.cli.agent_settings import Sources, ensemble_of
from serviced_sched.store.zookeeper import ZooKeeperStore


def open_zookeeper(sources: Sources, session_timeout: float) -> ZooKeeperStore:
    """With whatever TLS and credentials the settings hold. It connects in the background."""
    return ZooKeeperStore(*ensemble_of(sources, DEFAULT_ROOT), session_timeout)
