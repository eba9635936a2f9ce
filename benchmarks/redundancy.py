"""Times `check` and `capacity` as whole commands, and placing under required redundancy.

docs/performance.md has the figures.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from serviced_sched.model.host import Host, Pool
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of
from serviced_sched.planning.planner import plan

MIB = 1024**2
PER_HOST, FULL, CORES, ZONES = 30, 0.7, 32, 5
SIZES = ((512, 1), (1024, 1), (2048, 2), (4096, 2), (8192, 4))  # MiB, vcpus
REPLICAS = 10  # instances in a service, or with the same exclusion tag


class Instance(NamedTuple):
    group: int
    member: int
    memory: int
    vcpus: int
    host: int


def layout(hosts: int) -> tuple[list[Instance], int]:
    """Returns the instances, and each host's memory.

    A group's members are on different hosts, and spread evenly over the zones.
    """
    rng, instances = random.Random(1), list[Instance]()
    for _ in range(PER_HOST):
        zones = [rng.sample(range(zone, hosts, ZONES), hosts // ZONES) for zone in range(ZONES)]
        for position, host in enumerate(host for row in zip(*zones, strict=True) for host in row):
            if not position % REPLICAS:
                size = rng.choice(SIZES)
            instances.append(Instance(*divmod(len(instances), REPLICAS), *size, host))
    return instances, round(sum(each.memory for each in instances) / hosts / FULL)


def ganeti(hosts: int, *, tags: bool = False, mirrored: bool = False) -> str:
    instances, memory = layout(hosts)
    free = [memory] * hosts
    for each in instances:
        free[each.host] -= each.memory
    nodes = [
        f"n{n:04}|{memory}|0|{max(free[n], 0)}|1|1|{CORES}|{'NM'[not n]}|g|1||N|0|1|1.0"
        for n in range(hosts)
    ]
    rows = []
    for number, each in enumerate(instances):
        other = (each.host + 1 + number // hosts) % hosts
        disks = f"n{other:04}|drbd" if mirrored else "|sharedfile"
        tag = f"service:{each.group}" if tags else ""
        rows.append(
            f"i{number:05}|{each.memory}|1|{each.vcpus}|running|Y|n{each.host:04}|{disks}|{tag}|1|-|N"
        )
    sections = [["default|g|preferred||"], nodes, rows, ["htools:iextags:service"]]
    return "\n\n".join(map("\n".join, sections)) + "\n"


def native(hosts: int, dump: Callable[[Any], str]) -> str:
    instances, memory = layout(hosts)
    rules: list[dict[str, Any]] = [
        {},
        {"strategy": "prefer-separate"},
        {"max_per_host": 1},
        {"spread": [{"label": "zone", "max_skew": 1}]},
    ]
    services = [
        {"name": f"s{each.group}", "image": "app", "instances": REPLICAS}
        | {"cpu": each.vcpus, "memory": f"{each.memory}M"}
        | rules[each.group % len(rules)]
        for each in instances[::REPLICAS]
    ]
    size = {"cores": CORES, "memory": f"{memory}M"}
    return dump(
        {
            "pools": [{"name": "default", "overcommit": {"cpu": 4}}],
            "hosts": [
                {"name": f"n{n:04}", "labels": {"zone": f"z{n % ZONES}"}} | size
                for n in range(hosts)
            ],
            "services": services,
            "placements": [
                {"service": f"s{each.group}", "index": each.member, "host": f"n{each.host:04}"}
                for each in instances
            ],
        }
    )


def as_yaml(document: dict[str, list[Any]]) -> str:
    return "".join(
        f"{key}:\n" + "".join(f"  - {json.dumps(row)}\n" for row in rows)
        for key, rows in document.items()
    )


def run(path: Path, *arguments: str) -> str:
    command = [str(Path(sys.executable).with_name("serviced-sched")), *arguments]
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([*command, "--cluster", path, "-o", "json"], capture_output=True)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode > 1 or not done.stdout:
        raise SystemExit(done.stderr.decode())
    report, cpu = json.loads(done.stdout), sum(after[:2]) - sum(before[:2])
    answer = {key: report[key] for key in ("redundant", "fit", "fit_redundant") if key in report}
    return f"{wall:5.1f} s, CPU {cpu:5.1f} s  {' '.join(arguments)} on {path.name}: {answer}"


def time_required_redundancy(hosts: int, redundancy: str, replicas: int, strategy: str) -> str:
    """Times placing ten instances for each host in an empty pool."""
    snapshot = Snapshot(pools={"default": Pool("default", strategy, redundancy=redundancy)})
    for n in range(hosts):
        zone = {"zone": f"z{n % ZONES}"}
        snapshot.hosts[f"n{n}"] = Host(f"n{n}", 4 * CORES * 1000, 128 * 1024 * MIB, labels=zone)
    rng, task = random.Random(1), Task(image="app")
    for n in range(10 * hosts // replicas):
        memory, vcpus = rng.choice(SIZES)
        new = Service(f"s{n}", task=task, revision=revision_of(task), instances=replicas, order=n)
        new = replace(new, cpu=1000 * vcpus, memory=memory * MIB)
        snapshot.services[new.key] = new
    began, cpu = time.perf_counter(), time.process_time()
    placed = len(plan(snapshot, 0).actions)
    return (
        f"{time.perf_counter() - began:5.1f} s, CPU {time.process_time() - cpu:5.1f} s  "
        f"{placed} placed by {strategy}, {replicas} a service, redundancy {redundancy or 'none'}"
    )


FILES: dict[str, Callable[[int], str]] = {
    "plain.data": ganeti,
    "tags.data": partial(ganeti, tags=True),
    "mirrored.data": partial(ganeti, mirrored=True),
    "replicated.json": partial(native, dump=json.dumps),
    "replicated.yaml": partial(native, dump=as_yaml),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000, help=f"a multiple of {REPLICAS}")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, make in FILES.items():
            (folder / name).write_text(make(options.hosts))
            print(run(folder / name, "check"), flush=True)
        print(run(folder / "replicated.json", "check", "--lose", "zone"), flush=True)
        print(run(folder / "plain.data", "capacity", "--cpu", "1", "--memory", "2G"), flush=True)
    for replicas, strategy in ((100, "balance"), (1, "balance"), (100, "pack")):
        for redundancy in ("", "host", "zone"):
            print(
                time_required_redundancy(options.hosts, redundancy, replicas, strategy), flush=True
            )


if __name__ == "__main__":
    main()
