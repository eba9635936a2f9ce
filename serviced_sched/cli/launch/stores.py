"""Opens the store that a host's settings and identity lead to."""

from typing import NamedTuple

from serviced_sched.agent.ensemble.folder import MemberFolder
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.cli.launch.config import (
    SettingSources,
    open_zookeeper,
    read_ensemble,
    read_listen_address,
    read_name,
    read_secret_keys,
    uses_own_ensemble,
)
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.model.errors import BadInput
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.interface import Store
from serviced_sched.store.remote.store import RemoteStore


class OpenStore(NamedTuple):
    store: Store
    name: str  # for messages


def find_managed_zookeeper(sources: SettingSources) -> ManagedZooKeeper | None:
    if not (sources.identity and sources.identity.enrolment().manages_zookeeper):
        return None
    keyring = Keyring(read_secret_keys(sources, sources.identity), read_name(sources))
    return ManagedZooKeeper(sources.identity, keyring)


def open_store(sources: SettingSources, session_timeout: float) -> OpenStore:
    """Connects in the background. Call `use_identity` first."""
    if uses_own_ensemble(sources.identity):
        hosts, root = read_ensemble(sources)
        store = open_zookeeper(sources, session_timeout)
        return OpenStore(store, f"ZooKeeper at {hosts}, under {root}")
    if managed := find_managed_zookeeper(sources):
        return OpenStore(managed.open_store(session_timeout), "ZooKeeper on the schedulers")
    assert sources.identity
    return OpenStore(RemoteStore(sources.identity, session_timeout), "the schedulers")


def listens_everywhere(sources: SettingSources, advertised: str) -> bool:
    """Returns whether ZooKeeper must listen on all addresses, and not just the advertised one."""
    return read_listen_address(sources)[0] != advertised and not is_loopback(advertised)


def check_member_address(folder: MemberFolder, address: str) -> None:
    if (known := folder.load().own.address) != address:
        raise BadInput(
            f"advertise: the cluster knows this host's ZooKeeper at {known}, and not at {address}. "
            "To move it, run `join` with a scheduler's token; to start anew, run `leave`"
        )
