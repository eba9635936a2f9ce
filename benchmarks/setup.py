"""Times the way from three installed hosts to three ready ones, beside Docker Swarm.

Each side makes a cluster on the first host, asks for a token, and joins the other two, one after
the other, as a person would. The clock stops when all three are ready and all three vote. It prints
one line of JSON, with the median seconds of each side.

The hosts are those of the tests' testbed, so run it as root, from the repository's root:
python -m benchmarks.setup
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from tests.support.secure_testbed import open_secure_testbed
from tests.support.waiting import until

NAMES = ("a", "b", "c")


def set_up_serviced_sched(testbed: Any, role: str) -> None:
    first = testbed.bootstrap(NAMES[0])
    token = first.run("join-token", "--role", role).stdout.strip()
    for name in NAMES[1:]:
        testbed.join_hosts(name, token=token, token_role=role)
    until(lambda: testbed.host_states() == dict.fromkeys(NAMES, "ready"), what="ready hosts")
    testbed.wait_for_voters(3 if role == "scheduler" else 1)


def set_up_swarm(testbed: Any, role: str) -> None:
    first, *others = testbed.hosts.values()
    first.run("docker", "swarm", "init", "--advertise-addr", first.address)
    kind = "manager" if role == "scheduler" else "worker"
    token = first.run("docker", "swarm", "join-token", "--quiet", kind).strip()
    for host in others:
        host.run("docker", "swarm", "join", "--token", token, f"{first.address}:2377")

    def states() -> list[str]:
        return [node["Status"]["State"] for node in first.docker.api.nodes()]

    until(lambda: states() == ["ready"] * len(NAMES), what="ready nodes")


def measure(set_up: Callable[[Any, str], None], role: str) -> float:
    with (
        redirect_stdout(sys.stderr),  # the testbed prints the agents' logs
        tempfile.TemporaryDirectory() as folder,
        open_secure_testbed(Path(folder)) as testbed,
    ):
        testbed.add_hosts(*NAMES)
        began = time.monotonic()
        set_up(testbed, role)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each side, taken in turn")
    parser.add_argument("--role", choices=["scheduler", "worker"], default="scheduler")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    sides = {"serviced_sched": set_up_serviced_sched, "swarm": set_up_swarm}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(options.runs):
        for name, set_up in sides.items():
            seconds[name].append(round(measure(set_up, options.role), 1))
    medians = {f"{name}_s": median(runs) for name, runs in seconds.items()}
    print(json.dumps({"role": options.role} | medians | {"runs": seconds}))


if __name__ == "__main__":
    main()
