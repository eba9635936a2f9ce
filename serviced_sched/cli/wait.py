"""`--wait`: polls an agent and shows progress, until a job has ended or services have settled."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import TYPE_CHECKING, Literal, NamedTuple

import typer

from serviced_sched.cli.failure_logs import Failure, print_failed_task, print_failure_logs
from serviced_sched.cli.output import escape_controls, print_message
from serviced_sched.cli.tables import (
    OPEN_JOB_STATES,
    describe_schedule,
    format_blocked,
    instance_name,
    job_detail,
    job_progress,
    job_state,
    job_subject,
    service_name,
)
from serviced_sched.client import Client, SchedulerError, Unreachable
from serviced_sched.model.names import service_key

if TYPE_CHECKING:
    from serviced_sched.model.api import (
        ApplyResult,
        ChangeResult,
        JobDetail,
        ServiceChange,
        ServiceRow,
    )

# This many service names fit in a request. To watch more, the wait lists every service.
_MAX_NAMES_IN_REQUEST = 200

_POLL_INTERVAL = 0.2
_MAX_LIVE_LINES = 20
_MAX_FAILED_RUNS_SHOWN = 3
_MIN_ANSWER_TIME = 5.0
_MARKS = {"done": ("✓ ", "green"), "failed": ("✗ ", "red"), "note": ("  ", "")}


class ProgressLine(NamedTuple):
    """One line of the progress display."""

    subject: str  # It identifies the line while its text changes.
    text: str
    state: Literal["waiting", "done", "failed", "note"]


class _ServiceWatcher:
    """Follows some services from one poll to the next, and remembers why any of them failed."""

    def __init__(
        self, services: Sequence[ServiceChange | ServiceRow], jobs: Iterable[str], is_update: bool
    ) -> None:
        self._is_update = is_update
        self._versions = {service_name(each): each["version"] for each in services}
        self._created = {service_name(each) for each in services if each.get("change") == "created"}
        self._key_of = {
            service_name(each): service_key(each["app"], each["service"]) for each in services
        }
        keys = list(self._key_of.values())
        self._keys = keys if len(keys) <= _MAX_NAMES_IN_REQUEST else []
        self._open_jobs = set(jobs)
        self._settled_since: dict[str, float] = {}
        # These three hold an explanation for each service that has failed in that way.
        self._rolled_back: dict[str, str] = {}
        self._cancelled: dict[str, str] = {}
        self._failed: dict[str, str] = {}
        self._failed_runs: set[str] = set()

    def wait(
        self,
        client: Client,
        timeout: float,
        level: str,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> bool:
        lines = poll(client, self._fetch_lines, timeout, should_stop)
        if lines is None:
            return False
        print_failure_logs(client, self._failures(lines))  # The verdict stays the last line.
        for run_id in sorted(self._failed_runs)[:_MAX_FAILED_RUNS_SHOWN]:
            print_failed_task(client, run_id)
        for problems in (self._rolled_back, self._cancelled, self._failed):
            for name, problem in problems.items():
                print_message(level, f"{name}: {problem}")
        if any(line.state == "waiting" for line in lines):
            print_message(level, format_timeout(timeout, lines))
        return all(line.state == "done" for line in lines)

    def _failures(self, lines: Sequence[ProgressLine]) -> list[Failure]:
        """Returns the services that have failed, and then those that ran out of time."""
        names = (line.subject for s in ("failed", "waiting") for line in lines if line.state == s)
        return [
            Failure(self._key_of[name], self._versions[name], name in self._rolled_back)
            for name in names
            if name not in self._cancelled
        ]

    def _fetch_lines(self, client: Client) -> list[ProgressLine]:
        rows = {service_name(row): row for row in client.services(keys=self._keys)}
        current_jobs = {
            job for name in self._versions if name in rows if (job := rows[name]["job"])
        }
        if self._is_update and self._open_jobs - current_jobs:
            self._check_ended_jobs(client)
        self._open_jobs |= current_jobs
        lines = [self._line_for(name, rows.get(name)) for name in self._versions]
        if not self._failed:
            return lines
        # A note does not keep the wait going.
        return [line._replace(state="note") if line.state == "waiting" else line for line in lines]

    def _check_ended_jobs(self, client: Client) -> None:
        jobs = [job for job in client.jobs() if job["id"] in self._open_jobs]
        self._open_jobs = {job["id"] for job in jobs if job["state"] in OPEN_JOB_STATES}
        for job in jobs:
            # A job that fails after it has started is rolled back, which is worth waiting for.
            failed_to_start = job["state"] == "failed" and not job["started"]
            if failed_to_start or job["state"] in ("cancelled", "rejected"):
                problem = f"{job['kind']} {job['id']} is {job['state']}: {job['message']}"
                self._cancelled[job_subject(job)] = problem

    def _line_for(self, name: str, row: ServiceRow | None) -> ProgressLine:
        if name in self._cancelled:
            return ProgressLine(name, f"{name}: {self._cancelled[name]}", "failed")
        if row:
            self._record_failures(name, row)
        problem = self._rolled_back.get(name) or self._failed.get(name)
        progress, detail, settled = self._describe(name, row) if row else ("removed", "", True)
        text = f"{name}: {progress}"
        if problem or detail:
            text += f" ({problem or detail})"
        if not settled:
            return ProgressLine(name, text, "waiting")
        return ProgressLine(name, text, "failed" if problem else "done")

    def _record_failures(self, name: str, row: ServiceRow) -> None:
        version = self._versions[name]
        if self._is_update and row["rolled_back"] and row["version"] > version:
            self._rolled_back[name] = f"version {version} was rolled back: {row['rolled_back']}"
        if row["failure"]:
            self._failed[name] = row["failure"]
            if (batch := row.get("batch")) and (run := batch["last_run"]):
                self._failed_runs.add(run["id"])
                if run["ended"] is not None:  # Applying the same file again would start nothing.
                    self._failed[name] += f"; `restart {name}` runs it again"

    def _describe(self, name: str, row: ServiceRow) -> tuple[str, str, bool]:
        """Returns the service's progress, a detail, and whether the wait for it is over."""
        settled, reason = row["settled"] or bool(row["failure"]), row["reason"]
        if name in self._created and name not in self._failed and self._is_monitoring(name, row):
            settled, reason = False, f"checking that it stays ready for {row['monitor']:g} s"
        progress = f"{row['ready']}/{row['wanted']} ready"
        if row["state"] != "running":
            progress = row["state"] if settled else f"to be {row['state']}"
        elif row.get("batch"):
            progress = describe_schedule(row) or f"{row['ready']}/{row['wanted']} succeeded"
        elif row["outdated"]:
            progress += f", {row['outdated']} to replace"
        return progress, f"stalled: {row['stalled']}" if row["stalled"] else reason, settled

    def _is_monitoring(self, name: str, row: ServiceRow) -> bool:
        """Returns whether a new service has settled, but has not yet stayed ready for long enough.

        The leader monitors only updates, so the wait monitors a service's first version.
        """
        if not row["settled"]:
            self._settled_since.pop(name, None)
            return False
        if row["state"] != "running" or row["ready"] <= row["completed"]:
            return False
        now = time.monotonic()
        return now - self._settled_since.setdefault(name, now) < row["monitor"]


