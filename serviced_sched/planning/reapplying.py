"""What is kept of a service that is applied again because its record was unreadable."""

from msgspec.structs import replace

from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot


def reapplied(snapshot: Snapshot, service: Service, *, uncounted: bool) -> Service:
    """Its copies and its history tell enough for none to be restarted or stopped."""
    copies = [c for c in snapshot.copies() if c.service == service.key and c.goal != "stop"]
    earlier = (each.version for each in snapshot.history.values() if each.key == service.key)
    return replace(
        service,
        version=1 + max(earlier, default=0),
        restarts=max((copy.restarts for copy in copies), default=0),
        instances=len({c.index for c in copies}) if uncounted and copies else service.instances,
    )
