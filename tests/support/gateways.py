"""Schedulers and joined workers in one process, with real threads, sockets and TLS.

The runtimes are fake. Each scheduler is behind a relay, so that a test can make it fall silent.
"""

import socket
import time
from contextlib import ExitStack

from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import System
from serviced_sched.api.server import ApiServer
from serviced_sched.model.cluster import FORMAT_VERSION, Member
from serviced_sched.model.report import HostReport
from serviced_sched.security import certificates
from serviced_sched.security.identity_folder import Enrolment
from serviced_sched.store import layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Delete, Put
from serviced_sched.store.remote.store import RemoteStore
from tests.store.helpers import eventually
from tests.support.builders import G, networked_host
from tests.support.fake_runtime import FakeRuntime
from tests.support.identities import Issuer
from tests.support.operations import Commands
from tests.support.relay import Relay
from tests.support.waiting import until


def write(store, key, value, *, ephemeral=False):
    stored = store.read([key]).get(key)
    data = value if isinstance(value, bytes) else layout.encode(value)
    store.commit([Put(key, data, stored and stored.version, ephemeral)])


def member(name, **fields):
    """Returns the record of a joined worker's agent."""
    usual = Member(f"run of {name}", name, ("worker",), "", "secret", "", 30.0, FORMAT_VERSION)
    return replace(usual, **{"has_identity": True} | fields)


class Scheduler:
    """It keeps its address when it is started again."""

    def __init__(self, cluster, name):
        self.name, self._cluster = name, cluster
        self._listener = cluster.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        self._listener.setblocking(False)  # Or a new copy would make the last server block.
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.relay = cluster.enter_context(Relay(self.address))
        self.url = f"https://{self.relay.address}"
        self.folder, identity = cluster.issuer.enrol(cluster.folder, name, "scheduler")
        self.folder.save_enrolment(replace(self.folder.enrolment(), urls=(self.url,)))
        self.identity = replace(identity, urls=(self.url,))
        self.agent = self._server = None
        cluster.callback(self.stop)

    def start(self):
        cluster = self._cluster
        config = AgentConfig(
            self.name,
            cluster.folder,
            ("scheduler",),
            token="the-administrators-token",
            secret_keys=(cluster.issuer.secret_key,),
            identity=self.folder,
            session_timeout=cluster.session_timeout,
        )
        self.agent = Agent(config, cluster.connect(), "the store", cluster.system(self.name))
        self._server = ApiServer(self.agent, self._listener.dup())
        self.agent.start()
        self._server.start()
        until(lambda: self.agent.is_ready)

    def die(self):
        """Its hosts hear nothing more from it, not even that it has hung up."""
        self.relay.cut()
        self.stop()

    def stop(self):
        if self.agent:
            self._server.stop()
            self.agent.stop()
            self.agent = None


class JoinedCluster(ExitStack):
    def __init__(self, folder, connect, schedulers=("s1",), session_timeout=30.0):
        super().__init__()
        self.folder, self.connect, self.session_timeout = folder, connect, session_timeout
        self.issuer, self.store = Issuer(), connect()
        self.cache = StoreCache(self.store, time.time, lambda: None)
        self.operator = Commands(self.store, self.cache, time.time)
        self.folders, self.identities, self.runtimes, self.workers = {}, {}, {}, {}
        self.schedulers = {name: Scheduler(self, name) for name in schedulers}
        self.put(records.AUTHORITIES.key("hosts"), self.issuer.authority)
        for scheduler in self.schedulers.values():
            self.put(records.IDENTITIES.key(scheduler.name), scheduler.identity)
            scheduler.start()
        self.callback(lambda: [self.stop_worker(name) for name in list(self.workers)])

    @property
    def urls(self):
        return tuple(each.url for each in self.schedulers.values())

    def system(self, name):
        runtime = self.runtimes.setdefault(name, FakeRuntime(time.time))
        return System(runtime=lambda *_: runtime, images=lambda: None)

    def put(self, key, value):
        write(self.store, key, value)

    def get(self, kind, name):
        return layout.fetch(self.store, kind.key(name), kind.value_type, "")

    def delete(self, key):
        self.store.commit([Delete(key, self.store.read([key])[key].version)])

    def enrol(self, name, urls=None, pool="default", **options):
        folder, identity = self.issuer.enrol(self.folder, name, **options)
        folder.save_enrolment(Enrolment("worker", urls or self.urls))
        identity = replace(identity, pool=pool, receipt_key=f"key of {identity.id}")
        self.folders[name], self.identities[name] = folder, identity
        self.put(records.IDENTITIES.key(name), identity)
        return folder

    def reissue(self, name, life):
        key, signer = certificates.new_private_key(), self.issuer.authority.signer
        request, identity = certificates.signing_request(key), self.identities[name]
        certificate = certificates.issue_host_certificate(
            signer, self.issuer.keyring, request, identity, time.time(), life
        )
        self.folders[name].save_certificate(key, certificate)

    def open_store(self, name, *, wait=True):
        """Returns a session that has this host's own credentials."""
        store = RemoteStore(self.folders.get(name) or self.enrol(name), self.session_timeout)
        self.callback(store.close)
        if wait:
            eventually(store.read, [])
        return store

    def sign_in(self, name, **fields):
        """Returns a session that has registered its host, as an agent would, but runs nothing."""
        store = self.open_store(name)
        own = networked_host(name, pool=self.identities[name].pool, **fields)
        write(store, records.AGENTS.key(name), member(name), ephemeral=True)
        write(store, records.HOSTS.key(name), own)
        write(store, records.STATUS.key(name), HostReport(pulse=1, format=FORMAT_VERSION))
        return store

    def connections(self, name):
        """Returns the schedulers to which the host has an open connection."""
        running = (each for each in self.schedulers.values() if each.agent)
        return [
            each
            for each in running
            if any(not c.end_reason for c in each.agent.gateway._connections_of([name]))
        ]

    def start_worker(self, name, *, wait=True, **options):
        store = self.open_store(name, wait=False)
        config = AgentConfig(
            name,
            self.folder,
            ("worker",),
            identity=self.folders[name],
            session_timeout=self.session_timeout,
            cpu=8000,
            memory=16 * G,
            **options,
        )
        agent = self.workers[name] = Agent(config, store, "a gateway", self.system(name))
        agent.start()
        if wait:
            until(lambda: agent.is_ready)
        return agent

    def stop_worker(self, name):
        self.workers.pop(name).stop()

    def running(self, name):
        return [each for each in self.runtimes[name].observe() if each.state == "running"]
