"""Builds the cluster as it would be after some hosts are lost, for `plan --without`.

The hosts are marked as unreachable for longer than their grace period, and the exact repair is
added as a proposal. A preview of that snapshot then shows what the leader would do.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.analysis.exact_repair import solve_repairs
from serviced_sched.analysis.repair_blockers import CLUSTER_CAUSES, Blockers
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, LIFETIME, Proposal
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.control_plane import ControlPlane
from serviced_sched.model.errors import NotFound, did_you_mean
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.table import HostTable
from serviced_sched.planning.host_loss import grace_of
from serviced_sched.planning.redundancy.losses import (
    check_label,
)
from serviced_sched.planning.state import PlanState


def snapshot_after_loss(
    snapshot: Snapshot, names: Sequence[str], now: float, *, others: bool = True
) -> Snapshot:
    """Returns a snapshot in which the named hosts are lost, and any brake is released.

    Each name is HOST or LABEL=VALUE. With `others`, the grace period of every other unreachable
    host has ended too.
    """
    table, after = HostTable(snapshot), snapshot.fork()
    gone = {host for name in names for host in _find_hosts(table, name)}
    for host in snapshot.hosts.values():
        if host.name in gone or (others and not host.reachable):
            since = now - grace_of(snapshot, host) - 1
            after.hosts[host.name] = replace(
                host, unreachable_since=since, ruling=host.ruling or "released"
            )
    if suggestions := solve_repairs(after, DEFAULT_TIME_LIMIT):
        after.proposals["supposed"] = Proposal(suggestions, now + LIFETIME)
    return after


def find_blocked_repairs(
    snapshot: Snapshot, names: Sequence[str], control_plane: ControlPlane
) -> dict[Assignment, str]:
    """Returns the repairs that `snapshot_after_loss` allows, but that would wait for an operator.

    Each one comes with the reason.
    """
    state = PlanState(snapshot)
    table = state.ledger.table
    gone = ~table.reachable
    gone[[table.row[host] for name in names for host in _find_hosts(table, name)]] = True
    found = Blockers(state, control_plane).find_for_loss(gone)
    return {
        assignment: each.reason
        for assignment, each in found.items()
        if each.cause in CLUSTER_CAUSES
    }


def _find_hosts(table: HostTable, name: str) -> list[str]:
    """Returns the hosts that HOST or LABEL=VALUE names. Raises NotFound if there are none."""
    label, equals, value = name.partition("=")
    if not equals:
        if name not in table.row:
            hint = did_you_mean(name, table.names) or "; write HOST or LABEL=VALUE"
            raise NotFound(f"no host named {name!r}{hint}")
        return [name]
    check_label(table, label)
    domains = table.domains(label)
    if value not in domains.values:
        values = sorted(filter(None, domains.values))
        hint = did_you_mean(value, values) or f"; choose from {', '.join(values[:10])}"
        raise NotFound(f"no host has {label} {value!r}{hint}")
    code = domains.values.index(value)
    return [
        host
        for host, host_code in zip(table.names, domains.codes, strict=True)
        if host_code == code
    ]
