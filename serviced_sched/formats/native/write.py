"""Writes the model's values as native documents, which read back as the same values.

`to_yaml` turns a document into text that every YAML reader understands in the same way.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count, groupby
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import asdict

from serviced_sched.formats.native.inventory import default_network, default_ready, needs_claims
from serviced_sched.formats.native.service import default_state
from serviced_sched.formats.native.snapshot import find_draining_hosts
from serviced_sched.formats.unique_names import make_unique_names
from serviced_sched.model.access import Grant
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.autoscale import Autoscale
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.devices import WHOLE, Device, DeviceRequest
from serviced_sched.model.host import Host, Pool, Size
from serviced_sched.model.job import QUEUED, Job, job_number
from serviced_sched.model.local_sources import LocalMount
from serviced_sched.model.names import parent_key, split_key
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse
from serviced_sched.model.report import SETTLED, AssignmentReport
from serviced_sched.model.service import FILE_UPDATE, Service, UpdatePolicy
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Disk, StorageReport, VolumeRecord
from serviced_sched.model.task import HealthCheck, Port, Task, Ulimit, Volume
from serviced_sched.model.transfer import DataSize
from serviced_sched.model.units import MAX_BYTES, to_cores
from serviced_sched.model.value import Value, defaults_of

# In a file these keys of a pool are maps. Each inner key stands for one field of `Pool`.
_POOL_GROUPS = {
    "overcommit": {key: f"{key}_overcommit" for key in ("cpu", "memory")},
    "size": {key: f"{key}_size" for key in ("min", "max", "default")},
    "dispatch": {
        key: key for key in ("considered_per_cycle", "placed_per_cycle", "starting_per_host")
    },
}

# No version of YAML reads such text as a number, a date, a flag or null.
_SAFE_WITHOUT_QUOTES = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/_]")
# Line breaks other than \n survive only as escapes.
_OTHER_BREAKS = re.compile("[\r\x85\u2028\u2029]")
# These reverse the text that follows them on a screen, and the emitter leaves them as they are.
_BIDI_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")
_ONE_LINE_ITEMS = ("hosts", "placements", "data", "disks", "estimates")

Keys = dict[str, Any]


def definitions_document(definitions: Definitions) -> Keys:
    document: Keys = {}
    if empty_apps := definitions.apps - {service.app for service in definitions.services}:
        document["apps"] = sorted(empty_apps)
    networks = _write_network_declarations(definitions.services)
    document["services"] = [
        _write_service(service, networks, counted=service.key not in definitions.uncounted)
        for service in definitions.services
    ]
    if networks:
        document["networks"] = networks
    if definitions.pools:
        document["pools"] = [_write_pool(pool) for pool in definitions.pools]
    if definitions.datastores:
        document["datastores"] = [non_default_fields(store) for store in definitions.datastores]
    return document


def with_local_sources(
    document: Keys, definitions: Definitions, sent: Iterable[LocalMount]
) -> Keys:
    """Adds `build` and `send` to the definitions' document. Only a file may have these keys."""
    sent_targets = {(mount.service, mount.target) for mount in sent}
    entries = []
    for service, keys in zip(definitions.services, document["services"], strict=True):
        if build := definitions.local.builds.get(service.key):
            recipe = non_default_fields(build.recipe, ulimits=_write_ulimits)
            keys = (keys if build.has_image else _without(keys, "image")) | {"build": recipe}
        for n, volume in enumerate(service.task.volumes):
            if (service.key, volume.target) in sent_targets:
                keys["volumes"][n] = non_default_fields(volume) | {"send": True}
        entries.append(keys)
    return document | {"services": entries}


def snapshot_document(snapshot: Snapshot, now: float) -> Keys:
    defined = (service for service in snapshot.services.values() if not service.run)
    services = sorted(defined, key=lambda service: (service.order, service.key))
    pools = (snapshot.pools[name] for name in sorted(snapshot.pools))
    stores = (snapshot.datastores[name] for name in sorted(snapshot.datastores))
    definitions = Definitions(tuple(services), tuple(pools), datastores=tuple(stores))
    return definitions_document(definitions) | cluster_document(snapshot, now)


