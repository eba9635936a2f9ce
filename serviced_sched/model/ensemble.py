"""The members of the ZooKeeper that a cluster manages, and how a scheduler reaches ZooKeeper."""

from collections.abc import Collection
from typing import Final, TypeVar

from msgspec.structs import replace

from serviced_sched.model.identity import Authority, Trust
from serviced_sched.model.value import Value

T = TypeVar("T")

DEFAULT_ZOOKEEPER_PORT: Final = 4984
MANAGED_ROOT: Final = "/serviced-sched"


class ZooKeeperAccess(Value, frozen=True):
    """What a scheduler that joins needs to reach the cluster's ZooKeeper."""

    servers: tuple[str, ...]  # each as HOST:PORT
    root: str = MANAGED_ROOT
    authority: Authority | None = None  # Only the managed ZooKeeper has one.
    # The rest is for an external ensemble.
    ca: str = ""  # PEM; it turns TLS on
    scheduler_passwords: tuple[str, ...] = ()
    worker_passwords: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"ZooKeeperAccess({','.join(self.servers)})"  # without the passwords


class ZooKeeperMember(Value, frozen=True):
    """The ZooKeeper server on one scheduler's host."""

    id: int  # A host that joins again gets a new one.
    host: str
    address: str
    port: int  # for clients; the next two are for the quorum and its elections
    is_up: bool = False  # whether it serves clients, which it does only while it is in sync
    trust: Trust = Trust()  # what its running JVM has loaded

    @property
    def server(self) -> str:
        return self.at(self.port)

    @property
    def ports(self) -> tuple[int, int, int]:
        return self.port, self.port + 1, self.port + 2

    def at(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


class Ensemble(Value, frozen=True):
    """All the members. They share one record, so that changes to them have one order."""

    members: tuple[ZooKeeperMember, ...]  # by id
    last_id: int  # the highest that was ever given out
    # These two repeat ZooKeeper's own configuration, which decides. Other members are observers.
    voters: tuple[int, ...]
    version: int = 0
    generation: int = 0  # Each `recover` raises it.
    # The member whose agent is restarting it, or is changing the voters. Only one may at a time.
    turn: int = 0

    def find(self, member_id: int) -> ZooKeeperMember | None:
        return next((each for each in self.members if each.id == member_id), None)

    def with_member(self, member: ZooKeeperMember) -> "Ensemble":
        """Returns the ensemble with this member added or replaced."""
        by_id = {each.id: each for each in (*self.members, member)}
        members = tuple(by_id[each] for each in sorted(by_id))
        return replace(self, members=members, last_id=max(self.last_id, member.id))

    @property
    def up(self) -> frozenset[int]:
        return frozenset(each.id for each in self.members if each.is_up)

    @property
    def failures_survived(self) -> int:
        return max(spare_voters(self.voters, self.up), 0)


def spare_voters(voters: Collection[T], up: frozenset[T]) -> int:
    """Returns how many more voters may fail. It is negative if there is no quorum."""
    return len(up.intersection(voters)) - (len(voters) // 2 + 1)
