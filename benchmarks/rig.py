"""A real ZooKeeper and real schedulers, with simulated hosts that have records but no worker."""

import argparse
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import harness
import msgspec
from harness import LOOPBACK, Api, Servers

from serviced_sched import __version__
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Host
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.store import election, layout
from serviced_sched.store.interface import Put, StoreUnavailable
from serviced_sched.store.zookeeper.store import ZooKeeperStore

ROOT = "/bench"
APP = "bench"
ZONES = "aaaaaabbbbbbbccccccc"  # so that zone a has 300 hosts of 1,000
# On two cores, the optimising compiler would take one of them from a JVM that has just started.
JVM_FLAGS = "-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"
SCHEDULER_SESSION_TIMEOUT = 10  # the default
SESSION_TIMEOUT = 40.0  # of the benchmark's own sessions, which must outlast a busy machine


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = harness.arguments(description)
    parser.add_argument("--classpath", default="/usr/share/java/zookeeper.jar")
    parser.add_argument(
        "--constrained",
        action="store_true",
        help="give every service a `requires`, a `spread` and an anti-affinity",
    )
    parser.add_argument(
        "--requests",
        type=harness.positive,
        help="divide the services among this many requests; by default each has its own",
    )
    parser.add_argument(
        "--enlarge", type=harness.positive, default=1, help="make hosts this many times as large"
    )
    return parser


def zone_of(host: int) -> str:
    return ZONES[host % len(ZONES)]


def has_ssd(host: int) -> bool:
    return host % 11 != 0


def host_record(index: int, enlarged: int = 1) -> Host:
    cpu, mebibytes = harness.host_size(index, enlarged)
    labels = {"zone": zone_of(index), "disk": "ssd" if has_ssd(index) else "hdd"}
    return Host(f"host-{index}", cpu, mebibytes << 20, labels=labels, runtimes=("docker",))


def definition(service: int, replicas: int, constrained: bool) -> dict[str, Any]:
    cpu, mebibytes = harness.demand(service)
    name = f"svc-{service}"
    plain = {"name": name, "image": "app", "instances": replicas}
    rules = {"requires": 'disk == "ssd"', "spread": ["zone"], "anti_affinity": [name]}
    return plain | {"cpu": cpu / 1000, "memory": f"{mebibytes}M"} | (rules if constrained else {})


def number_of(name: str) -> int:
    return int(name.rpartition("-")[2])


class _RawAssignments(msgspec.Struct):
    """A host's document with its assignments left undecoded, so that counting them is cheap."""

    assignments: list[msgspec.Raw] = msgspec.field(default_factory=list, name="copies")


class Watcher:
    """Counts the committed assignments, as a client of ZooKeeper."""

    def __init__(self, store: ZooKeeperStore) -> None:
        self.on_host = Counter[str]()
        self.total = self.writes = 0
        self._woken = threading.Event()
        self._feed = store.feed(self._woken.set, folders=[layout.ASSIGNMENTS])
        self.poll()

    def poll(self) -> None:
        self._woken.clear()
        for key, record in self._feed.poll().items():
            host = key.partition("/")[2]
            count = len(layout.decode(record.data, _RawAssignments).assignments) if record else 0
            self.total += count - self.on_host[host]
            self.on_host[host] = count
            self.writes += 1

    def until(self, is_done: Callable[[], bool]) -> None:
        self.poll()
        while not is_done():
            self._woken.wait()
            self.poll()


