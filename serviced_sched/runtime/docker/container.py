"""Translates between tasks and the JSON documents of Docker's API. It does no I/O."""

import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from math import ceil
from posixpath import normpath
from typing import Any, NamedTuple, TypeVar

import msgspec

from serviced_sched.model.container_options import Hook
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.network import Attachment, Group, gateway_of, subnet_of
from serviced_sched.model.quoted_output import QuotedAction
from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import Command, Limits, SecretUse, Task, Terminal, Volume
from serviced_sched.model.units import MILLICORES
from serviced_sched.runtime.common import ALL_IPV4_ADDRESSES, is_forwarded, secret_variables
from serviced_sched.runtime.docker.options import with_options
from serviced_sched.runtime.interface import (
    ContainerLink,
    CopyRef,
    DnsClient,
    Observed,
    RuntimeFailure,
)

Document = dict[str, Any]
T = TypeVar("T")

PREFIX = "serviced-sched"
CLUSTER_BRIDGE_PREFIX = f"{PREFIX}-subnet."  # how the Docker network of a cluster bridge is named
ANONYMOUS_VOLUME_NAME = re.compile(
    r"[0-9a-f]{64}"
)  # the name that Docker gives an anonymous volume
_LEAST_MILLICORES = 10  # the kernel refuses a smaller quota
_NANOCORES_PER_MILLICORE = 1_000_000


class NamedVolume(NamedTuple):
    name: str
    fallback_name: str  # used if another host or app already has `name`
    labels: dict[str, str]


class BridgeLink(NamedTuple):
    """A container's connection to a local bridge."""

    name: str
    id: str
    aliases: tuple[str, ...]
    servers: tuple[str, ...]  # its DNS servers; if there are none, it uses the daemon's


class Owner(NamedTuple):
    """One host of one cluster. It names and recognises that host's containers and volumes."""

    cluster: str
    host: str

    def container_name(self, ref: CopyRef) -> str:
        return f"{ref.service}.{ref.slot}.{self.host}.{self.cluster[:12]}.{ref.serial}"

    def volume(self, app: str, source: str) -> NamedVolume:
        """Names a volume without the cluster's id, so that another cluster can adopt it."""
        name = f"{self.host}.{app}.{source}"
        digest = sha256(f"{self.host}/{app}/{source}".encode()).hexdigest()[:16]
        labels = _prefixed(app=app, host=self.host)
        return NamedVolume(f"{PREFIX}.{name}", f"{PREFIX}-{digest}.{name}", labels)

    def label_filters(self) -> list[str]:
        return [f"{PREFIX}.cluster={self.cluster}", f"{PREFIX}.host={self.host}"]

    def labels(self, ref: CopyRef) -> dict[str, str]:
        app, service = split_key(ref.service)
        return _prefixed(
            cluster=self.cluster,
            host=self.host,
            app=app,
            service=service,
            index=str(ref.slot),
            serial=str(ref.serial),
        )

    def recognise(self, names: list[str], labels: Mapping[str, str]) -> CopyRef | None:
        """Returns the copy that a container is, or None if this host did not create it.

        The name must match as well as the labels, because an image that was committed from a
        container inherits its labels.
        """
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
    """Returns the body of the request that creates the copy's container."""
    app, _ = split_key(ref.service)
    bindings: dict[str, list[Document]] = {}
    for port in task.ports:
        if task.network_mode == "bridge" and not is_forwarded(task, port):
            bindings.setdefault(f"{port.target}/{port.protocol}", []).append(
                {"HostIp": port.host_ip or publish_address, "HostPort": str(port.published or "")}
            )
    short = [volume for volume in task.volumes if needs_short_syntax(volume)]
    environment = task.environment | secret_variables(task)
    config: Document = {
        "Image": task.exact_image,
        "Cmd": _split_command(task.command) or None,
        # One empty word is Docker's way to say "no entrypoint".
        "Entrypoint": None if task.entrypoint is None else _split_command(task.entrypoint) or [""],
        "Env": [f"{name}={value}" for name, value in environment.items()],
        "User": task.user,
        "WorkingDir": task.working_dir,
        "Labels": task.labels | _task_metadata(task) | owner.labels(ref),
        "ExposedPorts": {port: {} for port in bindings},
        "StopSignal": task.stop_signal or None,
        "StopTimeout": ceil(task.stop_grace_period),
        "Healthcheck": {"Test": ["NONE"]},  # the worker runs health checks and restarts itself
        "HostConfig": {
            "Init": task.init,
            "PortBindings": bindings,
            "Binds": [_short_mount(volume) for volume in short],
            "Mounts": [_mount(owner, app, v) for v in task.volumes if v not in short],
            **_host_options(task),
            **_resources(task.limits or Limits(), engine_cores),
        },
    }
    config = with_options(config, task)
    return _as_attached(config, task.terminal) if task.attached else config


