"""A snapshot's hosts, and what is on them, as the keys of a native document.

Networks as the keys of a document.

The model's values as native documents, which read back as the same values.

A document as YAML text that any YAML reader takes the same way.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count, groupby

import yaml

from serviced_sched.formats.naming import distinct_names
from serviced_sched.formats.native.cluster import drained_hosts
from serviced_sched.formats.native.data import entries_of
from serviced_sched.formats.native.inventory import claims_something
from serviced_sched.formats.native.service import default_network, default_ready, default_state
from serviced_sched.formats.native.write_keys import Keys, changed, duration, without
from serviced_sched.model.access import Grant
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.devices import WHOLE, Device, DeviceRequest
from serviced_sched.model.host import Host, Pool, Size
from serviced_sched.model.job import QUEUED, Job, job_number
from serviced_sched.model.names import split_key
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse
from serviced_sched.model.report import SETTLED, AssignmentReport
from serviced_sched.model.service import FILE_UPDATE, Service, UpdatePolicy
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Disk
from serviced_sched.model.task import HealthCheck, Port, Task, Volume
from serviced_sched.model.units import to_cores


def inventory_document(snapshot: Snapshot, now: float) -> Keys:
    draining = drained_hosts(snapshot)
    names = sorted(snapshot.hosts)
    assigned = [
        (name, snapshot.host_assignments[name])
        for name in names
        if name in snapshot.host_assignments
    ]
    # A record whose host or service is gone is left out, since no reader would accept it.
    assignments = [
        c for _, held in assigned for c in held.assignments if c.service in snapshot.services
    ]
    assignments.sort(
        key=lambda assignment: (
            split_key(assignment.service),
            assignment.index,
            assignment.host,
            assignment.serial,
        )
    )
    homes = [(split_key(key), index, name) for name, held in assigned for key, index in held.homes]
    addresses = {name: held.addresses() for name, held in assigned}
    document: Keys = {
        "hosts": [_host(snapshot.hosts[name], snapshot, now, name in draining) for name in names],
        "placements": [
            _placement(c, snapshot, addresses[c.host].get(c.serial)) for c in assignments
        ],
    }
    data: list[Keys] = [
        {"app": app, "service": service, "index": index, "host": host}
        for (app, service), index, host in sorted(homes)
    ]
    disks = [_disk(disk, name) for name, held in assigned for disk in held.disks]
    for name, held in assigned:
        for record in held.volumes:
            (disks if record.id.kind == "disk" else data).extend(entries_of(record, name))
    document |= {key: entries for key, entries in (("data", data), ("disks", disks)) if entries}
    return document


def _host(host: Host, snapshot: Snapshot, now: float, draining: bool) -> Keys:
    keys: Keys = {"name": host.name, "cores": to_cores(host.cpu), "memory": host.memory}
    reserve = {"cpu": to_cores(host.reserve_cpu), "memory": host.reserve_memory}
    if any(reserve.values()):
        keys["reserve"] = {resource: amount for resource, amount in reserve.items() if amount}
    rest = changed(host, devices=_devices)
    keys |= without(rest, "cpu", "reserve_cpu", "reserve_memory", "unreachable_since", "cordon")
    keys.pop("network", None)
    if (network := snapshot.network_kind(host)) != default_network(host.runtimes):
        keys["network"] = network
    if (report := snapshot.reports.get(host.name)) and report.load:
        keys["load"] = report.load
    if report and report.storage:
        keys["volumes"] = [
            changed(each) if each.app or each.cluster else each.name
            for each in report.storage.found
        ]
    if (document := snapshot.host_assignments.get(host.name)) and document.suspicion:
        keys["suspicion"] = changed(document.suspicion)
    if host.state not in ("ready", "cordoned"):
        keys["state"] = "lost" if snapshot.is_lost(host.name) else host.state
    if host.unreachable_since not in (None, now):
        keys["unreachable_since"] = host.unreachable_since
    if cordon := host.cordon:
        keys["cordoned"] = True
        if cordon.since != now:
            keys["cordoned_since"] = cordon.since
        if cordon.removed:
            keys["removed"] = True
    elif draining:
        keys["cordoned"] = False
    return keys


def _devices(devices: tuple[Device, ...]) -> list[Keys]:
    """Runs of like cards are counted, if all have the ids that they would get by default."""
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    if any(d.path or d.cdi or d.id != f"{d.kind}{next(numbers[d.kind])}" for d in devices):
        return [changed(device) for device in devices]
    runs = groupby(without(changed(device), "id") for device in devices)
    return [keys | {"count": len(list(run))} for keys, run in runs]


def _disk(disk: Disk, host: str) -> Keys:
    app, service = split_key(disk.service)
    slot = {"app": app, "service": service, "index": disk.index}
    return slot | {"volume": disk.volume, "datastore": disk.datastore, "host": host}


def _placement(assignment: Assignment, snapshot: Snapshot, address: str | None) -> Keys:
    service = snapshot.services[assignment.service]
    keys: Keys = {
        "app": service.app,
        "service": service.name,
        "index": assignment.index,
        "host": assignment.host,
        "serial": assignment.serial,
    }
    if assignment.revision != service.revision:
        keys["revision"] = assignment.revision
    if assignment.restarts != service.restarts:
        keys["restart_due"] = True
    if assignment.goal != "run":
        keys["goal"] = assignment.goal
    if assignment.since:
        keys["since"] = assignment.since
    if assignment.marks:
        keys["marks"] = list(assignment.marks)
    # Absent claims read back as "what it would claim".
    if assignment.claims is not None and (assignment.claims or claims_something(service)):
        keys["claims"] = list(assignment.claims)
    if assignment.why:
        keys["why"] = assignment.why
    if assignment.lease != snapshot.lease(service, assignment.host):
        keys["lease"] = duration(assignment.lease)
    if assignment.tried:
        keys["tried"] = list(assignment.tried)
    if assignment.permit:
        keys["permit"] = changed(assignment.permit)
    if snapshot.is_completed(assignment) and (
        assignment.completed or snapshot.report(assignment).phase != "completed"
    ):
        keys["completed"] = True
    if address:
        keys["address"] = address
    if (report := snapshot.report(assignment)) != SETTLED[assignment.goal]:
        keys["status"] = _status(report)
    return keys


def _status(report: AssignmentReport) -> Keys:
    keys = {"phase": report.phase} | changed(report, lease=duration)
    if default_ready(report.phase, report.health):
        keys["ready"] = report.ready
    return keys


def declarations(services: Iterable[Service]) -> dict[str, Keys]:
    """The top-level `networks`: each that means the same to all the services that name it.

    `default` is left out, since it would also apply to the services that name no network.
    """
    found: dict[str, Keys] = {}
    left_out = {DEFAULT_NETWORK}
    for service in services:
        for key, use in _keyed(service.task.networks):
            keys = _declaration(key, use)
            if use.owner or found.setdefault(key, keys) != keys:
                left_out.add(key)
    return {key: found[key] for key in sorted(found.keys() - left_out)}


def memberships(uses: tuple[NetworkUse, ...], declared: Mapping[str, Keys]) -> Keys | list[str]:
    """A service's `networks`. It declares in place those that the top level does not."""
    written: Keys = {}
    for key, use in _keyed(uses):
        keys = {} if key in declared else _declaration(key, use) or {"internal": False}
        written[key] = keys | ({"aliases": list(use.aliases)} if use.aliases else {})
    return written if any(written.values()) else list(written)


