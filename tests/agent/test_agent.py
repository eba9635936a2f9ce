"""A whole agent starts, and joins again after a restore."""

import threading
import time

import pytest

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import System
from serviced_sched.operations import token_store
from serviced_sched.store import layout, restore
from serviced_sched.store.backup import Copier
from serviced_sched.store.interface import Delete
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.fake_runtime import FakeRuntime
from tests.support.waiting import until


def test_an_agent_does_not_lead_before_its_own_host_is_registered(tmp_path, monkeypatch):
    answers = threading.Event()

    class SlowRuntime(FakeRuntime):
        def observe(self):
            answers.wait(60)
            return super().observe()

    system = System(runtime=lambda *_: SlowRuntime(time.time))
    database = SqliteDatabase(tmp_path / "store.sqlite")
    agent = Agent(AgentConfig("a", tmp_path, token="secret"), database.connect(), "test", system)
    steps, step = [], agent.membership.step

    def counted_step(now):
        steps.append(agent.membership.joined)
        step(now)

    monkeypatch.setattr(agent.membership, "step", counted_step)
    agent.start()
    try:
        until(lambda: steps.count(True) >= 2, what="a whole step as a member")
        assert not agent.is_leading
        answers.set()
        until(lambda: agent.is_leading)
        assert list(agent.cache.fresh_snapshot().hosts) == ["a"]
    finally:
        answers.set()
        agent.stop()
        database.close()


@pytest.mark.parametrize("wiped", [False, True])
def test_a_scheduler_stores_its_token_again_on_rejoining_a_restored_store(tmp_path, wiped):
    database = SqliteDatabase(tmp_path / "store.sqlite")
    store = database.connect()
    config = AgentConfig("a", tmp_path, roles=("scheduler",), token="present")
    agent = Agent(config, database.connect(), "test")
    agent.start()
    try:
        until(lambda: agent.is_ready and agent.is_leading)
        token_store.store_admin_token(store, "former")
        backup = Copier(store).take()
        token_store.store_admin_token(store, "present")
        if wiped:
            keys = (layout.CLUSTER, layout.ADMIN_TOKEN)
            store.commit([Delete(key, record.version) for key, record in store.read(keys).items()])
            until(lambda: agent.membership.is_orphaned)
            assert not token_store.find_token(store, "present")  # that is no longer its cluster

        restore.restore(store, backup, replace=True)

        until(lambda: token_store.find_token(store, "present"), 10, "the token to be stored again")
        assert not token_store.find_token(store, "former")
    finally:
        agent.stop()
        database.close()
