"""Hosts in one process that enrol and join as real ones do, with real threads, sockets and TLS.

The runtimes are fake.
"""

import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count

from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.identity import schedulers
from serviced_sched.agent.identity.enrol import enrol_scheduler
from serviced_sched.agent.identity.join import join_cluster
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.system import System
from serviced_sched.api.server import ApiServer
from serviced_sched.client import Client
from serviced_sched.client.destination import Destination
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.model.joining import RENEWAL_ROUTE, Renewal, RenewalRequest
from serviced_sched.security.certificates import new_private_key, signing_request
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.security.private_files import write_private
from serviced_sched.security.tls import named_context
from serviced_sched.store import layout, records
from serviced_sched.store.backup import Copier
from serviced_sched.store.interface import Check, Record
from serviced_sched.store.remote.store import RemoteStore
from serviced_sched.store.restore import restore
from tests.simulation.memory_store import MemoryDatabase
from tests.support.builders import G, networked_host
from tests.support.fake_runtime import FakeRuntime
from tests.support.waiting import until

SESSION_TIMEOUT = 20.0


class _ConfigWithTunnel(AgentConfig):
    """The host registers a WireGuard key, although nothing sets up a tunnel."""

    def measure_host(self):
        tunnel = networked_host(self.name)
        return replace(super().measure_host(), address=tunnel.address, network=tunnel.network)


