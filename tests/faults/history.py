"""What really ran, and when, from the Docker engine's own events."""

from itertools import combinations
from math import inf
from typing import NamedTuple

from tests.support.waiting import until


class Run(NamedTuple):
    """One run of a container, from its start to its end."""

    service: str
    index: int
    host: str
    id: str
    started: float
    finished: float = inf


def runs_in(events):
    runs, latest = [], {}
    for event in sorted(events, key=lambda event: event.time):
        if event.action == "start":
            latest[event.id] = len(runs)
            runs.append(Run(event.service, event.index, event.host, event.id, event.time))
        elif (position := latest.pop(event.id, None)) is not None:
            runs[position] = runs[position]._replace(finished=event.time)
    return runs


def overlaps(runs):
    """Returns the pairs of runs that were in one slot at the same time, the earlier first."""
    return [
        (first, second)
        for first, second in combinations(sorted(runs, key=lambda run: run.started), 2)
        if (first.service, first.index) == (second.service, second.index)
        and second.started < first.finished
    ]


class History:
    def __init__(self, app, docker, events):
        self.app, self._docker, self._events = app, docker, events

    def recorded(self):
        """Returns the runs in the events that have arrived so far."""
        return runs_in(list(self._events))

    def runs(self, service=None):
        """Returns the runs in order of their starts, after waiting for the events to catch up."""

        def caught_up():
            running = {container.id for container in self._docker.running(self.app, service)}
            runs = [run for run in self.recorded() if service in (None, run.service)]
            assert {run.id for run in runs if run.finished == inf} == running
            return [runs]

        return until(caught_up, what="Docker's events")[0]

    def running(self, service=None):
        return [run for run in self.runs(service) if run.finished == inf]
