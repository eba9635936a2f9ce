"""A snapshot's `hosts` and `placements`. Each placement is read as one assignment."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from serviced_sched.formats.native.addresses import parse_address
from serviced_sched.formats.native.devices import HostDevices, build_devices
from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.named_resources import HostResources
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
    StoredName,
    Text,
    Time,
    Whole,
    json_type,
    one_of,
    scalar,
    whole_number,
)
from serviced_sched.formats.native.volume_records import FoundVolumeEntry, TransferReportEntry
from serviced_sched.model.assignment import Goal, HostBackoff, Mark
from serviced_sched.model.devices import WHOLE, claimed_devices, device_claim
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.host import Cordon, Host
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.network import HostNetwork, NetworkKind
from serviced_sched.model.network_view import DEFAULT_PORT
from serviced_sched.model.ports import host_ports, port_claims
from serviced_sched.model.pressure import Resource
from serviced_sched.model.report import SETTLED, AssignmentReport, Endpoint, Health, Phase
from serviced_sched.model.run import MAX_COMPLETIONS
from serviced_sched.model.service import (
    Service,
)
from serviced_sched.model.storage import (
    Datastore,
    MeasuredVolume,
    StorageReport,
    VolumeId,
    disk_claim,
)
from serviced_sched.model.supervision import Permit, PermitKind
from serviced_sched.model.task import Protocol, RuntimeName

_HostState = Literal["ready", "cordoned", "degraded", "unreachable", "lost"]
_Ruling = Literal["released", "dead"]
_Runtime = Annotated[RuntimeName, one_of(RuntimeName)]
_FaultSource = Literal["docker", "process", "network"]
_NO_STORAGE_KEYS = StorageReport(omits_found=True)


def default_ready(phase: Phase, health: Health) -> bool:
    return phase in ("running", "completed") and health in ("none", "healthy")


def default_network(runtimes: tuple[str, ...]) -> NetworkKind:
    """Returns the network that an agent with these runtimes uses by default."""
    return "wireguard" if "docker" in runtimes else "local"


class ReserveEntry(Entry):
    """The CPU and memory of a host that services may not use."""

    cpu: Cpu = 0
    memory: Size = 0


class HostBackoffEntry(Entry):
    """The host is avoided, because an instance failed to start on it but started on another."""

    service: Text = Field("", description="The last service that this happened to.")
    since: Time = Field(0.0, description="When that happened.")
    strikes: Whole = Field(0, description="How often the host has been avoided.")
    until: Time = Field(0.0, description="The host is avoided until this time.")

    def to_backoff(self) -> HostBackoff:
        return HostBackoff(self.service, self.since, self.strikes, self.until)


class HostEntry(Entry):
    """A host in a snapshot or an inventory."""

    name: HostName
    cores: Cpu = Field(0, description="Its total CPU.")
    memory: Size = Field(0, description="Its total memory.")
    pool: Name = DEFAULT_POOL
    labels: Labels = Field(default_factory=dict)
    reserve: ReserveEntry | None = None
    runtimes: tuple[_Runtime, ...] = Field(
        ("docker", "process"), description="The runtimes that the host has."
    )
    faults: dict[Annotated[_FaultSource, one_of(_FaultSource)], Text] = Field(
        default_factory=dict, description="Each runtime that is down, or `network`, and why."
    )
    pressure: dict[Annotated[Resource, one_of(Resource)], Text] = Field(
        default_factory=dict, description="`memory` or `disk`, if it is short of that, and why."
    )
    address: Text = Field("", description="Where its published ports are reached.")
    network: Annotated[NetworkKind, one_of(NetworkKind)] | None = Field(
        None, description="The agent's `--network`. By default wireguard, if the host has Docker."
    )
    devices: HostDevices = ()
    resources: HostResources = Field(
        default_factory=dict, description="Its named resources, like {licences: 4}."
    )
    architecture: Text = Field("", description="Its CPU's architecture, like amd64 or arm64.")
    burst: Flag = Field(False, description="Used only when no ordinary host has room.")
    volumes: tuple[FoundVolumeEntry, ...] | None = Field(
        None, description="Its Docker volumes, for `external`. If absent, any volume may exist."
    )
    free_disk: Size | None = Field(
        None, description="The room for volumes that move to it. If absent, any data fits."
    )
    copy_problem: Text = Field("", description="Why it can neither send nor receive data.")
    transfers: tuple[TransferReportEntry, ...] = Field((), description="Its part in moves of data.")
    load: Fraction = Field(0.0, description="The measured share of its CPU that is busy.")
    state: Annotated[_HostState, one_of(_HostState)] | None = Field(
        None, description="`lost` means unreachable for longer than the pool's `grace`."
    )
    unreachable_since: Time | None = Field(None, description="By default the snapshot's time.")
    cordoned: Flag | None = Field(None, description="No new instances are placed on it.")
    cordoned_since: Time | None = Field(None, description="By default the snapshot's time.")
    removed: Flag = Field(False, description="It is cordoned permanently, and will be forgotten.")
    ruling: Annotated[_Ruling, one_of(_Ruling)] | None = Field(
        None,
        description="For an unreachable host: the brake is `released`, or it is declared `dead`.",
    )
    suspicion: HostBackoffEntry | None = None

    @property
    def _implies_cordon(self) -> bool:
        return self.state == "cordoned" or self.cordoned_since is not None or self.removed

    @model_validator(mode="after")
    def _check_state(self) -> Self:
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
        is_unreachable = self.unreachable_since is not None or self.state in ("unreachable", "lost")
        if self.ruling and not is_unreachable:
            raise ValueError("only an unreachable host has a ruling; add `state: unreachable`")
        return self

    def _build_cordon(self, now: float, draining: bool) -> Cordon | None:
        if self.cordoned is False or not (self.cordoned or self._implies_cordon or draining):
            return None
        since = now if self.cordoned_since is None else self.cordoned_since
        return Cordon(self.name, since, self.removed)

    def _build_network(self) -> HostNetwork | None:
        """A file holds neither the key nor the port, because no decision depends on them."""
        kind = self.network or default_network(self.runtimes)
        return None if kind == "local" else HostNetwork(kind, "", DEFAULT_PORT)

    def to_storage_report(self, sizes: Mapping[VolumeId, MeasuredVolume]) -> StorageReport | None:
        report = StorageReport(
            found=tuple(volume.to_found_volume() for volume in self.volumes or ()),
            transfers=tuple(transfer.to_struct() for transfer in self.transfers),
            sizes=tuple(sizes[volume] for volume in sorted(sizes)),
            free=self.free_disk,
            copy_problem=self.copy_problem,
            omits_found=self.volumes is None,
        )
        return None if report == _NO_STORAGE_KEYS else report

    def to_host(self, now: float, draining: bool = False) -> Host:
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
            pressure=dict(self.pressure.items()),
            address=self.address,
            devices=build_devices(self.devices),
            burst=self.burst,
            unreachable_since=since,
            cordon=self._build_cordon(now, draining),
            ruling=self.ruling or "",
            network=self._build_network(),
            architecture=self.architecture,
            resources=self.resources,
        )


class EndpointEntry(Entry):
    """A published port, with the number that it actually got."""

    target: PortNumber
    published: PortNumber
    protocol: Annotated[Protocol, one_of(Protocol)] = "tcp"
    host_ip: Text = ""
    ingress: Flag = Field(False, description="The cluster network forwards it from every host.")


class StatusEntry(Entry):
    """What the host's worker reports about the container or process."""

    phase: Annotated[Phase, one_of(Phase)] | None = Field(
        None, description="By default, the phase that its goal leads to."
    )
    health: Annotated[Health, one_of(Health)] = "none"
    ready: Flag | None = Field(None, description="By default, true if it is running and healthy.")
    container: Text = Field("", description="The container's id in the runtime.")
    endpoints: tuple[EndpointEntry, ...] = ()
    started_at: Time | None = None
    restarts: Whole = 0
    failures: Whole = Field(0, description="Failures in a row.")
    exit_code: Annotated[int, whole_number(-(2**32), 2**32)] | None = None
    oom_killed: Flag = False
    next_try: Time | None = None
    message: Text = ""
    ready_at: Time | None = Field(None, description="When it last became ready.")
    false_starts: Whole = Field(0, description="Failures in a row, without having become ready.")
    lease: Duration = Field(0.0, description="A disconnected worker stops it within this time.")
    turned_unhealthy: Flag = Field(False, description="It was healthy, and now fails its check.")
    crashed_at: Time | None = Field(None, description="When it last failed after it was ready.")
    waiting_since: Time | None = Field(
        None, description="Since when it waits for its dependencies."
    )
    on_network: Flag = Field(False, description="The host has set up its cluster address.")

    def to_report(self, goal: Goal) -> AssignmentReport:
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
    """The leader's permission to restart an unhealthy instance, or to start a waiting one."""

    kind: Annotated[PermitKind, one_of(PermitKind)]
    request: Time = Field(description="The `started_at` or `waiting_since` that it answers.")
    granted: Time = Field(description="When the leader gave the permission.")

    def to_permit(self) -> Permit:
        return Permit(self.kind, self.request, self.granted)


