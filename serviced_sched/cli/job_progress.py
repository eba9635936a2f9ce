"""`--wait`: follow a job until it has ended."""

from collections.abc import Iterator

from serviced_sched.cli.following import Line, follow, too_late
from serviced_sched.cli.output import tell
from serviced_sched.cli.tables import OPEN, Row, instance_name, job_detail, job_state, job_subject
from serviced_sched.client import Client


def wait_for_job(client: Client, job_id: str, timeout: float) -> bool:
    """Whether it was done in time. If not, it has said why."""
    lines = follow(client, lambda client: list(_lines(client.job(job_id))), timeout)
    assert lines is not None
    if lines[0].state == "waiting":
        advice = f"The job goes on: `jobs watch {job_id}` follows it."
        tell("error", f"{too_late(timeout, lines)}\n{advice}")
    elif lines[0].state == "failed":
        tell("error", lines[0].text)
    return lines[0].state == "done"


def blocked_line(obstacle: Row) -> str:
    return f"{instance_name(obstacle)} blocked: {obstacle['reason']}"


def _lines(job: Row) -> Iterator[Line]:
    title = " ".join(filter(None, (job["kind"], job_subject(job))))
    count = f", {job['done']}/{job['total']}" * bool(job["total"])
    message = f" ({job_detail(job)})" * bool(job_detail(job))
    text = f"job {job['id']}, {title}: {job_state(job)}{count}{message}"
    if job["state"] in OPEN:
        yield Line("job", text, "waiting")
        yield from (Line(instance_name(row), blocked_line(row), "note") for row in job["blocked"])
    else:
        yield Line("job", text, "done" if job["state"] == "done" else "failed")
    for move in job["moves"]:
        if move["skipped"]:
            name = instance_name(move)
            yield Line(name, f"{name} not moved: {move['skipped']}", "note")
    yield from (Line(waiver, f"waived for {waiver}", "note") for waiver in job["waivers"])
