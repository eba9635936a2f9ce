"""The keys of hosts, and what a snapshot says is on them.

What a placement holds, where it lists its cards instead of its claims.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.addresses import parse_address
from serviced_sched.formats.native.data import FoundEntry
from serviced_sched.formats.native.devices import HostDevices, devices_of
from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.service import default_network, default_ready
from serviced_sched.formats.native.values import (
    MAX_TIME,
    Cpu,
    Duration,
    Flag,
    Fraction,
    HostName,
    Labels,
    Name,
    PortNumber,
    Size,
    Text,
    Time,
    Whole,
    one_of,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.assignment import Goal, HostBackoff, Mark
from serviced_sched.model.devices import WHOLE, claimed_devices, device_claim
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.host import Cordon, Host
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.network import HostNetwork, NetworkKind
from serviced_sched.model.network_view import DEFAULT_PORT
from serviced_sched.model.ports import host_ports, port_claims
from serviced_sched.model.report import SETTLED, AssignmentReport, Endpoint, Health, Phase
from serviced_sched.model.service import MAX_INSTANCES, Service
from serviced_sched.model.storage import Datastore, disk_claim
from serviced_sched.model.supervision import Permit, PermitKind
from serviced_sched.model.task import Protocol, RuntimeName

_HostState = Literal["ready", "cordoned", "degraded", "unreachable", "lost"]
_Ruling = Literal["released", "dead"]
_Runtime = Annotated[RuntimeName, one_of(RuntimeName)]
_Faulty = Literal["docker", "process", "network"]


class ReserveEntry(Entry):
    """What is kept back from services."""

    cpu: Cpu = 0
    memory: Size = 0


class SuspicionEntry(Entry):
    """What would not start on a host has then started on another."""

    service: Text = Field("", description="The last that did so.")
    since: Time = Field(0.0, description="When.")
    strikes: Whole = Field(0, description="How often the host has been avoided.")
    until: Time = Field(0.0, description="It is avoided until then.")

    def suspicion(self) -> HostBackoff:
        return HostBackoff(self.service, self.since, self.strikes, self.until)


class HostEntry(Entry):
    """A machine of a snapshot or an inventory."""

    name: HostName
    cores: Cpu = Field(0, description="Its total CPU.")
    memory: Size = Field(0, description="Its total memory.")
    pool: Name = DEFAULT_POOL
    labels: Labels = Field(default_factory=dict)
    reserve: ReserveEntry | None = None
    runtimes: tuple[_Runtime, ...] = Field(("docker", "process"), description="What it can run.")
    faults: dict[Annotated[_Faulty, one_of(_Faulty)], Text] = Field(
        default_factory=dict, description="Each runtime that is down, or `network`, and why."
    )
    address: Text = Field("", description="Where its published ports are reached.")
    network: Annotated[NetworkKind, one_of(NetworkKind)] | None = Field(
        None, description="Its agent's `--network`. By default wireguard, if it has Docker."
    )
    devices: HostDevices = ()
    burst: Flag = Field(False, description="Used only when no ordinary host has room.")
    volumes: tuple[FoundEntry, ...] | None = Field(
        None, description="Its Docker volumes, for `external`. By default it may have any."
    )
    load: Fraction = Field(0.0, description="The measured share of its CPU that is busy.")
    state: Annotated[_HostState, one_of(_HostState)] | None = Field(
        None, description="A lost host is unreachable past its pool's grace."
    )
    unreachable_since: Time | None = Field(None, description="By default the snapshot's time.")
    cordoned: Flag | None = Field(None, description="It is closed to new work.")
    cordoned_since: Time | None = Field(None, description="By default the snapshot's time.")
    removed: Flag = Field(False, description="It is cordoned for good, and is to be forgotten.")
    ruling: Annotated[_Ruling, one_of(_Ruling)] | None = Field(
        None, description="While it is unreachable: the brake is released for it, or it is dead."
    )
    suspicion: SuspicionEntry | None = None

    @property
    def _implies_cordon(self) -> bool:
        return self.state == "cordoned" or self.cordoned_since is not None or self.removed

    @model_validator(mode="after")
    def _state_agrees(self) -> Self:
        if self.state in ("ready", "degraded") and self.unreachable_since is not None:
            raise ValueError(f"a {self.state} host has no unreachable_since; remove one of them")
        if self.state == "ready" and self.faults:
            raise ValueError("a ready host has no faults; make its state degraded")
        if self.state == "degraded" and not self.faults:
            raise ValueError("a degraded host needs faults, like `faults: {docker: stopped}`")
        if self.cordoned is False and self._implies_cordon:
            raise ValueError("its other keys say that it is cordoned; remove `cordoned: false`")
        if self.state == "ready" and (self.cordoned or self._implies_cordon):
            raise ValueError("a ready host is not cordoned; remove its state")
        is_away = self.unreachable_since is not None or self.state in ("unreachable", "lost")
        if self.ruling and not is_away:
            raise ValueError("only an unreachable host has a ruling; add `state: unreachable`")
        return self

    def _cordon(self, now: float, draining: bool) -> Cordon | None:
        if self.cordoned is False or not (self.cordoned or self._implies_cordon or draining):
            return None
        since = now if self.cordoned_since is None else self.cordoned_since
        return Cordon(self.name, since, self.removed)

    def _network(self) -> HostNetwork | None:
        """No decision needs its key or its port, so a file holds neither."""
        kind = self.network or default_network(self.runtimes)
        return None if kind == "local" else HostNetwork(kind, "", DEFAULT_PORT)

    def host(self, now: float, draining: bool = False) -> Host:
        since = self.unreachable_since
        if since is None and self.state in ("unreachable", "lost"):
            since = now
        return Host(
            name=self.name,
            cpu=self.cores,
            memory=self.memory,
            reserve_cpu=self.reserve.cpu if self.reserve else 0,
            reserve_memory=self.reserve.memory if self.reserve else 0,
            pool=self.pool,
            labels=self.labels,
            runtimes=self.runtimes,
            faults=dict(self.faults.items()),
            address=self.address,
            devices=devices_of(self.devices),
            burst=self.burst,
            unreachable_since=since,
            cordon=self._cordon(now, draining),
            ruling=self.ruling or "",
            network=self._network(),
        )


class EndpointEntry(Entry):
    """A port as it was really published."""

    target: PortNumber
    published: PortNumber
    protocol: Annotated[Protocol, one_of(Protocol)] = "tcp"
    host_ip: Text = ""
    ingress: Flag = Field(False, description="The cluster network forwards it, from every host.")


class StatusEntry(Entry):
    """What the host's worker says of a copy."""

    phase: Annotated[Phase, one_of(Phase)] | None = Field(
        None, description="By default the one that its goal leads to."
    )
    health: Annotated[Health, one_of(Health)] = "none"
    ready: Flag | None = Field(None, description="By default, whether it runs in good health.")
    container: Text = Field("", description="The runtime's id for it.")
    endpoints: tuple[EndpointEntry, ...] = ()
    started_at: Time | None = None
    restarts: Whole = 0
    failures: Whole = Field(0, description="In a row.")
    exit_code: Annotated[int, whole(-(2**32), 2**32)] | None = None
    oom_killed: Flag = False
    next_try: Time | None = None
    message: Text = ""
    ready_at: Time | None = Field(None, description="When it last became ready.")
    false_starts: Whole = Field(0, description="Failures in a row, without having become ready.")
    lease: Duration = Field(0.0, description="Its worker stops it within this, if it is cut off.")
    turned_unhealthy: Flag = Field(False, description="It was healthy, and now fails its check.")
    crashed_at: Time | None = Field(None, description="When it last failed after it was ready.")
    waiting_since: Time | None = Field(None, description="It waits for its dependencies.")
    on_network: Flag = Field(False, description="Its host has put its cluster address in place.")

    def report(self, goal: Goal) -> AssignmentReport:
        phase = self.phase or SETTLED[goal].phase
        return AssignmentReport(
            phase=phase,
            health=self.health,
            ready=default_ready(phase, self.health) if self.ready is None else self.ready,
            container=self.container,
            endpoints=tuple(
                Endpoint(e.target, e.published, e.protocol, e.host_ip, e.ingress)
                for e in self.endpoints
            ),
            started_at=self.started_at,
            restarts=self.restarts,
            failures=self.failures,
            exit_code=self.exit_code,
            oom_killed=self.oom_killed,
            next_try=self.next_try,
            message=self.message,
            ready_at=self.ready_at,
            false_starts=self.false_starts,
            lease=self.lease,
            turned_unhealthy=self.turned_unhealthy,
            crashed_at=self.crashed_at,
            waiting_since=self.waiting_since,
            on_network=self.on_network,
        )