def cluster_document(snapshot: Snapshot, now: float) -> Keys:
    """Writes the keys that a snapshot has in addition to its definitions."""
    services = (snapshot.services[key] for key in sorted(snapshot.services))
    earlier = (version for service in services for version in snapshot.versions(service)[:-1])
    filters = sorted(snapshot.filters.values(), key=lambda rule: int(rule.id))
    optional = {
        "settings": _without(
            non_default_fields(
                snapshot.settings,
                rebalance_settle=_format_duration,
                certificate_life=_format_duration,
            ),
            "last_filter",
        ),
        "history": [_write_version(service) for service in earlier],
        "jobs": [_write_job(job, snapshot, now) for job in _select_jobs(snapshot)],
        "grants": [_write_grant(snapshot.grants[app]) for app in sorted(snapshot.grants)],
        "filters": [non_default_fields(rule) for rule in filters],
        "schedules": [
            _without(non_default_fields(schedule), "overridden")
            for _, schedule in sorted(snapshot.schedules.items())
        ],
        "runs": list(_write_runs(snapshot)),
        "estimates": list(_write_estimates(snapshot)),
        "restored": snapshot.restored,
        "time": now,
    }
    return _write_inventory(snapshot, now) | {key: item for key, item in optional.items() if item}


def non_default_fields(value: Value, **writers: Callable[[Any], object]) -> Keys:
    """Returns the fields that differ from their defaults.

    A keyword argument gives the function that writes the field of that name.
    """
    return {
        name: writers.get(name, _write_value)(item)
        for name, default in defaults_of(type(value))
        if (item := getattr(value, name)) != default
    }


def to_yaml(document: Mapping[str, object]) -> str:
    # This emits events, because `yaml.dump` builds a node for every value and is much slower.
    text: str = yaml.emit(
        _document_events(document), Dumper=yaml.CSafeDumper, allow_unicode=True, width=2**30
    )
    return _BIDI_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _write_value(item: object) -> object:
    if isinstance(item, Value):
        return non_default_fields(item)
    if isinstance(item, Struct):  # it is stored as an array, but a reader needs the names
        return {name: _write_value(getattr(item, name)) for name in item.__struct_fields__}
    if isinstance(item, dict):
        return {str(key): _write_value(member) for key, member in item.items()}
    if isinstance(item, tuple):
        return [_write_value(member) for member in item]
    return item


def _without(keys: Keys, *names: str) -> Keys:
    return {name: item for name, item in keys.items() if name not in names}


def _format_duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").removesuffix(".") + "s"


_CHECK_TIME_WRITERS = dict.fromkeys(
    ("interval", "timeout", "start_period", "start_interval"), _format_duration
)


def _write_inventory(snapshot: Snapshot, now: float) -> Keys:
    draining = find_draining_hosts(snapshot)
    names = sorted(snapshot.hosts)
    assigned = [
        (name, snapshot.host_assignments[name])
        for name in names
        if name in snapshot.host_assignments
    ]
    # A record whose host or service is gone is left out, since no reader would accept it.
    assignments = [
        each
        for _, on_host in assigned
        for each in on_host.assignments
        if each.service in snapshot.services
    ]
    assignments.sort(
        key=lambda assignment: (
            split_key(assignment.service),
            assignment.index,
            assignment.host,
            assignment.serial,
        )
    )
    homes = [
        (split_key(key), index, name) for name, on_host in assigned for key, index in on_host.homes
    ]
    addresses = {name: on_host.addresses() for name, on_host in assigned}
    document: Keys = {
        "hosts": [
            _write_host(snapshot.hosts[name], snapshot, now, name in draining) for name in names
        ],
        "placements": [
            _write_placement(each, snapshot, addresses[each.host].get(each.serial))
            for each in assignments
        ],
    }
    data: list[Keys] = [
        {"app": app, "service": service, "index": index, "host": host}
        for (app, service), index, host in sorted(homes)
    ]
    disks = [_write_disk(disk, name) for name, on_host in assigned for disk in on_host.disks]
    for name, on_host in assigned:
        sizes = snapshot.measured_sizes(name)
        for record in on_host.volumes:
            entries = _write_volume_record(record, name, sizes.get(record.id))
            (disks if record.id.kind == "disk" else data).extend(entries)
    document |= {key: entries for key, entries in (("data", data), ("disks", disks)) if entries}
    return document


