"""Warnings about edits that are valid, but may not do what their author expects."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from serviced_sched.model.autoscale import NO_PROMETHEUS
from serviced_sched.model.endpoints import routing_of
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Port
from serviced_sched.model.units import counted
from serviced_sched.operations.checks.batch_warnings import unplaceable_run_warnings
from serviced_sched.operations.checks.data_warnings import (
    data_change_warnings,
    orphaned_data_warnings,
    single_host_warnings,
)
from serviced_sched.operations.checks.domains import unserved_domain_warnings
from serviced_sched.operations.checks.imports import local_host_import_warnings
from serviced_sched.operations.checks.ingress import port_change_warnings
from serviced_sched.operations.checks.network_names import internal_network_warnings
from serviced_sched.operations.checks.reachability import unreachable_peer_warnings
from serviced_sched.operations.checks.stored_data import build_data_state
from serviced_sched.operations.edits import Edit, service_changes
from serviced_sched.placement.facts import Inventory
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.unknown_names import find_unknown_names, uses_names
from serviced_sched.planning.network.changes import connection_loss_warnings
from serviced_sched.planning.quotas import demand_of, find_excesses
from serviced_sched.planning.replace.budget import may_go_below_minimum

_CREATED_OR_CHANGED = ("created", "changed")


def find_warnings(after: Snapshot, edits: Sequence[Edit]) -> list[str]:
    """Returns all warnings about the edits. `after` is the cluster with the edits applied."""
    changed = [
        (edit.after, set(edit.changed_fields)) for edit in edits if isinstance(edit.after, Service)
    ]
    moved = [service for service, fields in changed if fields & {"host", "pool"}]
    new_or_changed = [
        e.after for e in edits if isinstance(e.after, Service) and e.outcome in _CREATED_OR_CHANGED
    ]
    resized = [service for service, fields in changed if fields & {"cpu", "memory", "resources"}]
    with_grant = [service for service in new_or_changed if after.grant(service.app)]
    warnings = [
        *data_change_warnings(after, service_changes(edits)),
        *_port_shortage_warnings(after, new_or_changed),
    ]
    warnings += _data_availability_warnings(after, edits)
    created = [e.after for e in edits if isinstance(e.after, Service) and e.outcome == "created"]
    remounted = [service for service, fields in changed if fields & {"volumes", "instances"}]
    warnings += orphaned_data_warnings(after, created)
    warnings += single_host_warnings(after, created + remounted)
    ledger = Ledger(after) if moved or resized or with_grant else None
    if ledger:
        warnings += (
            warning for service in moved for warning in _wrong_host_warnings(after, ledger, service)
        )
        warnings += (
            warning for service in resized for warning in _overfull_host_warnings(ledger, service)
        )
    warnings += local_host_import_warnings(after, new_or_changed)
    warnings += ingress_warnings(after, edits)
    warnings += internal_network_warnings(after, new_or_changed)
    pairs = ((edit.before, edit.after) for edit in edits if edit.outcome == "changed")
    warnings += connection_loss_warnings(
        after,
        [(old, new) for old, new in pairs if isinstance(old, Service) and isinstance(new, Service)],
    )
    warnings += unknown_name_warnings(after, new_or_changed)
    warnings += unplaceable_run_warnings(after, new_or_changed)
    warnings += (
        f"{service.key} will not scale: {NO_PROMETHEUS}"
        for service in new_or_changed
        if service.autoscale and service.autoscale.query and not after.settings.prometheus_url
    )
    warnings += unreachable_peer_warnings(after, _with_dependents(after, edits, new_or_changed))
    warnings += (
        f"{s.key}: {reason}" for s in new_or_changed for reason in routing_of(s.task).problems
    )
    warnings += unserved_domain_warnings(after, (service for service, _ in changed))
    if ledger:
        warnings += _grant_warnings(ledger, with_grant)
    return warnings


def ingress_warnings(after: Snapshot, edits: Sequence[Edit]) -> list[str]:
    pairs = [
        (edit.before, edit.after)
        for edit in edits
        if isinstance(edit.before, Service | None) and isinstance(edit.after, Service)
    ]
    return port_change_warnings(after, pairs)


def unknown_name_warnings(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    if named := list(filter(uses_names, services)):
        inventory = Inventory(snapshot)
        yield from (
            f"{s.key}: {reason}" for s in named for reason in find_unknown_names(inventory, s)
        )


def single_machine_port_warnings(services: Iterable[Service], hosts: int) -> Iterator[str]:
    """Warns about fixed ports that several instances would need under `up`, on one machine."""
    for service in services:
        count = hosts if service.instances == PER_HOST else service.instances
        if count > 1 and (port := _exclusive_port(service)):
            yield (
                f"{service.key} has {count} instances, but under `up` they share this machine, "
                f"which has only one port {port.published}; {_format_port_fix(port)}"
            )


def _with_dependents(
    after: Snapshot, edits: Sequence[Edit], new_or_changed: list[Service]
) -> list[Service]:
    """Returns these services, and those that depend on a service whose ports have changed."""
    changed = (edit.after for edit in edits if "ports" in edit.changed_fields)
    names = {(each.app, each.name) for each in changed if isinstance(each, Service)}
    others = (s for s in after.services.values() if s.state != "removed") if names else ()
    dependents = (s for s in others if any((s.app, name) in names for name in s.depends_on))
    return list({service.key: service for service in (*new_or_changed, *dependents)}.values())


def _grant_warnings(ledger: Ledger, services: Sequence[Service]) -> Iterator[str]:
    for service in services:
        rules = (rule for rule in ledger.rules if rule.is_scope(service))
        for reason in filter(None, (rule.why_no_host(PlacementRequest(service)) for rule in rules)):
            yield f"{service.key}: {reason}"
    for app in sorted({service.app for service in services}):
        for _, excess in find_excesses(ledger.snapshot, app, demand_of(ledger, app)):
            yield f"app {app} asks for {excess}; new instances past that will stay pending"


def _wrong_host_warnings(after: Snapshot, ledger: Ledger, service: Service) -> Iterator[str]:
    hosts = {assignment.host for assignment in ledger.assignments_of(service.key)}
    if any(service.host not in ("", h) or after.hosts[h].pool != service.pool for h in hosts):
        until = f"until `restart {service.key}` or `rebalance` moves them"
        if ledger.volumes.stays_with_data(service):
            until = "with their data, and cannot be replaced there"
        yield f"{service.key} has instances outside its pool or pinned host; they stay {until}"


def _overfull_host_warnings(ledger: Ledger, service: Service) -> Iterator[str]:
    table = ledger.table
    over = (table.used_cpu > table.total_cpu) | (table.used_memory > table.total_memory)
    over &= not service.oversubscribe
    for name in service.resources:
        over |= ledger.named_resources.used(name) > ledger.named_resources.total(name)
    hosts = sorted({c.host for c in ledger.assignments_of(service.key) if over[table.row[c.host]]})
    if hosts:
        yield (
            f"at its new size {service.key} overfills {counted(len(hosts), 'host')}, such as "
            f"{hosts[0]}; its instances stay until they are replaced or rebalanced"
        )


def _port_shortage_warnings(after: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    fixed = [service for service in services if _exclusive_port(service)]
    known_hosts = after.hosts.values() if fixed else ()
    pool_sizes, networked_pools = (
        Counter(h.pool for h in known_hosts),
        {h.pool for h in known_hosts if h.network},
    )
    for service in fixed:
        if not (port := _exclusive_port(service, has_network=service.pool in networked_pools)):
            continue
        if (
            service.instances != PER_HOST
            and 0 < (hosts := pool_sizes[service.pool]) < service.instances
        ):
            yield (
                f"{service.key} has {service.instances} instances, but a host has only one port "
                f"{port.published}, and its pool has {counted(hosts, 'host')}; add hosts, "
                f"{_format_port_fix(port)}"
            )


def _exclusive_port(service: Service, has_network: bool = False) -> Port | None:
    """Returns a port of the service that only one instance on each host can have, if any."""
    ports = (port for port in service.task.ports if not (port.ingress and has_network))
    return next((port for port in ports if port.published), None)


def _format_port_fix(port: Port) -> str:
    fix = f'run fewer, or write the port as "{port.target}" so that each gets a free one'
    if port.ingress:
        fix += " (instances share an ingress port only on the cluster network)"
    return fix


def _data_availability_warnings(after: Snapshot, edits: Sequence[Edit]) -> Iterator[str]:
    """Warns about settings that need two containers for one instance, which its data forbids."""
    pairs = ((edit.after, edit.outcome) for edit in edits if edit.outcome in _CREATED_OR_CHANGED)
    for service, outcome in pairs:
        if not isinstance(service, Service):
            continue
        datastores = after.datastores.values() if service.standby and service.sized_volumes else ()
        if service.on_disconnect == "auto" and any(store.shared for store in datastores):
            yield (
                f"{service.key} writes to a shared datastore, so its standby takes over only after "
                "`declare-dead`; `on_disconnect: stop` makes that automatic and safe"
            )
        count = service.instances if isinstance(service.instances, int) else len(after.hosts)
        keeps_all = 0 < count == service.min_available_of(count)
        starts_first = service.update_config.order == "start-first"
        if outcome == "changed" and (keeps_all or starts_first):
            state = build_data_state(after, {service.app})
            if may_go_below_minimum(state, service):
                setting = "min_available" if keeps_all else "order: start-first"
                yield (
                    f"{service.key} has data, so in spite of its {setting} each instance stops "
                    "before its replacement starts; `disposable_data` or `shared` on its mounts "
                    "would let them overlap"
                )
