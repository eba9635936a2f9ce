"""Translation between tasks and Docker's documents. Nothing here talks to the daemon."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from math import ceil
from operator import itemgetter
from posixpath import normpath
from typing import Any, NamedTuple, TypeVar

import msgspec

from serviced_sched.model.container_options import Hook
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.network import Attachment, Group, gateway_of, subnet_of
from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import Command, Limits, SecretUse, Task, Volume
from serviced_sched.model.units import MILLICORES
from serviced_sched.runtime.conventions import (
    ALL_IPV4_ADDRESSES,
    is_forwarded,
    secret_variables,
)
from serviced_sched.runtime.docker.options import with_options
from serviced_sched.runtime.interface import (
    Asker,
    ContainerLink,
    CopyRef,
    Observed,
    RuntimeFailure,
)

Document = dict[str, Any]
T = TypeVar("T")

PREFIX = "serviced-sched"
CLUSTER_BRIDGE_PREFIX = f"{PREFIX}-subnet."  # of the name of its Docker network
DOCKERS_NAME = re.compile(r"[0-9a-f]{64}")  # of an anonymous volume
_LEAST_MILLICORES = 10  # the kernel refuses a smaller quota
_NANOCORES_PER_MILLICORE = 1_000_000


class NamedVolume(NamedTuple):
    name: str
    spare_name: str  # for when `name` is another's
    labels: dict[str, str]


class Link(NamedTuple):
    """A container's place on a local bridge."""

    name: str
    id: str
    aliases: tuple[str, ...]
    servers: tuple[str, ...]  # for DNS; with none, it has the daemon's


class Owner(NamedTuple):
    """One host of one cluster, and how what it makes is named and recognised."""

    cluster: str
    host: str

    def container_name(self, ref: CopyRef) -> str:
        return f"{ref.service}.{ref.slot}.{self.host}.{self.cluster[:12]}.{ref.serial}"

    def volume(self, app: str, source: str) -> NamedVolume:
        """Its name has no cluster id, so that another cluster can find it and adopt it."""
        name = f"{self.host}.{app}.{source}"
        digest = sha256(f"{self.host}/{app}/{source}".encode()).hexdigest()[:16]
        labels = _labels(app=app, host=self.host)
        return NamedVolume(f"{PREFIX}.{name}", f"{PREFIX}-{digest}.{name}", labels)

    def label_filters(self) -> list[str]:
        return [f"{PREFIX}.cluster={self.cluster}", f"{PREFIX}.host={self.host}"]

    def labels(self, ref: CopyRef) -> dict[str, str]:
        app, service = split_key(ref.service)
        return _labels(
            cluster=self.cluster,
            host=self.host,
            app=app,
            service=service,
            index=str(ref.slot),
            serial=str(ref.serial),
        )

    def recognise(self, names: list[str], labels: Mapping[str, str]) -> CopyRef | None:
        """Labels alone prove nothing: an image committed from a copy passes them on."""
        try:
            app, service, index, serial = (
                labels[f"{PREFIX}.{key}"] for key in ("app", "service", "index", "serial")
            )
            ref = CopyRef(service_key(app, service), int(index), int(serial))
        except (KeyError, ValueError):
            return None
        labelled = self.labels(ref).items() <= labels.items()
        return ref if labelled and f"/{self.container_name(ref)}" in names else None


def container_config(
    owner: Owner,
    ref: CopyRef,
    task: Task,
    publish_address: str,
    engine_cores: int,
) -> Document:
    """The body of a request to create the copy's container."""
    app, _ = split_key(ref.service)
    bindings: dict[str, list[Document]] = {}
    for port in task.ports if task.network_mode == "bridge" else ():
        if not is_forwarded(task, port):
            bindings.setdefault(f"{port.target}/{port.protocol}", []).append(
                {"HostIp": port.host_ip or publish_address, "HostPort": str(port.published or "")}
            )
    short = [volume for volume in task.volumes if needs_short_syntax(volume)]
    environment = task.environment | secret_variables(task)
    config: Document = {
        "Image": task.exact_image,
        "Cmd": _words(task.command) or None,
        # One empty word is Docker's way to say "no entrypoint".
        "Entrypoint": None if task.entrypoint is None else _words(task.entrypoint) or [""],
        "Env": [f"{name}={value}" for name, value in environment.items()],
        "User": task.user,
        "WorkingDir": task.working_dir,
        "Labels": task.labels | _notes(task) | owner.labels(ref),
        "ExposedPorts": {port: {} for port in bindings},
        "StopSignal": task.stop_signal or None,
        "StopTimeout": ceil(task.stop_grace_period),
        "Healthcheck": {"Test": ["NONE"]},  # checks and restarts are the worker's
        "HostConfig": {
            "Init": task.init,
            "PortBindings": bindings,
            "Binds": [_short_mount(volume) for volume in short],
            "Mounts": [_mount(owner, app, v) for v in task.volumes if v not in short],
            **_options(task),
            **_resources(task.limits or Limits(), engine_cores),
        },
    }
    return with_options(config, task)


