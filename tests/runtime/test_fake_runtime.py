import pytest

from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import RuntimeDown, RuntimeFailure
from tests.runtime.benches import WEB
from tests.support.fake_runtime import FakeRuntime

TASK = Task(image="web")


def test_behaviour_follows_the_clock_but_not_while_paused():
    now = 100
    runtime = FakeRuntime(lambda: now)
    runtime.behave("web", healthy_after=5, exits_after=10, exit_code=2)
    runtime.prepare(TASK)
    runtime.start(WEB, TASK)
    runtime.pause(WEB)
    now = 200
    runtime.resume(WEB)
    assert runtime.execute(WEB, ("check",), 1)[0] == 1
    now = 205
    assert runtime.execute(WEB, ("check",), 1)[0] == 0
    now = 300
    (copy,) = runtime.observe()
    assert (copy.state, copy.finished_at, copy.exit_code) == ("exited", 210, 2)
    runtime.start(WEB, TASK)
    assert runtime.starts == [(100, WEB), (300, WEB)]


def test_an_image_that_cannot_be_pulled_cannot_be_started():
    runtime = FakeRuntime(lambda: 0)
    runtime.behave("web", pullable=False)
    with pytest.raises(RuntimeFailure, match="cannot pull"):
        runtime.prepare(TASK)
    with pytest.raises(RuntimeFailure, match="not on this host"):
        runtime.start(WEB, TASK)


def test_copies_can_exit_while_the_runtime_is_down():
    runtime = FakeRuntime(lambda: 0)
    runtime.prepare(TASK)
    runtime.start(WEB, TASK)
    runtime.down = True
    with pytest.raises(RuntimeDown):
        runtime.observe()
    runtime.crash(WEB, 137, oom_killed=True)
    runtime.down = False
    assert [(copy.exit_code, copy.oom_killed) for copy in runtime.observe()] == [(137, True)]
