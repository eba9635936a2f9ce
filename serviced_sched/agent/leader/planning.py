"""The controllers that make a plan, turn it into writes, and commit them."""

from serviced_sched.agent.leader import events
from serviced_sched.agent.leader.background import Optimizer
from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.planning.planner import Plan
from serviced_sched.store import records

# A plan with more actions is committed at once, because the publishers would delay it noticeably.
_MAX_ACTIONS_IN_SHARED_COMMIT = 50


class PlanMaker(Controller):
    """Takes the planner's step, and sets `leader.plan`."""

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._optimizer = Optimizer(leader.background)
        snapshot = leader.cache.snapshot
        self._job_statuses = {job.id: snapshot.status(job) for job in snapshot.open_jobs()}

    @property
    def awaits_reports(self) -> bool:
        return not self.leader.view.planner.is_settled

    def max_sleep(self, now: float) -> float:
        return self._optimizer.max_sleep(now)

    def step(self, now: float) -> None:
        view, writer = self.leader.view, self.leader.writer
        self.leader.metrics.end_phase("read")
        backoffs = dict(view.state.backoffs)
        runs = {each.key: view.snapshot.run_status(each) for each in view.state.runs.live()}
        view.planner, plan = self._optimizer.step(view.planner, now)
        writer.events += events.of_plan(plan, now)
        writer.events += events.of_runs(runs, plan, now)
        writer.events += events.of_backoffs(backoffs, plan, now)
        writer.events += events.of_jobs(view.snapshot, self._job_statuses, plan, now)
        self.leader.plan = plan


class PlanRecorder(Controller):
    """Queues the plan's writes, and the events of this cycle.

    A small plan stays in the queue, so that the records which follow from it share its commit.
    """

    runs_while_paused = True

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._is_first_step = True  # In their first step, the publishers look at every service.

    def step(self, now: float) -> None:
        leader, plan = self.leader, self.leader.plan
        if plan:
            leader.metrics.end_phase("plan")
            for host in leader.view.unknown_hosts:
                plan.documents.pop(host, None)
            leader.commands.roll_forward(only_revisions=True)  # Workers read these directly.
            leader.writer.queue_plan(plan, now)
        else:
            leader.writer.queue_events()
        if self._is_first_step or (plan and len(plan.actions) > _MAX_ACTIONS_IN_SHARED_COMMIT):
            leader.writer.commit()
        self._is_first_step = False


class PlanCommitter(Controller):
    """Commits the queued writes. Then it makes the plan's changes to operators' records."""

    runs_while_paused = True

    def step(self, now: float) -> None:
        leader, plan = self.leader, self.leader.plan
        leader.writer.commit()
        if not plan:
            return
        leader.metrics.end_cycle(plan.actions)
        # This comes after the commit, because every cache has to read all those records again.
        leader.commands.roll_forward()
        self._delete_finished_records(plan)
        for service in plan.rollbacks:
            leader.commands.roll_back(leader.view.snapshot.services[service.key], service, now)
        leader.commands.record_builds(plan.builds)

    def _delete_finished_records(self, plan: Plan) -> None:
        writer = self.leader.writer
        for name in plan.removed:
            self.leader.view.planner.set_service(name, None)
            writer.delete_unless_changed(records.SERVICES.key(name))
        for name in plan.used_proposals:
            writer.delete_unless_changed(records.PROPOSALS.key(name))
        for name in plan.volume_requests:
            writer.delete_unless_changed(records.VOLUME_REQUESTS.key(name))
        for name in plan.removed_hosts:
            writer.delete_unless_changed(records.CORDONS.key(name))