def _keyed(uses: tuple[NetworkUse, ...]) -> Iterator[tuple[str, NetworkUse]]:
    """An app's own network keeps its name as its key, even beside a shared one of that name."""
    ordered = sorted(uses, key=lambda use: bool(use.shared_name))
    keys = distinct_names([use.shared_name or use.name for use in ordered], dots=True)
    return zip(keys, ordered, strict=True)


def _declaration(key: str, use: NetworkUse) -> Keys:
    is_named_by_key = use.external and use.shared_name == key and not use.owner
    keys = {
        "name": "" if is_named_by_key else use.shared_name,
        "external": use.external,
        "internal": use.internal,
        "owner": use.owner,
    }
    return {name: value for name, value in keys.items() if value}


_CHECK_TIMES = dict.fromkeys(("interval", "timeout", "start_period", "start_interval"), duration)
# A pool's keys that are maps in a file: each inner key, with the field that it stands for.
_POOL_GROUPS = {
    "overcommit": {key: f"{key}_overcommit" for key in ("cpu", "memory")},
    "size": {key: f"{key}_size" for key in ("min", "max", "default")},
    "dispatch": {
        key: key for key in ("considered_per_cycle", "placed_per_cycle", "starting_per_host")
    },
}


def definitions_document(definitions: Definitions) -> Keys:
    document: Keys = {}
    if empty_apps := definitions.apps - {service.app for service in definitions.services}:
        document["apps"] = sorted(empty_apps)
    networks = declarations(definitions.services)
    document["services"] = [
        _service(service, networks, counted=service.key not in definitions.uncounted)
        for service in definitions.services
    ]
    if networks:
        document["networks"] = networks
    if definitions.pools:
        document["pools"] = [_pool(pool) for pool in definitions.pools]
    if definitions.datastores:
        document["datastores"] = [changed(store) for store in definitions.datastores]
    return document


