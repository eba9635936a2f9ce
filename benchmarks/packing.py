"""Packs three-dimensional instances with known optima, beside the best published heuristics.

The data is github.com/Vectorpack/experiments_vector_paper (MIT licence), which goes with the paper
"Classification and evaluation of the algorithms for vector bin packing". The three dimensions
become CPU, memory and a named resource. docs/performance.md has the figures.
"""

import argparse
import csv
import json
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import plan, rebalance
from serviced_sched.operations.operation import ClusterView, run_without_storing

FAMILIES = "New", "Panigrahy", "Triplet"
WANTED_EXCESS, WANTED_LAG = 0.03, 0.02
_CLOCKS = {"wall": time.monotonic, "cpu": time.process_time}

Size = tuple[int, ...]


class Instance(NamedTuple):
    family: str
    name: str
    optimum: int
    published: int  # the fewest hosts that any of the paper's heuristics found
    capacity: Size
    items: list[Size]


class Result(NamedTuple):
    hosts: int
    seconds: float
    moves: int = 0


def read_sample(folder: Path, number: int, step: int) -> Iterator[Instance]:
    """Yields every `step`-th instance of each family that has this number and a known optimum.

    The set has ten instances of each class and size, which are numbered from 0.
    """
    for family in FAMILIES:
        with (folder / "results_data" / f"{family}_summary_known.csv").open() as file:
            rows = [
                row
                for row in csv.DictReader(file, delimiter="\t")
                if row["instance_name"].endswith(f"_3_{number}") and int(row["OPT"]) > 0
            ]
        with tarfile.open(folder / "data" / f"{family}_instances.tar.gz") as archive:
            members = {Path(each.name).stem: each for each in archive if each.isfile()}
            for row in rows[::step]:
                content = archive.extractfile(members[name := row["instance_name"]])
                assert content
                capacity, items = parse_instance(content.read().decode())
                Random(name).shuffle(items)
                known = int(row["OPT"]), int(row["best_overall"])
                yield Instance(family, name, *known, capacity, items)


def parse_instance(text: str) -> tuple[Size, list[Size]]:
    """Reads the dimensions, the capacity, a count, and then each item's size and multiplicity.

    A few items of the triplets have a negative size. It counts as 0, which can only cost hosts.
    """
    _, capacity, _, *lines = (tuple(map(int, line.split())) for line in text.strip().splitlines())
    return capacity, [
        tuple(max(n, 0) for n in size) for *size, times in lines for _ in range(times)
    ]


def make_cluster(instance: Instance, hosts: int, placed: Mapping[int, str] = {}) -> Snapshot:
    cores, memory, other = instance.capacity
    size = {"cores": cores, "memory": f"{memory}G", "resources": {"other": other}}
    services: list[dict[str, Any]] = [
        {"name": f"s{n}", "image": "item", "cpu": cpu, "memory": f"{memory}G"}
        | ({"resources": {"other": other}} if other else {})
        for n, (cpu, memory, other) in enumerate(instance.items)
    ]
    document = {
        "hosts": [{"name": f"h{n:03}", **size} for n in range(hosts)],
        "services": services,
        "placements": [{"service": f"s{n}", "index": 0, "host": h} for n, h in placed.items()],
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "cluster.json")).write_text(json.dumps(document))
        return load_snapshot(path)[0]


def run_plan(snapshot: Snapshot, optimize: plan.Optimize | None) -> dict[int, str]:
    request = plan.PlanRequest(parse_definitions({"services": []}), optimize=optimize)
    report = run_without_storing(plan.plan, ClusterView(snapshot, 0), request)
    return {int(row["service"][1:]): row["host"] for row in report["placements"]}


def check_host(instance: Instance, placed: Mapping[int, str], host: str) -> None:
    sizes = [instance.items[item] for item, own in placed.items() if own == host]
    for capacity, *amounts in zip(instance.capacity, *sizes, strict=True):
        if sum(amounts) > capacity:
            raise ValueError(f"{instance.name}: {host} is overfull")