def _write_host(host: Host, snapshot: Snapshot, now: float, draining: bool) -> Keys:
    keys: Keys = {"name": host.name, "cores": to_cores(host.cpu), "memory": host.memory}
    reserve = {"cpu": to_cores(host.reserve_cpu), "memory": host.reserve_memory}
    if any(reserve.values()):
        keys["reserve"] = {resource: amount for resource, amount in reserve.items() if amount}
    rest = non_default_fields(host, devices=_write_devices)
    keys |= _without(rest, "cpu", "reserve_cpu", "reserve_memory", "unreachable_since", "cordon")
    keys.pop("network", None)
    if (network := snapshot.network_kind(host)) != default_network(host.runtimes):
        keys["network"] = network
    if (report := snapshot.reports.get(host.name)) and report.load:
        keys["load"] = report.load
    if report and report.storage:
        keys |= _write_storage_report(report.storage)
    if (document := snapshot.host_assignments.get(host.name)) and document.suspicion:
        keys["suspicion"] = non_default_fields(document.suspicion)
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


def _write_storage_report(report: StorageReport) -> Keys:
    """Leaves out the sizes, which go with their volumes."""
    keys: Keys = {}
    if not report.omits_found:
        keys["volumes"] = [
            non_default_fields(each) if each.app or each.cluster or each.lock else each.name
            for each in report.found
        ]
    if report.free is not None:  # Some network file systems claim more than any size in a file.
        keys["free_disk"] = min(report.free, MAX_BYTES)
    if report.copy_problem:
        keys["copy_problem"] = report.copy_problem
    if report.transfers:
        keys["transfers"] = _write_value(report.transfers)
    return keys


def _write_devices(devices: tuple[Device, ...]) -> list[Keys]:
    """Writes identical devices as one entry with a count, if all devices have default ids."""
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    if any(d.path or d.cdi or d.id != f"{d.kind}{next(numbers[d.kind])}" for d in devices):
        return [non_default_fields(device) for device in devices]
    runs = groupby(_without(non_default_fields(device), "id") for device in devices)
    return [keys | {"count": len(list(run))} for keys, run in runs]


def _write_volume_record(record: VolumeRecord, host: str, size: DataSize | None) -> Iterator[Keys]:
    """Yields one entry of `data` or `disks` for each slot that uses the volume, or its original."""
    volume, users = record.id, record.users or record.copy_of
    keys = _without(non_default_fields(record), "id", "users", "copy_of", "exists", "project")
    rest = {"volume": volume.name, "host": host} | keys
    if not record.exists:
        rest["exists"] = False
    if volume.move:
        rest["move"] = volume.move
    if size is not None:
        rest |= {"size": size.size} | non_default_fields(size)
    if volume.kind == "disk":
        unused = {} if users else {"unused": True}
        yield {"app": volume.app, "service": volume.service, "index": volume.slot} | rest | unused
        return
    if volume.kind != "volume":
        rest["kind"] = volume.kind
    if volume.per_instance:
        rest |= {"per_instance": True, "index": volume.slot}
    for key, index in users:
        yield {"app": volume.app, "service": split_key(key)[1], "index": index} | rest
    if not users:
        yield {"app": volume.app} | rest


def _write_disk(disk: Disk, host: str) -> Keys:
    app, service = split_key(disk.service)
    slot = {"app": app, "service": service, "index": disk.index}
    return slot | {"volume": disk.volume, "datastore": disk.datastore, "host": host}


