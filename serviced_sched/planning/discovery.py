"""Which instances are to be sent traffic."""

from collections.abc import Iterable

from serviced_sched.model.assignment import Copy
from serviced_sched.model.discovery import Backend, is_loopback
from serviced_sched.model.snapshot import Snapshot


def backends(snapshot: Snapshot, copies: Iterable[Copy]) -> list[Backend]:
    """Of one service's copies. Those out of contact count only when there are no others.

    They may be dead, or the trouble may be the control plane's alone.
    """
    present, absent = list[Backend](), list[Backend]()
    for copy in copies:
        report, host = snapshot.report(copy), snapshot.hosts.get(copy.host)
        was_ready = report.ready or (report.phase == "unknown" and report.ready_at is not None)
        if not (was_ready and report.endpoints and host and copy.goal in ("run", "overlap")):
            continue
        if host.is_dead or snapshot.is_lost(host.name):
            continue
        for port in report.endpoints:
            address = host.address if port.host_ip in ("", "::") else port.host_ip
            if address and (not is_loopback(address) or is_loopback(host.address)):
                (present if host.reachable and report.ready else absent).append(
                    Backend(
                        copy.index, host.name, address, port.published, port.target, port.protocol
                    )
                )
    return sorted(present or absent, key=lambda each: (each.index, each.host))
