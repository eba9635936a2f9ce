"""A batch completes each task once under random faults, apart from the retries that it records."""

from collections import Counter

import pytest

from serviced_sched.agent.leader.plan_writer import PlanWriter
from serviced_sched.agent.worker import lifecycle
from serviced_sched.planning.runs import progress
from serviced_sched.store.records import RUNS
from tests.simulation import faults
from tests.simulation.batches import run_batch_seed
from tests.simulation.invariants.tasks import ONCE


def test_a_small_batch_survives_faults():
    for seed, tasks in enumerate((12, 40)):
        outcome, tally = run_batch_seed(seed, tasks)
        assert not outcome.violation, f"seed {seed}"
        assert tasks <= tally.completions <= tally.starts <= tasks + tally.retries


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_thousand_tasks_complete_once_each_under_every_fault():
    injected, retries, occurrences = Counter(), 0, 0
    for seed in range(5):
        outcome, tally = run_batch_seed(seed, 1000)
        assert not outcome.violation, f"seed {seed}"
        assert 1000 <= tally.completions <= tally.starts <= 1000 + tally.retries
        injected += outcome.injected
        retries, occurrences = retries + tally.retries, occurrences + tally.occurrences
    assert retries > 0
    assert occurrences > 0
    runtime_faults = {*faults.RUNTIME_RATES, "daemon down", "container crash", "reboot"}
    assert {*faults.CONTROL_RATES, *faults.CONTROL_EVENTS, *runtime_faults} <= set(injected)


def _store_statuses_last(monkeypatch):
    usual = PlanWriter._plan_operations

    def operations(*arguments):
        return sorted(usual(*arguments), key=lambda each: each.key.startswith(RUNS.key("")))

    monkeypatch.setattr(PlanWriter, "_plan_operations", operations)


def _restart_missing_containers(monkeypatch):
    monkeypatch.setattr(lifecycle, "is_run_key", lambda _: False)


def _forget_lost_attempts(monkeypatch):
    usual = progress._latest_attempts
    monkeypatch.setattr(
        progress, "_latest_attempts", lambda all: usual([a for a in all if a.result != "lost"])
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("mutate", "tasks", "favoured"),
    [
        (_store_statuses_last, 60, ("crash at a write", "lost request")),
        (_restart_missing_containers, 12, ("partition",) * 3),
        (_forget_lost_attempts, 60, ("reboot",)),
    ],
)
def test_without_a_safeguard_a_task_is_repeated(mutate, tasks, favoured, monkeypatch):
    mutate(monkeypatch)
    violations = (run_batch_seed(seed, tasks, favoured)[0].violation for seed in range(60))
    assert any(violation and violation.invariant == ONCE for violation in violations)