def _write_placement(assignment: Assignment, snapshot: Snapshot, address: str | None) -> Keys:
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
    # Without `claims`, the reader derives the claims that the service needs.
    if assignment.claims is not None and (assignment.claims or needs_claims(service)):
        keys["claims"] = list(assignment.claims)
    if assignment.why:
        keys["why"] = assignment.why
    if assignment.lease != snapshot.lease(service, assignment.host):
        keys["lease"] = _format_duration(assignment.lease)
    if assignment.tried:
        keys["tried"] = list(assignment.tried)
    if assignment.permit:
        keys["permit"] = non_default_fields(assignment.permit)
    if snapshot.is_completed(assignment) and (
        assignment.completed or snapshot.report(assignment).phase != "completed"
    ):
        keys["completed"] = True
    if assignment.is_freed:
        keys["freed"] = True
    if address:
        keys["address"] = address
    if (report := snapshot.report(assignment)) != SETTLED[assignment.goal]:
        keys["status"] = _write_status(report)
    return keys


def _write_status(report: AssignmentReport) -> Keys:
    keys = {"phase": report.phase} | non_default_fields(report, lease=_format_duration)
    if default_ready(report.phase, report.health):
        keys["ready"] = report.ready
    return keys


def _write_network_declarations(services: Iterable[Service]) -> dict[str, Keys]:
    """Writes the top-level `networks`: those that all their services declare in the same way.

    `default` is left out, since it would also apply to the services that name no network.
    """
    found: dict[str, Keys] = {}
    left_out = {DEFAULT_NETWORK}
    for service in services:
        for key, use in _choose_network_keys(service.task.networks):
            keys = _write_network(key, use)
            if use.owner or found.setdefault(key, keys) != keys:
                left_out.add(key)
    return {key: found[key] for key in sorted(found.keys() - left_out)}


def _write_network_memberships(
    uses: tuple[NetworkUse, ...], declared: Mapping[str, Keys]
) -> Keys | list[str]:
    """Writes a service's `networks`, and declares there those that the top level does not."""
    written: Keys = {}
    for key, use in _choose_network_keys(uses):
        keys = {} if key in declared else _write_network(key, use) or {"internal": False}
        written[key] = keys | ({"aliases": list(use.aliases)} if use.aliases else {})
    return written if any(written.values()) else list(written)


def _choose_network_keys(uses: tuple[NetworkUse, ...]) -> Iterator[tuple[str, NetworkUse]]:
    """Pairs each network with its key in the file.

    An app's own network keeps its name as its key, even if a shared network has the same name.
    """
    ordered = sorted(uses, key=lambda use: bool(use.shared_name))
    keys = make_unique_names([use.shared_name or use.name for use in ordered], dots=True)
    return zip(keys, ordered, strict=True)


def _write_network(key: str, use: NetworkUse) -> Keys:
    is_named_by_key = use.external and use.shared_name == key and not use.owner
    keys = {
        "name": "" if is_named_by_key else use.shared_name,
        "external": use.external,
        "internal": use.internal,
        "owner": use.owner,
    }
    return {name: value for name, value in keys.items() if value}


def _select_jobs(snapshot: Snapshot) -> list[Job]:
    """Returns the open jobs, and the ended jobs that still affect a decision."""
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


def _write_grant(grant: Grant) -> Keys:
    return non_default_fields(grant, quota=lambda quota: non_default_fields(quota, cpu=to_cores))


def _write_version(service: Service) -> Keys:
    first = {"name": service.name, "app": service.app, "version": service.version}
    return first | _write_service(service, {}, counted=True)


def _write_job(job: Job, snapshot: Snapshot, now: float) -> Keys:
    keys = {"id": job.id} | _without(non_default_fields(job), "restarts", "submitted")
    if job.submitted != now:
        keys["submitted"] = job.submitted
    service = snapshot.services.get(job.service)
    if job.is_update and service and job.restarts != service.restarts:
        keys["restart_due"] = True
    if (status := snapshot.status(job)) != QUEUED:
        keys["status"] = non_default_fields(status)
    return keys