class Rig:
    def __init__(self, args: argparse.Namespace, servers: Servers, stack: ExitStack) -> None:
        self.args, self.servers, self._stack = args, servers, stack
        self._token = secrets.token_hex(16)
        (servers.dir / "token").write_text(self._token)
        [port] = harness.free_ports(1)
        self._address = f"{LOOPBACK}:{port}"
        (servers.dir / "zoo.cfg").write_text(
            f"dataDir={servers.dir / 'zookeeper'}\nclientPort={port}\nforceSync=yes\n"
            f"clientPortAddress={LOOPBACK}\ntickTime=500\nmaxSessionTimeout=60000\n"
            "admin.enableServer=false\n"
        )
        main_class = "org.apache.zookeeper.server.ZooKeeperServerMain"
        servers.start("zookeeper", "java", *JVM_FLAGS, "-cp", args.classpath, main_class, "zoo.cfg")
        self.zones = {zone: self.connect() for zone in sorted(set(ZONES))}  # a session for each
        self.api = self.start_scheduler("leader")
        servers.until(lambda: self.api.call("/v1/status")["leader"])
        self._status_versions: dict[int, int] = {}
        self._register_hosts()
        self.watcher = Watcher(self.connect())

    def connect(self) -> ZooKeeperStore:
        store = ZooKeeperStore(self._address, ROOT, SESSION_TIMEOUT)
        self._stack.enter_context(closing(store))

        def answers() -> bool:
            try:
                return store.read([layout.CLUSTER]) is not None
            except StoreUnavailable:
                return False

        self.servers.until(answers)
        return store

    def start_scheduler(self, name: str) -> Api:
        [port] = harness.free_ports(1)
        flags = {"zookeeper": self._address, "root": ROOT, "name": name, "role": "scheduler"}
        flags |= {"listen": f"{LOOPBACK}:{port}", "token-file": "token", "data-dir": name}
        flags |= {"session-timeout": str(SCHEDULER_SESSION_TIMEOUT)}
        options = (f"--{flag}={value}" for flag, value in flags.items())
        self.servers.start(name, sys.executable, "-m", "serviced_sched", "agent", *options)
        api = Api(port, token=self._token)
        self.servers.until(lambda: api.call("/readyz"))
        return api

    def submit(self, services: Iterable[int], replicas: int) -> None:
        entries = [definition(service, replicas, self.args.constrained) for service in services]
        self.api.call("/v1/apply", {"definitions": {"app": APP, "services": entries}})

    def place_all(self) -> None:
        args = self.args
        size = -(-args.services // (args.requests or args.services))
        shares = [range(args.services)[n : n + size] for n in range(0, args.services, size)]
        harness.parallel(lambda n: self.submit(shares[n], args.replicas), len(shares))
        self.watcher.until(lambda: self.watcher.total >= args.services * args.replicas)

    def place_one(self, service: int) -> None:
        before = self.watcher.total
        self.submit([service], 1)
        self.watcher.until(lambda: self.watcher.total > before)

    def await_other_leader(self, name: str) -> None:
        woken = threading.Event()
        with closing(self.zones["c"].feed(woken.set, keys=[election.LOCK])) as feed:
            while woken.wait():
                woken.clear()
                lock = feed.poll().get(election.LOCK)
                if lock and election.holder(lock).name != name:
                    return

    def stored(self) -> list[tuple[int, int]]:
        """Returns the service and the host of each assignment that is to run."""
        placed = [
            (assignment, host)
            for host, document in self.documents().items()
            for assignment in document.assignments
            if assignment.goal == "run"
        ]
        slots = {(assignment.service, assignment.index) for assignment, _ in placed}
        if len(slots) < len(placed):
            sys.exit("a slot has two assignments")
        return [(number_of(assignment.service), host) for assignment, host in placed]

    def documents(self) -> dict[int, HostAssignments]:
        """Reads each host's assignments from ZooKeeper, over a new session."""
        keys = (layout.key(layout.ASSIGNMENTS, f"host-{n}") for n in range(self.args.hosts))
        with closing(self.connect()) as store:
            records = store.read(keys)
        return {
            number_of(key): layout.decode(r.data, HostAssignments) for key, r in records.items()
        }

    def report(self, reports: Iterable[tuple[int, HostReport]]) -> None:
        """Writes the hosts' reports, as their workers would."""
        puts = []
        for host, report in reports:
            version = self._status_versions.get(host)
            self._status_versions[host] = pulse = 0 if version is None else version + 1
            data = layout.encode(msgspec.structs.replace(report, pulse=pulse + 1))
            puts.append(Put(layout.key(layout.STATUS, f"host-{host}"), data, version))
        for batch in layout.batches(puts):
            self.zones["c"].commit(batch)

    def _register_hosts(self) -> None:
        def records(index: int) -> Iterator[Put]:
            host = host_record(index, self.args.enlarge)
            run, secret = secrets.token_hex(8), secrets.token_hex(32)
            member = Member(run, run, ("worker",), "", secret, __version__, SESSION_TIMEOUT)
            yield Put(layout.key(layout.AGENTS, host.name), layout.encode(member), None, True)
            yield Put(layout.key(layout.HOSTS, host.name), layout.encode(host), None)

        hosts = range(self.args.hosts)
        harness.parallel(lambda n: self.zones[zone_of(n)].commit(list(records(n))), len(hosts))
        self.report((host, HostReport()) for host in hosts)
        self.servers.until(lambda: len(self.api.call("/v1/status")["agents"]) > len(hosts))


def running(assignments: Iterable[Assignment]) -> HostReport:
    """Returns the report that a worker sends once all its instances are ready."""
    return HostReport(
        {
            assignment.serial: AssignmentReport(
                "running",
                ready=True,
                container=secrets.token_hex(32),
                started_at=assignment.since + 0.5,
                ready_at=assignment.since + 1.5,
            )
            for assignment in assignments
        }
    )


@contextmanager
def started(args: argparse.Namespace) -> Iterator[Rig]:
    cpu = sum(harness.demand(service)[0] for service in range(args.services)) * args.replicas
    if cpu > sum(harness.host_size(host, args.enlarge)[0] for host in range(args.hosts)):
        sys.exit("the hosts cannot hold so much; pass --enlarge")
    with harness.supervised(args.timeout) as servers, ExitStack() as stack:
        yield Rig(args, servers, stack)
