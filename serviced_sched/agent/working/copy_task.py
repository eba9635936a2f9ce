"""A service's task as one copy runs it: with its identity and its devices."""

import platform

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.devices import Device, claimed_devices
from serviced_sched.model.host import Host
from serviced_sched.model.names import split_key
from serviced_sched.model.placeholders import HOST_ARCH, Facts, copy_facts, for_instance
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import RuntimeFailure


def task_of(copy: Copy, task: Task, host: Host) -> Task:
    """Raises RuntimeFailure rather than run it without something that it asks for."""
    granted = _granted(copy, task, host)
    task = for_instance(replace(task, granted=granted), copy.index, facts_of(copy))
    app, service = split_key(copy.service)
    facts = {"APP": app, "SERVICE": service, "INDEX": str(copy.index), "HOST": copy.host}
    if granted:
        facts["DEVICES"] = ",".join(device.id for device in granted)
    told = {f"SERVICED_SCHED_{name}": value for name, value in facts.items()}
    return replace(task, environment=task.environment | told)


def facts_of(copy: Copy) -> Facts:
    """The values of the placeholders that depend on where it runs."""
    return copy_facts(copy.service, copy.host, copy.serial) | {HOST_ARCH: platform.machine()}


def _granted(copy: Copy, task: Task, host: Host) -> tuple[Device, ...]:
    claimed = claimed_devices(copy.claims)
    granted = tuple(device for device in host.devices if device.id in claimed)
    if gone := sorted(claimed.keys() - {device.id for device in granted}):
        raise RuntimeFailure(
            f"{host.name} no longer lists device {', '.join(gone)}; "
            "restore it in the agent's `device` setting, or restart the service"
        )
    for request in task.devices:
        if (held := sum(device.kind == request.kind for device in granted)) < request.count:
            raise RuntimeFailure(
                f"it holds {held} {request.kind} of the {request.count} that it needs; "
                "restart the service"
            )
    return granted