def _write_service(service: Service, networks: Mapping[str, Keys], counted: bool) -> Keys:
    keys: Keys = {"name": service.name, "app": service.app}
    if counted and not service.batch:
        keys["instances"] = service.instances
    keys |= {"cpu": to_cores(service.cpu), "memory": service.memory}
    unwritten = ("instances", "task", "project", "revision", "state", "restarts", "order", "run")
    derived = ("update_config", "image_check", "restart_unhealthy", "start_only", "restarts_with")
    keys |= _without(
        non_default_fields(
            service, rollback_config=_write_update_policy, autoscale=_write_autoscale
        ),
        *keys,
        *unwritten,
        *derived,
    )
    if batch := service.batch:  # A file's defaults depend on its other keys, so all are written.
        keys["batch"] = asdict(batch) | {"deadline": _format_duration(batch.deadline)}
    if "cursor" in keys:
        keys["cursor"] = _without(keys["cursor"], "restarts")
        if service.cursor.applied_run and not service.has_applied_run:
            keys["cursor"]["restart_due"] = True
    if service.update_config != FILE_UPDATE:
        keys["update_config"] = _write_update_policy(service.update_config)
    if service.start_only or service.restarts_with:
        keys["depends_on"] = {name: _write_dependency(service, name) for name in service.depends_on}
    if service.state != default_state(service.launch):
        keys["state"] = service.state
    return keys | _write_task(service.task, networks) | _write_health_settings(service)


def _write_runs(snapshot: Snapshot) -> Iterator[Keys]:
    live = {key: service for key, service in snapshot.services.items() if service.run}
    for key in sorted(live.keys() | snapshot.runs.keys()):
        (app, name), service = split_key(parent_key(key)), live.get(key)
        status = snapshot.run_status(service) if service else snapshot.runs[key]
        keys: Keys = {
            "app": app,
            "service": name,
            "run": non_default_fields((service and service.run) or status.run),
            "status": _without(non_default_fields(status), "run"),
        }
        if service:
            keys["definition"] = _write_service(service, {}, counted=False) | {"name": name}
        yield keys


def _write_estimates(snapshot: Snapshot) -> Iterator[Keys]:
    # The leader deletes a removed service's estimate a little later.
    for key in sorted(snapshot.estimates.keys() & snapshot.services.keys()):
        app, name = split_key(key)
        yield {"app": app, "service": name} | _write_size(snapshot.estimates[key])


def _write_dependency(service: Service, name: str) -> Keys:
    condition = "service_started" if name in service.start_only else "service_healthy"
    return {"condition": condition} | ({"restart": True} if name in service.restarts_with else {})


def _write_health_settings(service: Service) -> Keys:
    """Writes the settings that are on by default in a file, but off by default in a record."""
    keys: Keys = {}
    task, timings = service.task, service.image_check
    if timings and (adjusted := non_default_fields(timings, **_CHECK_TIME_WRITERS)):
        keys["healthcheck"] = adjusted
    if timings or task.healthcheck:
        if not service.restart_unhealthy:
            keys["restart_unhealthy"] = False
    elif task.image and not task.one_shot:
        keys["healthcheck"] = {"disable": True}
    return keys


def _write_autoscale(policy: Autoscale) -> Keys:
    return non_default_fields(
        policy,
        cpu=lambda target: target if isinstance(target, str) else f"{target}m",
        warmup=_format_duration,
        down_after=_format_duration,
    )


def _write_update_policy(policy: UpdatePolicy) -> Keys:
    keys = _without(
        non_default_fields(policy, delay=_format_duration, deadline=_format_duration), "monitor"
    )
    if policy.monitor != FILE_UPDATE.monitor:
        keys["monitor"] = _format_duration(policy.monitor)
    return keys


def _write_task(task: Task, networks: Mapping[str, Keys]) -> Keys:
    keys = non_default_fields(
        task,
        devices=lambda requests: [_write_device_request(request) for request in requests],
        limits=lambda limits: non_default_fields(limits, cpu=to_cores),
        ports=lambda ports: [_write_port(port) for port in ports],
        networks=lambda uses: _write_network_memberships(uses, networks),
        volumes=lambda volumes: [_write_volume(volume) for volume in volumes],
        configs=lambda configs: [
            non_default_fields(config, mode="{:04o}".format) for config in configs
        ],
        secrets=lambda uses: [non_default_fields(use, mode="{:04o}".format) for use in uses],
        host_devices=lambda files: [f"{f.source}:{f.target}:{f.permissions}" for f in files],
        healthcheck=_write_healthcheck,
        stop_grace_period=_format_duration,
        stop_delay=_format_duration,
        restart_policy=lambda policy: non_default_fields(
            policy, delay=_format_duration, window=_format_duration
        ),
        tmpfs=lambda mounts: [f"{m.target}:{m.options}".removesuffix(":") for m in mounts],
        ulimits=_write_ulimits,
    )
    keys |= keys.pop("container", {})
    return _without(keys, "granted", "revealed", "attachment")


