"""Time this scheduler placing services on simulated hosts; print one JSON line.

ZooKeeper and one scheduler run, on loopback. No container is run. It needs java and Debian's
`zookeeper` package.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import harness
import rig

from serviced_sched import __version__


def check_rules(stored: Sequence[tuple[int, int]]) -> None:
    """Checks the rules of `--constrained` on (service, host) pairs."""
    if not all(rig.has_ssd(host) for _, host in stored):
        sys.exit("an instance is on a host that does not meet its `requires`")
    if len(set(stored)) < len(stored):
        sys.exit("two instances of a service share a host, against its anti-affinity")
    zones: dict[int, Counter[str]] = defaultdict(Counter)
    for service, host in stored:
        zones[service][rig.zone_of(host)] += 1
    for counts in ([own[zone] for zone in set(rig.ZONES)] for own in zones.values()):
        if max(counts) - min(counts) > 1:
            sys.exit(f"a service is spread over the zones as {counts}")


def main() -> None:
    args = rig.arguments(__doc__).parse_args()
    result: dict[str, Any] = {"peer": "serviced-sched", "load_before": harness.load()}
    result |= {"version": __version__, "constrained": args.constrained}
    result["requests"] = min(args.requests or args.services, args.services)
    with rig.started(args) as cluster:
        time.sleep(harness.SETTLE_S)
        servers = cluster.servers
        cpu, start = servers.cpu_s(), time.perf_counter()
        cluster.place_all()
        result |= harness.throughput(args, time.perf_counter() - start, servers.cpu_s() - cpu)
        result |= harness.single_latency(args, cluster.place_one)
        result["peak_rss_mib"] = servers.peak_rss_mib()
        stored = cluster.stored()
        result |= harness.verify(args, stored)
        if args.constrained:
            check_rules(stored)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
