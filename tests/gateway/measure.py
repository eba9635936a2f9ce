"""Measures what idle joined hosts cost one scheduler: `python -m tests.gateway.measure`.

The scheduler runs in this process, on a store in memory. Another process holds the connections.
Each has a session, watches its records, and pings as an agent does with the default timeout.
"""

import argparse
import asyncio
import multiprocessing
import resource
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from websockets.asyncio.client import connect

from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from serviced_sched.store.remote import protocol
from tests.simulation.memory_store import MemoryDatabase
from tests.support.gateways import JoinedCluster, member
from tests.support.waiting import until

TIMEOUT, SECONDS = 10.0, 20.0


async def be_host(address, folder, name, turn):
    record = Put(f"agents/{name}", layout.encode(member(name)), None, ephemeral=True)
    keys = tuple(f"{each}/{name}" for each in ("assignments", "hosts", "status"))
    messages = (
        protocol.Hello(name, 0, TIMEOUT),
        protocol.Call(1, protocol.Read((*keys, layout.CLUSTER, layout.SETTINGS), watch=True)),
        protocol.Call(2, protocol.Commit((protocol.Write.of(record),))),
    )
    async with turn:
        context = IdentityFolder(folder, name).scheduler_context()
        url = f"wss://{address}{protocol.ROUTE}"
        link = await connect(url, ssl=context, proxy=None, ping_interval=None)
        for message in messages:
            await link.send(protocol.encode(message))
            await link.recv()
    while True:
        await asyncio.sleep(TIMEOUT / 4)
        await link.send(protocol.encode(protocol.Ping()))
        await link.recv()


def be_hosts(address, folder, names):
    async def run():
        turn = asyncio.Semaphore(20)
        await asyncio.gather(*(be_host(address, folder, name, turn) for name in names))

    asyncio.run(run())


def show(label, database):
    began = time.process_time()
    time.sleep(SECONDS)
    cores = (time.process_time() - began) / SECONDS
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    sessions = sum(key.startswith("agents/h") for key in list(database.records))
    print(
        f"{label}: {sessions} sessions, {pages * resource.getpagesize() / 2**20:.0f} MiB, "
        f"{cores:.1%} of a core, {threading.active_count()} threads, {len(database.feeds)} feeds"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    names, database = [f"h{n}" for n in range(parser.parse_args().hosts)], MemoryDatabase()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with TemporaryDirectory() as folder, JoinedCluster(Path(folder), database.connect) as cluster:
        for name in names:
            cluster.enrol(name)
        show("before", database)
        arguments = cluster.schedulers["s1"].address, cluster.folder, names
        hosts = multiprocessing.get_context("spawn").Process(target=be_hosts, args=arguments)
        began = time.process_time()
        hosts.start()
        cluster.callback(hosts.kill)
        until(lambda: all(f"agents/{name}" in database.records for name in names), 300)
        print(f"admitting them: {time.process_time() - began:.1f} s of CPU")
        show("after", database)


if __name__ == "__main__":
    main()
