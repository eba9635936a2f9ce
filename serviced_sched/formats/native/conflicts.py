"""Finds settings of a service that conflict with each other, or that need an image."""

from collections.abc import Iterator

from serviced_sched.formats.native.autoscale import find_autoscale_conflicts
from serviced_sched.formats.native.batch import find_batch_conflicts
from serviced_sched.formats.native.imports import find_import_conflicts
from serviced_sched.formats.native.source import Fault
from serviced_sched.model.container_options import NO_CONTAINER_OPTIONS
from serviced_sched.model.service import NO_TASK, Service
from serviced_sched.model.task import Task
from serviced_sched.model.value import differing_fields

# These keys are restrictions. If a plain process ignored them, it could write or send data where
# its definition forbids that.
_NEED_A_CONTAINER = (
    "read_only",
    "security_opt",
    "cap_drop",
    "tmpfs",
    "extra_hosts",
    "project_files",
)
# These only size a container or widen its access, so a process runs correctly without them.
_UNUSED_BY_A_PROCESS = (
    *("limits", "ulimits", "shm_size", "sysctls"),
    *("privileged", "cap_add", "host_devices"),
)


def find_unused_keys(task: Task) -> list[str]:
    """Returns the keys that are accepted for a plain process, but have no effect on it."""
    return _find_keys_in_use(task, _UNUSED_BY_A_PROCESS) if task.runtime == "process" else []


def find_conflicts(service: Service) -> Iterator[Fault]:
    """Yields the service's conflicts. The path of each fault is relative to the service."""
    task = service.task
    if task.runtime == "process":
        yield from _find_container_only_keys(task)
    elif task.network_mode == "none":
        if task.ports:
            yield ("ports",), "cannot be published with network_mode: none; remove one of them"
        if (check := task.healthcheck) and (check.http or check.tcp):
            yield ("healthcheck",), "cannot connect with network_mode: none; give a `test` instead"
    yield from find_import_conflicts(task)
    yield from find_batch_conflicts(service)
    yield from find_autoscale_conflicts(service)
    if any(port.ingress for port in task.ports) and (
        task.runtime == "process" or task.network_mode == "host"
    ):
        what = "a plain process" if task.runtime == "process" else "network_mode: host"
        yield ("ports",), f"with {what}, a port answers only on its own host; remove mode: ingress"
    if task.container.post_start and service.on_disconnect == "stop":
        message = "would delay the stop that `on_disconnect: stop` promises; use `wait` instead"
        yield ("post_start",), message


def _find_keys_in_use(task: Task, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if getattr(task, key) != getattr(NO_TASK, key)]


def _find_container_only_keys(task: Task) -> Iterator[Fault]:
    keys = _find_keys_in_use(task, _NEED_A_CONTAINER)
    keys += differing_fields(task.container, NO_CONTAINER_OPTIONS)
    if task.network_mode == "none":
        keys.append("network_mode")
    for key in keys:
        yield (key,), "cannot take effect in a plain process; remove it, or give an `image`"
    for n, volume in enumerate(task.volumes):
        if volume.read_only:
            message = (
                "a plain process could still write to it; make it writable, or give an `image`"
            )
            yield ("volumes", n), message
