"""Everything that a decision may depend on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Assignments, Copy
from serviced_sched.model.host import Host, Pool
from serviced_sched.model.proposal import Proposal
from serviced_sched.model.report import NOT_REPORTED, CopyReport, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Datastore


@dataclass
class Snapshot:
    pools: dict[str, Pool] = field(default_factory=dict)
    hosts: dict[str, Host] = field(default_factory=dict)
    services: dict[str, Service] = field(default_factory=dict)  # by key
    assignments: dict[str, Assignments] = field(default_factory=dict)  # by host; may be absent
    reports: dict[str, HostReport] = field(default_factory=dict)  # by host; may be absent
    datastores: dict[str, Datastore] = field(default_factory=dict)
    # The leader's latest reasons, for display. No decision reads them and no file holds them.
    waiting: dict[str, tuple[Waiting, ...]] = field(default_factory=dict)
    proposals: dict[str, Proposal] = field(default_factory=dict)  # by id; no file holds them

    def fork(self) -> "Snapshot":
        """An independent snapshot. The values are immutable, so only the tables are copied."""
        return Snapshot(*(dict(getattr(self, table.name)) for table in fields(self)))

    def pool(self, name: str) -> Pool:
        """Naming a pool is enough to create it."""
        return self.pools.get(name) or Pool(name)

    def copies(self) -> Iterator[Copy]:
        for document in self.assignments.values():
            yield from document.copies

    def report(self, copy: Copy) -> CopyReport:
        report = self.reports.get(copy.host)
        return report.copies.get(copy.serial, NOT_REPORTED) if report else NOT_REPORTED

    def is_lost(self, host: str) -> bool:
        document = self.assignments.get(host)
        return document is not None and document.lost and not self.hosts[host].reachable
