"""Fills in a service's task for one assignment: its placeholders, variables and devices."""

import platform

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import Device, claimed_devices
from serviced_sched.model.host import Host
from serviced_sched.model.names import is_run_key, parent_name, run_number, split_key
from serviced_sched.model.placeholders import HOST_ARCH, Facts, assignment_facts, for_instance
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import RuntimeFailure


def task_of(assignment: Assignment, task: Task, host: Host) -> Task:
    """Returns the task to run. Raises RuntimeFailure if a device that it needs is missing."""
    granted = _granted_devices(assignment, task, host)
    task = for_instance(replace(task, granted=granted), assignment.index, facts_of(assignment))
    app, service = split_key(assignment.service)
    facts = {
        "APP": app,
        "SERVICE": parent_name(service),
        "INDEX": str(assignment.index),
        "HOST": assignment.host,
    }
    if is_run_key(assignment.service):
        facts["RUN"] = str(run_number(assignment.service))
    if granted:
        facts["DEVICES"] = ",".join(device.id for device in granted)
    variables = {f"SERVICED_SCHED_{name}": value for name, value in facts.items()}
    return replace(task, environment=task.environment | variables)


def facts_of(assignment: Assignment) -> Facts:
    """Returns the values of the placeholders that depend on where the instance runs."""
    return assignment_facts(assignment.service, assignment.host, assignment.serial) | {
        HOST_ARCH: platform.machine()
    }


def _granted_devices(assignment: Assignment, task: Task, host: Host) -> tuple[Device, ...]:
    claimed = claimed_devices(assignment.claims)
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
