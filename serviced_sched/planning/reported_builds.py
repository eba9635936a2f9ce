"""Records the first image build that a worker reports, if a version was stored without one."""

from msgspec.structs import replace

from serviced_sched.model.builds import is_build_of
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.planning.state import PlanState


class BuildRecorder:
    """Records reported builds. It looks only at the hosts and services that have one to record."""

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._hosts = {host for host, report in state.snapshot.reports.items() if report.builds}
        self._services = set(filter(self._find_missing_build, state.snapshot.services))

    def notice_report(self, host: str, report: HostReport) -> None:
        (self._hosts.add if report.builds else self._hosts.discard)(host)

    def notice_service(self, key: str) -> None:
        (self._services.add if self._find_missing_build(key) else self._services.discard)(key)

    def step(self) -> list[Service]:
        """Writes the build into the assignments that lack it.

        Returns the services that gain a build, for the leader to store.
        """
        state, gained = self._state, []
        for (key, revision), first in self._find_reported_builds().items():
            service = state.snapshot.services[key]
            versions = [
                v for v in reversed(state.snapshot.versions(service)) if v.revision == revision
            ]
            assignments = [
                each
                for each in state.ledger.unordered_assignments(key)
                if each.revision == revision
            ]
            known = [
                *(version.build for version in versions),
                *(assignment.build for assignment in assignments),
            ]
            build = next(filter(None, known), first)
            if versions and not is_build_of(versions[0].task.image, build):
                continue
            if service.revision == revision and not service.build:
                # The assignments get the build only after the service is stored, because a worker
                # stops reporting a build once its assignment has it.
                gained.append(replace(service, reported_build=build))
                continue
            for assignment in assignments:
                if not assignment.build:
                    state.amend(replace(assignment, build=build))
        return gained

    def _find_reported_builds(self) -> dict[tuple[str, str], str]:
        """Returns the first build that is reported for each service and revision."""
        snapshot = self._state.snapshot
        reported = {
            (key, snapshot.services[key].revision): build
            for key in sorted(self._services)
            if (build := self._find_missing_build(key))
        }
        for host in sorted(self._hosts):
            for serial, build in snapshot.reports[host].builds.items():
                assignment = self._state.ledger.find_assignment(host, serial)
                if (
                    not assignment
                    or assignment.build
                    or assignment.service not in snapshot.services
                ):
                    continue
                # Other hosts will run it, so a worker must not be able to name another repository.
                if (task := snapshot.task_of(assignment)) and is_build_of(task.image, build):
                    reported.setdefault((assignment.service, assignment.revision), build)
        return reported

    def _find_missing_build(self, key: str) -> str:
        """Returns a build that the assignments have but the service lacks, or "".

        The service loses its build if an agent of an older release rewrites it.
        """
        service = self._state.snapshot.services.get(key)
        if not service or service.reported_build:
            return ""
        assignment = next(iter(self._state.ledger.unordered_assignments(key)), None)
        return assignment.build if assignment and assignment.revision == service.revision else ""
