"""Commits, as a history shows them."""

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.job import JobStatus
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.store import layout


def commit_in_words(changes):
    told = (_change(key, record) for key, record in changes.items() if key != layout.INTENT_HEAD)
    return ("\n" + " " * 21).join(told)


def _change(key, record):
    if not record:
        return f"deletes {key}"
    try:
        return f"writes {key} {_summary(key.partition('/')[0], record.data)}".rstrip()
    except layout.CorruptRecord:
        return f"writes {key}, unreadably"


def _volume(record):
    state = "removing" if record.remove_by else "exists" if record.exists else "new"
    users = "".join(f" {key}/{index}" for key, index in record.users)
    return f"[{record.place[2]} {state}{users}]"


def _summary(folder, data):
    match folder:
        case layout.ASSIGNMENTS:
            document = layout.decode(data, HostAssignments)
            assignments = (
                f"#{c.serial} {c.service}/{c.index} {c.goal}" for c in document.assignments
            )
            return "LOST " * document.lost + ", ".join(
                [*assignments, *map(_volume, document.volumes)]
            )
        case layout.STATUS:
            assignments = layout.decode(data, HostReport).assignments.items()
            return ", ".join(f"#{n} {'ready' if c.ready else c.phase}" for n, c in assignments)
        case layout.SERVICES:
            service = layout.decode(data, Service)
            return f"v{service.version} x{service.instances} {service.state} {service.revision}"
        case layout.PROGRESS:
            status = layout.decode(data, JobStatus)
            return f"{status.state} {status.done}/{status.total} {status.message}"
        case layout.WAITING | layout.META | layout.HOSTS | "leader":
            return data.decode(errors="replace")
    return ""