def snapshot_document(snapshot: Snapshot, now: float) -> Keys:
    services = sorted(snapshot.services.values(), key=lambda service: (service.order, service.key))
    pools = (snapshot.pools[name] for name in sorted(snapshot.pools))
    stores = (snapshot.datastores[name] for name in sorted(snapshot.datastores))
    definitions = Definitions(tuple(services), tuple(pools), datastores=tuple(stores))
    return definitions_document(definitions) | cluster_document(snapshot, now)


def cluster_document(snapshot: Snapshot, now: float) -> Keys:
    """The keys that a snapshot has beside its definitions."""
    services = (snapshot.services[key] for key in sorted(snapshot.services))
    earlier = (version for service in services for version in snapshot.versions(service)[:-1])
    filters = sorted(snapshot.filters.values(), key=lambda rule: int(rule.id))
    optional = {
        "settings": without(changed(snapshot.settings, rebalance_settle=duration), "last_filter"),
        "history": [_version(service) for service in earlier],
        "jobs": [_job(job, snapshot, now) for job in _jobs_that_matter(snapshot)],
        "grants": [_grant(snapshot.grants[app]) for app in sorted(snapshot.grants)],
        "filters": [changed(rule) for rule in filters],
        "schedules": [
            without(changed(schedule), "overridden")
            for _, schedule in sorted(snapshot.schedules.items())
        ],
        "restored": snapshot.restored,
        "time": now,
    }
    return inventory_document(snapshot, now) | {key: item for key, item in optional.items() if item}


def _jobs_that_matter(snapshot: Snapshot) -> list[Job]:
    """The open ones, and those that have ended but still decide something."""
    # An open job whose host or service is gone is left out, since no reader would accept it.
    jobs = [
        job
        for job in snapshot.open_jobs()
        if (not job.host or job.host in snapshot.hosts)
        and (not job.service or job.service in snapshot.services)
    ]
    awaited = {dependency.job for job in jobs for dependency in job.after}
    ended = (job for job in snapshot.jobs.values() if not snapshot.status(job).is_open)
    jobs += (job for job in ended if job.id in awaited or snapshot.blocks_updates(job))
    return sorted(jobs, key=lambda job: (job_number(job.id), job.id))


def _grant(grant: Grant) -> Keys:
    return changed(grant, quota=lambda quota: changed(quota, cpu=to_cores))


def _version(service: Service) -> Keys:
    first = {"name": service.name, "app": service.app, "version": service.version}
    return first | _service(service, {}, counted=True)


def _job(job: Job, snapshot: Snapshot, now: float) -> Keys:
    keys = {"id": job.id} | without(changed(job), "restarts", "submitted")
    if job.submitted != now:
        keys["submitted"] = job.submitted
    service = snapshot.services.get(job.service)
    if job.is_update and service and job.restarts != service.restarts:
        keys["restart_due"] = True
    if (status := snapshot.status(job)) != QUEUED:
        keys["status"] = changed(status)
    return keys


def _service(service: Service, networks: Mapping[str, Keys], counted: bool) -> Keys:
    keys: Keys = {"name": service.name, "app": service.app}
    if counted:
        keys["instances"] = service.instances
    keys |= {"cpu": to_cores(service.cpu), "memory": service.memory}
    unwritten = ("instances", "task", "project", "revision", "state", "restarts", "order", "disks")
    derived = ("update_config", "image_check", "restart_unhealthy", "start_only", "restarts_with")
    keys |= without(changed(service, rollback_config=_update), *keys, *unwritten, *derived)
    if service.update_config != FILE_UPDATE:
        keys["update_config"] = _update(service.update_config)
    if service.start_only or service.restarts_with:
        keys["depends_on"] = {name: _dependency(service, name) for name in service.depends_on}
    if service.state != default_state(service.launch):
        keys["state"] = service.state
    return keys | _task(service.task, networks) | _health(service)


def _dependency(service: Service, name: str) -> Keys:
    condition = "service_started" if name in service.start_only else "service_healthy"
    return {"condition": condition} | ({"restart": True} if name in service.restarts_with else {})


def _health(service: Service) -> Keys:
    """A file turns on by default what a stored record leaves off."""
    keys: Keys = {}
    task, timings = service.task, service.image_check
    if timings and (adjusted := changed(timings, **_CHECK_TIMES)):
        keys["healthcheck"] = adjusted
    if timings or task.healthcheck:
        if not service.restart_unhealthy:
            keys["restart_unhealthy"] = False
    elif task.image and not task.one_shot:
        keys["healthcheck"] = {"disable": True}
    return keys


def _update(policy: UpdatePolicy) -> Keys:
    keys = without(changed(policy, delay=duration, deadline=duration), "monitor")
    if policy.monitor != FILE_UPDATE.monitor:
        keys["monitor"] = duration(policy.monitor)
    return keys