class PlacementEntry(Entry):
    """One instance of a service, assigned to one host."""

    app: Name = Field("", description="By default, the file's app.")
    service: StoredName
    index: Annotated[int, whole_number(0, MAX_COMPLETIONS)] = 0
    host: HostName
    serial: Whole | None = Field(None, description="The placement's number on its host.")
    revision: Text | None = Field(None, description="By default, the service's current revision.")
    restart_due: Flag = Field(False, description="A restart was requested after it was placed.")
    goal: Annotated[Goal, one_of(Goal)] = Field(
        "run", description="What the worker should do with it."
    )
    since: Annotated[int, whole_number(0, MAX_TIME)] = Field(
        0, description="When its goal was set."
    )
    marks: tuple[Mark, ...] = Field((), description="The planner's notes on it.")
    claims: tuple[Text, ...] | None = Field(
        None, description="The ports, devices and disks that it holds. By default, those it needs."
    )
    devices: tuple[HostName, ...] = Field((), description="The ids of the devices that it holds.")
    why: Text = Field("", description="Why this host was chosen.")
    lease: Duration | None = Field(
        None,
        description="By default, the pool's `grace` with `on_disconnect: stop`, and otherwise 0.",
    )
    tried: tuple[HostName, ...] = Field((), description="Hosts on which it failed to start.")
    permit: PermitEntry | None = None
    completed: Flag = Field(False, description="Its work is done, so it is never started.")
    freed: Flag = Field(False, description="It has completed, and reserves nothing any more.")
    address: Annotated[str, scalar(parse_address), json_type("string")] = Field(
        "",
        description="Its address on the cluster network. By default it gets one if it needs one.",
    )
    status: StatusEntry | None = None


