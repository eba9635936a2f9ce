"""The reports that each worker writes about its host and its assignments."""

from operator import attrgetter
from typing import Literal

import msgspec

from serviced_sched.model.assignment import Goal, HostAssignments
from serviced_sched.model.storage import StorageReport
from serviced_sched.model.task import Protocol
from serviced_sched.model.value import Value

Phase = Literal[
    "assigned",  # the worker has not acted on it yet
    "pulling",
    "prepared",  # its image is ready, but it must not start yet
    "starting",
    "running",
    "paused",
    "restarting",  # it exited, and is waiting for its back-off to end
    "completed",  # it exited with 0, as it was meant to
    "exited",  # it exited, and its restart policy does not restart it
    "failed",  # it could not be pulled or started, and will be tried again
    "stopping",
    "stopped",
    "unknown",  # its runtime does not answer
]
Health = Literal["none", "starting", "healthy", "unhealthy"]


class Endpoint(Value, frozen=True):
    """A port that the runtime has published."""

    target: int
    published: int
    protocol: Protocol = "tcp"
    host_ip: str = ""
    ingress: bool = False  # the cluster network forwards it, from every host


class AssignmentReport(Value, frozen=True, gc=False):
    """The state of one assignment, as its worker sees it."""

    phase: Phase = "assigned"
    health: Health = "none"
    # Others may depend on it: it is healthy, has run steadily with no check, or has completed.
    ready: bool = False
    container: str = ""
    endpoints: tuple[Endpoint, ...] = ()
    started_at: float | None = None  # of its latest run
    restarts: int = 0
    failures: int = 0  # how many times in a row it has failed, which sets the back-off
    exit_code: int | None = None  # of its latest exit
    oom_killed: bool = False
    next_try: float | None = None
    message: str = ""
    ready_at: float | None = None  # when it last became ready; None while it is not ready
    false_starts: int = 0  # failures in a row before it became ready
    lease: float = 0.0  # if not 0, the worker will have stopped it this long after its last report
    turned_unhealthy: bool = False  # its latest run was healthy, and now fails its check
    # When it last failed after it was ready, and not through its host's fault.
    crashed_at: float | None = None
    waiting_since: float | None = None  # set while it waits for its dependencies before a restart
    on_network: bool = False  # its host has set up its cluster address

    @property
    def has_started(self) -> bool:
        """Whether it has run since its host last booted. A crash does not change that."""
        has_crashed = self.phase == "restarting" and self.failures > 0
        return has_crashed or self.phase in ("running", "paused", "completed", "exited")

    @property
    def needs_leader(self) -> bool:
        """Whether the leader may have to retry it on another host, or give it a permit."""
        return bool(self.false_starts) or self.turned_unhealthy or self.waiting_since is not None

    @property
    def is_failing(self) -> bool:
        return self.phase in ("failed", "restarting", "exited") or self.health == "unhealthy"

    @property
    def has_ended(self) -> bool:
        return self.phase in ("completed", "exited")

    def has_failed_since(self, earlier: "AssignmentReport") -> bool:
        """Returns whether it has failed since the earlier report.

        Every failure sets a new `next_try`, except the final one, after which it has exited.
        """
        if self.phase == "exited":
            return earlier.phase != "exited"
        return self.next_try is not None and self.next_try != earlier.next_try


NOT_REPORTED = AssignmentReport()
UP_AND_READY = AssignmentReport(phase="running", ready=True)
COMPLETED = AssignmentReport(phase="completed", ready=True, exit_code=0)
# The report that is assumed for each goal in a preview, and in a snapshot file that gives none.
SETTLED: dict[Goal, AssignmentReport] = {
    "run": UP_AND_READY,
    "pause": AssignmentReport(phase="paused"),
    "stop": AssignmentReport(phase="stopped"),
    "hold": AssignmentReport(phase="prepared"),
    "follow": AssignmentReport(phase="prepared"),
    "overlap": UP_AND_READY,
    "standby": AssignmentReport(phase="prepared"),
}


class NetworkReport(Value, frozen=True):
    routes: tuple[str, ...] = ()  # the host's own routes, which the cluster's range must avoid
    taken_ports: tuple[str, ...] = ()  # ingress ports, like 80/tcp, that a program there holds
    # The subnets of bridges that are not this cluster's, such as those of the host's last cluster.
    foreign_subnets: tuple[str, ...] = ()
    reserved_ports: tuple[str, ...] = ()  # the cluster's own ports, which cannot be ingress ports


class HostReport(Value, frozen=True):
    # The keys are the assignments' serials.
    assignments: dict[int, AssignmentReport] = msgspec.field(default_factory=dict, name="copies")
    load: float = 0.0  # the measured share of its CPU that is busy, from 0 to 1
    pulse: int = 0  # how many reports it has written
    # The document that the worker follows while the store's is older.
    ahead: HostAssignments | None = None
    storage: StorageReport | None = None  # None until the worker has listed its volumes
    format: int = 1  # the newest store format that its agent reads
    # By serial, the build that runs, if the assignment names no build or a different one.
    builds: dict[int, str] = msgspec.field(default_factory=dict)
    network: NetworkReport | None = None

    @property
    def needs_leader(self) -> bool:
        """Whether any of its assignments needs a decision from the leader."""
        return any(map(attrgetter("needs_leader"), self.assignments.values()))