def poll(
    client: Client,
    fetch_lines: Callable[[Client], Sequence[ProgressLine]],
    timeout: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> Sequence[ProgressLine] | None:
    """Shows `fetch_lines` until no line waits or the time is up, and returns the last lines.

    It keeps trying through a short outage, and returns None if `should_stop` ends it.
    """
    deadline = time.monotonic() + timeout
    client = copy(client)  # The new client shares the connections, but has its own timeout.
    with _open_display() as display:
        while True:
            expired = time.monotonic() >= deadline
            # An agent that hangs must not hold the wait far past its deadline.
            client.timeout = max(deadline - time.monotonic(), _MIN_ANSWER_TIME)
            try:
                lines = [
                    line._replace(text=escape_controls(line.text)) for line in fetch_lines(client)
                ]
            except Unreachable:
                if time.monotonic() >= deadline:
                    raise
            else:
                display(lines)
                if expired or all(line.state != "waiting" for line in lines):
                    return lines
            if should_stop():
                return None
            time.sleep(_POLL_INTERVAL)


def format_timeout(timeout: float, lines: Sequence[ProgressLine]) -> str:
    unfinished = (line.text for line in lines if line.state in ("waiting", "note"))
    return "\n  ".join([f"not done after {timeout:g} s:", *unfinished])


def wait_for_job(client: Client, job_id: str, timeout: float) -> bool:
    """Returns whether the job was done in time. If it was not, this prints why."""
    lines = poll(client, lambda client: list(_job_lines(client.job(job_id))), timeout)
    assert lines is not None
    if lines[0].state != "done":
        with suppress(SchedulerError):  # The error below is what matters.
            print_failure_logs(client, _failures_of_job(client, client.job(job_id)))
    if lines[0].state == "waiting":
        advice = f"The job goes on: `jobs watch {job_id}` follows it."
        print_message("error", f"{format_timeout(timeout, lines)}\n{advice}")
    elif lines[0].state == "failed":
        print_message("error", lines[0].text)
    return lines[0].state == "done"


def _failures_of_job(client: Client, job: JobDetail) -> list[Failure]:
    """Returns the services that an update or a move is stuck on, or has failed at."""
    if job["state"] not in ("running", "failed"):
        return []
    keys = {service_key(row["app"], row["service"]) for row in (*job["blocked"], *job["moves"])}
    if job["app"] and job["service"]:
        keys.add(service_key(job["app"], job["service"]))
    rows = client.services(keys=sorted(keys)[:_MAX_NAMES_IN_REQUEST]) if keys else []
    failures = []
    for row in rows:
        is_rolled_back = job["state"] == "failed" and bool(row["rolled_back"])
        key = service_key(row["app"], row["service"])
        failures.append(Failure(key, row["version"] - is_rolled_back, is_rolled_back))
    return failures


def wait_for_changes(
    client: Client, result: ApplyResult | ChangeResult, timeout: float, *, is_update: bool = True
) -> bool:
    """Returns whether the services that a command changed settled in time.

    An update also fails if it is rolled back or its job is cancelled. The wait ends as soon as one
    service fails, because the others may be waiting for that one.
    """
    changes = [change for change in result["changes"] if "service" in change]
    watcher = _ServiceWatcher(changes, result["jobs"], is_update)
    return watcher.wait(client, timeout, "error")


def wait_for_all_services(client: Client, timeout: float, should_stop: Callable[[], bool]) -> None:
    """Shows progress until every service has settled. A failure is only a warning."""
    watcher = _ServiceWatcher(client.services(), (), is_update=True)
    watcher.wait(client, timeout, "warning", should_stop)


@contextmanager
def _open_display() -> Iterator[Callable[[Sequence[ProgressLine]], None]]:
    """Yields a function that redraws the lines on a terminal, or else prints those that changed."""
    if not sys.stderr.isatty():
        shown: dict[str, str] = {}

        def print_changed_lines(lines: Sequence[ProgressLine]) -> None:
            for line in lines:
                if shown.get(line.subject) != line.text:
                    shown[line.subject] = line.text
                    typer.echo(line.text, err=True)

        yield print_changed_lines
        return

    from rich.console import Console, Group
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinners: dict[str, Spinner] = {}

    def draw(line: ProgressLine) -> Text | Spinner:
        if line.state != "waiting":
            return Text.assemble(_MARKS[line.state], line.text)
        spinner = spinners.setdefault(line.subject, Spinner("dots"))
        spinner.update(text=Text(line.text))
        return spinner

    with Live(console=Console(stderr=True)) as live:

        def redraw(lines: Sequence[ProgressLine]) -> None:
            if len(lines) <= _MAX_LIVE_LINES:
                live.update(Group(*map(draw, lines)))
                return
            unfinished = [line for line in lines if line.state != "done"]
            done, hidden = len(lines) - len(unfinished), len(unfinished[_MAX_LIVE_LINES:])
            summary = [f"{done} of {len(lines)} services are done"] if done else []
            if hidden:
                summary.append(f"{hidden} more lines")
            live.update(Group(*map(draw, unfinished[:_MAX_LIVE_LINES]), Text("; ".join(summary))))

        yield redraw


def _job_lines(job: JobDetail) -> Iterator[ProgressLine]:
    title = " ".join(filter(None, (job["kind"], job_subject(job))))
    text = f"job {job['id']}, {title}: {job_state(job)}"
    if progress := job_progress(job):
        text += f", {progress}"
    if detail := job_detail(job):
        text += f" ({detail})"
    if job["state"] in OPEN_JOB_STATES:
        yield ProgressLine("job", text, "waiting")
        for row in job["blocked"]:
            yield ProgressLine(instance_name(row), format_blocked(row), "note")
    else:
        yield ProgressLine("job", text, "done" if job["state"] == "done" else "failed")
    for move in job["moves"]:
        if move["skipped"]:
            name = instance_name(move)
            yield ProgressLine(name, f"{name} not moved: {move['skipped']}", "note")
    for waiver in job["waivers"]:
        yield ProgressLine(waiver, f"waived for {waiver}", "note")