def _write_ulimits(limits: tuple[Ulimit, ...]) -> Keys:
    return {limit.name: {"soft": limit.soft, "hard": limit.hard} for limit in limits}


def _write_device_request(request: DeviceRequest) -> Keys:
    keys = non_default_fields(request, share=lambda share: share / WHOLE, options=dict)
    return _without(keys, "every") | {"count": "all"} if request.every else keys


def _write_port(port: Port) -> str | Keys:
    if port.ingress:
        return _without(non_default_fields(port), "ingress") | {"mode": "ingress"}
    text = str(port.target) if port.protocol == "tcp" else f"{port.target}/{port.protocol}"
    if port.published or port.host_ip:
        text = f"{port.published or ''}:{text}"
    if port.host_ip:
        text = f"[{port.host_ip}]:{text}" if ":" in port.host_ip else f"{port.host_ip}:{text}"
    return text


def _write_volume(volume: Volume) -> str | Keys:
    is_plain = volume == Volume(volume.type, volume.source, volume.target, volume.read_only)
    if not is_plain or ":" in volume.source + volume.target:
        return _without(
            non_default_fields(volume), "must_exist", "mount_point", "adopted", "generation"
        )
    return f"{volume.source}:{volume.target}{':ro' if volume.read_only else ''}"


def _write_healthcheck(check: HealthCheck) -> Keys:
    return non_default_fields(check, test=lambda words: ["CMD", *words], **_CHECK_TIME_WRITERS)


def _write_pool(pool: Pool) -> Keys:
    keys = non_default_fields(
        pool,
        grace=_format_duration,
        min_size=_write_size,
        max_size=_write_size,
        default_size=_write_size,
    )
    for group, names in _POOL_GROUPS.items():
        if inner := {key: keys.pop(name) for key, name in names.items() if name in keys}:
            keys[group] = inner
    return keys


def _write_size(size: Size) -> Keys:
    return non_default_fields(size, cpu=to_cores)


def _document_events(document: Mapping[str, object]) -> Iterator[yaml.Event]:
    yield yaml.StreamStartEvent()
    yield yaml.DocumentStartEvent()
    yield yaml.MappingStartEvent(None, None, True)
    for key, value in document.items():
        yield _text_event(key)
        yield from _value_events(value, inline_items=key in _ONE_LINE_ITEMS)
    yield yaml.MappingEndEvent()
    yield yaml.DocumentEndEvent()
    yield yaml.StreamEndEvent()


def _value_events(
    value: object, inline: bool = False, inline_items: bool = False
) -> Iterator[yaml.Event]:
    if isinstance(value, str):
        yield _text_event(value)
    elif isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True, flow_style=inline)
        for key, item in value.items():
            yield _text_event(key)
            yield from _value_events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | tuple):
        yield yaml.SequenceStartEvent(None, None, True, flow_style=inline)
        for item in value:
            yield from _value_events(item, inline=inline_items)
        yield yaml.SequenceEndEvent()
    else:
        yield yaml.ScalarEvent(None, None, (True, False), json.dumps(value))


@lru_cache(maxsize=8192)
def _text_event(text: str) -> yaml.ScalarEvent:
    style: str | None
    if _OTHER_BREAKS.search(text) or _BIDI_CONTROLS.search(text):
        style = '"'
    elif "\n" in text:
        style = "|"
    else:
        style = None if _SAFE_WITHOUT_QUOTES.match(text) else '"'
    # The emitter falls back on quotes wherever the style asked for cannot hold the text.
    return yaml.ScalarEvent(None, None, (True, True), text, style=style)
