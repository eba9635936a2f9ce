"""The worker loop: make this host run what its document says, and report what it does run."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from math import inf
from typing import Literal

from msgspec.structs import replace

from serviced_sched.agent.network.link import NetworkLink
from serviced_sched.agent.worker import lifecycle
from serviced_sched.agent.worker.builds import CopyBuilds, with_build
from serviced_sched.agent.worker.executor import CopyExecutor, probe, task_of
from serviced_sched.agent.worker.lifecycle import Chore, Progress
from serviced_sched.agent.worker.load import RateLimiter
from serviced_sched.agent.worker.secrets import CopySecrets
from serviced_sched.agent.worker.session import Lease, WorkerSession
from serviced_sched.agent.worker.start_order import Instance, StartOrder, has_order
from serviced_sched.agent.worker.volumes import HostVolumes
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.endpoints import stop_delay_of
from serviced_sched.model.host import Host
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.placeholders import for_instance
from serviced_sched.model.report import COMPLETED, NOT_REPORTED, AssignmentReport, HostReport
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.runtime.interface import CopyRef, Observed, Runtime, RuntimeFailure
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.interface import Conflict, StoreUnavailable

log = logging.getLogger(__name__)

# One copy's start fits in a burst. The interval is under the first back-off, so that the leader
# sees every failure.
REPORT_EVERY, REPORTS_AT_ONCE = 0.5, 5


class Worker:
    def __init__(
        self,
        host: Host,
        link: WorkerSession,
        runtimes: Mapping[str, Runtime],
        executor: Executor,
        wake: Callable[[], None],
        lease: Lease,
        revised_load: Callable[[float], float] = lambda reported: reported,
        keyring: Keyring | None = None,
        pace: RateLimiter | None = None,
        network: NetworkLink | None = None,
    ) -> None:
        self.registered = False
        self.report_due_in = inf  # how soon to step again, for a report that was held back
        self._pace, self._network = pace, network
        self._lease, self._wake = lease, wake
        self.secrets = CopySecrets(keyring or Keyring((), host.name), link.secret)
        self._host, self._link, self._runtimes, self._executor = host, link, runtimes, executor
        self._chores: CopyExecutor[Chore] = CopyExecutor(executor, wake)
        self._probes: CopyExecutor[Literal["probe"]] = CopyExecutor(executor, lambda: None)
        self._builds = CopyBuilds()
        self._fetching_for: dict[CopyRef, int] = {}  # the next serial when each fetch began
        self._probed_run: dict[CopyRef, tuple[float | None, HealthCheck]] = {}
        self._first_new_serial: int | None = None  # earlier copies were assigned before it began
        self._progress: dict[CopyRef, Progress] = {}
        last = link.recall()
        self._inherited, self._load, self._revised_load = (
            dict(last.assignments),
            last.load,
            revised_load,
        )
        self._volumes = HostVolumes(host.name, runtimes, executor, wake, last.storage)
        self._seen: dict[CopyRef, tuple[Runtime, Observed]] = {}
        self._probes_are_behind = self._has_warming = False
        self._is_dazed = False  # it was frozen, and may have been declared dead meanwhile
        self._faults: dict[str, str] = {}
        self._failed_removals: dict[CopyRef, float] = {}  # when to try again

    @property
    def is_busy(self) -> bool:
        """Whether some copy is on its way up, and so worth a closer watch."""
        return self._probes_are_behind or self._has_warming

    def step(self, now: float, *, in_cluster: bool = True) -> None:
        """Without the store it goes on by its last document, restarting what crashes."""
        # In this order, so that what is seen is never older than a chore that has ended.
        self._collect(self._assignments(), now)
        self._observe()
        self._is_dazed |= self._lease.has_overslept()
        network = self._network
        network_fault = {NETWORK_FAULT: network.fault} if network and network.fault else {}
        host = replace(self._host, faults=self._faults | network_fault)
        with suppress(StoreUnavailable, Conflict):
            self._keep_contact(host, in_cluster)
        self._link.take_in_strays(self._seen, is_all=not self._faults)
        if not self._faults:
            self._link.drop_lapsed(self._seen)
        assignments = self._assignments()
        self._progress = {
            r: self._progress.get(r) or self._adopt(c) for r, c in assignments.items()
        }
        if self._first_new_serial is None and self._link.is_signed_in:
            self._first_new_serial = self._link.document.next_serial
        self._keep_start_order(assignments, now)
        self.secrets.follow(
            {ref: self._link.tasks.get(c.revision) for ref, c in assignments.items()}
        )
        self._follow_volumes(assignments, now)
        self._follow_network()
        leftovers = self._remove_leftovers(assignments, now)
        self._builds.keep_only(self._link.tasks)
        reports, builds, self._has_warming = {}, {}, False
        for ref, assignment in assignments.items():
            report = self._tend(ref, assignment, leftovers, now)
            task = self._link.tasks.get(assignment.revision)
            reports[ref.serial] = replace(report, lease=self._lease.promise(assignment, task))
            _, seen = self._seen.get(ref, (None, None))
            if build := self._builds.to_report(assignment, task, seen):
                builds[ref.serial] = build
            self._has_warming |= lifecycle.is_warming(report, task or NO_TASK)
        self._begin_probes(assignments, now)
        self._load = self._revised_load(self._load)
        # Leases lose nothing by this: `sign_in` renews them, and a start waits for its promise.
        self.report_due_in = (self._pace and self._pace.wait()) or inf
        if in_cluster and self._link.is_signed_in and self.report_due_in == inf:
            with suppress(StoreUnavailable, Conflict):
                storage = self._volumes.report()
                own = HostReport(reports, self._load, storage=storage, builds=builds)
                self._publish(host, replace(own, network=network.report if network else None))
                self.registered = True

    def find(self, serial: int) -> tuple[Runtime, CopyRef] | None:
        found = ((runtime, ref) for ref, (runtime, _) in self._seen.items() if ref.serial == serial)
        return next(found, None)

    def stop_all(self) -> None:
        """Remove every copy but leave the assignments, so that the next agent starts them again."""
        self._chores.wait_for("start", "pause", "resume", "remove", "fence", "discard")
        self._observe()
        # While the store takes no reports, an exited container is the only record of its result.
        removals = [
            self._executor.submit(runtime.remove, ref)
            for ref, (runtime, seen) in self._seen.items()
            if self._link.is_signed_in or seen.state != "exited"
        ]
        for removal in removals:
            if error := removal.exception():
                log.error("could not stop an instance: %s", error)
        with suppress(StoreUnavailable, Conflict):
            self._link.publish(self._host, HostReport(storage=self._volumes.report()))

    def _assignments(self) -> dict[CopyRef, Assignment]:
        return {_ref(assignment): assignment for assignment in self._link.document.assignments}

    def _keep_contact(self, host: Host, in_cluster: bool) -> None:
        link, lease, sent = self._link, self._lease, self._lease.steady()
        terms = [(self._term(c), link.tasks.get(c.revision)) for c in link.document.assignments]
        is_due = any(lease.is_due(*each) for each in terms if each[0])
        if not in_cluster:
            link.doubt()
            # No leader can be replacing anything, and one after a restore counts from then.
            if is_due and link.is_orphaned():
                lease.renew(sent)
            return
        if is_due or not link.is_signed_in:
            link.sign_in(host)
            lease.renew(sent)
        else:
            link.receive(fresh=self._is_dazed)
        self._is_dazed = False

    def _publish(self, host: Host, report: HostReport) -> None:
        link, before = self._link, self._link.reported
        if link.publish(host, report) and self._pace:
            self._pace.count()
        if any(
            own.lease != _promised(before, serial) for serial, own in report.assignments.items()
        ):
            self._wake()  # a copy may have waited for this

    def _term(self, assignment: Assignment) -> float:
        """The shortest promise that the leader may have seen; 0 if there is none."""
        task = self._link.tasks.get(assignment.revision)
        # Without its task the notice is a guess, which must not use up all of an earlier promise.
        earlier = replace(assignment, lease=_promised(self._link.reported, assignment.serial))
        promises = (self._lease.promise(each, task) for each in (assignment, earlier))
        return min(filter(None, promises), default=0)

    def _adopt(self, assignment: Assignment) -> Progress:
        fresh = COMPLETED if assignment.completed else NOT_REPORTED
        return Progress(self._inherited.pop(assignment.serial, fresh))

    def _keep_start_order(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        """It goes by the last step, in which every copy was observed."""
        reports = {ref: progress.report for ref, progress in self._progress.items()}
        waiting = {r: own.waiting_since for r, own in reports.items() if own.waiting_since}
        if not waiting or self._faults:
            return
        order = StartOrder(
            Instance(assignment, reports[ref], self._link.tasks.get(assignment.revision, NO_TASK))
            for ref, assignment in assignments.items()
        )
        for ref, since in waiting.items():
            if (progress := self._progress[ref]).watched:
                why = order.why_wait(assignments[ref], since, now)
                self._progress[ref] = lifecycle.waiting(progress, why)

    def _observed(
        self,
        before: Progress,
        assignment: Assignment,
        task: Task,
        seen: Observed | None,
        now: float,
    ) -> Progress:
        """A copy that went down with its host waits for its dependencies before it starts again."""
        progress = lifecycle.observed(before, assignment, task, seen, now)
        is_missing = not (seen or before.watched) and assignment.serial < (
            self._first_new_serial or 0
        )
        is_down = progress.interrupted or (is_missing and not progress.report.has_ended)
        if not is_down:
            return progress
        if assignment.goal in ("run", "overlap") and has_order(
            assignment, self._link.document.assignments
        ):
            progress = progress.with_report(waiting_since=now)
            self._wake()
        return replace(progress, interrupted=False)

    def _collect(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        for ref, chore, error in self._chores.ended():
            if error:
                log.warning("%s/%d: could not %s: %s", ref.service, ref.slot, chore, error)
                if chore in ("remove", "fence", "discard"):
                    self._failed_removals[ref] = now + lifecycle.FIRST_BACKOFF
            before = self._fetching_for.pop(ref, 0)
            if before and not error and ref in assignments:
                self._share_fetch(assignments, assignments[ref].revision, before)
            if ref in assignments and chore == "discard" and not error:
                task = self._link.tasks.get(assignments[ref].revision, NO_TASK)
                self._progress[ref] = lifecycle.discarded(self._progress[ref], task, now)
            elif ref in assignments:
                self._progress[ref] = lifecycle.chore_ended(self._progress[ref], chore, error, now)
        for ref, _, error in self._probes.ended():
            (run, check), progress = self._probed_run.pop(ref), self._progress.get(ref)
            if progress and (progress.report.phase, progress.report.started_at) == ("running", run):
                self._progress[ref] = lifecycle.probed(progress, check, error, now)

    def _share_fetch(
        self, assignments: Mapping[CopyRef, Assignment], revision: str, before: int
    ) -> None:
        """With the replicas that waited for it. A later one may be meant to pull a newer image."""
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
        """Returns their slots. A serial that the document never issued shows that it is stale."""
        self._failed_removals = {
            ref: at
            for ref, at in self._failed_removals.items()
            if lifecycle.is_ahead(at, now, lifecycle.FIRST_BACKOFF)
        }
        slots = set()
        for ref, (runtime, _) in self._seen.items():
            if ref not in assignments and ref.serial < self._link.document.next_serial:
                slots.add((ref.service, ref.slot))
                if ref not in self._failed_removals:
                    self._chores.begin(ref, "remove", partial(runtime.remove, ref))
        return slots

    def _tend(
        self, ref: CopyRef, assignment: Assignment, leftovers: set[tuple[str, int]], now: float
    ) -> AssignmentReport:
        progress, task = self._with_network(ref), self._link.tasks.get(assignment.revision)
        runtime, seen = self._seen.get(ref, (None, None))
        if not runtime and task:
            runtime = self._runtimes.get(task.runtime or "")
        is_over = (
            progress.report.has_ended and assignment.goal != "stop"
        )  # whatever the runtime says
        if not (seen or is_over) and (fault := self._fault_hiding(task, progress)):
            self._progress[ref] = replace(progress, watched=False)
            return progress.with_report(phase="unknown", ready=False, message=fault).report
        is_up = seen is not None and seen.state in ("running", "paused")
        if assignment.goal != "stop" and not (task and runtime) and not is_up:
            lack = f"offer the {task.runtime} runtime" if task else "have its definition"
            return AssignmentReport(phase="failed", message=f"{assignment.host} does not {lack}")
        doing = self._chores.doing(ref)
        if doing and not (doing == "prepare" and assignment.goal == "stop"):
            return progress.report

        progress = self._builds.checked(progress, assignment)
        if not seen and self._builds.awaits_leader(progress, assignment, now):
            return progress.report

        delay = 0.0
        if task and is_up and assignment.goal == "stop":
            delay = stop_delay_of(task, is_balanced=progress.report.on_network)
        progress = lifecycle.lingering(progress, delay, now) if delay else progress
        progress = self._observed(progress, assignment, task or NO_TASK, seen, now)
        chore = lifecycle.next_chore(progress, assignment, task or NO_TASK, seen, now)
        if lifecycle.is_ahead(progress.serves_until, now, delay):
            chore = None
        if (term := self._term(assignment)) and self._lease.has_lapsed(term, task):
            if is_up:
                log.warning("%s/%d: stopping it, as the store is out of reach", *ref[:2])
            chore = "fence" if is_up else "remove" if chore == "remove" else None
        is_unpromised = assignment.lease and not _promised(self._link.reported, assignment.serial)
        if chore == "start" and (is_unpromised or self._is_dazed):
            chore = None
        waits = ref in self._failed_removals or (
            chore == "start" and (self._follows(ref, task, leftovers) or self._awaits_network(ref))
        )
        if chore and runtime and not waits:
            # Replicas take turns, so that one image whose pull hangs ties up one thread.
            image = (assignment.build or task.exact_image) if task and chore == "prepare" else ""
            work = self._work(chore, runtime, assignment, task, seen)
            if self._chores.begin(ref, chore, work, alone=image):
                progress = lifecycle.chore_begun(progress, chore)
                if chore == "prepare":
                    self._fetching_for[ref] = self._link.document.next_serial
        self._progress[ref] = progress = lifecycle.dated(progress, now)
        return progress.report

    def _follow_network(self) -> None:
        """Not while a runtime is down, as its containers may be running unseen."""
        link = self._link
        if self._network and "docker" not in self._faults:
            seen = {ref.serial: observed for ref, (_, observed) in self._seen.items()}
            self._network.observe(link.document, link.tasks, seen, is_ahead=link.is_ahead)

    def _with_network(self, ref: CopyRef) -> Progress:
        """It stays on the network from then on, so that a restart of the agent moves no traffic."""
        progress = self._progress[ref]
        is_new = ref in self._seen and not progress.report.on_network
        if is_new and self._network and self._network.is_in_place(ref.serial):
            progress = self._progress[ref] = progress.with_report(on_network=True)
        return progress

    def _awaits_network(self, ref: CopyRef) -> bool:
        return self._network is not None and self._network.is_pending(ref.serial)

    def _follows(self, ref: CopyRef, task: Task | None, leftovers: set[tuple[str, int]]) -> bool:
        """A leftover may still be writing to its data, even under its service's former name."""
        if ref[:2] in leftovers or not leftovers:
            return bool(leftovers)
        app = split_key(ref.service)[0]
        has_data = (task and task.volumes) or self._volumes.has_user(ref.service, ref.slot)
        return bool(has_data) and any(split_key(service)[0] == app for service, _ in leftovers)

    def _work(
        self,
        chore: Chore,
        runtime: Runtime,
        assignment: Assignment,
        task: Task | None,
        seen: Observed | None,
    ) -> Callable[[], None]:
        ref = _ref(assignment)
        if chore not in ("prepare", "start"):
            method = "remove" if chore in ("fence", "discard") else chore
            return partial(getattr(runtime, method), ref)
        assert task
        if chore == "prepare":
            return partial(self._builds.prepare, runtime, assignment, task)
        task = with_build(task, assignment)
        has_run = seen is not None and seen.state != "created"
        return partial(self._start, runtime, assignment, task, has_run)

    def _start(self, runtime: Runtime, assignment: Assignment, task: Task, has_run: bool) -> None:
        """Within a chore, so that a missing device, volume or secret is a failed start."""
        task = self._volumes.with_mounts(runtime, assignment, task, has_run=has_run)
        if self._network:
            task = replace(task, attachment=self._network.attachment(assignment.serial, task))
        self.secrets.start(
            runtime, _ref(assignment), task_of(assignment, task, self._host), has_run
        )
        self._volumes.started(task)

    def _follow_volumes(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        tasks = self._link.tasks
        containers = (
            (assignments[ref], tasks[assignments[ref].revision], seen)
            for ref, (_, seen) in self._seen.items()
            if ref in assignments and assignments[ref].revision in tasks
        )
        adopting = self._volumes.step(self._link.document.volumes, containers, now)
        for ref, progress in self._progress.items() if adopting else ():
            if progress.report.phase == "failed" and split_key(ref.service)[0] in adopting:
                self._progress[ref] = progress.with_report(next_try=now)

    def _begin_probes(self, assignments: Mapping[CopyRef, Assignment], now: float) -> None:
        """The most overdue first, so that none starves when there are more than threads."""
        self._probes_are_behind = False
        for ref, progress in sorted(self._progress.items(), key=lambda item: item[1].next_probe):
            task = self._link.tasks.get(assignments[ref].revision)
            if not (task and ref in self._seen) or self._probes.doing(ref):
                continue
            runtime, seen = self._seen[ref]
            check = lifecycle.check_of(assignments[ref], task, seen)
            if not (check and lifecycle.probe_is_due(progress, check, now)):
                continue
            check = for_instance(task, ref.slot).healthcheck or check
            hide = partial(self.secrets.hide, runtime, ref)
            if not self._probes.begin(ref, "probe", partial(probe, runtime, ref, check, hide)):
                self._probes_are_behind = True
                return
            self._probed_run[ref] = progress.report.started_at, check

    def _fault_hiding(self, task: Task | None, progress: Progress) -> str | None:
        """Why a copy that is not seen may exist all the same."""
        if task is None:
            return next(iter(self._faults.values()), None)
        if task.runtime not in self._runtimes and progress.report.container:
            return f"restart the agent on {self._host.name} with --runtime {task.runtime}"
        return self._faults.get(task.runtime or "")


def _promised(report: HostReport, serial: int) -> float:
    return report.assignments.get(serial, NOT_REPORTED).lease


def _ref(assignment: Assignment) -> CopyRef:
    return CopyRef(assignment.service, assignment.index, assignment.serial)
