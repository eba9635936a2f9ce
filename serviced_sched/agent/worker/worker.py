"""The worker loop. It makes this host run its assignments, and reports what is running."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from math import inf
from typing import Literal

from msgspec.structs import replace

from serviced_sched.agent.network.worker_network import WorkerNetwork
from serviced_sched.agent.stats.pressure import PressureMonitor
from serviced_sched.agent.worker import health, lifecycle
from serviced_sched.agent.worker.archives import Exporter, Importer
from serviced_sched.agent.worker.builds import CopyBuilds, with_build
from serviced_sched.agent.worker.executor import CopyExecutor
from serviced_sched.agent.worker.lifecycle import Operation, Progress
from serviced_sched.agent.worker.load import RateLimiter
from serviced_sched.agent.worker.logs import LogKeeper
from serviced_sched.agent.worker.secrets import CopySecrets, MaskedLogs
from serviced_sched.agent.worker.session import Lease, WorkerSession
from serviced_sched.agent.worker.start_order import Instance, StartOrder, may_have_to_wait
from serviced_sched.agent.worker.task import task_of
from serviced_sched.agent.worker.transfers import NO_LINK, TransferLink
from serviced_sched.agent.worker.volumes import HostVolumes
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.debug import Import, VolumeOrder
from serviced_sched.model.endpoints import stop_delay_of
from serviced_sched.model.host import Host
from serviced_sched.model.names import is_run_key, split_key
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.placeholders import for_instance
from serviced_sched.model.report import COMPLETED, NOT_REPORTED, AssignmentReport, HostReport
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef, Observed, Runtime, RuntimeFailure
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.interface import Conflict, StoreUnavailable

log = logging.getLogger(__name__)

# The reports of one copy's start fit in a burst. The interval is shorter than the first back-off,
# so that the leader sees every failure.
REPORT_EVERY, REPORTS_AT_ONCE = 0.5, 5


class Worker:
    def __init__(
        self,
        host: Host,
        session: WorkerSession,
        runtimes: Mapping[str, Runtime],
        executor: Executor,
        wake: Callable[[], None],
        lease: Lease,
        revised_load: Callable[[float], float] = lambda reported: reported,
        keyring: Keyring | None = None,
        report_limiter: RateLimiter | None = None,
        network: WorkerNetwork | None = None,
        fetch_artifacts: Callable[[str, Task], None] = lambda _app, _task: None,
        log_keeper: LogKeeper | None = None,
        transfer_link: TransferLink = NO_LINK,
        pressure: PressureMonitor | None = None,
    ) -> None:
        self.registered = False
        self._log_keeper = log_keeper
        self.report_due_in = inf  # how soon to step again, for a report that was held back
        self._report_limiter, self._network = report_limiter, network
        self._lease, self._wake = lease, wake
        self.secrets = CopySecrets(keyring or Keyring((), host.name), session.secret)
        self._host, self._session = host, session
        self._runtimes, self._executor = runtimes, executor
        self._operations: CopyExecutor[Operation] = CopyExecutor(executor, wake)
        self._probes: CopyExecutor[Literal["probe"]] = CopyExecutor(executor, lambda: None)
        self._builds = CopyBuilds(fetch_artifacts)
        # The document's next serial when each pull began.
        self._fetching_for: dict[CopyRef, int] = {}
        self._attempts: dict[CopyRef, health.Attempt] = {}  # of the probes that are running
        # Lower serials were assigned before this agent began.
        self._first_new_serial: int | None = None
        self._progress: dict[CopyRef, Progress] = {}
        last = session.read_last_report()
        self._pressure = pressure
        if pressure:
            pressure.start(session.earlier_pressure)
        self._earlier_reports = dict(last.assignments)
        self._load, self._revised_load = last.load, revised_load
        self._volumes = HostVolumes(
            host.name, runtimes, executor, wake, last.storage, transfer_link
        )
        self.transfers = self._volumes.transfers
        self._seen: dict[CopyRef, tuple[Runtime, Observed]] = {}
        self._probes_are_behind = self._has_starting_copy = False
        # The agent was frozen, and may have been marked as lost meanwhile.
        self._was_suspended = False
        self._faults: dict[str, str] = {}
        self._failed_removals: dict[CopyRef, float] = {}  # when to try again

    @property
    def is_busy(self) -> bool:
        """Whether some copy is starting, so that the loop should step more often."""
        return self._probes_are_behind or self._has_starting_copy

    def step(self, now: float, *, in_cluster: bool = True) -> None:
        """Takes one step. Without the store it uses its last assignments, and still restarts."""
        # Observe second, so that what is seen is never older than an operation that has ended.
        self._collect_finished(self._assignments(), now)
        self._observe()
        self._was_suspended |= self._lease.was_suspended()
        network = self._network
        network_fault = {NETWORK_FAULT: network.fault} if network and network.fault else {}
        pressure = self._pressure.pressure if self._pressure else {}
        host = replace(self._host, faults=self._faults | network_fault, pressure=pressure)
        with suppress(StoreUnavailable, Conflict):
            self._sync_with_store(host, in_cluster)
        self._session.account_for_unknown_copies(self._seen, is_complete=not self._faults)
        if not self._faults:
            self._session.drop_expired_leases(self._seen)
        assignments = self._assignments()
        self._progress = {
            ref: self._progress.get(ref) or self._initial_progress(assignment)
            for ref, assignment in assignments.items()
        }
        if self._first_new_serial is None and self._session.is_signed_in:
            self._first_new_serial = self._session.document.next_serial
        self._update_start_order(assignments, now)
        tasks = self._session.tasks
        self.secrets.set_tasks({ref: tasks.get(each.revision) for ref, each in assignments.items()})
        self._update_volumes(assignments, now)
        self._update_network()
        leftovers = self._remove_leftovers(assignments, now)
        self._builds.forget_except(self._session.tasks)
        reports, builds, self._has_starting_copy = {}, {}, False
        for ref, assignment in assignments.items():
            report = self._step_copy(ref, assignment, leftovers, now)
            task = self._session.tasks.get(assignment.revision)
            reports[ref.serial] = replace(report, lease=self._lease.promise(assignment, task))
            _, seen = self._seen.get(ref, (None, None))
            if build := self._builds.build_to_report(assignment, task, seen):
                builds[ref.serial] = build
            self._has_starting_copy |= lifecycle.may_become_ready(report, task or NO_TASK)
        self._begin_probes(assignments, now)
        self._load = self._revised_load(self._load)
        # Holding a report back does not harm leases: `sign_in` renews them, and a start waits until
        # its promise is stored.
        self.report_due_in = (self._report_limiter and self._report_limiter.wait()) or inf
        if in_cluster and self._session.is_signed_in and self.report_due_in == inf:
            with suppress(StoreUnavailable, Conflict):
                storage = self._volumes.report()
                status = HostReport(reports, self._load, storage=storage, builds=builds)
                self._publish(host, replace(status, network=network.report if network else None))
                self.registered = True

    def find(self, serial: int) -> tuple[Runtime, CopyRef] | None:
        found = ((runtime, ref) for ref, (runtime, _) in self._seen.items() if ref.serial == serial)
        return next(found, None)

    def make_archiver(self, order: VolumeOrder) -> Exporter | Importer:
        kind = Importer if isinstance(order.request, Import) else Exporter
        return kind(order, self._runtimes, self.transfers.holds, self.transfers.locks)

    def running(self) -> dict[Runtime, list[Observed]]:
        """Returns each runtime's running and paused copies. Any thread may call it."""
        found: dict[Runtime, list[Observed]] = {runtime: [] for runtime in self._runtimes.values()}
        for runtime, seen in self._seen.values():
            if seen.state in ("running", "paused"):
                found[runtime].append(seen)
        return found

    def sampled_often(self) -> set[int]:
        """Returns the serials of the instances that are autoscaled. Any thread may call it."""
        assignments = self._session.document.assignments
        return {each.serial for each in assignments if each.supervision.sampled_often}

    def stop_all(self) -> None:
        """Removes every copy but leaves the assignments, so the next agent starts them again."""
        self._operations.wait_for("start", "pause", "resume", "remove", "fence", "discard")
        self._observe()
        # While the store takes no reports, an exited container is the only record of its result.
        assignments = self._assignments()
        removals = [
            self._executor.submit(self._removal(runtime, seen, assignments.get(ref)))
            for ref, (runtime, seen) in self._seen.items()
            if self._session.is_signed_in or seen.state != "exited"
        ]
        for removal in removals:
            if error := removal.exception():
                log.error("could not stop an instance: %s", error)
        with suppress(StoreUnavailable, Conflict):
            # With no report, a run's task would start again with nothing to record that.
            tasks = {r.serial: p.report for r, p in self._progress.items() if is_run_key(r.service)}
            self._session.publish(self._host, HostReport(tasks, storage=self._volumes.report()))

    def _assignments(self) -> dict[CopyRef, Assignment]:
        return {_ref(assignment): assignment for assignment in self._session.document.assignments}

    def _sync_with_store(self, host: Host, in_cluster: bool) -> None:
        session, lease, sent = self._session, self._lease, self._lease.steady()
        promises = [
            (self._shortest_promise(assignment), session.tasks.get(assignment.revision))
            for assignment in session.document.assignments
        ]
        is_due = any(lease.is_due(*each) for each in promises if each[0])
        if not in_cluster:
            session.invalidate()
            # No leader can replace anything in a wiped store, and after a restore it starts to
            # count again. So the copies may keep running.
            if is_due and session.is_orphaned():
                lease.renew(sent)
            return
        if is_due or not session.is_signed_in:
            session.sign_in(host)
            lease.renew(sent)
        else:
            session.receive(fresh=self._was_suspended)
        self._was_suspended = False

    def _publish(self, host: Host, report: HostReport) -> None:
        session, before = self._session, self._session.reported
        if session.publish(host, report) and self._report_limiter:
            self._report_limiter.count()
        leases = ((serial, each.lease) for serial, each in report.assignments.items())
        if any(lease != _promise_in(before, serial) for serial, lease in leases):
            self._wake()  # a copy may have waited for its promise to be stored

    def _shortest_promise(self, assignment: Assignment) -> float:
        """Returns the shortest promise that the leader may have seen, or 0 if there is none."""
        task = self._session.tasks.get(assignment.revision)
        # Without the task, the time to stop is a guess, which must not use up an earlier promise.
        earlier = replace(assignment, lease=_promise_in(self._session.reported, assignment.serial))
        promises = (self._lease.promise(each, task) for each in (assignment, earlier))
        return min(filter(None, promises), default=0)

    def _initial_progress(self, assignment: Assignment) -> Progress:
        fresh = COMPLETED if assignment.completed else NOT_REPORTED
        return Progress(self._earlier_reports.pop(assignment.serial, fresh))

    def _update_start_order(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        """Ends or explains the waits for dependencies, by the reports of the last step."""
        reports = {ref: progress.report for ref, progress in self._progress.items()}
        waiting = {
            ref: report.waiting_since for ref, report in reports.items() if report.waiting_since
        }
        if not waiting or self._faults:
            return
        order = StartOrder(
            Instance(
                assignment, reports[ref], self._session.tasks.get(assignment.revision, NO_TASK)
            )
            for ref, assignment in assignments.items()
        )
        for ref, since in waiting.items():
            if (progress := self._progress[ref]).was_watched:
                why = order.wait_reason(assignments[ref], since, now)
                self._progress[ref] = lifecycle.set_wait_reason(progress, why)

    def _apply_observation(
        self,
        before: Progress,
        assignment: Assignment,
        task: Task,
        seen: Observed | None,
        now: float,
    ) -> Progress:
        """Updates the progress. A copy that went down with its host waits for its dependencies."""
        progress = lifecycle.after_observation(before, assignment, task, seen, now)
        is_from_earlier_agent = assignment.serial < (self._first_new_serial or 0)
        is_missing = is_from_earlier_agent and not (seen or before.was_watched)
        # The earlier agent may have run the task and removed it at the end of its lease, unheard.
        may_have_run = _promise_in(self._session.reported, assignment.serial) and is_missing
        if may_have_run and is_run_key(assignment.service) and assignment.is_active:
            return lifecycle.task_vanished(progress)
        is_down = progress.interrupted or (is_missing and not progress.report.has_ended)
        if not is_down:
            return progress
        on_host = self._session.document.assignments
        if assignment.goal in ("run", "overlap") and may_have_to_wait(assignment, on_host):
            progress = progress.with_report(waiting_since=now)
            self._wake()
        return replace(progress, interrupted=False)

    def _collect_finished(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        for ref, operation, error in self._operations.collect_finished():
            if error:
                log.warning("%s/%d: could not %s: %s", ref.service, ref.slot, operation, error)
                if operation in ("remove", "fence", "discard"):
                    self._failed_removals[ref] = now + lifecycle.FIRST_BACKOFF
            before = self._fetching_for.pop(ref, 0)
            if before and not error and ref in assignments:
                self._share_fetch(assignments, assignments[ref].revision, before)
            if ref in assignments and operation == "discard" and not error:
                task = self._session.tasks.get(assignments[ref].revision, NO_TASK)
                self._progress[ref] = lifecycle.after_discard(self._progress[ref], task, now)
            elif ref in assignments:
                self._progress[ref] = lifecycle.after_operation_ended(
                    self._progress[ref], operation, error, now
                )
        for ref, _, error in self._probes.collect_finished():
            attempt, progress = self._attempts.pop(ref), self._progress.get(ref)
            run = attempt.started_at
            if progress and (progress.report.phase, progress.report.started_at) == ("running", run):
                self._progress[ref] = health.after_probe(progress, attempt, error, now)

    def _share_fetch(
        self, assignments: Mapping[CopyRef, Assignment], revision: str, before: int
    ) -> None:
        """Marks the instances that waited for this pull as prepared too.

        One that was assigned after the pull began is left out, as it may need a newer image.
        """
        for ref, progress in self._progress.items():
            waited = ref.serial < before and progress.report.phase == "assigned"
            if waited and ref in assignments and assignments[ref].revision == revision:
                self._progress[ref] = replace(progress, prepared=True)

    def _observe(self) -> None:
        seen: dict[CopyRef, tuple[Runtime, Observed]] = {}
        faults = {}
        for name, runtime in self._runtimes.items():
            try:
                seen |= {observed.ref: (runtime, observed) for observed in runtime.observe()}
            except RuntimeFailure as error:
                faults[name] = str(error)
                if name not in self._faults:
                    log.warning("%s: %s", self._host.name, error)
        self._seen, self._faults = seen, faults

    def _remove_leftovers(
        self, assignments: Mapping[CopyRef, Assignment], now: float
    ) -> set[tuple[str, int]]:
        """Removes the copies that are no longer assigned, and returns their slots.

        A copy with a serial that the document never issued is kept, since the document is stale.
        """
        self._failed_removals = {
            ref: at
            for ref, at in self._failed_removals.items()
            if lifecycle.is_in_future(at, now, lifecycle.FIRST_BACKOFF)
        }
        # A container that is still being started may not be seen yet.
        starting = (ref for ref in self._operations.refs() if ref not in assignments)
        slots = {ref[:2] for ref in starting if self._operations.running(ref) == "start"}
        for ref, (runtime, seen) in self._seen.items():
            if ref not in assignments and ref.serial < self._session.document.next_serial:
                slots.add((ref.service, ref.slot))
                if ref not in self._failed_removals:
                    self._operations.begin(ref, "remove", self._removal(runtime, seen, None))
        return slots

    def _step_copy(
        self, ref: CopyRef, assignment: Assignment, leftovers: set[tuple[str, int]], now: float
    ) -> AssignmentReport:
        progress, task = self._mark_on_network(ref), self._session.tasks.get(assignment.revision)
        runtime, seen = self._seen.get(ref, (None, None))
        if not runtime and task:
            runtime = self._runtimes.get(task.runtime or "")
        # A copy that has ended stays so, even while its runtime does not answer.
        has_ended = progress.report.has_ended and assignment.goal != "stop"
        if not (seen or has_ended) and (fault := self._fault_that_hides(task, progress)):
            self._progress[ref] = replace(progress, was_watched=False)
            return progress.with_report(phase="unknown", ready=False, message=fault).report
        is_up = seen is not None and seen.state in ("running", "paused")
        if assignment.goal != "stop" and not (task and runtime) and not is_up:
            lack = f"offer the {task.runtime} runtime" if task else "have its definition"
            return AssignmentReport(phase="failed", message=f"{assignment.host} does not {lack}")
        running = self._operations.running(ref)
        if running and not (running == "prepare" and assignment.goal == "stop"):
            return progress.report

        progress = self._builds.check_prepared(progress, assignment)
        if not seen and self._builds.awaits_leader(progress, assignment, now):
            return progress.report

        delay = 0.0
        if task and is_up and assignment.goal == "stop":
            delay = stop_delay_of(task, is_balanced=progress.report.on_network)
        progress = lifecycle.delay_stop(progress, delay, now) if delay else progress
        progress = self._apply_observation(progress, assignment, task or NO_TASK, seen, now)
        operation = lifecycle.next_operation(progress, assignment, task or NO_TASK, seen, now)
        if lifecycle.is_in_future(progress.serves_until, now, delay):
            operation = None
        promise = self._shortest_promise(assignment)
        if promise and self._lease.has_expired(promise, task):
            if is_up:
                log.warning("%s/%d: stopping it, as the store is out of reach", *ref[:2])
                operation = "fence"
            elif operation != "remove":
                operation = None
        if operation == "start" and self._must_delay_start(assignment, task, leftovers):
            operation = None
        if operation in ("start", "resume") and (why := self.transfers.holds.why_waiting(ref[:2])):
            self._progress[ref] = progress
            return progress.with_report(message=why).report
        if operation and runtime and ref not in self._failed_removals:
            # Copies of one image take turns, so that a pull that hangs blocks only one thread.
            image = ""
            if task and operation == "prepare":
                image = assignment.build or task.exact_image
            self._progress[ref] = progress
            work = self._work_for(operation, runtime, assignment, task, seen)
            if self._operations.begin(ref, operation, work, lock=image):
                progress = lifecycle.after_operation_began(progress, operation)
                if operation == "prepare":
                    self._fetching_for[ref] = self._session.document.next_serial
        self._progress[ref] = progress = lifecycle.update_ready_time(progress, now)
        return progress.report

    def _update_network(self) -> None:
        """Skipped while Docker is down, since its containers may be running unseen."""
        session = self._session
        if self._network and "docker" not in self._faults:
            seen = {ref.serial: observed for ref, (_, observed) in self._seen.items()}
            self._network.observe(session.document, session.tasks, seen, is_ahead=session.is_ahead)

    def _mark_on_network(self, ref: CopyRef) -> Progress:
        """Marks a copy as on the network for good, so that an agent's restart moves no traffic."""
        progress = self._progress[ref]
        is_new = ref in self._seen and not progress.report.on_network
        if is_new and self._network and self._network.is_in_place(ref.serial):
            progress = self._progress[ref] = progress.with_report(on_network=True)
        return progress

    def _must_delay_start(
        self, assignment: Assignment, task: Task | None, leftovers: set[tuple[str, int]]
    ) -> bool:
        serial = assignment.serial
        is_promise_unstored = assignment.lease and not _promise_in(self._session.reported, serial)
        return bool(
            is_promise_unstored
            or self._was_suspended
            or self._waits_for_leftover(_ref(assignment), task, leftovers)
            or (self._network and self._network.is_pending(serial))
        )

    def _waits_for_leftover(
        self, ref: CopyRef, task: Task | None, leftovers: set[tuple[str, int]]
    ) -> bool:
        """Whether a leftover may still write to this copy's data, even under a former name."""
        if ref[:2] in leftovers or not leftovers:
            return bool(leftovers)
        app = split_key(ref.service)[0]
        has_data = (task and task.volumes) or self._volumes.has_user(ref.service, ref.slot)
        return bool(has_data) and any(split_key(service)[0] == app for service, _ in leftovers)

    def _work_for(
        self,
        operation: Operation,
        runtime: Runtime,
        assignment: Assignment,
        task: Task | None,
        seen: Observed | None,
    ) -> Callable[[], None]:
        ref = _ref(assignment)
        if operation in ("remove", "fence", "discard"):
            assert seen
            return self._removal(runtime, seen, assignment)
        if operation not in ("prepare", "start"):
            return partial(getattr(runtime, operation), ref)
        assert task
        if operation == "prepare":
            return partial(self._builds.prepare, runtime, assignment, task)
        task = with_build(task, assignment)
        has_run = seen is not None and seen.state != "created"
        return partial(self._start, runtime, assignment, task, has_run)

    def _removal(
        self, runtime: Runtime, seen: Observed, assignment: Assignment | None
    ) -> Callable[[], None]:
        if not self._log_keeper:
            return partial(runtime.remove, seen.ref)
        remove = partial(self._log_keeper.remove, runtime, MaskedLogs(runtime, self.secrets), seen)
        if assignment and (progress := self._progress.get(seen.ref)):
            return partial(remove, assignment.revision, progress.report)
        return remove

    def _start(self, runtime: Runtime, assignment: Assignment, task: Task, has_run: bool) -> None:
        """Runs in the background, so that a missing device, volume or secret is a failed start."""
        task = self._volumes.with_mounts(runtime, assignment, task, has_run=has_run)
        if self._network:
            task = replace(task, attachment=self._network.attachment(assignment.serial, task))
        self.secrets.start(
            runtime, _ref(assignment), task_of(assignment, task, self._host), has_run
        )
        self._volumes.record_mount_points(task)

    def _update_volumes(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        tasks = self._session.tasks
        containers = (
            (assignments[ref], tasks[assignments[ref].revision], seen)
            for ref, (_, seen) in self._seen.items()
            if ref in assignments and assignments[ref].revision in tasks
        )
        records = self._session.document.volumes
        self.transfers.holds.step(records, self._find_starting, self._find_paused)
        has_stray_writer = partial(self._may_have_stray_writer, assignments)
        self.transfers.step(records, has_stray_writer, now, is_connected=self._session.is_signed_in)
        adopting = self._volumes.step(records, containers, now)
        if not adopting:
            return
        for ref, progress in self._progress.items():
            if progress.report.phase == "failed" and split_key(ref.service)[0] in adopting:
                self._progress[ref] = progress.with_report(next_try=now)

    def _find_starting(self) -> list[tuple[str, int]]:
        running = self._operations.running
        return [ref[:2] for ref in self._operations.refs() if running(ref) in ("start", "resume")]

    def _find_paused(self) -> list[tuple[str, int]]:
        return [ref[:2] for ref, (_, seen) in self._seen.items() if seen.state == "paused"]

    def _may_have_stray_writer(self, assignments: Mapping[CopyRef, Assignment], app: str) -> bool:
        """Whether the app may have a container here, or be starting one, that is not assigned."""
        stray = (ref for ref in (*self._seen, *self._operations.refs()) if ref not in assignments)
        return any(split_key(ref.service)[0] == app for ref in stray)

    def _begin_probes(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        """Starts the most overdue probes first, so that none starves when threads run short."""
        self._probes_are_behind = False
        for ref, progress in sorted(self._progress.items(), key=lambda item: item[1].next_probe):
            task = self._session.tasks.get(assignments[ref].revision)
            if not (task and ref in self._seen) or self._probes.running(ref):
                continue
            runtime, seen = self._seen[ref]
            check = lifecycle.health_check_of(assignments[ref], task, seen)
            if not (check and health.is_probe_due(progress, check, now)):
                continue
            check = for_instance(task, ref.slot).healthcheck or check
            hide = partial(self.secrets.hide, runtime, ref)
            attempt = health.Attempt(progress.report.started_at, check)
            if not self._probes.begin(ref, "probe", partial(attempt.run, runtime, ref, hide)):
                self._probes_are_behind = True
                return
            self._attempts[ref] = attempt

    def _fault_that_hides(self, task: Task | None, progress: Progress) -> str | None:
        """Returns why a copy that is not seen may still exist, or None."""
        if task is None:
            return next(iter(self._faults.values()), None)
        if task.runtime not in self._runtimes and progress.report.container:
            return f"restart the agent on {self._host.name} with --runtime {task.runtime}"
        return self._faults.get(task.runtime or "")


def _promise_in(report: HostReport, serial: int) -> float:
    return report.assignments.get(serial, NOT_REPORTED).lease


def _ref(assignment: Assignment) -> CopyRef:
    return CopyRef(assignment.service, assignment.index, assignment.serial)
