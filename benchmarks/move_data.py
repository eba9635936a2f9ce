"""Measures how long a move of data stops a service, and how fast it copies, beside plain rsync.

Two joined hosts each have a Docker daemon. A service rewrites 1% of its volume every minute, and
all of that 1% again when it is told to stop, so that the final round has all of it to send. The
volume is either many files, or two large ones in which 8 KiB pages change, as in a database.

- A pause lasts from the old container's exit to the new one's start, by Docker's events.
- `link` compares the rates at which the target's network card receives the first copy. Plain rsync
  talks to an rsync daemon, with no encryption, while the same service writes.
- `whole` compares all of plain rsync's time with the time from `reschedule` until the service is
  told to stop. That includes measuring, writing to disk and every further round.

It prints one line of JSON for each layout and link, with medians. The hosts are those of the tests'
testbed, so run it as root, from the repository's root: python -m benchmarks.move_data
"""

import argparse
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from tests.support.secure_testbed import open_secure_testbed
from tests.support.waiting import until

MIB, PAGE = 1024**2, 8192
RSYNC_PORT = 8730
PATIENCE = 1800
# It writes only while the file `go` exists, so that the two copies can be compared after a move.
WRITER = """
cd /data
change() { dd if=/dev/urandom of=$1 bs=$2 seek=$3 count=1 conv=notrunc 2>/dev/null; }
finish() { [ ! -e go ] || while read place; do change $place; done <plan; rm -f go; exit; }
trap finish TERM
until [ -e go ]; do usleep 100000; done
rest=$((60000000 / $(wc -l <plan)))
while :; do while read place; do change $place; usleep $rest & wait; done <plan; done
"""


