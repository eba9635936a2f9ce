"""The model's values as native documents, which read back as the same values."""

from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import NODEFAULT
from msgspec.structs import fields

from serviced_sched.formats.native.defaults import SETTLED, default_ready, default_state
from serviced_sched.formats.native.yaml_output import to_yaml
from serviced_sched.model.assignment import Copy
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.host import Host, Pool
from serviced_sched.model.names import split_key
from serviced_sched.model.report import CopyReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import HealthCheck, Port, Task, Volume
from serviced_sched.model.units import to_cores
from serviced_sched.model.value import Value

__all__ = ["cluster_document", "definitions_document", "snapshot_document", "to_yaml"]

Keys = dict[str, Any]


def definitions_document(definitions: Definitions) -> Keys:
    document: Keys = {}
    if empty_apps := definitions.apps - {service.app for service in definitions.services}:
        document["apps"] = sorted(empty_apps)
    document["services"] = [
        _service(service, counted=service.key not in definitions.uncounted)
        for service in definitions.services
    ]
    if definitions.pools:
        document["pools"] = [_pool(pool) for pool in definitions.pools]
    return document


def snapshot_document(snapshot: Snapshot, now: float) -> Keys:
    services = sorted(snapshot.services.values(), key=lambda service: (service.order, service.key))
    pools = (snapshot.pools[name] for name in sorted(snapshot.pools))
    definitions = Definitions(tuple(services), tuple(pools))
    return definitions_document(definitions) | cluster_document(snapshot, now)


def cluster_document(snapshot: Snapshot, now: float) -> Keys:
    """The keys that a snapshot has beside its services and pools."""
    names = sorted(snapshot.hosts)
    assigned = [
        (name, snapshot.assignments[name]) for name in names if name in snapshot.assignments
    ]
    # A record whose host or service is gone is left out, since no reader would accept it.
    copies = [c for _, held in assigned for c in held.copies if c.service in snapshot.services]
    copies.sort(key=lambda copy: (split_key(copy.service), copy.index, copy.host, copy.serial))
    homes = [(split_key(key), index, name) for name, held in assigned for key, index in held.homes]
    document: Keys = {
        "hosts": [_host(snapshot.hosts[name], snapshot.is_lost(name), now) for name in names],
        "placements": [_placement(copy, snapshot) for copy in copies],
    }
    if homes:
        document["data"] = [
            {"app": app, "service": service, "index": index, "host": host}
            for (app, service), index, host in sorted(homes)
        ]
    if now:
        document["time"] = now
    return document


def _changed(value: Value, **writers: Callable[[Any], object]) -> Keys:
    """The fields that differ from their defaults, each through its writer if it has one."""
    return {
        name: writers.get(name, _plain)(item)
        for name, default in _defaults(type(value))
        if (item := getattr(value, name)) != default
    }


@cache
def _defaults(kind: type[Value]) -> list[tuple[str, object]]:
    return [
        (
            field.name,
            field.default if field.default_factory is NODEFAULT else field.default_factory(),
        )
        for field in fields(kind)
    ]


def _plain(item: object) -> object:
    if isinstance(item, Value):
        return _changed(item)
    if isinstance(item, tuple):
        return [_plain(member) for member in item]
    return dict(item) if isinstance(item, dict) else item


def _without(keys: Keys, *names: str) -> Keys:
    return {name: item for name, item in keys.items() if name not in names}


def _duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").removesuffix(".") + "s"


def _service(service: Service, counted: bool) -> Keys:
    keys: Keys = {"name": service.name, "app": service.app}
    if counted:
        keys["instances"] = service.instances
    keys |= {"cpu": to_cores(service.cpu), "memory": service.memory}
    unwritten = ("instances", "task", "revision", "state", "restarts", "order")
    keys |= _without(_changed(service), *keys, *unwritten)
    if service.state != default_state(service.launch):
        keys["state"] = service.state
    return keys | _task(service.task)


def _task(task: Task) -> Keys:
    return _changed(
        task,
        limits=lambda limits: _changed(limits, cpu=to_cores),
        ports=lambda ports: [_port(port) for port in ports],
        volumes=lambda volumes: [_volume(volume) for volume in volumes],
        configs=lambda configs: [_changed(config, mode="{:04o}".format) for config in configs],
        healthcheck=_healthcheck,
        stop_grace_period=_duration,
    )


def _port(port: Port) -> str:
    text = str(port.target) if port.protocol == "tcp" else f"{port.target}/{port.protocol}"
    if port.published or port.host_ip:
        text = f"{port.published or ''}:{text}"
    if port.host_ip:
        text = f"[{port.host_ip}]:{text}" if ":" in port.host_ip else f"{port.host_ip}:{text}"
    return text


def _volume(volume: Volume) -> str | Keys:
    if volume.per_instance or ":" in volume.source + volume.target:
        return _changed(volume)
    return f"{volume.source}:{volume.target}{':ro' if volume.read_only else ''}"


def _healthcheck(check: HealthCheck) -> Keys:
    return _changed(
        check,
        test=lambda words: ["CMD", *words],
        interval=_duration,
        timeout=_duration,
        start_period=_duration,
    )


def _pool(pool: Pool) -> Keys:
    keys = _changed(pool, grace=_duration)
    ratios = {
        resource: keys.pop(name)
        for resource in ("cpu", "memory")
        if (name := f"{resource}_overcommit") in keys
    }
    return keys | {"overcommit": ratios} if ratios else keys


def _host(host: Host, lost: bool, now: float) -> Keys:
    keys: Keys = {"name": host.name, "cores": to_cores(host.cpu), "memory": host.memory}
    reserve = {"cpu": to_cores(host.reserve_cpu), "memory": host.reserve_memory}
    if any(reserve.values()):
        keys["reserve"] = {resource: amount for resource, amount in reserve.items() if amount}
    keys |= _without(_changed(host), "cpu", "reserve_cpu", "reserve_memory", "unreachable_since")
    if host.state != "ready":
        keys["state"] = "lost" if lost else host.state
    if host.unreachable_since not in (None, now):
        keys["unreachable_since"] = host.unreachable_since
    return keys


def _placement(copy: Copy, snapshot: Snapshot) -> Keys:
    service = snapshot.services[copy.service]
    keys: Keys = {
        "app": service.app,
        "service": service.name,
        "index": copy.index,
        "host": copy.host,
        "serial": copy.serial,
    }
    if copy.revision != service.revision:
        keys["revision"] = copy.revision
    if copy.restarts != service.restarts:
        keys["restart_due"] = True
    if copy.goal != "run":
        keys["goal"] = copy.goal
    if copy.since:
        keys["since"] = copy.since
    if copy.marks:
        keys["marks"] = list(copy.marks)
    # Absent claims read back as "what it would claim", which is nothing without a fixed port.
    if copy.claims is not None and (copy.claims or any(p.published for p in service.task.ports)):
        keys["claims"] = list(copy.claims)
    if (report := snapshot.report(copy)) != SETTLED[copy.goal]:
        keys["status"] = _status(report)
    return keys


def _status(report: CopyReport) -> Keys:
    keys = {"phase": report.phase} | _changed(report)
    if default_ready(report.phase, report.health):
        keys["ready"] = report.ready
    return keys
