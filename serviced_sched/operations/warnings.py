"""Warnings about edits that are valid, but may not do what their author expects."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from serviced_sched.model.endpoints import routing_of
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Port
from serviced_sched.model.units import counted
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
from serviced_sched.placement.diagnostics import has_names, unknown_names
from serviced_sched.placement.facts import Inventory
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.network.changes import interruptions
from serviced_sched.planning.quotas import demand_of, excesses
from serviced_sched.planning.replace.budget import data_outranks_minimum

_FRESH = ("created", "changed")


def find_warnings(after: Snapshot, edits: Sequence[Edit]) -> list[str]:
    changed = [
        (edit.after, set(edit.changed_fields)) for edit in edits if isinstance(edit.after, Service)
    ]
    moved = [service for service, fields in changed if fields & {"host", "pool"}]
    fresh = [e.after for e in edits if isinstance(e.after, Service) and e.outcome in _FRESH]
    resized = [service for service, fields in changed if fields & {"cpu", "memory"}]
    governed = [service for service in fresh if after.grant(service.app)]
    warnings = [
        *data_change_warnings(after, service_changes(edits)),
        *_short_of_ports(after, fresh),
    ]
    warnings += _data_before_availability(after, edits)
    created = [e.after for e in edits if isinstance(e.after, Service) and e.outcome == "created"]
    remounted = [service for service, fields in changed if fields & {"volumes", "instances"}]
    warnings += orphaned_data_warnings(after, created)
    warnings += single_host_warnings(after, created + remounted)
    ledger = Ledger(after) if moved or resized or governed else None
    if ledger:
        warnings += (warning for service in moved for warning in _misplaced(after, ledger, service))
        warnings += (warning for service in resized for warning in _overfull(ledger, service))
    warnings += local_host_import_warnings(after, fresh)
    warnings += ingress_warnings(after, edits)
    warnings += internal_network_warnings(after, fresh)
    pairs = ((edit.before, edit.after) for edit in edits if edit.outcome == "changed")
    warnings += interruptions(
        after, [(a, b) for a, b in pairs if isinstance(a, Service) and isinstance(b, Service)]
    )
    warnings += unknown_name_warnings(after, fresh)
    warnings += unreachable_peer_warnings(after, _with_dependents(after, edits, fresh))
    warnings += (f"{s.key}: {why}" for s in fresh for why in routing_of(s.task).problems)
    warnings += unserved_domain_warnings(after, (service for service, _ in changed))
    if ledger:
        warnings += _beyond_grants(ledger, governed)
    return warnings


def ingress_warnings(after: Snapshot, edits: Sequence[Edit]) -> list[str]:
    pairs = [
        (edit.before, edit.after)
        for edit in edits
        if isinstance(edit.before, Service | None) and isinstance(edit.after, Service)
    ]
    return port_change_warnings(after, pairs)


def _with_dependents(after: Snapshot, edits: Sequence[Edit], fresh: list[Service]) -> list[Service]:
    """And those that depend on one whose ports have changed."""
    changed = (edit.after for edit in edits if "ports" in edit.changed_fields)
    names = {(each.app, each.name) for each in changed if isinstance(each, Service)}
    others = (s for s in after.services.values() if s.state != "removed") if names else ()
    dependents = (s for s in others if any((s.app, name) in names for name in s.depends_on))
    return list({service.key: service for service in (*fresh, *dependents)}.values())


def _beyond_grants(ledger: Ledger, services: Sequence[Service]) -> Iterator[str]:
    for service in services:
        rules = (rule for rule in ledger.rules if rule.is_scope(service))
        for why in filter(None, (rule.why_none(PlacementRequest(service)) for rule in rules)):
            yield f"{service.key}: {why}"
    for app in sorted({service.app for service in services}):
        for _, excess in excesses(ledger.snapshot, app, demand_of(ledger, app)):
            yield f"app {app} asks for {excess}; new instances past that will stay pending"


def unknown_name_warnings(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    if named := list(filter(has_names, services)):
        inventory = Inventory(snapshot)
        yield from (f"{s.key}: {why}" for s in named for why in unknown_names(inventory, s))


def _misplaced(after: Snapshot, ledger: Ledger, service: Service) -> Iterator[str]:
    hosts = {assignment.host for assignment in ledger.assignments_of(service.key)}
    if any(service.host not in ("", h) or after.hosts[h].pool != service.pool for h in hosts):
        until = f"until `restart {service.key}` or `rebalance` moves them"
        if ledger.volumes.stays_with_data(service):
            until = "with their data, and cannot be replaced there"
        yield f"{service.key} has instances outside its pool or pin; they stay {until}"


def _overfull(ledger: Ledger, service: Service) -> Iterator[str]:
    table = ledger.table
    over = (table.used_cpu > table.total_cpu) | (table.used_memory > table.total_memory)
    hosts = sorted({c.host for c in ledger.assignments_of(service.key) if over[table.row[c.host]]})
    if hosts and not service.oversubscribe:
        yield (
            f"at its new size {service.key} overfills {counted(len(hosts), 'host')}, such as "
            f"{hosts[0]}; its instances stay until they are replaced or rebalanced"
        )


def _short_of_ports(after: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    fixed = [service for service in services if _fixed_port(service)]
    known = after.hosts.values() if fixed else ()
    sizes, networked = Counter(h.pool for h in known), {h.pool for h in known if h.network}
    for service in fixed:
        if not (port := _fixed_port(service, has_network=service.pool in networked)):
            continue
        if service.instances != PER_HOST and 0 < (hosts := sizes[service.pool]) < service.instances:
            yield (
                f"{service.key} has {service.instances} instances, but a host has only one port "
                f"{port.published}, and its pool has {counted(hosts, 'host')}; add hosts, "
                f"{_other_than(port)}"
            )


def single_machine_port_warnings(services: Iterable[Service], hosts: int) -> Iterator[str]:
    for service in services:
        count = hosts if service.instances == PER_HOST else service.instances
        if count > 1 and (port := _fixed_port(service)):
            yield (
                f"{service.key} has {count} instances, but under `up` they share this machine, "
                f"which has only one port {port.published}; {_other_than(port)}"
            )


def _fixed_port(service: Service, has_network: bool = False) -> Port | None:
    """One that allows a host only one instance."""
    held = (port for port in service.task.ports if not (port.ingress and has_network))
    return next((port for port in held if port.published), None)


def _other_than(port: Port) -> str:
    fix = f'run fewer, or write the port as "{port.target}" so that each gets a free one'
    return fix + " (instances share an ingress port only on the cluster network)" * port.ingress


def _data_before_availability(after: Snapshot, edits: Sequence[Edit]) -> Iterator[str]:
    """Settings that ask for two copies of an instance, which its data does not allow."""
    pairs = ((edit.after, edit.outcome) for edit in edits if edit.outcome in _FRESH)
    for service, outcome in pairs:
        if not isinstance(service, Service):
            continue
        stores = after.datastores.values() if service.standby and service.sized_volumes else ()
        if service.on_disconnect == "auto" and any(store.shared for store in stores):
            yield (
                f"{service.key} writes to a shared datastore, so its standby takes over only after "
                "`declare-dead`; `on_disconnect: stop` makes that automatic and safe"
            )
        count = service.instances if isinstance(service.instances, int) else len(after.hosts)
        keeps_all = 0 < count == service.min_available_of(count)
        starts_first = service.update_config.order == "start-first"
        if outcome == "changed" and (keeps_all or starts_first):
            state = build_data_state(after, {service.app})
            if data_outranks_minimum(state, service):
                setting = "min_available" if keeps_all else "order: start-first"
                yield (
                    f"{service.key} has data, so in spite of its {setting} each instance stops "
                    "before its replacement starts; `disposable_data` or `shared` on its mounts "
                    "would let them overlap"
                )
