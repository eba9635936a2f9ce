from typing import get_args

from msgspec.structs import replace

from serviced_sched.model.host import Cordon
from serviced_sched.model.job import JOB_TRAITS, Job, JobKind, JobTraits, Obstacle
from serviced_sched.planning.jobs.handler import JobHandler
from serviced_sched.planning.jobs.registry import HANDLERS
from serviced_sched.planning.planner import Planner
from tests.support.builders import cluster


def test_every_kind_of_job_has_traits_and_a_handler():
    assert set(get_args(JobKind)) == JOB_TRAITS.keys() == HANDLERS.keys()


class TwoSteps(JobHandler):
    def step(self, state, mover, job):
        if not state.jobs.status(job).done:
            state.jobs.revise(job, done=1)
            return [Obstacle("default.db", 0, "it is half done")]
        state.jobs.close(job, "done", "", state.now)
        return []


def test_a_new_kind_of_job_is_locked_run_and_closed_through_its_handler(monkeypatch):
    monkeypatch.setitem(JOB_TRAITS, "two-steps", JobTraits("host"))
    monkeypatch.setitem(HANDLERS, "two-steps", TwoSteps())
    snapshot = cluster("a")
    snapshot.hosts["a"] = replace(snapshot.hosts["a"], cordon=Cordon("a", 0))
    snapshot.jobs = {"1": Job("two-steps", "1", host="a"), "2": Job("drain", "2", host="a")}
    planner = Planner(snapshot)

    first = planner.step(1)
    assert first.blocked == {"1": [Obstacle("default.db", 0, "it is half done")]}
    assert first.progress["2"].waits_for == "two-steps 1, which holds host a"
    assert planner.step(2).progress["1"].state == "done"
    assert planner.step(3).progress["2"].state == "done"
