"""Real agents and the real HTTP application in one process, on a virtual clock.

The store is SQLite and the runtimes are fake. No socket is opened, and nothing is random.
"""

import os
import secrets
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from hashlib import sha256
from unittest.mock import patch

import httpx
import msgspec
from anyio.from_thread import start_blocking_portal
from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import System
from serviced_sched.api.server import make_app
from serviced_sched.model.network_paths import Arrivals, SendResult
from serviced_sched.store.interface import Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.builders import G, networked_host
from tests.support.fake_runtime import FakeRuntime
from tests.support.simulation import Inline

ADMIN_TOKEN = "the-administrators-token"
START = 1_800_000_000.0
SECRET_KEY = "k" * 32
MOST_TURNS = 200


class NetworkedSettings(AgentConfig):
    """The host registers with the cluster network, but runs no network daemon."""

    def measure_host(self):
        own = networked_host(self.name)
        return replace(super().measure_host(), network=own.network, address=own.address)


class ManualLoop:
    """An agent's loop that takes a step only when the cluster tells it to."""

    is_running = True

    def __init__(self, step):
        self.step, self.is_woken = step, False

    def wake(self):
        self.is_woken = True

    def stop(self, timeout=None):
        self.is_running = False


class RecordingStore:
    """A store that also keeps the last bytes of each key, even after the key is deleted."""

    def __init__(self, store, written):
        self._store, self._written = store, written

    def commit(self, operations):
        self._store.commit(operations)
        self._written.update({put.key: put.data for put in operations if isinstance(put, Put)})

    def __getattr__(self, name):
        return getattr(self._store, name)


class VirtualCluster:
    def __init__(self, folder, database):
        self.now = START
        self.agents, self.runtimes = {}, {}
        self.written = {}
        self.request = None  # takes the arguments of `httpx.request`
        self._folder, self._database = folder, database
        self._loops, self._behaviours = [], {}

    def clock(self):
        return self.now

    def add_host(self, name, roles=("worker",), **options):
        runtime = self.runtimes[name] = FakeRuntime(self.clock)
        runtime.behaviours = self._behaviours
        defaults = {"cpu": 8000, "memory": 16 * G, "runtimes": ("docker", "process")}
        settings = NetworkedSettings(
            name, self._folder, roles, ADMIN_TOKEN, secret_keys=(SECRET_KEY,), **defaults | options
        )
        system = System(
            clock=self.clock,
            steady=self.clock,
            loop=self._new_loop,
            executor=lambda *_: Inline(),
            runtime=lambda kind, *_: runtime if kind == "docker" else FakeRuntime(self.clock),
            images=lambda: None,
            random_hex=lambda size: sha256(name.encode()).hexdigest()[: 2 * size],
            cpu_seconds=lambda: (0.0, 0.0),
        )
        store = RecordingStore(self._database.connect(), self.written)
        self.agents[name] = Agent(settings, store, "SQLite", system)
        self.run(0)

    def behave(self, image, **behaviour):
        """Sets how an image behaves on every host."""
        next(iter(self.runtimes.values())).behave(image, **behaviour)

    def stop_agents(self, *names):
        for name in names or list(self.agents):
            self.agents.pop(name).stop()

    def run(self, seconds, tick=1.0):
        end = self.now + seconds
        self._settle()
        while self.now < end:
            self.now += tick
            self._settle()

    def _new_loop(self, _name, step):
        self._loops.append(ManualLoop(step))
        return self._loops[-1]

    def _settle(self):
        loops = [loop for loop in self._loops if loop.is_running]
        for _ in range(MOST_TURNS):
            for loop in loops:
                loop.is_woken = False
                loop.step()
            if not any(loop.is_woken for loop in loops):
                return
        raise AssertionError("the loops keep waking each other")


@contextmanager
def virtual_cluster(folder):
    """Gives a cluster of one host, `a1`, which leads and serves the API through `request`."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(SqliteDatabase(folder / "store.sqlite")))
        cluster = VirtualCluster(folder, database)
        for module, name, fake in (
            (time, "time", cluster.clock),
            (secrets, "token_hex", lambda size: "5e" * size),
            (os, "urandom", lambda size: b"\x5e" * size),
            (uuid, "getnode", lambda: 1),
            (httpx, "request", _answer_probes),
        ):
            stack.enter_context(patch.object(module, name, fake))
        stack.callback(cluster.stop_agents)
        cluster.add_host("a1", ("scheduler", "worker"), labels={"zone": "a"}, memory=32 * G)
        cluster.request = stack.enter_context(_requests_to(make_app(cluster.agents["a1"])))
        yield cluster


@contextmanager
def _requests_to(app):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield lambda method, url, **options: portal.call(
            partial(client.request, method, url, **options)
        )


def _answer_probes(method, _url, content, **_):
    """Answers for another agent's network daemon. Every probe is sent, and none arrives."""
    if method == "POST":
        answer = SendResult(1420, ("",) * len(msgspec.json.decode(content)))
    else:
        answer = Arrivals(key=1)
    return httpx.Response(200, content=msgspec.json.encode(answer))
