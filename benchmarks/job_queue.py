"""Compares the predictive queue with arrival order, on a virtual clock.

The real `select_jobs` and `locks_of` decide. A job's length is drawn first, and instances stay
where they are. No service is updated twice in a mix, since the second update would supersede the
first instead of waiting for it.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from math import ceil, inf
from statistics import mean
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.cluster import DEFAULT_SETTINGS, Settings
from serviced_sched.model.host import Host
from serviced_sched.model.job import Job, JobStatus, Move
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task
from serviced_sched.planning.jobs.registry import locks_of
from serviced_sched.planning.queue.admission import Entry, select_jobs

HOSTS, SERVICES, REPLICAS = 200, 200, 8
SLOTS = (DEFAULT_SETTINGS.max_running_jobs, 5)
SECONDS = {"reschedule": (10, 40), "rollout": (40, 160), "drain": (30, 120), "rebalance": (60, 240)}
_SCRIPT_INTERVAL = 0.25  # seconds between one command and the next

Mix = Callable[[Snapshot, random.Random], list[Job]]


class Result(NamedTuple):
    total: float  # from the first submission to the last end
    mean_wait: float
    worst_wait: float


def cluster(rng: random.Random) -> Snapshot:
    names = [f"h{n}" for n in range(HOSTS)]
    services = [Service(f"s{n}", task=Task(), revision="") for n in range(SERVICES)]
    assignments: dict[str, list[Assignment]] = {name: [] for name in names}
    for service in services:
        for index, host in enumerate(rng.sample(names, REPLICAS)):
            serial = len(assignments[host]) + 1
            assignments[host].append(Assignment(service.key, index, host, serial, ""))
    return Snapshot(
        hosts={name: Host(name, cpu=0, memory=0) for name in names},
        services={service.key: service for service in services},
        host_assignments={
            name: HostAssignments(assignments=tuple(own)) for name, own in assignments.items()
        },
    )


def service_runs(snapshot: Snapshot, rng: random.Random) -> list[Job]:
    """A script moves every instance of 25 services, one service after another."""
    keys = rng.sample(sorted(snapshot.services), 25)
    return _scripted([job for key in keys for job in _moves_of(snapshot, key)])


def host_runs(snapshot: Snapshot, rng: random.Random) -> list[Job]:
    """For each of 25 hosts, a script drains it and then updates the services that were there."""
    jobs, updated = [], set[str]()
    for host in rng.sample(sorted(snapshot.hosts), 25):
        keys = sorted(_services_on(snapshot, host) - updated)
        jobs += [Job("drain", host=host), *(Job("rollout", service=key) for key in keys)]
        updated.update(keys)
    return _scripted(jobs)


def shuffled(snapshot: Snapshot, rng: random.Random) -> list[Job]:
    """The jobs of `service_runs`, in random order."""
    jobs = service_runs(snapshot, rng)
    return _scripted(rng.sample(jobs, len(jobs)))


def busy_hour(snapshot: Snapshot, rng: random.Random) -> list[Job]:
    """Teams submit, at random times, 80 rollouts, 15 drains, 2 rebalances and 12 runs of moves."""
    keys = rng.sample(sorted(snapshot.services), 80)
    scripts = [[Job("rollout", service=key)] for key in keys] + [[Job("rebalance")]] * 2
    scripts += [[Job("drain", host=host)] for host in rng.sample(sorted(snapshot.hosts), 15)]
    moved = rng.sample(sorted(snapshot.services), 12)
    scripts += [_moves_of(snapshot, key) for key in moved]
    jobs = (job for script in scripts for job in _scripted(script, rng.uniform(0, 3600)))
    return sorted(jobs, key=lambda job: job.submitted)


def release(snapshot: Snapshot, _rng: random.Random) -> list[Job]:
    """One `apply` updates every service."""
    return [Job("rollout", service=key) for key in snapshot.services]


def unrelated(snapshot: Snapshot, rng: random.Random) -> list[Job]:
    """Ten drains among updates and moves of services that are on none of those hosts."""
    hosts = rng.sample(sorted(snapshot.hosts), 10)
    drained = {key for host in hosts for key in _services_on(snapshot, host)}
    others = {each.service: each for each in snapshot.assignments() if each.service not in drained}
    jobs = [rng.choice([Job("rollout", service=key), _move(one)]) for key, one in others.items()]
    jobs += (Job("drain", host=host) for host in hosts)
    return _scripted(rng.sample(jobs, len(jobs)))


MIXES: tuple[Mix, ...] = (service_runs, host_runs, shuffled, busy_hour, release, unrelated)


def _services_on(snapshot: Snapshot, host: str) -> set[str]:
    return {assignment.service for assignment in snapshot.host_assignments[host].assignments}


def _moves_of(snapshot: Snapshot, service: str) -> list[Job]:
    return [_move(each) for each in snapshot.assignments() if each.service == service]


def _move(assignment: Assignment) -> Job:
    return Job("reschedule", service=assignment.service, moves=(Move.of(assignment),))


def _scripted(jobs: Sequence[Job], start: float = 0.0) -> list[Job]:
    return [replace(job, submitted=start + n * _SCRIPT_INTERVAL) for n, job in enumerate(jobs)]


def simulate(mix: Mix, seed: int, settings: Settings) -> Result:
    """Runs one mix. The leader selects jobs at each whole second in which one arrived or ended."""
    rng = random.Random(seed)
    snapshot = cluster(rng)
    jobs = [replace(job, id=str(n)) for n, job in enumerate(mix(snapshot, rng), 1)]
    lengths = {job.id: rng.randint(*SECONDS[job.kind]) for job in jobs}
    coming, entries, ends, waits, now = jobs[::-1], dict[str, Entry](), dict[str, int](), [], 0
    while coming or entries:
        if not coming and not ends:
            raise RuntimeError(f"jobs {', '.join(entries)} are deadlocked")
        now = ceil(min([*ends.values(), coming[-1].submitted if coming else inf]))
        for name in [name for name, end in ends.items() if end <= now]:
            del entries[name], ends[name]
        while coming and coming[-1].submitted <= now:
            job = coming.pop()
            entries[job.id] = Entry(job, JobStatus(), locks_of(snapshot, job, ()))
        admissions = select_jobs(list(entries.values()), lambda _: None, (), settings, now)
        for name, (state, _) in admissions.items():
            job, status, locks = entries[name]
            if state != status.state:
                entries[name] = Entry(job, JobStatus(state, admitted=now), locks)
            if state == "running":
                ends[name] = now + lengths[name]
                waits.append(now - job.submitted)
    return Result(now - jobs[0].submitted, mean(waits), max(waits))


def rows(seeds: int) -> Iterator[str]:
    yield "| Mix | Slots | Total time | Saved (least, most) | Mean wait | Worst wait |"
    yield "|-|-|-|-|-|-|"
    for mix, slots in ((mix, slots) for mix in MIXES for slots in SLOTS):
        orders = (Settings(predictive_queue=on, max_running_jobs=slots) for on in (False, True))
        old, new = ([simulate(mix, seed, each) for seed in range(seeds)] for each in orders)
        saved = [1 - b.total / a.total for a, b in zip(old, new, strict=True)]
        total, wait, worst = (
            " → ".join(f"{mean(result[n] for result in side):,.0f}" for side in (old, new))
            for n in range(len(Result._fields))
        )
        gain = f"{mean(saved):.1%} ({min(saved):.1%}, {max(saved):.1%})"
        yield f"| `{mix.__name__}` | {slots} | {total} | {gain} | {wait} | {worst} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    for row in rows(max(1, parser.parse_args().seeds)):
        print(row, flush=True)


if __name__ == "__main__":
    main()