def linked(config: Document, link: Link, ref: CopyRef, task: Task) -> Document:
    """The same request, for a container that is created on a local bridge."""
    own = task.container.dns
    # The agent's server stays first, so that services are still found.
    servers = (*link.servers[:1], *own) if own else link.servers
    notes = {"group": [task.group(*split_key(ref.service))]}
    return _on_network(config, task, link.name, {"Aliases": link.aliases}, servers, notes)


def attached(config: Document, network: str, attachment: Attachment, task: Task) -> Document:
    """The same request, for a container on the cluster network.

    It has no aliases, because Docker would answer for them with its own bridge's containers alone.
    """
    endpoint = {"IPAMConfig": {"IPv4Address": attachment.address}}
    servers = (gateway_of(subnet_of(attachment.address)), *task.container.dns)
    forwarded = [
        Endpoint(port.target, port.published, port.protocol, ingress=True)
        for port in task.ports
        if port.published and is_forwarded(task, port)
    ]
    notes = {"attachment": [attachment], "ports": forwarded}
    return _on_network(config, task, network, endpoint, servers, notes)


def _on_network(
    config: Document,
    task: Task,
    network: str,
    endpoint: Document,
    servers: tuple[str, ...],
    notes: Mapping[str, object],
) -> Document:
    own = task.container
    # A container with no options of its own inherits the host's. If those include `ndots`, even
    # `ndots:0`, Docker forwards no name without a dot.
    access = {"NetworkMode": network, "Dns": servers, "DnsOptions": own.dns_opt or ("edns0",)}
    if own.mac_address:  # where Docker 25 and later look for it
        endpoint = endpoint | {"MacAddress": own.mac_address}
    return config | {
        "Labels": config["Labels"] | _encoded(notes),
        "HostConfig": config["HostConfig"] | access,
        "NetworkingConfig": {"EndpointsConfig": {network: endpoint}},
    }


def attachment_of(container: Document) -> Attachment | None:
    """The one with which it was created. None unless it is on the cluster network."""
    if not container["HostConfig"].get("NetworkMode", "").startswith(CLUSTER_BRIDGE_PREFIX):
        return None
    return next(iter(_noted(container, "attachment", tuple[Attachment, ...])), None)


def observed(ref: CopyRef, container: Document) -> Observed:
    """What the result of inspecting a container says."""
    state = container["State"]
    started_at = _timestamp(state["StartedAt"])
    name_server = next(iter(container["HostConfig"].get("Dns") or ()), "")
    if state["Running"]:
        return Observed(
            ref,
            container["Id"],
            "paused" if state["Paused"] else "running",
            started_at,
            endpoints=_endpoints(container),
            image_volumes=_image_volumes(container),
            link=_link(container),
            name_server=name_server,
        )
    if started_at is None:
        return Observed(ref, container["Id"], "created", name_server=name_server)
    return Observed(
        ref,
        container["Id"],
        "exited",
        started_at,
        _timestamp(state["FinishedAt"]),
        state["ExitCode"],
        state["OOMKilled"],
        image_volumes=_image_volumes(container),
        name_server=name_server,
    )


def secret_uses(container: Document) -> tuple[SecretUse, ...]:
    return _noted(container, "secrets", tuple[SecretUse, ...])


def pre_stop_hooks(container: Document) -> tuple[Hook, ...]:
    return _noted(container, "pre-stop", tuple[Hook, ...])


def asker_of(app: str, container: Document) -> Asker:
    """A container of the previous release has no note of its group, and one network."""
    groups = _noted(container, "group", tuple[Group, ...]) or [Task().group(app, "")]
    return Asker(groups[0], bool(_noted(container, "dns", tuple[str, ...])))


def on_host_network(container: Document) -> bool:
    return bool(container["HostConfig"].get("NetworkMode") == "host")


def _notes(task: Task) -> dict[str, str]:
    """What a later agent needs to know, and Docker does not record."""
    unmapped = task.ports if task.network_mode == "host" else ()
    notes: dict[str, object] = {
        "secrets": task.secrets,
        "ports": [Endpoint(p.target, p.target, p.protocol) for p in unmapped],
        "dns": task.container.dns,
    }
    notes = {key: note for key, note in notes.items() if note}
    # Also when it is empty, or an image's own label could ask for a privileged command.
    notes["pre-stop"] = task.container.pre_stop
    return _encoded(notes)


def _encoded(notes: Mapping[str, object]) -> dict[str, str]:
    return _labels(**{k: msgspec.json.encode(note).decode() for k, note in notes.items()})


def _noted(container: Document, key: str, kind: type[tuple[T, ...]]) -> tuple[T, ...]:
    with suppress(KeyError, msgspec.DecodeError):  # an image can bring any label
        return msgspec.json.decode(container["Config"]["Labels"][f"{PREFIX}.{key}"], type=kind)
    return ()


