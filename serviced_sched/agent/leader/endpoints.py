"""The controller that keeps a record of each service's backends, which the agents' DNS reads."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.endpoints import OWN_RECORD, Backend, own_record
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.planning.network.backends import published_backends
from serviced_sched.planning.state import PlanState
from serviced_sched.store import records
from serviced_sched.store.changes import Changes

_MAX_STORED_BACKENDS = 500  # for one service; a DNS answer holds far fewer

Backends = tuple[Backend, ...]


class EndpointPublisher(Controller):
    """Queues a write for each `backends` record that has changed.

    Records are named in lower case, because DNS ignores case. If two services have the same name,
    the record goes to the first that has backends, and an alias comes last. A service that loses
    the record of its own name gets another record, under its exact key.
    """

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        cache = leader.cache
        # None marks a record that is unreadable.
        self._stored: dict[str, Backends | None] = dict(cache.table(records.BACKENDS))
        self._services_by_name: dict[str, set[str]] = defaultdict(set)
        self._names_by_service: dict[str, set[str]] = {}
        self._due_names = set(self._stored)
        self._due_services = set(cache.snapshot.services)
        self._due_hosts: set[str] = set()
        self._notice_unreadable(cache.corrupt)

    def notice(self, changes: Changes) -> None:
        self._notice_unreadable(changes.unreadable)
        self._due_services.update(changes.of(records.SERVICES))
        self._due_hosts.update(name for name, host in changes.of(records.HOSTS).items() if host)
        for host, old, new in self.leader.view.changed_reports(changes):
            if _reported_endpoints(old) != _reported_endpoints(new):
                self._due_hosts.add(host)

    def step(self, now: float) -> None:
        if plan := self.leader.plan:
            self._due_services.update(action.service for action in plan.actions)
            self._due_hosts.update(plan.lost)
        self._due_services.update(*self.leader.adopted.values())
        changed = self._take_changes(self.leader.view.state)
        self.leader.writer.queue_records(
            {records.BACKENDS.key(name): found or None for name, found in changed.items()}
        )

    def _notice_unreadable(self, keys: Iterable[str]) -> None:
        for key in keys:
            if records.kind_of(key) is records.BACKENDS:
                name = key.partition("/")[2]
                self._stored[name] = None
                self._due_names.add(name)

    def _take_changes(self, state: PlanState) -> dict[str, Backends]:
        """Returns the records that must change, by name. An empty one must be deleted."""
        ledger, changed = state.ledger, {}
        for host in self._due_hosts & ledger.table.row.keys():
            self._due_services.update(each.service for each in ledger.assignments_on(host))
        for key in self._due_services:
            self._index_names(key, state.snapshot.services.get(key))
        for due_name in sorted(self._due_names):
            for name, found in self._compute_records(state, due_name).items():
                if found != self._stored.get(name, ()):
                    changed[name] = self._stored[name] = found
                if not found:
                    self._stored.pop(name, None)
        self._due_names, self._due_hosts, self._due_services = set(), set(), set()
        return changed

    def _index_names(self, key: str, service: Service | None) -> None:
        """Also indexes a service without ports, because its name must not lead to another app."""
        before = self._names_by_service.pop(key, set())
        names: set[str] = set()
        if service:
            task = service.task
            aliases = (*task.aliases, *(alias for use in task.networks for alias in use.aliases))
            names = {key.lower(), *(service_key(service.app, alias).lower() for alias in aliases)}
            self._names_by_service[key] = names
            if task.ports:
                self._due_names.update(names)
        for name in names:
            self._services_by_name[name].add(key)
        for name in before - names:
            self._services_by_name[name].discard(key)
            if not self._services_by_name[name]:
                del self._services_by_name[name]
        self._due_names.update(n for n in (*before, *names, own_record(key)) if n in self._stored)

    def _compute_records(self, state: PlanState, name: str) -> dict[str, Backends]:
        """Returns the record of this name, and the exact-key record of each service so named."""
        shared = name.removeprefix(OWN_RECORD).lower()
        services = self._services_by_name.get(shared, ())
        keys = sorted(services, key=lambda key: (key.lower() != shared, key))
        is_ambiguous = len({split_key(key)[0] for key in keys}) > 1
        computed: dict[str, Backends] = {name: (), shared: ()}
        for key in keys:
            found = published_backends(state.snapshot, state.ledger.unordered_assignments(key))[
                :_MAX_STORED_BACKENDS
            ]
            marked = tuple(replace(each, service=key, ambiguous=is_ambiguous) for each in found)
            if key.lower() == shared:
                computed[own_record(key)] = marked if computed[shared] else ()
            computed[shared] = computed[shared] or marked
        return computed


def _reported_endpoints(report: HostReport) -> dict[int, object]:
    """Returns the part of a host's report that the records depend on."""
    return {
        serial: (each.ready, each.ready_at is None, each.endpoints)
        for serial, each in report.assignments.items()
        if each.endpoints
    }
