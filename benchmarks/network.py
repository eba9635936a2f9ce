"""Compares the cluster network between two hosts with the same tunnel set up by hand.

It also times how soon an instance that has become healthy gets a request from the other host, and
what the network daemon costs while nothing changes. It prints one line of JSON for each tunnel.

The hosts are those of the tests' testbed, so run it as root, from the repository's root:
python -m benchmarks.network
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from statistics import median, median_grouped
from typing import Any, NamedTuple

from docker.types import IPAMConfig, IPAMPool

from serviced_sched.agent.network import daemon
from tests.support.cluster_network import Inside
from tests.support.network import in_namespace
from tests.support.testbed import open_testbed
from tests.support.waiting import until

APP = "bench"
IDLE = {"image": "box:1", "command": ["sleep", "3600"], "stop_grace_period": 0, "stop_delay": 0}
_PINGS = 1000
_REQUEST_EVERY = 0.005
_TIMEOUT = 1200

# It answers with its host name. Its health check passes once /tmp/open exists, and the first pass
# creates /tmp/passed.
_SERVER = r"""
mkdir /tmp/cgi-bin
hostname >/tmp/index.html
cat >/tmp/cgi-bin/health <<'END'
#!/bin/sh
[ -e /tmp/open ] || exec printf 'Status: 503 Closed\r\n\r\n'
: >>/tmp/passed
echo
END
chmod +x /tmp/cgi-bin/health
exec httpd -f -p 8000 -h /tmp
"""


class End(NamedTuple):
    """A container. Programs of this machine run in its network namespace."""

    host: Any
    pid: int  # on that host

    def command(self, *words: str) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--net", *words]

    def run(self, *words: str) -> str:
        return str(self.host.run(*self.command(*words)))

    def path(self, name: str) -> Path:
        """A file below /proc/PID."""
        return Path(self.host.path(f"/proc/{self.pid}/{name}"))


def end_of(host: Any, container: str) -> End:
    return End(host, host.docker.api.inspect_container(container)["State"]["Pid"])


def instance(testbed: Any, service: str, index: int = 0) -> End:
    def running() -> list[Any]:
        return [each for each in testbed.docker.running(APP, service) if each.index == index]

    [container] = until(running, what=f"{service}/{index} to run")
    return end_of(testbed.hosts[container.host], container.id)


def set_up_by_hand(hosts: list[Any], kind: str, mtu: int) -> list[End]:
    """Host N has 10.20N.0.0/16, and its container 10.20N.1.2. There is no isolation."""
    keys = [subprocess.check_output(["wg", "genkey"], text=True).strip() for _ in hosts]
    ends = []
    for own, host in enumerate(hosts):
        other = 1 - own
        here, there, peer = f"10.20{own}", f"10.20{other}", hosts[other].address
        if kind == "wireguard":
            tunnel = f"""
                ip link add tunnel type wireguard || setsid wireguard-go tunnel >/dev/null 2>&1
                echo {keys[own]} | wg set tunnel private-key /dev/stdin listen-port 51820
                wg set tunnel peer $(echo {keys[other]} | wg pubkey) endpoint {peer}:51820 \
                    allowed-ips {there}.0.0/16
            """
            route = "dev tunnel"
        else:
            tunnel = f"ip link add tunnel type vxlan id 1 remote {peer} dstport 4789"
            route = f"via {there}.0.1 dev tunnel onlink"
        script = f"""
            {tunnel}
            ip address add {here}.0.1/32 dev tunnel
            ip link set tunnel mtu {mtu} up
            ip route add {there}.0.0/16 {route}
            iptables -w -I DOCKER-USER -s 10.200.0.0/15 -d 10.200.0.0/15 -j ACCEPT
            iptables -w -t nat -I POSTROUTING -s 10.200.0.0/15 -d 10.200.0.0/15 -j ACCEPT
        """
        ipam = IPAMConfig(pool_configs=[IPAMPool(f"{here}.1.0/24")])
        options = {"com.docker.network.driver.mtu": str(mtu)}
        host.docker.networks.create("by-hand", ipam=ipam, options=options)
        host.run("sh", "-ec", script)
        started = host.docker.containers.run("box:1", "sleep 3600", network="by-hand", detach=True)
        ends.append(end_of(host, started.id))
    return ends


def gigabits(client: End, server: End, address: str, seconds: int) -> float:
    """Each run has its own server, since iperf3 refuses a client that follows another at once."""
    listener = server.host.spawn(server.command("iperf3", "-s", "-1"), stdout=subprocess.DEVNULL)
    until(lambda: server.run("ss", "-Hlt", "sport", "5201"), what="iperf3 to listen")
    report = json.loads(client.run("iperf3", "--json", "--client", address, f"--time={seconds}"))
    if "error" in report:
        sys.exit(f"iperf3 to {address}: {report['error']}")
    listener.wait()
    return float(report["end"]["sum_received"]["bits_per_second"]) / 1e9


def round_trip_us(client: End, address: str) -> float:
    replies = client.run("busybox", "ping", "-A", "-c", str(_PINGS), address)
    # Ping rounds to a microsecond, which is 5% of a round trip through VXLAN.
    times = re.findall(r"time=([0-9.]+) ms", replies)
    return median_grouped(round(float(each) * 1000) for each in times)


def compare_traffic(testbed: Any, kind: str, runs: int, seconds: int) -> dict[str, float]:
    client, server = instance(testbed, "client"), instance(testbed, "server")
    mtu = json.loads(client.run("ip", "-json", "link", "show", "eth0"))[0]["mtu"]
    plain_client, plain_server = set_up_by_hand(testbed.add_hosts("c", "d"), kind, mtu)
    paths = {
        "by_hand": (plain_client, plain_server, "10.201.1.2"),
        "instance": (client, server, Inside(testbed, APP, "server").address),
        "service": (client, server, stable_address(testbed, "server")),
    }
    for path in paths.values():
        gigabits(*path, 1)  # or the first run would pay for handshakes and buffers
    names, figures = list(paths), {}
    speeds: dict[str, list[float]] = {name: [] for name in names}
    delays: dict[str, list[float]] = {name: [] for name in names}
    for run in range(runs):
        order = names[run % 3 :] + names[: run % 3]
        for name in order:
            speeds[name].append(gigabits(*paths[name], seconds))
        for name in order:
            sender, _, address = paths[name]
            delays[name].append(round_trip_us(sender, address))
    for unit, samples in ("gbit_s", speeds), ("round_trip_us", delays):
        for name in names:
            figures[f"{name}_{unit}"] = median(samples[name])
        for name in names[1:]:
            # Within each round, since the speed of shared cores drifts from one to the next.
            pairs = zip(samples[name], samples["by_hand"], strict=True)
            figures[f"{name}_{unit}_ratio"] = median(ours / plain for ours, plain in pairs)
    return figures


def stable_address(testbed: Any, service: str) -> str:
    [address] = until(lambda: Inside(testbed, APP, "client").resolve(service), what="its name")
    return str(address)


@contextmanager
def first_answers(client: End, address: str) -> Iterator[dict[str, float]]:
    """Makes requests continuously. Yields the time at which each instance first answered."""
    answered: dict[str, float] = {}
    stopping = threading.Event()

    def request() -> None:
        while not stopping.wait(_REQUEST_EVERY):
            with suppress(OSError), socket.create_connection((address, 8000), 0.2) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                with connection.makefile() as response:
                    answered.setdefault(response.read().partition("\n\n")[2], time.time())

    thread = threading.Thread(target=request)
    with in_namespace("net", client.path("ns/net")):
        thread.start()
    try:
        yield answered
    finally:
        stopping.set()
        thread.join()


def healthy_to_request(end: End, answered: dict[str, float]) -> float:
    passed = end.path("root/tmp/passed")
    until(passed.exists, what="a health check to pass")
    name = end.path("root/tmp/index.html").read_text()
    until(lambda: name in answered, what="the instance's first request")
    return answered[name] - passed.stat().st_mtime


def apply_server(testbed: Any, name: str, instances: int, first_line: str) -> None:
    check = {"http": {"port": 8000, "path": "/cgi-bin/health"}, "start_period": "1h"}
    service = {"name": name, "host": "b", "instances": instances, "healthcheck": check}
    testbed.apply(IDLE | service | {"command": ["sh", "-c", first_line + _SERVER]}, app=APP)


def scale_down(testbed: Any, service: str, count: int) -> None:
    testbed.client.scale(f"{APP}.{service}", count)
    api, label = testbed.hosts["b"].docker.api, f"serviced-sched.service={service}"
    until(lambda: len(api.containers(all=True, filters={"label": label})) == count)


def time_scale_ups(testbed: Any, count: int) -> list[float]:
    apply_server(testbed, "scaled", 1, "touch /tmp/open")
    testbed.settle(APP)
    delays = []
    with first_answers(instance(testbed, "client"), stable_address(testbed, "scaled")) as answered:
        for _ in range(count):
            testbed.client.scale(f"{APP}.scaled", 2)
            delays.append(healthy_to_request(instance(testbed, "scaled", 1), answered))
            scale_down(testbed, "scaled", 1)
    return delays


def time_late_instances(testbed: Any, count: int, age: int) -> list[float]:
    """Instance 0 is healthy throughout, or else the others would get requests before they are."""
    apply_server(testbed, "late", count + 1, "[ $SERVICED_SCHED_INDEX != 0 ] || touch /tmp/open")
    ends = {index: instance(testbed, "late", index) for index in range(count, 0, -1)}
    time.sleep(age)
    delays = []
    with first_answers(instance(testbed, "client"), stable_address(testbed, "late")) as answered:
        for index, end in ends.items():
            end.path("root/tmp/open").touch()
            delays.append(healthy_to_request(end, answered))
            scale_down(testbed, "late", index)  # so that the next one shares with instance 0 alone
    return delays


def summary(name: str, delays: list[float]) -> dict[str, float]:
    if min(delays) < 0:
        sys.exit("an instance got a request before it was healthy")
    return {f"{name}_median_s": median(delays), f"{name}_worst_s": max(delays)}


def daemon_cost(host: Any, seconds: int) -> dict[str, float]:
    """Measures the network daemon. Its CPU time includes that of the programs that it runs."""
    files = host.path("/proc").glob("[0-9]*/cmdline")
    [pid] = (file.parent.name for file in files if daemon.__name__ in _text_of(file))
    process = host.process(pid)
    before = sum(process.cpu_times()[:4])
    time.sleep(seconds)
    return {
        "daemon_idle_cpu_percent": (sum(process.cpu_times()[:4]) - before) / seconds * 100,
        "daemon_rss_mib": process.memory_info().rss / 2**20,
    }


def _text_of(file: Path) -> str:
    with suppress(OSError):  # the process has ended
        return file.read_text()
    return ""


def time_apps(testbed: Any, numbers: range) -> float:
    """Times from the first apply until every app's container is ready on the client's host."""
    began = time.monotonic()
    for number in numbers:
        testbed.apply(IDLE | {"name": "idle", "host": "a"}, app=f"app-{number}")
    while not all(row["settled"] for row in testbed.client.services()):
        if time.monotonic() - began > _TIMEOUT:
            sys.exit("gave up waiting for the apps")
        time.sleep(0.25)
    return time.monotonic() - began


def measure(testbed: Any, kind: str, options: argparse.Namespace) -> dict[str, float]:
    testbed.start("a", "b", network=kind)
    ends = {"client": "a", "server": "b"}
    testbed.deploy(*(IDLE | {"name": name, "host": host} for name, host in ends.items()), app=APP)
    figures = {}
    if options.apps:
        figures["apps_s"] = time_apps(testbed, range(options.apps))
        figures["one_more_app_s"] = time_apps(testbed, range(options.apps, options.apps + 1))
    figures |= compare_traffic(testbed, kind, options.runs, options.seconds)
    if kind == options.tunnels[0]:  # the rest does not depend on the tunnel
        figures |= daemon_cost(testbed.hosts["a"], options.wait)
        figures |= summary("scale_up", time_scale_ups(testbed, options.instances))
        figures |= summary("late", time_late_instances(testbed, options.instances, options.wait))
    return figures | {"load_after": os.getloadavg()[0]}


def main() -> None:
    parser, tunnels = argparse.ArgumentParser(description=__doc__), ["wireguard", "vxlan"]
    parser.add_argument("--tunnels", nargs="+", choices=tunnels, default=tunnels)
    parser.add_argument("--runs", type=int, default=9, help="runs of each path; gives medians")
    parser.add_argument("--seconds", type=int, default=1, help="length of each run of iperf3")
    parser.add_argument("--instances", type=int, default=20, help="instances to time, of each kind")
    parser.add_argument(
        "--wait", type=int, default=20, help="seconds of idling, and before an instance is healthy"
    )
    parser.add_argument("--apps", type=int, default=0, help="extra apps on the client's host")
    options = parser.parse_args()
    if min(options.runs, options.seconds, options.instances, options.wait) < 1 or options.apps < 0:
        parser.error("every count must be at least 1")
    if not shutil.which("iperf3"):
        sys.exit("install iperf3")
    for kind in options.tunnels:
        with (
            redirect_stdout(sys.stderr),  # the testbed prints the agents' logs
            tempfile.TemporaryDirectory() as folder,
            open_testbed(Path(folder)) as testbed,
        ):
            figures = measure(testbed, kind, options)
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps({"tunnel": kind} | rounded), flush=True)


if __name__ == "__main__":
    main()
