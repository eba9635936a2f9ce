"""Measures how much capacity each strategy has stranded when it first refuses an instance.

Services come and go for a day on 50 unequal hosts, through the planner, and demand rises until
one does not fit. docs/performance.md has the figures.
"""

import argparse
import statistics
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.host import Host, Pool
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of
from serviced_sched.planning.planner import Planner

GIB, HOUR = 1024**3, 3600
STRATEGIES = (
    "least-waste",
    "pack",
    "balance",
    "min-variance",
    "prefer-separate",
    "require-separate",
    "weighted",
    "rank",
)
SEEDS = range(1, 6)

# How many hosts have each number of cores and GiB.
HOSTS = {(4, 16): 10, (8, 32): 12, (16, 32): 10, (16, 128): 8, (32, 128): 7, (64, 256): 3}
# The percentage of services that have each value. The four are drawn independently.
MILLICORES = {250: 15, 500: 25, 1000: 25, 2000: 20, 4000: 10, 8000: 5}
GIB_PER_CORE = {1: 15, 2: 25, 4: 35, 8: 25}
INSTANCES = {1: 60, 2: 20, 3: 20}
MEAN_LIFE = {HOUR // 2: 70, 6 * HOUR: 30}
# The services of one day have instances of this many millicores, counting one of each. Those that
# still run at its end would reserve about 130% of the cluster.
DAILY_MILLICORES = 4_800_000

_TASK = Task(image="app")


class Event(NamedTuple):
    time: float
    service: Service  # Its state is `removed` if it leaves.


class Refusal(NamedTuple):
    """The state of the cluster when the first instance stays pending."""

    hour: float
    free_cpu: float  # in percent of the cluster
    free_memory: float

    @property
    def stranded(self) -> float:
        """What is free of the scarcer resource. No placement could use more of the other one."""
        return min(self.free_cpu, self.free_memory)


class BrokenRun(Exception):
    pass


def make_hosts(random: Random) -> list[Host]:
    """Returns the hosts in random order, because their names break ties."""
    sizes = [size for size, count in HOSTS.items() for _ in range(count)]
    random.shuffle(sizes)
    return [Host(f"host-{n:02}", 1000 * cores, GIB * gib) for n, (cores, gib) in enumerate(sizes)]


def make_day(random: Random, largest: int) -> list[Event]:
    """Returns the arrivals, whose rate rises steadily from zero, and the departures.

    No instance has more than `largest` cores.
    """
    sizes = {size: percent for size, percent in MILLICORES.items() if size <= 1000 * largest}
    arrivals = round(DAILY_MILLICORES / statistics.fmean(sizes, list(sizes.values())))

    def draw(percentages: dict[int, int]) -> int:
        return random.choices(list(percentages), list(percentages.values()))[0]

    template, events = Service("", task=_TASK, revision=revision_of(_TASK)), list[Event]()
    times = sorted(random.triangular(0, 24 * HOUR, 24 * HOUR) for _ in range(arrivals))
    for n, time in enumerate(times):
        cpu = draw(sizes)
        memory = cpu * draw(GIB_PER_CORE) * GIB // 1000
        new = replace(
            template, name=f"s{n}", instances=draw(INSTANCES), cpu=cpu, memory=memory, order=n
        )
        end = time + random.expovariate(1 / draw(MEAN_LIFE))
        events += Event(time, new), Event(end, replace(new, state="removed"))
    return sorted(events, key=lambda event: event.time)


def run(hosts: Sequence[Host], events: Sequence[Event], strategy: str) -> Refusal:
    planner = Planner(
        Snapshot(
            pools={DEFAULT_POOL: Pool(DEFAULT_POOL, strategy)},
            hosts={host.name: host for host in hosts},
        )
    )
    running: dict[str, Service] = {}
    assigned: dict[str, Sequence[Assignment]] = {}
    for time, service in events:
        planner.set_service(service.key, service)
        is_refused = _settle(planner, time, assigned)
        if service.state == "removed":
            del running[service.key]
        else:
            running[service.key] = service
        if is_refused:
            placed = [each for on_host in assigned.values() for each in on_host]
            apart = strategy == "require-separate"
            return Refusal(time / HOUR, *measure(hosts, running, placed, service, apart=apart))
    raise BrokenRun("nothing was refused")


def _settle(planner: Planner, now: float, assigned: dict[str, Sequence[Assignment]]) -> bool:
    """Steps the planner, with workers that obey at once. Returns whether an instance waits."""
    while True:
        step = planner.step(now)
        for key in step.removed:
            planner.set_service(key, None)
        for host, document in step.documents.items():
            assigned[host] = document.assignments
            reports = {each.serial: SETTLED[each.goal] for each in document.assignments}
            planner.set_report(host, HostReport(reports))
        if (waits := any(step.waiting.values())) or not step.documents:
            return waits


def measure(
    hosts: Sequence[Host],
    running: dict[str, Service],
    placed: Sequence[Assignment],
    refused: Service,
    *,
    apart: bool = False,
) -> list[float]:
    """Returns the percentages of CPU and memory that are free, using none of the planner's sums.

    With `apart`, two instances of one service may not share a host.
    """
    row = {host.name: n for n, host in enumerate(hosts)}
    total = np.array([(host.cpu, host.memory) for host in hosts])
    free, missing = total.copy(), {key: service.instances for key, service in running.items()}
    for assignment in placed:
        if not (service := running.get(assignment.service)):
            raise BrokenRun(f"{assignment.service} has left, but still has an instance")
        free[row[assignment.host]] -= service.cpu, service.memory
        missing[service.key] = int(missing[service.key]) - 1
    if free.min() < 0:
        raise BrokenRun("a host is overfull")
    if [key for key, count in missing.items() if count] != [refused.key]:
        raise BrokenRun(f"{refused.key} is not the one service that lacks an instance")
    fitting = set(np.flatnonzero((free >= (refused.cpu, refused.memory)).all(axis=1)).tolist())
    if fitting - {row[each.host] for each in placed if apart and each.service == refused.key}:
        raise BrokenRun(f"{refused.key} was refused although it would have fitted")
    percentages: list[float] = (100 * free.sum(axis=0) / total.sum(axis=0)).tolist()
    return percentages


def _summarise(strategy: str, refusals: Sequence[Refusal]) -> str:
    stranded = [each.stranded for each in refusals]
    hour, cpu, memory = map(statistics.fmean, zip(*refusals, strict=True))
    return (
        f"{strategy:17}{statistics.fmean(stranded):5.1f}% stranded "
        f"({min(stranded):.1f} to {max(stranded):.1f}) at hour {hour:.1f}, "
        f"with {cpu:.1f}% of CPU and {memory:.1f}% of memory free"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, metavar="NAME")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: 1 to 5")
    parser.add_argument(
        "--largest", type=int, choices=(1, 2, 4, 8), default=8, help="an instance's most cores"
    )
    options = parser.parse_args(arguments)
    days = [(make_hosts(r), make_day(r, options.largest)) for r in map(Random, options.seeds)]
    for strategy in options.strategies:
        try:
            refusals = [run(hosts, events, strategy) for hosts, events in days]
        except BrokenRun as error:
            parser.exit(1, f"error: {strategy}: {error}\n")
        print(_summarise(strategy, refusals), flush=True)


if __name__ == "__main__":
    main()
