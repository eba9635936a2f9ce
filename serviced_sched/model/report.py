"""What each worker says of its host."""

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
    "prepared",  # held, with its image at hand
    "starting",
    "running",
    "paused",
    "restarting",  # it exited, and waits out its back-off
    "completed",  # it exited with 0, and that was its job
    "exited",  # it exited, and its restart policy leaves it so
    "failed",  # it could not be pulled or started, and will be tried again
    "stopping",
    "stopped",
    "unknown",  # its runtime does not answer
]
Health = Literal["none", "starting", "healthy", "unhealthy"]


class Endpoint(Value, frozen=True):
    """A port as it was really published."""

    target: int
    published: int
    protocol: Protocol = "tcp"
    host_ip: str = ""
    ingress: bool = False  # the cluster network forwards it, from every host


class AssignmentReport(Value, frozen=True, gc=False):
    phase: Phase = "assigned"
    health: Health = "none"
    ready: bool = False  # to be depended on: healthy, steadily running with no check, or completed
    container: str = ""
    endpoints: tuple[Endpoint, ...] = ()
    started_at: float | None = None  # of its latest run
    restarts: int = 0
    failures: int = 0  # in a row; sets the back-off
    exit_code: int | None = None  # of its latest exit
    oom_killed: bool = False
    next_try: float | None = None
    message: str = ""
    ready_at: float | None = None  # when it last became ready, while it is
    false_starts: int = 0  # failures in a row, without having become ready
    lease: float = 0.0  # if not 0, the worker will have stopped it this long after its last report
    turned_unhealthy: bool = False  # its latest run was healthy, and now fails its check
    crashed_at: float | None = None  # when it last failed by its own fault after it was ready
    waiting_since: float | None = None  # while it waits for its dependencies, to start again
    on_network: bool = False  # its host has put its cluster address in place

    @property
    def has_started(self) -> bool:
        """Whether it has run since its host last did. A crash does not undo that."""
        has_crashed = self.phase == "restarting" and self.failures > 0
        return has_crashed or self.phase in ("running", "paused", "completed", "exited")

    @property
    def needs_leader(self) -> bool:
        return bool(self.false_starts) or self.turned_unhealthy or self.waiting_since is not None

    @property
    def is_failing(self) -> bool:
        return self.phase in ("failed", "restarting", "exited") or self.health == "unhealthy"

    @property
    def has_ended(self) -> bool:
        return self.phase in ("completed", "exited")

    def has_failed_since(self, earlier: "AssignmentReport") -> bool:
        """Each failure but the last sets a new time for the next try."""
        if self.phase == "exited":
            return earlier.phase != "exited"
        return self.next_try is not None and self.next_try != earlier.next_try


NOT_REPORTED = AssignmentReport()
UP_AND_READY = AssignmentReport(phase="running", ready=True)
COMPLETED = AssignmentReport(phase="completed", ready=True, exit_code=0)
# What a snapshot's placement is taken to be when it says nothing, and what a preview assumes.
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
    routes: tuple[str, ...] = ()  # the host's own, which the cluster's range must avoid
    taken_ports: tuple[str, ...] = ()  # ingress ports, like 80/tcp, that a program there holds
    # Of bridges whose containers are not this cluster's, such as those of one that it has left.
    foreign_subnets: tuple[str, ...] = ()
    reserved_ports: tuple[str, ...] = ()  # the cluster's own, which no ingress port may have


class HostReport(Value, frozen=True):
    # By serial.
    assignments: dict[int, AssignmentReport] = msgspec.field(default_factory=dict, name="copies")
    load: float = 0.0  # the measured share of its CPU that is busy, from 0 to 1
    pulse: int = 0  # counts its reports
    ahead: HostAssignments | None = None  # what it obeys, while the store is behind that
    storage: StorageReport | None = None  # None: it has not listed its volumes
    format: int = 1  # the newest store format that its agent reads
    # By serial: the builds of the copies whose assignment names no build, or another one.
    builds: dict[int, str] = msgspec.field(default_factory=dict)
    network: NetworkReport | None = None

    @property
    def stumbles(self) -> bool:
        return any(map(attrgetter("needs_leader"), self.assignments.values()))
