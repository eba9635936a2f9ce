"""Fills the cluster of Alibaba's GPU-sharing trace through the planner, and checks the result.

The protocol is that of Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
docs/performance.md says where the trace is published, and has the figures.
"""

import argparse
import csv
import json
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.devices import WHOLE, Device, DeviceRequest, claimed_devices
from serviced_sched.model.host import Host, Pool
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of
from serviced_sched.planning.planner import Planner, plan

MIB = 1024**2
DEMAND_PERCENT = 130  # of the cluster's GPUs
SEEDS = range(42, 52)


class Node(NamedTuple):
    name: str
    cpu: int
    memory: int
    gpus: int
    model: str


class Pod(NamedTuple):
    cpu: int
    memory: int
    gpus: int
    share: int  # thousandths of each GPU
    models: tuple[str, ...]

    @property
    def demand(self) -> int:
        return self.gpus * self.share

    @property
    def size(self) -> str:
        return "share" if 0 < self.demand < WHOLE else str(self.gpus)


class Result(NamedTuple):
    allocation_percent: float
    seconds: float
    cpu_seconds: float
    arrived: dict[str, float]  # by size: a number of GPUs, or "share"
    dropped: dict[str, float]


class BrokenPlan(Exception):
    pass


def read_nodes(folder: Path) -> list[Node]:
    return [
        Node(r["sn"], int(r["cpu_milli"]), int(r["memory_mib"]) * MIB, int(r["gpu"]), r["model"])
        for r in _rows(folder / "openb_node_list_gpu_node.csv")
    ]


def read_pods(folder: Path, name: str) -> list[Pod]:
    return [
        Pod(
            int(row["cpu_milli"]),
            int(row["memory_mib"]) * MIB,
            int(row["num_gpu"]),
            int(row["gpu_milli"]),
            tuple(sorted(set(row["gpu_spec"].split("|")) - {""})),
        )
        for row in _rows(folder / f"openb_pod_list_{name}.csv")
    ]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def arrivals(pods: Sequence[Pod], capacity: int, seed: int) -> list[Pod]:
    """Returns the pods shuffled, then cut or extended at random to the protocol's demand."""
    random, limit = np.random.default_rng(seed), capacity * DEMAND_PERCENT // 100
    order = [pods[n] for n in random.permutation(len(pods)).tolist()]
    demand = sum(pod.demand for pod in order)
    if not demand:
        raise ValueError("no pod wants a GPU")
    if demand > limit:
        while demand > limit:
            demand -= order.pop().demand
        return order
    while (demand := demand + (pod := pods[int(random.integers(len(pods)))]).demand) <= limit:
        order.append(pod)
    return order


def _host(node: Node) -> Host:
    gpus = tuple(Device(f"gpu{n}", "gpu", node.model) for n in range(node.gpus))
    return Host(node.name, node.cpu, node.memory, devices=gpus)


@cache
def _revision(requests: tuple[DeviceRequest, ...]) -> str:
    return revision_of(Task(image="pod", devices=requests))


def _service(number: int, pod: Pod) -> Service:
    requests = (DeviceRequest("gpu", pod.gpus, pod.share, pod.models),) if pod.gpus else ()
    return Service(
        f"pod-{number}",
        task=Task(image="pod", devices=requests),
        revision=_revision(requests),
        cpu=pod.cpu,
        memory=pod.memory,
        order=number,
    )


def schedule(
    nodes: Sequence[Node], pods: Sequence[Pod], strategy: str, *, one_at_a_time: bool
) -> dict[int, Assignment]:
    """Returns the assignment of each pod that was placed, by the pod's position."""
    services = [_service(number, pod) for number, pod in enumerate(pods)]
    snapshot = Snapshot(
        pools={DEFAULT_POOL: Pool(DEFAULT_POOL, strategy)},
        hosts={node.name: _host(node) for node in nodes},
    )
    documents: dict[str, HostAssignments] = {}
    if one_at_a_time:
        planner = Planner(snapshot)
        for service in services:
            planner.set_service(service.key, service)
            step = planner.step(0.0)
            documents |= step.documents
            if not step.actions:
                planner.set_service(service.key, None)  # dropped, so no longer part of the mix
    else:
        snapshot.services = {service.key: service for service in services}
        documents = plan(snapshot, 0.0).documents
    numbers = {service.key: service.order for service in services}
    assignments = [each for document in documents.values() for each in document.assignments]
    placed = {numbers[assignment.service]: assignment for assignment in assignments}
    if len(placed) < len(assignments):
        raise BrokenPlan("a pod was placed twice")
    return placed