def fill(folder: Path, size: int, file_size: int, unit: int) -> None:
    """Writes the files, and the plan: the file, size and number of each unit that is to change."""
    names = [f"{number // 256}/{number}" for number in range(size // file_size)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("wb") as file:
            for start in range(0, file_size, MIB):
                file.write(os.urandom(min(MIB, file_size - start)))
    places = [f"{name} {unit} {number}\n" for name in names for number in range(file_size // unit)]
    chosen = random.Random(1).sample(places, -(-len(places) // 100))
    (folder / "plan").write_text("".join(chosen))
    os.sync()


class Service:
    def __init__(self, testbed: Any) -> None:
        self._testbed = testbed
        self.app = testbed.deploy(
            {
                "name": "db",
                "image": "box:1",
                "command": ["sh", "-c", WRITER],
                "stop_grace_period": "10m",
                "volumes": [{"source": "data", "target": "/data"}],
            }
        )
        self.key, self._label = f"{self.app}.db", f"serviced-sched.app={self.app}"
        (row,) = testbed.client.instances(app=self.app)
        self.source = testbed.hosts[row["host"]]
        (self.target,) = (host for host in testbed.hosts.values() if host is not self.source)

    def folder_on(self, host: Any) -> Path:
        (volume,) = host.docker.api.volumes(filters={"label": self._label})["Volumes"]
        return Path(volume["Mountpoint"])

    def start_writing(self) -> None:
        go = self.folder_on(self.source) / "go"
        go.touch()
        until(lambda: go.stat().st_ctime < time.time() - 3)  # as a service in use

    def wait_for_replacement(self, since: float) -> dict[str, float]:
        """Returns when the old container got its signal and exited, and the new one started."""

        def events() -> dict[str, float] | None:
            if any(job["state"] == "failed" for job in self._testbed.client.jobs()):
                raise RuntimeError(f"a job has failed: {self._testbed.client.jobs()}")
            time.sleep(1)  # Asking more often would take CPU from what is being measured.
            found: dict[str, float] = {}
            for host in (self.source, self.target):
                wanted = {"type": "container", "label": self._label}
                for event in host.docker.api.events(since, time.time(), wanted, decode=True):
                    found.setdefault(event["Action"], event["timeNano"] / 1e9)
            return found if {"kill", "die", "start"} <= found.keys() else None

        times: dict[str, float] = until(events, PATIENCE, "a new container")
        self._testbed.settle(self.app)
        return times

    def remove(self) -> None:
        folders = [self.folder_on(host) for host in (self.source, self.target)]
        self._testbed.run("remove", self.key, "--wait")
        for folder in folders:
            shutil.rmtree(folder)
            folder.mkdir()


@contextmanager
def shaped(hosts: list[Any], mbit: int) -> Iterator[None]:
    queue = ["root", "tbf", "rate", f"{mbit}mbit", "burst", "512kb", "latency", "20ms"]
    for host in hosts if mbit else ():
        host.run("tc", "qdisc", "add", "dev", "eth0", *queue)
    yield
    for host in hosts if mbit else ():
        host.run("tc", "qdisc", "delete", "dev", "eth0", "root")


@contextmanager
def link_rate(host: Any, size: int, rates: list[float]) -> Iterator[None]:
    """Adds the MiB/s at which the host receives from 2% to 98% of `size`."""
    samples, is_done = [], threading.Event()

    def sample() -> None:
        while True:
            counters = host.path("/proc/1/net/dev").read_text().partition("eth0:")[2]
            samples.append((time.monotonic(), int(counters.split()[0])))
            if is_done.wait(0.01) and samples[-1][1] - samples[0][1] >= size:
                return

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    yield
    is_done.set()
    thread.join(10)
    first, last = (
        next(each for each in samples if each[1] - samples[0][1] >= share * size)
        for share in (0.02, 0.98)
    )
    rates.append((last[1] - first[1]) / (last[0] - first[0]) / MIB)


def plain_rsync(service: Service, size: int, rates: list[float]) -> float:
    """Returns the seconds that it took."""
    source, target = service.source, service.target

    def is_listening() -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex((target.address, RSYNC_PORT))

    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "rsyncd.conf")
        config.write_text(f"[copy]\npath = {folder}\nread only = no\nuid = 0\ngid = 0\n")
        listen = (f"--address={target.address}", f"--port={RSYNC_PORT}")
        command = ["rsync", "--daemon", "--no-detach", f"--config={config}", *listen]
        daemon = target.spawn(command, stdin=subprocess.DEVNULL)
        try:
            until(is_listening, what="rsync's daemon")
            url = f"rsync://{target.address}:{RSYNC_PORT}/copy/data/"
            data = service.folder_on(source)
            with link_rate(target, size, rates):
                began = time.monotonic()
                source.run("rsync", "-a", f"{data}/", url)
                return time.monotonic() - began
        finally:
            daemon.terminate()
            daemon.wait()


def measure(testbed: Any, size: int, file_size: int, unit: int) -> dict[str, float]:
    service, rates = Service(testbed), list[float]()
    fill(service.folder_on(service.source), size, file_size, unit)

    service.start_writing()
    since = time.time()
    testbed.run("restart", service.key)
    restart = service.wait_for_replacement(since)

    service.start_writing()
    plain_seconds = plain_rsync(service, size, rates)
    os.sync()
    [expected] = testbed.client.reschedule(service.key, 0, dry_run=True)["data"]
    with link_rate(service.target, size, rates):
        since = time.time()
        testbed.client.reschedule(service.key, 0, to=service.target.name)
        move = service.wait_for_replacement(since)

    old, new = (f"{service.folder_on(host)}/" for host in (service.source, service.target))
    if differences := subprocess.check_output(["rsync", "-nacHi", "--delete", old, new], text=True):
        raise RuntimeError(f"the copy differs:\n{differences}")
    service.remove()
    restart_pause, move_pause = restart["start"] - restart["die"], move["start"] - move["die"]
    return {
        "restart_pause_s": restart_pause,
        "move_pause_s": move_pause,
        "extra_pause_s": move_pause - restart_pause,
        "expected_extra_pause_s": expected["pause"],
        "rsync_link_mib_s": rates[0],
        "move_link_mib_s": rates[1],
        "link_ratio": rates[1] / rates[0],
        "rsync_whole_s": plain_seconds,
        "move_whole_s": move["kill"] - since,
        "whole_ratio": plain_seconds / (move["kill"] - since),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the volume's size")
    parser.add_argument("--file-kib", type=int, default=256, help="the size of each of many files")
    parser.add_argument("--layout", choices=["files", "pages"], action="append")
    parser.add_argument("--mbit", type=int, action="append", help="0 for a link that is not shaped")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    size, file_size = options.mib * MIB, options.file_kib * 1024
    if options.runs < 1 or options.mib < 16 or file_size < 1 or size % file_size:
        parser.error("--runs must be at least 1, and --mib at least 16 and a multiple of the file")
    layouts, output = {"files": (file_size, file_size), "pages": (size // 2, PAGE)}, sys.stdout
    with (
        redirect_stdout(sys.stderr),  # the testbed prints the agents' logs
        tempfile.TemporaryDirectory() as folder,
        open_secure_testbed(Path(folder)) as testbed,
    ):
        hosts = testbed.add_hosts("a", "b")
        testbed.bootstrap("a")
        testbed.join_hosts("b")
        for mbit in options.mbit or (1000, 0):
            for layout in options.layout or layouts:
                with shaped(hosts, mbit):
                    runs = [measure(testbed, size, *layouts[layout]) for _ in range(options.runs)]
                medians = {key: round(median(run[key] for run in runs), 2) for key in runs[0]}
                extra = [round(run["extra_pause_s"], 2) for run in runs]
                row = {"layout": layout, "mbit": mbit, "mib": options.mib} | medians
                print(json.dumps(row | {"extra_pauses_s": extra}), file=output, flush=True)


if __name__ == "__main__":
    main()