def _as_attached(config: Document, terminal: Terminal | None) -> Document:
    """Turns the log off, since viewers may read logs, and the output may be a database's dump."""
    host_config = config["HostConfig"] | console_size(terminal) | {"LogConfig": {"Type": "none"}}
    return config | {"OpenStdin": True, "StdinOnce": True, "HostConfig": host_config}


def is_attached(container: Document) -> bool:
    """Returns whether its output goes only to the `run` that started it, so that it has no log."""
    return bool(container["Config"].get("StdinOnce"))


def console_size(terminal: Terminal | None) -> Document:
    return {"ConsoleSize": [terminal.rows, terminal.columns]} if terminal else {}


def on_local_bridge(config: Document, link: BridgeLink, ref: CopyRef, task: Task) -> Document:
    """Returns the create request for a container on a local bridge."""
    own_servers = task.container.dns
    # The agent's server stays first, so that services are still found.
    servers = (*link.servers[:1], *own_servers) if own_servers else link.servers
    metadata = {"group": [task.group(*split_key(ref.service))]}
    return _on_network(config, task, link.name, {"Aliases": link.aliases}, servers, metadata)


def on_cluster_network(
    config: Document, network: str, attachment: Attachment, task: Task
) -> Document:
    """Returns the create request for a container on the cluster network.

    It sets no aliases, because Docker would resolve them only to containers on the same bridge.
    """
    endpoint = {"IPAMConfig": {"IPv4Address": attachment.address}}
    servers = (gateway_of(subnet_of(attachment.address)), *task.container.dns)
    forwarded = [
        Endpoint(port.target, port.published, port.protocol, ingress=True)
        for port in task.ports
        if port.published and is_forwarded(task, port)
    ]
    metadata = {"attachment": [attachment], "ports": forwarded}
    return _on_network(config, task, network, endpoint, servers, metadata)


def _on_network(
    config: Document,
    task: Task,
    network: str,
    endpoint: Document,
    servers: tuple[str, ...],
    metadata: Mapping[str, object],
) -> Document:
    options = task.container
    # A container with no DNS options of its own inherits the host's. If those include `ndots`, even
    # `ndots:0`, Docker forwards no name without a dot.
    access = {"NetworkMode": network, "Dns": servers, "DnsOptions": options.dns_opt or ("edns0",)}
    if options.mac_address:  # where Docker 25 and later look for it
        endpoint = endpoint | {"MacAddress": options.mac_address}
    return config | {
        "Labels": config["Labels"] | _metadata_labels(metadata),
        "HostConfig": config["HostConfig"] | access,
        "NetworkingConfig": {"EndpointsConfig": {network: endpoint}},
    }


def attachment_of(container: Document) -> Attachment | None:
    """Returns the container's original attachment, or None if it is not on the cluster network."""
    if not container["HostConfig"].get("NetworkMode", "").startswith(CLUSTER_BRIDGE_PREFIX):
        return None
    return next(iter(_read_metadata(container, "attachment", tuple[Attachment, ...])), None)


def parse_container(ref: CopyRef, container: Document) -> Observed:
    """Translates the result of inspecting a container."""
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
            link=_container_link(container),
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
    return _read_metadata(container, "secrets", tuple[SecretUse, ...])


def pre_stop_hooks(container: Document) -> tuple[Hook, ...]:
    return _read_metadata(container, "pre-stop", tuple[Hook, ...])


def dns_client_of(app: str, container: Document) -> DnsClient:
    """Describes the container for DNS. One from release 0.1 has no group label, and one network."""
    groups = _read_metadata(container, "group", tuple[Group, ...]) or [Task().group(app, "")]
    return DnsClient(groups[0], bool(_read_metadata(container, "dns", tuple[str, ...])))


def uses_host_network(container: Document) -> bool:
    return bool(container["HostConfig"].get("NetworkMode") == "host")


