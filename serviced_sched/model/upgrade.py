"""Checks for a rolling upgrade. The store keeps its format until every agent reads the new one."""

from collections.abc import Iterable, Mapping, Sequence

from serviced_sched.model import format_1
from serviced_sched.model.cluster import FORMAT_VERSION, Member
from serviced_sched.model.errors import Blocked
from serviced_sched.model.report import HostReport
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list

_MAX_NAMED = 10


def hosts_to_upgrade(snapshot: Snapshot, agents: Mapping[str, Member]) -> list[str]:
    """Returns the agents that are not known to read the current format.

    A host that is down counts by its last report, even after its grace period. If it returned to a
    store that it cannot read, nothing would stop its containers that have been replaced.
    """
    if snapshot.format >= FORMAT_VERSION:
        return []
    formats = {
        name: snapshot.reports.get(name, HostReport()).format
        for name, host in snapshot.hosts.items()
        if not host.is_dead
    }
    formats |= {name: agent.format for name, agent in agents.items()}
    return sorted(name for name, known in formats.items() if known < FORMAT_VERSION)


def describe_next_step(hosts: Sequence[str]) -> str:
    """Returns what the upgrade is waiting for, given the hosts that are not upgraded yet."""
    if not hosts:
        return "every agent is upgraded, and the leader is about to raise the format"
    return (
        f"upgrade {format_list(hosts, _MAX_NAMED)}; "
        "for a host that is gone for good, run `remove-host` or `declare-dead`"
    )


def check_storable(
    snapshot: Snapshot, agents: Mapping[str, Member], records: Iterable[object]
) -> None:
    """Raises Blocked for records that an old agent would misread, or would drop a part of."""
    if snapshot.format >= FORMAT_VERSION:
        return
    added = {name for record in records for name in format_1.additions(record)}
    # An old agent may drop this one, since the leader records it again.
    if new := sorted(added - {"Service.reported_build"}):
        raise Blocked(
            f"this change needs store format {FORMAT_VERSION} (for {', '.join(new)}), and the "
            f"cluster is still in format {snapshot.format}, so nothing was changed; "
            + describe_next_step(hosts_to_upgrade(snapshot, agents))
        )
