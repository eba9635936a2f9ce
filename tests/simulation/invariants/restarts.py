"""Checks restart policies, that completed work is not repeated, and that dependents wait for it."""

from collections import Counter
from contextlib import suppress

from serviced_sched.model.job import Job
from serviced_sched.model.report import HostReport
from serviced_sched.store import layout
from tests.simulation.invariants.documents import documents_in
from tests.simulation.kinds import FINITE, MAX_ATTEMPTS, kind_of, tag_of
from tests.simulation.network import MAX_LAG


class Restarts:
    def __init__(self, world):
        self._world, self._fail = world, world.kernel.fail
        self._runs = Counter()  # by host and container
        self._issued = {}  # by host and serial: when it was assigned, and the service at that time
        self._rescheduled = set()  # services whose instances an operator has asked to run again
        self._completed = {}  # by slot: when it completed, and its assignment's host and serial

    def on_commit(self, changes, sender):
        world = self._world
        for host, document in documents_in(changes):
            for assignment in (
                assignment
                for assignment in document.assignments
                if kind_of(assignment.service) in FINITE
            ):
                service = world.intents.services.get(assignment.service)
                self._issued.setdefault((host, assignment.serial), (world.now, service))
        if not self._issued:
            return
        for key, record in changes.items():
            folder, _, host = key.partition("/")
            if folder == layout.STATUS and record and host in world.documents.by_host:
                with suppress(layout.CorruptRecord):
                    self._note_completions(host, layout.decode(record.data, HostReport))
            elif folder == layout.JOBS and record and sender:
                job = layout.decode(record.data, Job)
                self._rescheduled.update(m.service for m in job.moves if job.kind == "reschedule")

    def on_start(self, machine, ref):
        world, kind = self._world, kind_of(ref.service)
        if kind in ("once", "retry"):
            self._check_policy(machine, ref, kind)
        elif kind in FINITE:
            self._check_is_not_repeated(machine, ref)
        elif kind == "site" and not any(m.daemon.has_completed("migrate") for m in world.hosts):
            self._fail("a one-shot comes first", f"{ref.service}/{ref.slot} did not wait for it")
        elif kind == "site":
            world.count_case("start after a one-shot")

    def _check_policy(self, machine, ref, kind):
        """Counts runs for each agent separately, since a killed agent may not have stored its
        count.
        """
        daemon = machine.daemon
        container = machine.name, daemon.container_ids()[ref], kind == "retry" and machine.agent
        self._runs[container] += 1
        runs, is_crashing = self._runs[container], tag_of(daemon.running()[ref].image) == "crashing"
        if runs > (1 if kind == "once" else 1 + MAX_ATTEMPTS if is_crashing else runs):
            self._fail("restart policies hold", f"{ref.service}/{ref.slot} ran {runs} times")
        elif runs > 1:
            self._world.count_case("restart after a failure")

    def _note_completions(self, host, report):
        world = self._world
        for assignment in world.documents.by_host[host].assignments:
            own, service = (
                report.assignments.get(assignment.serial),
                world.intents.services.get(assignment.service),
            )
            if not (own and own.phase == "completed" and assignment.goal == "run" and service):
                continue
            is_current = (assignment.revision, assignment.restarts) == (
                service.revision,
                service.restarts,
            )
            is_kept = service.state == "running" and assignment.index < service.instances
            if is_current and is_kept and service is self._issued[host, assignment.serial][1]:
                done = world.now, (host, assignment.serial)
                if (
                    self._completed.get((assignment.service, assignment.index), (0, None))[1]
                    != done[1]
                ):
                    self._completed[assignment.service, assignment.index] = done
                    world.count_case(
                        "work that was moved as completed" if assignment.completed else "completion"
                    )

    def _check_is_not_repeated(self, machine, ref):
        """Checks a start of finite work.

        A repeat is allowed if a command asked for it, or if the leader had not yet heard that it
        ended.
        """
        world = self._world
        if world.damage or ref[:2] not in self._completed or ref.service in self._rescheduled:
            return
        stored, earlier = self._completed[ref[:2]]
        if self._issued[earlier][1] is not world.intents.services.get(ref.service):
            return
        issued = self._issued[machine.name, ref.serial][0]
        is_known = issued > stored + world.session_timeout + MAX_LAG
        if earlier == (machine.name, ref.serial) or is_known:
            self._fail("completed work is not repeated", f"{ref.service}/{ref.slot} runs again")
