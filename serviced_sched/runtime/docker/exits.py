"""Finds out why a container has exited, which its exit code does not tell.

Many servers exit with 0 when Docker shuts down, just as a finished job does. Docker keeps its
recent events in memory only, so an exit without a `die` event happened before Docker last started,
unless newer events have pushed that one out.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any

from docker import APIClient

from serviced_sched.runtime.common import KILLED
from serviced_sched.runtime.interface import EndedBy, Observed

# SIGHUP, SIGUSR1 and SIGUSR2 are sent for a reload, and are not meant to stop a container.
_RELOAD_SIGNALS = ("1", "10", "12")
_KEPT_EVENTS = 256  # Docker drops its oldest event when it has this many.


class ExitReasons:
    """Reads Docker's events only once, so use it only for containers that were inspected before."""

    def __init__(self, api: APIClient, labels: list[str]) -> None:
        self._api, self._labels = api, labels

    def add_reason(self, seen: Observed) -> Observed:
        if seen.state != "exited":
            return seen
        events = {event for at, event in self._events[seen.id] if at >= (seen.started_at or 0)}
        ended_by: EndedBy = "itself"
        if "die" not in events:
            ended_by = "host" if self._has_every_event else "unknown"
        elif "kill" in events:
            ended_by = "signal"
        # Docker also sets its flag when only a child process was killed, at any time in the run.
        oom_killed = seen.oom_killed and seen.exit_code == KILLED and "kill" not in events
        return seen._replace(ended_by=ended_by, oom_killed=oom_killed)

    @cached_property
    def _has_every_event(self) -> bool:
        """Whether Docker still has all its events since it last started."""
        return len(self._read_events({}, _KEPT_EVENTS)) < _KEPT_EVENTS

    @cached_property
    def _events(self) -> dict[str, list[tuple[float, str]]]:
        filters = {"type": "container", "event": ["die", "kill"], "label": self._labels}
        events = defaultdict(list)
        for event in self._read_events(filters):
            actor = event["Actor"]
            if actor["Attributes"].get("signal") not in _RELOAD_SIGNALS:
                events[actor["ID"]].append((event["timeNano"] / 1e9, event["Action"]))
        return events

    def _read_events(self, filters: Mapping[str, object], most: int | None = None) -> list[Any]:
        # This uses Docker's own clock, because Docker does not answer before the time `until`.
        until = datetime.fromisoformat(self._api.info()["SystemTime"]).timestamp()
        stream = self._api.events("1", f"{until:.6f}", filters, decode=True)  # type: ignore[call-overload, unused-ignore]
        with closing(stream):
            return list(islice(stream, most))
