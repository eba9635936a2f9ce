import logging
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import REAL_SYSTEM
from serviced_sched.api.server import ApiServer
from serviced_sched.cli.launch.process import listen_on, url_of
from serviced_sched.client import Client
from serviced_sched.model.devices import Device
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.keyring import new_key
from serviced_sched.store.sqlite import SqliteDatabase
from tests.fuzz.mutations import APPLICATION
from tests.support.fake_runtime import FakeRuntime
from tests.support.waiting import until

TOKEN = "the-fuzzers-administrator-token"


class InertRuntime(FakeRuntime):
    """A runtime in which nothing runs, no health check opens a socket, and every log ends."""

    def address(self, ref, target):
        raise RuntimeFailure("nothing listens")

    def timed_logs(self, ref, tail, follow, since):
        return super().timed_logs(ref, tail, False, since)


@pytest.fixture
def cluster(tmp_path, caplog):
    """Yields a client of three real agents, which run in this process and listen on loopback."""
    system = replace(REAL_SYSTEM, runtime=lambda *_: InertRuntime(time.time))
    keys = (new_key(),)
    with ExitStack() as stack:
        database = stack.enter_context(closing(SqliteDatabase(tmp_path / "store.sqlite")))
        for name, zone in (("a3", "b"), ("a2", "b"), ("a1", "a")):
            listener = listen_on("127.0.0.1:0")
            settings = AgentConfig(
                name,
                tmp_path,
                roles=("scheduler", "worker") if name == "a1" else ("worker",),
                token=TOKEN,
                secret_keys=keys,
                url=url_of(*listener.getsockname()),
                runtimes=("docker", "process"),
                labels={"zone": zone},
                devices=(Device("gpu0", "gpu", "T4"),),
                cpu=8000,
                memory=2**34,
            )
            agent = Agent(settings, database.connect(), "SQLite", system)
            server = ApiServer(agent, listener)
            for part in (agent, server):
                part.start()
                stack.callback(part.stop)
            until(lambda agent=agent: agent.is_ready)
        client = stack.enter_context(Client(settings.url, TOKEN))
        client.set_secret("shop", "password", b"hunter2")
        client.apply(APPLICATION)
        until(lambda: any(row["state"] == "running" for row in client.instances("web")))
        yield client
    # An agent's loop logs an unexpected error and continues, so the log must be checked.
    failures = [r for r in caplog.get_records("call") if r.exc_info and r.levelno >= logging.ERROR]
    assert not failures, logging.Formatter().format(failures[0])
