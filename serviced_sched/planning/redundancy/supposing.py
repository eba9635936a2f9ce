"""The cluster as the leader would find it after a loss that has not happened."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.errors import NotFound, did_you_mean
from serviced_sched.model.proposal import DEFAULT_TIME_LIMIT, LIFETIME, Proposal
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.table import HostTable
from serviced_sched.planning.absence import grace_of
from serviced_sched.planning.redundancy.blockers import CLUSTER_CAUSES, Blockers
from serviced_sched.planning.redundancy.checking import solve_repairs
from serviced_sched.planning.redundancy.losses import check_label
from serviced_sched.planning.working import WorkingState


def after_losing(
    snapshot: Snapshot, names: Sequence[str], now: float, *, others: bool = True
) -> Snapshot:
    """Each is HOST or LABEL=VALUE. Any brake is taken to be released.

    With `others`, the grace of any other absent host has ended too.
    """
    table, after = HostTable(snapshot), snapshot.fork()
    gone = {host for name in names for host in _hosts(table, name)}
    for host in snapshot.hosts.values():
        if host.name in gone or (others and not host.reachable):
            since = now - grace_of(snapshot, host) - 1
            after.hosts[host.name] = replace(
                host, unreachable_since=since, ruling=host.ruling or "released"
            )
    if suggestions := solve_repairs(after, DEFAULT_TIME_LIMIT):
        after.proposals["supposed"] = Proposal(suggestions, now + LIFETIME)
    return after


def held_up(
    snapshot: Snapshot, names: Sequence[str], schedulers: Collection[str]
) -> dict[Copy, str]:
    """The repairs that `after_losing` lets go ahead, but that would wait for an operator."""
    state = WorkingState(snapshot)
    table = state.ledger.table
    gone = ~table.reachable
    gone[[table.row[host] for name in names for host in _hosts(table, name)]] = True
    found = Blockers(state, schedulers).of_loss(gone)
    return {copy: each.reason for copy, each in found.items() if each.cause in CLUSTER_CAUSES}


def _hosts(table: HostTable, name: str) -> list[str]:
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
    return [host for host, own in zip(table.names, domains.codes, strict=True) if own == code]
