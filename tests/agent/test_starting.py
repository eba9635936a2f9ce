import threading
import time

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.settings import Settings
from serviced_sched.agent.surroundings import Surroundings
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.fake_runtime import FakeRuntime
from tests.support.waiting import until


def test_an_agent_does_not_lead_before_its_own_host_is_registered(tmp_path, monkeypatch):
    answers = threading.Event()

    class SlowRuntime(FakeRuntime):
        def observe(self):
            answers.wait(60)
            return super().observe()

    around = Surroundings(runtime=lambda *_: SlowRuntime(time.time))
    database = SqliteDatabase(tmp_path / "store.sqlite")
    agent = Agent(Settings("a", tmp_path, token="secret"), database.connect(), "test", around)
    turns, step = [], agent.membership.step

    def counted_step(now):
        turns.append(agent.membership.joined)
        step(now)

    monkeypatch.setattr(agent.membership, "step", counted_step)
    agent.start()
    try:
        until(lambda: turns.count(True) >= 2, what="a whole turn as a member")
        assert not agent.is_leading
        answers.set()
        until(lambda: agent.is_leading)
        assert list(agent.mirror.fresh_snapshot().hosts) == ["a"]
    finally:
        answers.set()
        agent.stop()
        database.close()
