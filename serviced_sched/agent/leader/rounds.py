"""Visits services in rounds, a part in each cycle, so that a large cluster delays no plan."""

from collections import deque
from collections.abc import Callable, Iterable
from math import inf

from serviced_sched.agent.leader.controller import LatestSamples
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.samples import Sample


class Rounds:
    """A round covers what `find_keys` returns. Rounds begin at least `interval` apart."""

    def __init__(
        self, interval: float, find_keys: Callable[[], Iterable[str]], began: float = -inf
    ) -> None:
        self.left: deque[str] = deque()  # the services that this round has not reached
        self._interval, self._find_keys, self._began = interval, find_keys, began

    def due(self, now: float) -> deque[str]:
        """Returns `left`, having begun a round if it is time. Remove each key as it is visited."""
        if not self.left and not 0 <= now - self._began < self._interval:
            self._began = now
            self.left.extend(self._find_keys())
        return self.left


def read_samples(
    due: deque[str],
    find_instances: Callable[[str], Iterable[Assignment]],
    latest: LatestSamples,
    most: int,
    most_services: float = inf,
) -> dict[str, list[tuple[Assignment, Sample]]]:
    """Takes services from `due`, and returns the samples that their instances have.

    It stops once the services and their instances number `most`, or at `most_services`.
    """
    instances: dict[str, list[Assignment]] = {}
    while due and most > 0 and len(instances) < most_services:
        key = due.popleft()
        instances[key] = list(find_instances(key))
        most -= 1 + len(instances[key])
    hosts = {each.host for own in instances.values() for each in own}
    by_host = latest(hosts) if hosts else {}
    return {
        key: [(a, sample) for a in own if (sample := by_host[a.host].samples.get(a.serial))]
        for key, own in instances.items()
    }