class PermitEntry(Entry):
    """The leader lets a worker restart an unhealthy instance, or start a waiting one."""

    kind: Annotated[PermitKind, one_of(PermitKind)]
    request: Time = Field(description="The `started_at` or `waiting_since` that it answers.")
    granted: Time = Field(description="When it was given.")

    def permit(self) -> Permit:
        return Permit(self.kind, self.request, self.granted)


class SlotEntry(Entry):
    """An instance of a service, and a host."""

    app: Name = Field("", description="By default the file's.")
    service: Name
    index: Annotated[int, whole(0, MAX_INSTANCES)] = 0
    host: HostName


class PlacementEntry(SlotEntry):
    """A copy of an instance that is assigned to a host."""

    serial: Whole | None = Field(None, description="Its number on its host.")
    revision: Text | None = Field(None, description="By default the service's.")
    restart_due: Flag = Field(False, description="A restart was asked for since it was made.")
    goal: Annotated[Goal, one_of(Goal)] = Field("run", description="What is asked of it.")
    since: Annotated[int, whole(0, MAX_TIME)] = Field(0, description="When its goal was set.")
    marks: tuple[Mark, ...] = Field((), description="The planner's notes on it.")
    claims: tuple[Text, ...] | None = Field(
        None, description="What it holds on its host. By default, what its service would claim."
    )
    devices: tuple[HostName, ...] = Field((), description="The ids of the cards that it holds.")
    why: Text = Field("", description="Why its host won.")
    lease: Duration | None = Field(
        None, description="By default its pool's grace with `on_disconnect: stop`, and else 0."
    )
    tried: tuple[HostName, ...] = Field((), description="Hosts on which it would not start.")
    permit: PermitEntry | None = None
    completed: Flag = Field(False, description="Its work is done, so it is never started.")
    address: Annotated[str, scalar(parse_address), typed("string")] = Field(
        "", description="On the cluster network. By default it is given one, if it needs one."
    )
    status: StatusEntry | None = None