def count_hosts(instance: Instance, placed: Mapping[int, str]) -> int:
    """Checks a packing without the product's code, and returns the hosts that it uses."""
    if sorted(placed) != list(range(len(instance.items))):
        raise ValueError(f"{instance.name}: not every item has a host")
    for host in (hosts := set(placed.values())):
        check_host(instance, placed, host)
    return len(hosts)


def apply_moves(
    instance: Instance, placed: Mapping[int, str], moves: Sequence[tuple[int, str, str]]
) -> dict[int, str]:
    """Makes each (item, from, to) in order, and checks that it fits at that time."""
    after = dict(placed)
    for item, source, target in moves:
        if not placed[item] == after[item] == source:
            raise ValueError(f"{instance.name}: item {item} cannot move from {source}")
        after[item] = target
        check_host(instance, after, target)
    return after


def pack(instance: Instance, hosts: int, seconds: float, clock: Callable[[], float]) -> Result:
    snapshot = make_cluster(instance, hosts)
    began = clock()
    placed = run_plan(snapshot, plan.Optimize(seconds, fewest_hosts=True, clock=clock))
    elapsed = clock() - began
    return Result(count_hosts(instance, placed), elapsed)


def consolidate(instance: Instance, hosts: int, clock: Callable[[], float]) -> Result:
    """Starts from the ordinary plan, with more hosts if that leaves an item pending."""
    while len(placed := run_plan(make_cluster(instance, hosts), None)) < len(instance.items):
        hosts += 1 + hosts // 20
    view = ClusterView(make_cluster(instance, hosts, placed), 0)
    began = clock()
    request = rebalance.RebalanceRequest(consolidate=True)
    report = run_without_storing(rebalance.rebalance, view, request)
    elapsed = clock() - began
    moves = [(int(move["service"][1:]), move["from"], move["to"] or "") for move in report["moves"]]
    return Result(count_hosts(instance, apply_moves(instance, placed, moves)), elapsed, len(moves))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkout of experiments_vector_paper")
    parser.add_argument("--number", type=int, default=0, help="which of the ten, from 0 to 9")
    parser.add_argument("--step", type=int, default=1, help="take only every STEP-th instance")
    parser.add_argument("--time-limit", type=float, default=10)
    parser.add_argument("--clock", choices=_CLOCKS, default="wall", help="cpu is fair under load")
    parser.add_argument("--hosts", type=float, default=1.5, help="as a multiple of the optimum")
    parser.add_argument("--only", choices=("plan", "consolidate"))
    options = parser.parse_args(arguments)
    clock = _CLOCKS[options.clock]
    excess: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    slowest, moves, items = defaultdict[str, float](float), 0, 0
    for instance in read_sample(options.folder, options.number, options.step):
        hosts, results = round(options.hosts * instance.optimum), {}
        if options.only != "consolidate":
            results["plan"] = pack(instance, hosts, options.time_limit, clock)
        if options.only != "plan":
            results["consolidate"] = consolidate(instance, hosts, clock)
            moves, items = moves + results["consolidate"].moves, items + len(instance.items)
        line = f"{instance.family} {instance.name}: optimum {instance.optimum}"
        line += f", published {instance.published}"
        for name, result in results.items():
            line += f", {name} {result.hosts} in {result.seconds:.1f} s"
            line += f" and {result.moves} moves" if result.moves else ""
            slowest[name] = max(slowest[name], result.seconds)
        print(line, flush=True)
        for name, result in {"published": Result(instance.published, 0), **results}.items():
            for family in instance.family, "all":
                excess[family][name].append(result.hosts / instance.optimum - 1)
    print("\nMean excess over the optimum:")
    for family in (*FAMILIES, "all"):
        means = ", ".join(f"{name} {fmean(each):.2%}" for name, each in excess[family].items())
        print(f"  {family} ({len(excess[family]['published'])} instances): {means}")
    print("Slowest:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in slowest.items()))
    if items:
        print(f"Consolidating moved {moves / items:.0%} of the items.")
    mean = {name: fmean(each) for name, each in excess["all"].items()}
    own = mean.get("plan", 0)
    is_missed = own > min(WANTED_EXCESS, mean["published"])
    return int(is_missed or ("plan" in mean and mean.get("consolidate", 0) > own + WANTED_LAG))


if __name__ == "__main__":
    sys.exit(main())
