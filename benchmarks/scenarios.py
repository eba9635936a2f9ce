"""Time this scheduler through a lost zone or a lost leader, or measure it idle; one JSON line.

Each scenario first places the work of `throughput.py`, which the simulated hosts then
report as running.
"""

import json
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import rig
from msgspec.structs import replace

from serviced_sched.agent.worker import load

Result = dict[str, Any]

_IDLE_SECONDS = 60
_GRACE = 1


def settle(cluster: rig.Rig) -> None:
    documents = cluster.documents()
    cluster.report(
        (host, rig.running(document.assignments)) for host, document in documents.items()
    )
    cluster.api.call("/v1/brake")  # any answer waits until the reports have been read
    time.sleep(harness.SETTLE_S)


def zone(cluster: rig.Rig) -> Result:
    """Times from the request to release the brake until the last replacement is committed."""
    pool = {"name": "default", "grace": f"{_GRACE}s"}
    cluster.api.call("/v1/apply", {"definitions": {"pools": [pool]}})
    watcher = cluster.watcher
    lost = [f"host-{n}" for n in range(cluster.args.hosts) if rig.zone_of(n) == "a"]
    wanted, stranded = watcher.total, sum(watcher.on_host[host] for host in lost)
    cluster.zones["a"].close()
    cluster.servers.until(lambda: cluster.api.call("/v1/brake"))
    time.sleep(_GRACE + harness.SETTLE_S)
    watcher.poll()
    if sum(watcher.on_host[host] for host in lost) != stranded:
        sys.exit("the brake did not hold")

    start = time.perf_counter()
    cluster.api.call("/v1/brake/release", {})
    watcher.until(lambda: watcher.total >= wanted and not any(map(watcher.on_host.get, lost)))
    seconds = time.perf_counter() - start
    return {"hosts_lost": len(lost), "replaced": stranded, "seconds": round(seconds, 3)}


def failover(cluster: rig.Rig) -> Result:
    """Times from each signal to the leader until a standby commits the next placement."""
    result, leader = Result(), "leader"
    for number, stop in enumerate((signal.SIGTERM, signal.SIGKILL)):
        standby = f"standby-{number}"
        cluster.api = cluster.start_scheduler(standby)
        cluster.api.call("/v1/brake")
        time.sleep(harness.SETTLE_S)
        result["peak_rss_mib"] = result.get("peak_rss_mib", {}) | cluster.servers.peak_rss_mib()
        with cluster.servers.running.pop(leader) as process:
            start = time.perf_counter()
            process.send_signal(stop)
            # Until the lock has changed hands, the old leader might be the one to place it.
            cluster.await_other_leader(leader)
            cluster.place_one(cluster.args.services + number)
            result[f"{stop.name.lower()}_s"] = round(time.perf_counter() - start, 3)
        leader = standby
    result["peak_rss_mib"] |= cluster.servers.peak_rss_mib()
    return result | {"added": 2, "session_timeout_s": rig.SCHEDULER_SESSION_TIMEOUT}


def idle(cluster: rig.Rig) -> Result:
    """Every host's load changes as often as a worker would ever report it."""
    reports = [(host, rig.running(each.assignments)) for host, each in cluster.documents().items()]
    cpu_s = partial(cluster.servers.cpu_s, "leader")
    cluster.watcher.poll()
    count = round(_IDLE_SECONDS / load.INTERVAL * len(reports))
    writes, cpu, start = cluster.watcher.writes, cpu_s(), time.perf_counter()
    for number in range(count):
        time.sleep(max(0, start + _IDLE_SECONDS * number / count - time.perf_counter()))
        host, report = reports[number % len(reports)]
        cluster.report([(host, replace(report, load=number % 19 / 20))])
    share = (cpu_s() - cpu) / (time.perf_counter() - start)
    cluster.watcher.poll()
    return {
        "status_writes": count,
        "seconds": _IDLE_SECONDS,
        "leader_cpu_percent": round(100 * share, 1),
        "assignments_written": cluster.watcher.writes - writes,
    }


SCENARIOS: dict[str, Callable[[rig.Rig], Result]] = {f.__name__: f for f in (zone, failover, idle)}


def main() -> None:
    parser = rig.arguments(__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    args = parser.parse_args()
    result: Result = {"scenario": args.scenario, "load_before": harness.load()}
    result |= {"hosts": args.hosts, "instances": args.services * args.replicas}
    with rig.started(args) as cluster:
        cluster.place_all()
        settle(cluster)
        result |= SCENARIOS[args.scenario](cluster)
        result |= harness.verify(args, cluster.stored(), singles=result.get("added", 0))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