def _labels(**values: str) -> dict[str, str]:
    return {f"{PREFIX}.{key}": value for key, value in values.items()}


def _words(command: Command) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise RuntimeFailure(f"cannot split {command!r} into words: {error}") from error


def needs_short_syntax(volume: Volume) -> bool:
    """Only that can make a missing source or relabel one, but it cannot hold a colon."""
    is_needed = volume.create or "z" in volume.options or "Z" in volume.options
    return volume.type == "bind" and is_needed and ":" not in volume.source + volume.target


def _short_mount(volume: Volume) -> str:
    options = ",".join(("ro" if volume.read_only else "rw", *volume.options))
    return f"{volume.source}:{volume.target}:{options}"


def _mount(owner: Owner, app: str, volume: Volume) -> Document:
    mount = {"Type": volume.type, "Target": volume.target, "ReadOnly": volume.read_only}
    if volume.type == "volume":
        name = volume.name or owner.volume(app, volume.source).name
        return mount | {"Source": name, "VolumeOptions": {"NoCopy": "nocopy" in volume.options}}
    if {"z", "Z"} & set(volume.options):
        raise RuntimeFailure(f"Docker cannot relabel {volume.source}, as its path holds a colon")
    propagation = {"BindOptions": {"Propagation": volume.options[0]}} if volume.options else {}
    return mount | {"Source": volume.source} | propagation


def _image_volumes(container: Document) -> tuple[tuple[str, str], ...]:
    paths = (container.get("Config") or {}).get("Volumes") or ()
    declared = {normpath(f"/{path.lstrip('/')}") for path in paths}
    return tuple(
        (mount["Destination"], mount["Name"] if DOCKERS_NAME.fullmatch(mount["Name"]) else "")
        for mount in sorted(container["Mounts"] if declared else (), key=itemgetter("Destination"))
        if mount["Type"] == "volume" and mount["Destination"] in declared
    )


def _options(task: Task) -> Document:
    asked = {
        "Privileged": task.privileged,
        "NetworkMode": "" if task.network_mode == "bridge" else task.network_mode,
        "CapAdd": list(task.cap_add),
        "CapDrop": list(task.cap_drop),
        "ReadonlyRootfs": task.read_only,
        "Tmpfs": {mount.target: mount.options for mount in task.tmpfs},
        "ShmSize": task.shm_size,
        "Sysctls": task.sysctls,
        "Ulimits": [{"Name": u.name, "Soft": u.soft, "Hard": u.hard} for u in task.ulimits],
        "ExtraHosts": list(task.extra_hosts),
    }
    return {key: value for key, value in asked.items() if value}


def _resources(limits: Limits, engine_cores: int) -> Document:
    resources = {}
    if limits.cpu:
        millicores = min(max(limits.cpu, _LEAST_MILLICORES), engine_cores * MILLICORES)
        resources["NanoCpus"] = millicores * _NANOCORES_PER_MILLICORE
    if limits.memory:
        resources["Memory"] = resources["MemorySwap"] = limits.memory
    if limits.pids:
        resources["PidsLimit"] = limits.pids
    return resources


def _endpoints(container: Document) -> tuple[Endpoint, ...]:
    if on_host_network(container):
        return _noted(container, "ports", tuple[Endpoint, ...])
    asked = container["HostConfig"]["PortBindings"] or {}
    is_attached = attachment_of(container) is not None
    endpoints = list(_noted(container, "ports", tuple[Endpoint, ...]) if is_attached else ())
    for port, bindings in (container["NetworkSettings"]["Ports"] or {}).items():
        target, _, protocol = port.partition("/")
        addresses_asked = {binding["HostIp"] for binding in asked.get(port, ())}
        for binding in bindings or ():
            address = binding["HostIp"]
            if address == "::" and address not in addresses_asked:
                continue  # the IPv6 twin of a port on all addresses
            host_ip = "" if address == ALL_IPV4_ADDRESSES else address
            endpoints.append(Endpoint(int(target), int(binding["HostPort"]), protocol, host_ip))
    return tuple(sorted(endpoints, key=lambda e: (e.target, e.protocol, e.published, e.host_ip)))


def _link(container: Document) -> ContainerLink | None:
    networks, pid = (
        container["NetworkSettings"].get("Networks") or {},
        container["State"].get("Pid"),
    )
    first = container["HostConfig"].get("NetworkMode")
    # The network on which it was created comes first, and an internal one has no gateway.
    for name in sorted(networks, key=lambda name: (name != first, not networks[name]["Gateway"])):
        if address := networks[name]["IPAddress"]:
            is_local = not name.startswith(CLUSTER_BRIDGE_PREFIX)
            return ContainerLink(address, networks[name]["Gateway"], pid, is_local)
    return None


def _timestamp(text: str) -> float | None:
    moment = datetime.fromisoformat(text)
    return moment.timestamp() if moment.year > 1 else None  # the year 1 means never