def check(nodes: Sequence[Node], pods: Sequence[Pod], placed: dict[int, Assignment]) -> None:
    """Replays the plan on the trace's own figures, using none of the planner's rules."""
    row = {node.name: n for n, node in enumerate(nodes)}
    free = np.array([(node.cpu, node.memory) for node in nodes])
    models = np.array([node.model for node in nodes])
    counts = np.array([node.gpus for node in nodes])
    gpus = WHOLE * (np.arange(counts.max()) < counts[:, None])
    for number, pod in enumerate(pods):
        fits = (free >= (pod.cpu, pod.memory)).all(1) & ((gpus >= pod.share).sum(1) >= pod.gpus)
        if pod.models:
            fits &= np.isin(models, pod.models)
        if number not in placed:
            if fits.any():
                raise BrokenPlan(f"pod {number} was dropped although it would have fitted")
            continue
        host, shares = placed[number].host, claimed_devices(placed[number].claims)
        if not fits[row[host]]:
            raise BrokenPlan(f"pod {number} does not fit on {host}")
        if list(shares.values()) != [pod.share] * pod.gpus:
            raise BrokenPlan(f"pod {number} was not given the GPUs that it asked for")
        free[row[host]] -= pod.cpu, pod.memory
        gpus[row[host], [int(gpu.removeprefix("gpu")) for gpu in shares]] -= pod.share
        if gpus[row[host]].min() < 0:
            raise BrokenPlan(f"pod {number} overfills a GPU of {host}")


def run(
    nodes: Sequence[Node], listed: Sequence[Pod], seed: int, strategy: str, *, one_at_a_time: bool
) -> Result:
    capacity = WHOLE * sum(node.gpus for node in nodes)
    pods = arrivals(listed, capacity, seed)
    started, cpu_started = time.perf_counter(), time.process_time()
    placed = schedule(nodes, pods, strategy, one_at_a_time=one_at_a_time)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    check(nodes, pods, placed)
    arrived = Counter(pod.size for pod in sorted(pods, key=lambda pod: pod.demand))
    dropped = Counter(pod.size for number, pod in enumerate(pods) if number not in placed)
    percent = 100 * sum(pods[number].demand for number in placed) / capacity
    return Result(percent, seconds, cpu_seconds, dict(arrived), {s: dropped[s] for s in arrived})


def mean(results: Sequence[Result]) -> Result:
    def by_size(tables: list[dict[str, float]]) -> dict[str, float]:
        sizes = dict.fromkeys(size for table in tables for size in table)
        return {size: statistics.fmean(table.get(size, 0) for table in tables) for size in sizes}

    return Result(
        statistics.fmean(result.allocation_percent for result in results),
        statistics.fmean(result.seconds for result in results),
        statistics.fmean(result.cpu_seconds for result in results),
        by_size([result.arrived for result in results]),
        by_size([result.dropped for result in results]),
    )


def _line(label: str, result: Result) -> str:
    drops = ", ".join(f"{s}: {result.dropped[s]:g}/{n:g}" for s, n in result.arrived.items())
    times = f"{result.seconds:5.1f} s ({result.cpu_seconds:.1f} s of CPU)"
    return f"{label:8} {result.allocation_percent:6.2f}%  {times}  dropped by GPUs: {drops}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the trace's CSV files")
    parser.add_argument("--pods", default="default", help="the pod list, such as gpuspec33")
    parser.add_argument("--strategy", default="least-waste")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: 42 to 51")
    parser.add_argument(
        "--one-at-a-time", action="store_true", help="show the planner no pod before its turn"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args(arguments)
    results: dict[int, Result] = {}
    try:
        nodes, pods = read_nodes(options.folder), read_pods(options.folder, options.pods)
        for seed in options.seeds:
            results[seed] = run(
                nodes, pods, seed, options.strategy, one_at_a_time=options.one_at_a_time
            )
            print(_line(f"seed {seed}", results[seed]), flush=True)
    except (OSError, ValueError, BrokenPlan) as error:
        parser.exit(1, f"error: {error}\n")
    average = mean(list(results.values()))
    percents = [result.allocation_percent for result in results.values()]
    deviation = statistics.stdev(percents) if len(percents) > 1 else None
    print(_line("mean", average))
    if deviation is not None:
        print(f"standard deviation {deviation:.2f} points")
    if options.json:
        report = {name: getattr(options, name) for name in ("pods", "strategy", "one_at_a_time")}
        report["seeds"] = {seed: result._asdict() for seed, result in results.items()}
        report |= {"mean": average._asdict(), "standard_deviation": deviation}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
