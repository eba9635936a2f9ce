"""The leader keeps a record of each service's backends, which is all that workers' DNS reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from serviced_sched.model.discovery import Backend
from serviced_sched.model.names import service_key
from serviced_sched.model.report import HostReport
from serviced_sched.planning.discovery import backends
from serviced_sched.planning.working import WorkingState
from serviced_sched.store import layout
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.validation import folder_of

MAX_STORED = 500  # for one service; a DNS answer holds far fewer


class Directory:
    """For one term. Make it while the mirror is current.

    Records are named in lower case, as DNS knows no other. Where two services have one name, the
    first that has backends has the record, and an alias comes last.
    """

    def __init__(self, mirror: Mirror) -> None:
        self._stored: dict[str, tuple[Backend, ...] | None] = dict(mirror.backends)
        self._owners: dict[str, set[str]] = defaultdict(set)  # the services of each record
        self._aliases: dict[str, list[str]] = {}  # the further records of each service
        self._due, self._hosts = set(self._stored), set[str]()
        self._touched = set(mirror.snapshot.services)
        self.notice_corrupt(mirror.corrupt)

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

    def revisions(self, state: WorkingState) -> Mapping[str, tuple[Backend, ...]]:
        """The records that are to change. An empty one is to go."""
        ledger, changed = state.ledger, {}
        for host in self._hosts & ledger.table.row.keys():
            self._touched.update(copy.service for copy in ledger.copies_on(host))
        for key in self._touched:
            service, before = ledger.service(key), self._aliases.pop(key, ())
            names = [service_key(service.app, alias).lower() for alias in service.task.aliases]
            for name in before:
                self._owners[name].discard(key)
                self._due.add(name)
            if names:
                self._aliases[key] = names
            for name in (key.lower(), *names):
                if name in self._stored or service.task.ports:
                    self._owners[name].add(key)
                    self._due.add(name)
        for name in sorted(self._due):
            ranked = sorted((key.lower() != name, key) for key in self._owners[name])
            owners = (ledger.unordered(key) for _, key in ranked)
            serving = filter(None, (backends(state.snapshot, copies) for copies in owners))
            found = tuple(next(serving, ())[:MAX_STORED])
            if found != self._stored.get(name, ()):
                changed[name] = self._stored[name] = found
            if not found:
                self._stored.pop(name, None)
                del self._owners[name]
        self._due, self._hosts, self._touched = set(), set(), set()
        return changed


def _served(report: HostReport) -> dict[int, object]:
    return {
        n: (own.ready, own.ready_at is None, own.endpoints)
        for n, own in report.copies.items()
        if own.endpoints
    }
