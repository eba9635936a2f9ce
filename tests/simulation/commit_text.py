"""Formats commits for a run's history."""

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.job import JobStatus
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.store import layout


def format_commit(changes):
    lines = (
        _format_change(key, record) for key, record in changes.items() if key != layout.INTENT_HEAD
    )
    return ("\n" + " " * 21).join(lines)


def _format_change(key, record):
    if not record:
        return f"deletes {key}"
    try:
        return f"writes {key} {_format_record(key.partition('/')[0], record.data)}".rstrip()
    except layout.CorruptRecord:
        return f"writes {key}, unreadably"


def _format_volume(record):
    state = "removing" if record.remove_by else "exists" if record.exists else "new"
    users = "".join(f" {key}/{index}" for key, index in record.users)
    if record.id.move:
        state = ("old" if record.moved_to else "incomplete") + ", removing" * bool(record.remove_by)
    if move := record.transfer:
        state += f", {move.stage} of {move.number} to {move.target}"
    if record.generation:
        state += f", opens {record.generation}"
    return f"[{record.place[2]} {state}{users}]"


def _format_record(folder, data):
    match folder:
        case layout.ASSIGNMENTS:
            document = layout.decode(data, HostAssignments)
            assignments = (
                f"#{c.serial} {c.service}/{c.index} {c.goal}" for c in document.assignments
            )
            contents = ", ".join([*assignments, *map(_format_volume, document.volumes)])
            return f"LOST {contents}" if document.lost else contents
        case layout.STATUS:
            report = layout.decode(data, HostReport)
            own = (f"#{n} {'ready' if c.ready else c.phase}" for n, c in report.assignments.items())
            moves = report.storage.transfers if report.storage else ()
            return ", ".join([*own, *(f"[{m.number} {m.state} {m.error}]" for m in moves)])
        case layout.SERVICES:
            service = layout.decode(data, Service)
            return f"v{service.version} x{service.instances} {service.state} {service.revision}"
        case layout.PROGRESS:
            status = layout.decode(data, JobStatus)
            message = status.data_message or status.message
            return f"{status.state} {status.done}/{status.total} {message}"
        case layout.WAITING | layout.META | layout.HOSTS | "leader":
            return data.decode(errors="replace")
    return ""
