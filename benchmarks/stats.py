"""Measures what samples of use cost a worker, and what they cost the leader. It prints JSON.

`worker` runs real containers on a Docker daemon of their own, so run it as root. It counts the CPU
time of an agent that only samples and sends, and that of dockerd, containerd and their shims, and
subtracts what they all use while nothing is sampled.

`leader` runs a real scheduler, whose simulated hosts send samples over TLS from another process.

Run it from the repository's root: python -m benchmarks.stats worker
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import socket
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qs, urlsplit

import httpx
import msgspec
import psutil

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.stats.collector import ROUTE
from serviced_sched.api.server import ApiServer
from serviced_sched.api.use_metrics import use_metrics
from serviced_sched.cli.launch.process import tune_interpreter
from serviced_sched.model.samples import SAMPLE_INTERVAL, Sample, SampleReport
from serviced_sched.runtime.docker.cgroups import Cgroups
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.meter import ContainerMeter
from serviced_sched.runtime.interface import CopyRef, Observed
from serviced_sched.runtime.processes import all_processes
from serviced_sched.runtime.supplies import CGROUP_ROOT
from serviced_sched.security.tls import KeyPair, server_context
from serviced_sched.store.sqlite import SqliteDatabase
from tests.dashboard.clusters import fill_large_cluster
from tests.support.certificates import CertificateAuthority
from tests.support.containers import imported_busybox
from tests.support.current_docker import ENGINE, SETTINGS
from tests.support.docker_host import DockerHost
from tests.support.stage import TOKEN, Stage
from tests.support.testbed import open_network
from tests.support.waiting import until

_TIMEOUT = 900
_Figures = dict[str, Any]
_processes = multiprocessing.get_context("spawn")


@contextmanager
def in_another_process(function: Callable[..., None], *arguments: object) -> Iterator[None]:
    process = _processes.Process(target=function, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def percent_of_a_core(clocks: list[Callable[[], float]], wait: Callable[[], object]) -> list[float]:
    began, before = time.monotonic(), [clock() for clock in clocks]
    wait()
    seconds = time.monotonic() - began
    return [100 * (clock() - start) / seconds for clock, start in zip(clocks, before, strict=True)]


def docker_clock(host: Any) -> Callable[[], float]:
    """Returns a clock of the CPU time of this host's dockerd, containerd and shims."""
    namespace, pids = host.path("/proc/1/ns/pid").readlink(), []
    for process in all_processes():
        with suppress(OSError, psutil.Error):
            is_own = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
            if is_own and process.name().startswith(("dockerd", "containerd")):
                pids.append(process.pid)
    # This is what clock_getcpuclockid returns. /proc would round each shim's time to 10 ms.
    return lambda: sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def read_samples(url: str, secret: str) -> None:
    headers = {"Authorization": f"Bearer {secret}"}
    while True:
        with httpx.stream("GET", url, headers=headers, timeout=None, trust_env=False) as response:
            for _ in response.raise_for_status().iter_raw():
                pass


