"""The model's values as native documents, which read back as the same values."""

from collections.abc import Mapping

from serviced_sched.formats.native.defaults import default_state
from serviced_sched.formats.native.write_cluster import inventory_document
from serviced_sched.formats.native.write_keys import Keys, changed, duration, without
from serviced_sched.formats.native.write_networks import declarations, memberships
from serviced_sched.model.access import Grant
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.devices import WHOLE, DeviceRequest
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.job import QUEUED, Job, job_number
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import HealthCheck, Port, Task, Volume
from serviced_sched.model.units import to_cores
from serviced_sched.model.update import FILE_UPDATE, UpdatePolicy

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
    jobs += (job for job in ended if job.id in awaited or snapshot.bars_update(job))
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