def claims_something(service: Service) -> bool:
    task = service.task
    return bool(task.devices or service.sized_volumes or port_claims(task.ports))


def claims_of(
    entry: PlacementEntry,
    service: Service,
    host: Host,
    stores: Mapping[str, Datastore],
) -> tuple[str, ...] | None:
    """`stores` are its slot's, by volume. Raises ValueError."""
    if not entry.devices:
        return entry.claims
    if entry.claims is not None:
        if set(entry.devices) != set(claimed_devices(entry.claims)):
            raise ValueError("are not the cards in `claims`; keep one of the two keys")
        return entry.claims
    if entry.goal == "standby":
        raise ValueError("cannot name a standby's primary; give `claims` instead, or neither")
    kinds = {device.id: device.kind for device in host.devices}
    shares = {request.kind: request.share for request in service.task.devices}
    claims = list(port_claims(host_ports(service.task, is_networked=host.network is not None)))
    for card in dict.fromkeys(entry.devices):
        if card not in kinds:
            hint = did_you_mean(card, kinds) or "; add it to the host's `devices`"
            raise ValueError(f"{entry.host} has no device {card}{hint}")
        claims.append(device_claim(card, shares.get(kinds[card], WHOLE)))
    for name in (volume.source for volume in service.sized_volumes):
        if name not in stores:
            raise ValueError(f"with these, volume {name} needs its datastore; add it to `disks`")
        claims.append(disk_claim(name, stores[name]))
    return tuple(claims)