def needs_claims(service: Service) -> bool:
    task = service.task
    return bool(task.devices or service.sized_volumes or port_claims(task.ports))


def resolve_claims(
    entry: PlacementEntry,
    service: Service,
    host: Host,
    stores: Mapping[str, Datastore],
) -> tuple[str, ...] | None:
    """Returns a placement's claims, deriving them from `devices` if it lists no `claims`.

    `stores` maps the slot's volume names to their datastores. Raises ValueError.
    """
    if not entry.devices:
        return entry.claims
    if entry.claims is not None:
        if set(entry.devices) != set(claimed_devices(entry.claims)):
            raise ValueError("are not the devices in `claims`; keep one of the two keys")
        return entry.claims
    if entry.goal == "standby":
        raise ValueError("cannot name a standby's primary; give `claims` instead, or neither")
    kinds = {device.id: device.kind for device in host.devices}
    shares = {request.kind: request.share for request in service.task.devices}
    claims = list(port_claims(host_ports(service.task, is_networked=host.network is not None)))
    for device_id in dict.fromkeys(entry.devices):
        if device_id not in kinds:
            hint = did_you_mean(device_id, kinds) or "; add it to the host's `devices`"
            raise ValueError(f"{entry.host} has no device {device_id}{hint}")
        claims.append(device_claim(device_id, shares.get(kinds[device_id], WHOLE)))
    for name in (volume.source for volume in service.sized_volumes):
        if name not in stores:
            raise ValueError(
                f"with `devices`, volume {name} needs its datastore; add it to `disks`"
            )
        claims.append(disk_claim(name, stores[name]))
    return tuple(claims)
