"""Recording the build that a worker first reports, for a version that was stored without one."""

from msgspec.structs import replace

from serviced_sched.model.builds import is_build_of
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.planning.state import PlanState


class BuildRecorder:
    """It looks only at the hosts and services that have something to record."""

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._hosts = {host for host, report in state.snapshot.reports.items() if report.builds}
        self._services = set(filter(self._lost_build, state.snapshot.services))

    def notice_report(self, host: str, report: HostReport) -> None:
        (self._hosts.add if report.builds else self._hosts.discard)(host)

    def notice_service(self, key: str) -> None:
        (self._services.add if self._lost_build(key) else self._services.discard)(key)

    def step(self) -> list[Service]:
        """Name the build in copies that lack it. Returns the services that gain one, to store."""
        state, gained = self._state, []
        for (key, revision), first in self._reported().items():
            service = state.snapshot.services[key]
            same = [v for v in reversed(state.snapshot.versions(service)) if v.revision == revision]
            assignments = [
                assignment
                for assignment in state.ledger.unordered(key)
                if assignment.revision == revision
            ]
            known = [
                *(version.build for version in same),
                *(assignment.build for assignment in assignments),
            ]
            build = next(filter(None, known), first)
            if same and not is_build_of(same[0].task.image, build):
                continue
            if service.revision == revision and not service.build:
                # The copies follow once this is stored, since a named build is no longer reported.
                gained.append(replace(service, reported_build=build))
                continue
            for assignment in assignments:
                if not assignment.build:
                    state.amend(replace(assignment, build=build))
        return gained

    def _reported(self) -> dict[tuple[str, str], str]:
        """The first build that is reported for each service and revision."""
        snapshot = self._state.snapshot
        reported = {
            (key, snapshot.services[key].revision): build
            for key in sorted(self._services)
            if (build := self._lost_build(key))
        }
        for host in sorted(self._hosts):
            for serial, build in snapshot.reports[host].builds.items():
                assignment = self._state.ledger.copy(host, serial)
                if assignment and not assignment.build and assignment.service in snapshot.services:
                    reported.setdefault((assignment.service, assignment.revision), build)
        return reported

    def _lost_build(self, key: str) -> str:
        """A build that only the copies name, since an old agent has rewritten the service."""
        service = self._state.snapshot.services.get(key)
        if not service or service.reported_build:
            return ""
        assignment = next(iter(self._state.ledger.unordered(key)), None)
        return assignment.build if assignment and assignment.revision == service.revision else ""