def _task(task: Task, networks: Mapping[str, Keys]) -> Keys:
    keys = changed(
        task,
        devices=lambda requests: [_device(request) for request in requests],
        limits=lambda limits: changed(limits, cpu=to_cores),
        ports=lambda ports: [_port(port) for port in ports],
        networks=lambda uses: memberships(uses, networks),
        volumes=lambda volumes: [_volume(volume) for volume in volumes],
        configs=lambda configs: [changed(config, mode="{:04o}".format) for config in configs],
        secrets=lambda uses: [changed(use, mode="{:04o}".format) for use in uses],
        host_devices=lambda files: [f"{f.source}:{f.target}:{f.permissions}" for f in files],
        healthcheck=_healthcheck,
        stop_grace_period=duration,
        stop_delay=duration,
        restart_policy=lambda policy: changed(policy, delay=duration, window=duration),
        tmpfs=lambda mounts: [f"{m.target}:{m.options}".removesuffix(":") for m in mounts],
        ulimits=lambda limits: {u.name: {"soft": u.soft, "hard": u.hard} for u in limits},
    )
    keys |= keys.pop("container", {})
    return without(keys, "granted", "revealed", "attachment")


def _device(request: DeviceRequest) -> Keys:
    keys = changed(request, share=lambda share: share / WHOLE, options=dict)
    return without(keys, "every") | {"count": "all"} if request.every else keys


def _port(port: Port) -> str | Keys:
    if port.ingress:
        return without(changed(port), "ingress") | {"mode": "ingress"}
    text = str(port.target) if port.protocol == "tcp" else f"{port.target}/{port.protocol}"
    if port.published or port.host_ip:
        text = f"{port.published or ''}:{text}"
    if port.host_ip:
        text = f"[{port.host_ip}]:{text}" if ":" in port.host_ip else f"{port.host_ip}:{text}"
    return text


def _volume(volume: Volume) -> str | Keys:
    is_plain = volume == Volume(volume.type, volume.source, volume.target, volume.read_only)
    if not is_plain or ":" in volume.source + volume.target:
        return without(changed(volume), "must_exist", "mount_point", "adopted")
    return f"{volume.source}:{volume.target}{':ro' if volume.read_only else ''}"


def _healthcheck(check: HealthCheck) -> Keys:
    return changed(check, test=lambda words: ["CMD", *words], **_CHECK_TIMES)


def _pool(pool: Pool) -> Keys:
    keys = changed(pool, grace=duration, min_size=_size, max_size=_size, default_size=_size)
    for group, names in _POOL_GROUPS.items():
        if inner := {key: keys.pop(name) for key, name in names.items() if name in keys}:
            keys[group] = inner
    return keys


def _size(size: Size) -> Keys:
    return changed(size, cpu=to_cores)


# Text that no version of YAML takes for a number, a date, a flag or null.
_PLAINLY_TEXT = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/_]")
# Line breaks other than \n survive only as escapes.
_OTHER_BREAKS = re.compile("[\r\x85\u2028\u2029]")
# These reverse the text that follows them on a screen, and the emitter leaves them as they are.
_REVERSING = re.compile("[\u202a-\u202e\u2066-\u2069]")
_ONE_LINE_ITEMS = ("hosts", "placements", "data", "disks")


def to_yaml(document: Mapping[str, object]) -> str:
    # Events rather than `yaml.dump`, which builds a node for every value and takes far longer.
    text: str = yaml.emit(
        _document(document), Dumper=yaml.CSafeDumper, allow_unicode=True, width=2**30
    )
    return _REVERSING.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _document(document: Mapping[str, object]) -> Iterator[yaml.Event]:
    yield yaml.StreamStartEvent()
    yield yaml.DocumentStartEvent()
    yield yaml.MappingStartEvent(None, None, True)
    for key, value in document.items():
        yield _text(key)
        yield from _events(value, inline_items=key in _ONE_LINE_ITEMS)
    yield yaml.MappingEndEvent()
    yield yaml.DocumentEndEvent()
    yield yaml.StreamEndEvent()


def _events(
    value: object, inline: bool = False, inline_items: bool = False
) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield _text(value)
    elif isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=inline)
        for key, item in value.items():
            yield _text(key)
            yield from _events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=inline)
        for item in value:
            yield from _events(item, inline=inline_items)
        yield yaml.SequenceEndEvent()
    else:
        yield yaml.ScalarEvent(None, None, (True, False), json.dumps(value))


@lru_cache(maxsize=8192)
def _text(text: str) -> yaml.ScalarEvent:
    style: str | None
    if _OTHER_BREAKS.search(text) or _REVERSING.search(text):
        style = '"'
    elif "\n" in text:
        style = "|"
    else:
        style = None if _PLAINLY_TEXT.match(text) else '"'
    # The emitter falls back on quotes wherever the style asked for cannot hold the text.
    return yaml.ScalarEvent(None, None, (True, True), text, style=style)
