"""The leader keeps a record of each service's backends, which the agents' DNS reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from serviced_sched.model.endpoints import OWN_RECORD, Backend, own_record
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.planning.network.backends import backends
from serviced_sched.planning.state import PlanState
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import folder_of

MAX_STORED = 500  # for one service; a DNS answer holds far fewer


class EndpointPublisher:
    """For one term. Make it while the mirror is current.

    Records are named in lower case, as DNS knows no other. Where two services have one name, the
    first that has backends has the record, and an alias comes last. A service that loses the record
    of its own name gets another, under its exact key.
    """

    def __init__(self, cache: StoreCache) -> None:
        self._stored: dict[str, tuple[Backend, ...] | None] = dict(cache.backends)
        self._owners: dict[str, set[str]] = defaultdict(set)  # the services of each record
        self._names: dict[str, set[str]] = {}  # the records of each service
        self._due, self._hosts = set(self._stored), set[str]()
        self._touched = set(cache.snapshot.services)
        self.notice_corrupt(cache.corrupt)

    def notice_corrupt(self, keys: Iterable[str]) -> None:
        for name in (k.partition("/")[2] for k in keys if folder_of(k) == layout.BACKENDS):
            self._stored[name] = None
            self._due.add(name)

    def notice_services(self, keys: Iterable[str]) -> None:
        self._touched.update(keys)

    def notice_hosts(self, names: Iterable[str]) -> None:
        self._hosts.update(names)

    def notice_report(self, host: str, before: HostReport, after: HostReport) -> None:
        if _served(before) != _served(after):
            self._hosts.add(host)

    def revisions(self, state: PlanState) -> Mapping[str, tuple[Backend, ...]]:
        """The records that are to change. An empty one is to go."""
        ledger, changed = state.ledger, {}
        for host in self._hosts & ledger.table.row.keys():
            self._touched.update(assignment.service for assignment in ledger.assignments_on(host))
        for key in self._touched:
            self._enter(key, state.snapshot.services.get(key))
        for name in sorted(self._due):
            for record, found in self._records(state, name).items():
                if found != self._stored.get(record, ()):
                    changed[record] = self._stored[record] = found
                if not found:
                    self._stored.pop(record, None)
        self._due, self._hosts, self._touched = set(), set(), set()
        return changed

    def _enter(self, key: str, service: Service | None) -> None:
        """One without ports is entered too, since its name must not lead to another app."""
        before, names = self._names.pop(key, set()), {key.lower()} if service else set()
        if service:
            task = service.task
            aliases = (*task.aliases, *(alias for use in task.networks for alias in use.aliases))
            names.update(service_key(service.app, alias).lower() for alias in aliases)
            self._names[key] = names
            self._due.update(names if task.ports else ())
        for name in names:
            self._owners[name].add(key)
        for name in before - names:
            self._owners[name].discard(key)
            if not self._owners[name]:
                del self._owners[name]
        self._due.update(n for n in (*before, *names, own_record(key)) if n in self._stored)

    def _records(self, state: PlanState, name: str) -> dict[str, tuple[Backend, ...]]:
        """The record of this name, and the own record of each service that it could stand for."""
        usual = name.removeprefix(OWN_RECORD).lower()
        keys = sorted(self._owners.get(usual, ()), key=lambda key: (key.lower() != usual, key))
        is_ambiguous = len({split_key(key)[0] for key in keys}) > 1
        records: dict[str, tuple[Backend, ...]] = {name: (), usual: ()}
        for key in keys:
            found = backends(state.snapshot, state.ledger.unordered(key))[:MAX_STORED]
            own = tuple(replace(each, service=key, ambiguous=is_ambiguous) for each in found)
            if key.lower() == usual:
                records[own_record(key)] = own if records[usual] else ()
            records[usual] = records[usual] or own
        return records


def _served(report: HostReport) -> dict[int, object]:
    return {
        n: (own.ready, own.ready_at is None, own.endpoints)
        for n, own in report.assignments.items()
        if own.endpoints
    }
