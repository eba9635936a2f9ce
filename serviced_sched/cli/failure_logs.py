"""Prints the last lines of the container that made a wait fail."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import typer

from serviced_sched.cli.log_reader import LogQuery, LogSource, decode_for_terminal, read_lines
from serviced_sched.cli.output import escape_controls, print_message
from serviced_sched.client import Client, SchedulerError
from serviced_sched.model.names import service_key

if TYPE_CHECKING:
    from serviced_sched.model.api import LogRow

_LINES = 20
_MAX_LINE_LENGTH = 1000
_MAX_SERVICES = 3
_MAX_LOOKED_AT = 100
_MAX_HOSTS = 200  # The error must not wait for every host of a large cluster.
_TIMEOUT = 15.0


class Failure(NamedTuple):
    """A service that a wait has given up on."""

    key: str
    version: int
    is_rolled_back: bool = False  # The service has left that version again.


def print_failure_logs(client: Client, failures: Sequence[Failure]) -> None:
    """This only adds to an error, so its own failures are notes."""
    if not failures:
        return
    client = copy(client)
    client.timeout = _TIMEOUT
    keys = [failure.key for failure in failures[:_MAX_LOOKED_AT]]
    try:
        listed = client.log_list(*keys, max_hosts=_MAX_HOSTS)
    except SchedulerError as error:
        print_message("note", f"the failing container's output cannot be shown: {error}")
        return
    chosen = [row for failure in failures if (row := choose_failing(listed["logs"], failure))]
    if not chosen and (listed["not_asked"] or listed["unreachable"]):
        print_message("note", f"`logs {keys[0]} --previous` may find the failing container")
    for row in chosen[:_MAX_SERVICES]:
        print_last_lines(client, LogSource.of_log(row), previous=row["previous"])


def print_failed_task(client: Client, run_id: str) -> None:
    """Prints the last lines of a run's latest attempt that started and did not succeed."""
    try:
        run = client.get_run(run_id)
    except SchedulerError as error:
        print_message("note", f"the failing task's output cannot be shown: {error}")
        return
    failed = (row for row in run["attempts"] if row["started"] and row["state"] != "succeeded")
    if last := max(failed, key=lambda row: row["started"] or 0, default=None):
        print_last_lines(client, LogSource.of_attempt(run, last))


def choose_failing(rows: Iterable[LogRow], failure: Failure) -> LogRow | None:
    """Prefers a container that has failed to one that is only not ready, and then the latest."""
    own = [row for row in rows if service_key(row["app"], row["service"]) == failure.key]
    if failure.is_rolled_back:
        suspects = [row for row in own if row["version"] == failure.version]
    else:
        own = [row for row in own if (row["version"] or 0) >= failure.version]
        present = [row for row in own if not (row["previous"] or row["ended_at"])]
        suspects = [row for row in present if not row["ready"]]
        suspects = suspects or [row for row in present if row["failed"]]
        suspects = suspects or [row for row in own if row["failed"] and row["previous"]]
    return max(suspects, key=lambda row: (row["failed"], row["started_at"] or 0), default=None)


def print_last_lines(client: Client, source: LogSource, *, previous: bool = False) -> None:
    """Prints them to stderr, so that they do not mix with a command's JSON."""
    where = f"{source.name} on {source.host}"
    try:
        lines = [line for each in read_lines(client, source, LogQuery(_LINES)) for line in each]
    except SchedulerError as error:
        print_message("note", f"the output of {where} cannot be shown: {error}")
        return
    if not lines:
        print_message("note", f"{where} has no output")
        return
    hint = f" (`logs {source.name} --previous` has more)" if previous else ""
    print_message("note", f"the last lines of {where}{hint}:")
    for line in lines:
        text = decode_for_terminal(line.text)
        text = text if len(text) <= _MAX_LINE_LENGTH else f"{text[:_MAX_LINE_LENGTH]}..."
        typer.echo(f"  | {escape_controls(text)}", err=True)