@contextmanager
def sampling_agent(folder: Path, running: dict[Any, list[Observed]]) -> Iterator[Agent]:
    """Runs only the sampler and the API. Supervising the containers is not part of the cost."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(SqliteDatabase(folder / "store.sqlite")))
        agent = Agent(AgentConfig("w", folder, ("worker",)), database.connect(), "SQLite")
        stack.callback(agent.stop)
        agent.worker = SimpleNamespace(running=lambda: running)  # type: ignore[assignment]
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{ROUTE}"
        server = ApiServer(agent, listener)
        server.start()
        stack.callback(server.stop)
        if running:
            stack.enter_context(in_another_process(read_samples, url, agent.member.secret))
        yield agent


def cost_of_rounds(
    agent: Agent, clocks: list[Callable[[], float]], seconds: float
) -> tuple[list[float], float]:
    """Measures whole rounds, for at least this long. Returns the costs and the mean interval."""

    def wait_for_round() -> float:
        last = agent.sampler.last_round_time
        while agent.sampler.last_round_time == last:
            time.sleep(0.5)
        return agent.sampler.last_round_time

    def wait_for_rounds() -> None:
        while rounds[-1] - rounds[0] < seconds:
            rounds.append(wait_for_round())

    wait_for_round()  # The first two come early.
    rounds = [wait_for_round()]
    costs = percent_of_a_core(clocks, wait_for_rounds)
    return costs, (rounds[-1] - rounds[0]) / (len(rounds) - 1)


def measure_worker(folder: Path, count: int, seconds: float, is_current: bool) -> _Figures:
    with ExitStack() as stack:
        network = stack.enter_context(open_network())
        nodes, engine = (network.add("w"), network.add("hub")), (ENGINE, SETTINGS) * is_current
        host = stack.enter_context(closing(DockerHost("w", *nodes, folder, *engine)))
        host.power_on()
        host.start_docker()
        os.environ["DOCKER_HOST"] = host.docker_url
        image = stack.enter_context(imported_busybox(host.docker))

        def start(number: int) -> Observed:
            container = host.docker.containers.run(image, ["sleep", "86400"], detach=True)
            return Observed(CopyRef("bench.idle", number, number), container.id, "running")

        with ThreadPoolExecutor(4) as pool:
            containers = list(pool.map(start, range(count)))
        stack.callback(
            lambda: [host.docker.api.remove_container(c.id, force=True) for c in containers]
        )
        clocks = [time.process_time, docker_clock(host)]

        def measure_idle() -> list[float]:
            with sampling_agent(folder, {}):
                time.sleep(seconds / 4)  # Docker goes on working for a while after it was used.
                return percent_of_a_core(clocks, lambda: time.sleep(seconds))

        idle, ways = measure_idle(), {}
        for way, root in (("cgroups", CGROUP_ROOT), ("docker_api", folder / "no-cgroups")):
            meter = ContainerMeter(Engine(), Cgroups(root))
            with sampling_agent(folder, {meter: containers}) as agent:
                ways[way] = cost_of_rounds(agent, clocks, seconds)
                samples = agent.sampler.report().samples.values()
            if sum(each.cpu is not None and bool(each.memory) for each in samples) != count:
                raise SystemExit(f"{way}: not every container was measured")
        # An idle Docker's use varies. Subtracting the lower figure can only overstate the cost.
        idle = list(map(min, idle, measure_idle()))
        figures = {"containers": count, "docker": host.docker.version()["Version"]}
        figures["idle_percent"] = {"agent": round(idle[0], 2), "docker": round(idle[1], 2)}
        for way, (costs, interval) in ways.items():
            own, docker = (cost - before for cost, before in zip(costs, idle, strict=True))
            figures[way] = {
                "interval_s": round(interval, 1),
                "agent_percent": round(own, 2),
                "docker_percent": round(docker, 2),
                "percent": round(own + docker, 2),
            }
        return figures


def serve_samples(listener: socket.socket, pair: KeyPair, serials: int) -> None:
    """Answers for every simulated host, as often as a worker would."""
    samples = dict.fromkeys(range(1, serials + 1), Sample(0.1234, 123_456_789))
    line = msgspec.json.encode(SampleReport(samples, 0.5, SAMPLE_INTERVAL)) + b"\n"

    async def send(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            if not target.startswith(ROUTE):  # `apply` asks about images.
                return writer.close()
            spacing = float(parse_qs(urlsplit(target).query)["spacing"][0])
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            while True:
                writer.write(b"%x\r\n%s\r\n" % (len(line), line))
                await writer.drain()
                await asyncio.sleep(max(spacing, SAMPLE_INTERVAL))

    async def serve(context: ssl.SSLContext) -> None:
        await (await asyncio.start_server(send, sock=listener, ssl=context)).serve_forever()

    asyncio.run(serve(server_context(pair)))


def measure_leader(folder: Path, hosts: int, seconds: float) -> _Figures:
    tune_interpreter()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if 8 * hosts > most_files:
        raise SystemExit(f"{hosts} hosts need a limit of {8 * hosts} open files; see `ulimit -Hn`")
    authority, services = CertificateAuthority(folder / "ca"), max(1, hosts // 10)
    listener, stage = socket.create_server(("127.0.0.1", 0)), Stage(folder, ca_file=authority.file)
    stage.hosts_url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    pair = authority.issue("worker", "127.0.0.1")
    with listener, in_another_process(serve_samples, listener, pair, 30), stage:
        agent, clocks = stage.agent, [time.process_time]
        is_leading, agent.samples._is_leading = agent.samples._is_leading, lambda: False
        fill_large_cluster(stage, hosts, min(100, 10 * hosts), services, wait=False)
        while not all(row["settled"] for row in stage.client.services()):
            time.sleep(2)
        snapshot = agent.cache.fresh_snapshot()
        [idle] = percent_of_a_core(clocks, lambda: time.sleep(seconds))
        busy = [name for name, each in snapshot.host_assignments.items() if each.assignments]
        began, memory = time.monotonic(), psutil.Process().memory_info().rss
        agent.samples._is_leading = is_leading
        until(lambda: all(each.samples for each in agent.samples.latest(busy).values()), _TIMEOUT)
        connected = time.monotonic() - began
        [collecting] = percent_of_a_core(clocks, lambda: time.sleep(seconds))
        memory = psutil.Process().memory_info().rss - memory

        def cpu_seconds_of(work: Callable[[], object]) -> float:
            def once() -> float:
                before = time.process_time()
                work()
                return time.process_time() - before

            return round(median(once() for _ in range(5)), 3)

        headers = {"Authorization": f"Bearer {TOKEN}"}
        return {
            "hosts": len(busy),
            "instances": sum(1 for _ in snapshot.assignments()),
            "connect_s": round(connected, 1),
            "percent": round(collecting - idle, 1),
            "memory_mib": round(memory / 1024**2),
            "use_metrics_cpu_s": cpu_seconds_of(
                lambda: list(use_metrics(snapshot, agent.samples.latest(snapshot.hosts)))
            ),
            "scrape_cpu_s": cpu_seconds_of(
                lambda: stage.http.get("/metrics", headers=headers, timeout=60).raise_for_status()
            ),
            "stats_cpu_s": cpu_seconds_of(stage.client.stats),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["worker", "leader"])
    parser.add_argument("--containers", type=int, default=100)
    parser.add_argument("--current-docker", action="store_true", help="the tests' newer Docker")
    parser.add_argument("--hosts", type=int, default=1000, help="each with ten instances")
    parser.add_argument("--seconds", type=float, default=120, help="of each measurement")
    options = parser.parse_args()
    if min(options.containers, options.hosts, options.seconds) <= 0:
        parser.error("every number must be above 0")
    with tempfile.TemporaryDirectory() as name:
        if options.side == "worker":
            figures = measure_worker(
                Path(name), options.containers, options.seconds, options.current_docker
            )
        else:
            figures = measure_leader(Path(name), options.hosts, options.seconds)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
