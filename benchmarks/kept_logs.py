"""Measures how much longer it takes to remove a container when its output is kept. It prints JSON.

It uses this machine's Docker. Run it from the repository's root: python -m benchmarks.kept_logs
"""

import json
import secrets
import tempfile
import time
from pathlib import Path
from statistics import median

import docker

from serviced_sched.agent.worker.kept_logs import KeptLogs
from serviced_sched.agent.worker.logs import LogKeeper
from serviced_sched.agent.worker.secrets import MaskedLogs
from serviced_sched.model.logs import DEFAULT_KEPT_BYTES
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import CopyRef
from tests.support.containers import imported_busybox, remove_cluster

ROUNDS = 5
LINES = (20, 100_000)  # of 100 bytes each


def removal_seconds(runtime: DockerRuntime, task: Task, keeper: LogKeeper | None) -> float:
    """The container has exited already, so that its own way of stopping does not count."""
    ref = CopyRef("bench.web", 0, time.time_ns())
    runtime.start(ref, task)
    while (seen := runtime.observe()[0]).state != "exited":
        time.sleep(0.1)
    start = time.monotonic()
    if keeper:
        keeper.remove(runtime, MaskedLogs(runtime, None), seen)
    else:
        runtime.remove(ref)
    return time.monotonic() - start


def main() -> None:
    client, cluster, results = docker.from_env(), secrets.token_hex(6), {}
    with imported_busybox(client) as image, tempfile.TemporaryDirectory() as folder:
        runtime = DockerRuntime(cluster, "bench", "127.0.0.1")
        kept = KeptLogs(Path(folder), cluster, DEFAULT_KEPT_BYTES)
        try:
            for lines in LINES:
                command = ("sh", "-c", f"yes {'x' * 99} | head -n {lines}")
                task = Task(image=image, command=command, network_mode="host")
                pairs = [
                    [removal_seconds(runtime, task, k) for k in (None, LogKeeper(kept, time.time))]
                    for _ in range(ROUNDS)
                ]
                plain, keeping = map(median, zip(*pairs, strict=True))
                size = min(each.size for each in kept.find(bool))
                results[lines] = {"plain": plain, "keeping": keeping, "kept_bytes": size}
        finally:
            remove_cluster(client, cluster)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