def _task_metadata(task: Task) -> dict[str, str]:
    """Returns labels that hold what a later agent needs to know, and Docker does not record."""
    unmapped = task.ports if task.network_mode == "host" else ()
    metadata: dict[str, object] = {
        "secrets": task.secrets,
        "ports": [Endpoint(p.target, p.target, p.protocol) for p in unmapped],
        "dns": task.container.dns,
    }
    metadata = {key: value for key, value in metadata.items() if value}
    # This label is set even when empty. Otherwise an image's own label could run a privileged hook.
    metadata["pre-stop"] = task.container.pre_stop
    return _metadata_labels(metadata)


def _metadata_labels(metadata: Mapping[str, object]) -> dict[str, str]:
    return _prefixed(**{k: msgspec.json.encode(value).decode() for k, value in metadata.items()})


def _read_metadata(container: Document, key: str, kind: type[tuple[T, ...]]) -> tuple[T, ...]:
    with suppress(KeyError, msgspec.DecodeError):  # an image can set any label
        return msgspec.json.decode(container["Config"]["Labels"][f"{PREFIX}.{key}"], type=kind)
    return ()


def _prefixed(**values: str) -> dict[str, str]:
    return {f"{PREFIX}.{key}": value for key, value in values.items()}


def _split_command(command: Command) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise RuntimeFailure(
            f"cannot {QuotedAction.SPLIT_COMMAND} {command!r} into words: {error}"
        ) from error


def needs_short_syntax(volume: Volume) -> bool:
    """Whether the mount needs `source:target:options`, to create or relabel its source.

    That syntax cannot hold a path with a colon.
    """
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


def normalize_path(path: str) -> str:
    """Returns a path within a container as Docker lists it: absolute, with no extra slash."""
    return normpath("/" + path.lstrip("/"))


def declared_volumes(inspected: Document) -> list[str]:
    """Returns the `VOLUME` paths of an inspected image or container."""
    return [normalize_path(path) for path in (inspected.get("Config") or {}).get("Volumes") or ()]


def environment_of(entries: Iterable[str]) -> dict[str, str]:
    """Parses Docker's list of NAME=VALUE. A later entry overrides an earlier one."""
    return dict(entry.partition("=")[::2] for entry in entries)


def _image_volumes(container: Document) -> tuple[tuple[str, str], ...]:
    if not (declared := declared_volumes(container)):
        return ()
    volumes = (
        (
            mount["Destination"],
            mount["Name"] if ANONYMOUS_VOLUME_NAME.fullmatch(mount["Name"]) else "",
        )
        for mount in container["Mounts"]
        if mount["Type"] == "volume" and mount["Destination"] in declared
    )
    return tuple(sorted(volumes))


def _host_options(task: Task) -> Document:
    requested = {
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
    return {key: value for key, value in requested.items() if value}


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
    if uses_host_network(container):
        return _read_metadata(container, "ports", tuple[Endpoint, ...])
    requested = container["HostConfig"]["PortBindings"] or {}
    is_attached = attachment_of(container) is not None
    endpoints = list(
        _read_metadata(container, "ports", tuple[Endpoint, ...]) if is_attached else ()
    )
    for port, bindings in (container["NetworkSettings"]["Ports"] or {}).items():
        target, _, protocol = port.partition("/")
        requested_addresses = {binding["HostIp"] for binding in requested.get(port, ())}
        for binding in bindings or ():
            address = binding["HostIp"]
            if address == "::" and address not in requested_addresses:
                continue  # Docker lists a port on all addresses a second time, for IPv6
            host_ip = "" if address == ALL_IPV4_ADDRESSES else address
            endpoints.append(Endpoint(int(target), int(binding["HostPort"]), protocol, host_ip))
    return tuple(sorted(endpoints, key=lambda e: (e.target, e.protocol, e.published, e.host_ip)))


def _container_link(container: Document) -> ContainerLink | None:
    networks = container["NetworkSettings"].get("Networks") or {}
    pid = container["State"].get("Pid")
    first = container["HostConfig"].get("NetworkMode")
    # Prefer the network on which it was created, and then one with a gateway, so not internal.
    for name in sorted(networks, key=lambda name: (name != first, not networks[name]["Gateway"])):
        if address := networks[name]["IPAddress"]:
            is_local = not name.startswith(CLUSTER_BRIDGE_PREFIX)
            return ContainerLink(address, networks[name]["Gateway"], pid, is_local)
    return None


def _timestamp(text: str) -> float | None:
    moment = datetime.fromisoformat(text)
    return moment.timestamp() if moment.year > 1 else None  # the year 1 means never
