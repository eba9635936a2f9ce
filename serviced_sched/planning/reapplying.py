"""What is kept of a service that is applied again because its record was unreadable."""

from collections.abc import Mapping

from msgspec.structs import replace

from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task


def reapplied(
    snapshot: Snapshot, service: Service, tasks: Mapping[str, Task], *, uncounted: bool
) -> Service:
    """Its copies and its history tell enough for none to be restarted or stopped."""
    copies = [c for c in snapshot.copies() if c.service == service.key and c.goal != "stop"]
    earlier = (each.version for each in snapshot.history.values() if each.key == service.key)
    for revision in sorted({copy.revision for copy in copies} & tasks.keys()):
        task = tasks[revision]
        if replace(service.task, image_build=task.image_build) == task:  # it keeps their build
            service = replace(service, task=task, revision=revision, reported_build="")
    return replace(
        service,
        version=1 + max(earlier, default=0),
        restarts=max((copy.restarts for copy in copies), default=0),
        instances=len({c.index for c in copies}) if uncounted and copies else service.instances,
    )