class Host:
    """It keeps its port, its folder and its containers while its agent is stopped."""

    def __init__(self, cluster, name, data_dir):
        self.cluster, self.name, self.data_dir = cluster, name, data_dir
        self.folder, self.runtime = IdentityFolder(data_dir, name), FakeRuntime(time.time)
        self._port = cluster.enter_context(socket.socket())  # It refuses connections.
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port.bind(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{self._port.getsockname()[1]}"
        self.runtime.behave("web:1", output=f"hello from {name}\n".encode())
        self.agent = self._server = None
        cluster.callback(self.stop)

    @property
    def keys(self):
        path = self.folder.secret_key_file
        return tuple(path.read_text().split()) if path.exists() else ()

    @property
    def identity(self):
        return self.cluster.get(records.IDENTITIES, self.name)

    def set_keys(self, *keys):
        write_private(self.folder.secret_key_file, "\n".join(keys))

    def enrol(self):
        store, keyring = self.cluster.store, Keyring(self.keys, self.name)
        return enrol_scheduler(
            store, self.folder, keyring, self.name, [], [self.url], manages_zookeeper=False
        )

    def join(self, token, **options):
        return join_cluster(token, self.folder, self.name, ["127.0.0.1"], [self.url], **options)

    def start(self, *, wait=True, has_tunnel=False, **options):
        is_joined = self.folder.has_joined
        is_worker = is_joined and self.folder.enrolment().role == "worker"
        defaults = {"roles": ("worker",) if is_worker else ("scheduler",), "token": "shared-token"}
        config = (_ConfigWithTunnel if has_tunnel else AgentConfig)(
            self.name,
            self.data_dir,
            secret_keys=self.keys,
            identity=self.folder if is_joined else None,
            session_timeout=SESSION_TIMEOUT,
            url=self.url,
            cpu=8000,
            memory=16 * G,
            **defaults | options,
        )
        store = RemoteStore(self.folder, SESSION_TIMEOUT) if is_worker else self.cluster.connect()
        system = System(runtime=lambda *_: self.runtime, images=lambda: None)
        self.agent = Agent(config, store, "the store", system)
        listener = socket.create_server(self._port.getsockname(), reuse_port=True)
        self._server = ApiServer(self.agent, listener)
        self.agent.start()
        self._server.start()
        if wait:
            until(lambda: self.agent.is_ready)
        return self

    def stop(self):
        if self.agent:
            self._server.stop()
            self.agent.stop()
            self.agent = None

    def restart(self, **options):
        self.stop()
        until(self._is_port_closed)
        return self.start(**options)

    def client(self, token=None):
        """Returns a client of this agent alone, which trusts the CAs that the host has now."""
        token = token or self.folder.token_file.read_text().strip()
        return self.cluster.enter_context(Client(self.url, token, ca_file=self.folder.ca_file))

    def ask_to_renew(self):
        """Calls the first scheduler with this host's certificate."""
        context = named_context(
            SCHEDULER_NAME, self.cluster.first.folder.cas(), self.folder.key_pair
        )
        request = RenewalRequest(self.cluster.authority.ids, signing_request(new_private_key()))
        return schedulers.call(self.cluster.first.url + RENEWAL_ROUTE, context, request, Renewal)

    def saved_authority(self):
        with closing(SavedState(self.data_dir / f"{self.name}.state")) as saved:
            return saved.state.authority

    def running(self):
        return [each.ref for each in self.runtime.observe() if each.state == "running"]

    def _is_port_closed(self):
        with socket.socket() as probe:
            return probe.connect_ex(self._port.getsockname()) != 0


class Cluster(ExitStack):
    """It starts with one scheduler, `first`, whose client is `admin`."""

    def __init__(self, path):
        super().__init__()
        self.path, self.database = path, MemoryDatabase()
        self.connect = self.database.connect
        self.store = self.connect()
        self.first = first = self.host("s1")
        first.set_keys(new_key())
        first.enrol()
        self.admin = first.start().client()

    def host(self, name, machine=""):
        """Returns a host that has not joined."""
        return Host(self, name, self.path / (machine or name))

    def token(self, role="worker", **options):
        return self.admin.create_join_token(role, **options)["token"]

    def add(self, name, role="worker", **options):
        host = self.host(name)
        host.join(self.token(role))
        return host.start(**options)

    def get(self, kind, name):
        return layout.fetch(self.store, kind.key(name), kind.value_type, "")

    @property
    def authority(self):
        return self.get(records.AUTHORITIES, "hosts")

    def run_on(self, *hosts):
        """Runs an instance on each host, and returns their ids."""
        services = [{"name": each.name, "image": "web:1", "host": each.name} for each in hosts]
        self.admin.apply({"services": services})
        until(lambda: all(each.running() for each in hosts))
        return [f"{each.name}-{each.running()[0].serial}" for each in hosts]

    def checkpoint(self, how):
        """Returns a function that takes the store back to its present state.

        That is by a `rollback`, by a `restore` into a store that was wiped, or by a `rewind`.
        """
        if how == "rewind":
            return partial(self._rewind, self.contents())
        backup = Copier(self.store).take()

        def go_back():
            if how == "restore":
                self._rewind({})
            restore(self.store, backup, replace=True)

        return go_back

    def contents(self):
        """Returns what a copy of the store's disk would hold, without the sessions."""
        with self.database.lock:
            stored = self.database.records.items()
            return {key: each for key, each in stored if not key.startswith(("leader/", "agents/"))}

    def _rewind(self, contents):
        """Takes the store back at once, with nothing that marks it as restored."""
        with self.database.lock:
            now = self.contents()
            changes = dict.fromkeys(now) | {
                key: Record(
                    each.data,
                    each.version if key == layout.INTENT_HEAD else now.get(key, each).version + 1,
                )
                for key, each in contents.items()
            }
            self.database.change(changes)

    def finish_rotation(self):
        until(lambda: not self.authority.is_rotating)


@contextmanager
def under_load(*requests):
    """Repeats each request on a thread of its own. Each must succeed every time."""
    stopping, failures, counts = threading.Event(), [], [0] * len(requests)

    def repeat(number):
        while not stopping.wait(0.02):
            try:
                requests[number]()
                counts[number] += 1
            except Exception as error:
                failures.append(f"request {number}: {error!r}")

    threads = [threading.Thread(target=repeat, args=(n,)) for n in range(len(requests))]
    for thread in threads:
        thread.start()
    try:
        until(lambda: failures or all(counts))
        yield counts
        before = counts.copy()
        until(lambda: failures or all(map(int.__gt__, counts, before)))
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert not failures, f"{len(failures)} of {sum(counts)} failed: {failures[:5]}"


def requests_of_all_kinds(schedulers, workers, instances):
    """Returns writes and relayed logs for each scheduler, and gateway traffic for each worker.

    Each API request has a new connection, and trusts only the CAs that the cluster has now. Each
    scheduler is asked alone, so that no failure is hidden by asking another.
    """
    cas, numbers = schedulers[0].folder.cas(), count()

    def call_api(host):
        with Client(Destination((host.url,), "shared-token", cas)) as client:
            client.configure({"max-running-jobs": 20 + next(numbers) % 7})
        with Client(Destination((host.url,), "shared-token", cas)) as client:
            for instance in instances:
                assert b"".join(client.logs(instance)).startswith(b"hello from")

    def use_gateway(host):
        key, store = records.HOSTS.key(host.name), host.agent.store
        store.commit([Check(key, store.read([key])[key].version)])

    return [
        *(partial(call_api, each) for each in schedulers),
        *(partial(use_gateway, each) for each in workers),
    ]
