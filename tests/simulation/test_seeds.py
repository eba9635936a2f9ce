"""Random faults and commands against whole agents, and proof that the invariant checks can fail."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation import faults
from tests.simulation.damage import DAMAGES
from tests.simulation.moves import MOVE_CASES
from tests.simulation.mutations import MUTATIONS
from tests.simulation.seeds import run_seed

SEEDS, QUICK_SEEDS = 300, 60
TARGETED_SEEDS, EXITS = 24, ("once", "retry", "api", *["container crash"] * 3, "hung container")
SHARES = ("san", *["unmounted share"] * 3)
KINDS = {
    *faults.CONTROL_RATES,
    *faults.RUNTIME_RATES,
    *faults.CONTROL_EVENTS,
    *faults.RUNTIME_EVENTS,
    *DAMAGES,
    "staged apply",
    "session expiry",
    "bad image",
    "start on a broken host",
}
CASES = {
    "start on earlier data",
    "shared mount",
    "shared storage on a new host",
    "data under a new name",
    "start refused for missing data",
    "deleted volume",
    "fresh start after a removal",
    "restart after a failure",
    "no restart by policy",
    "completion",
    "work that was moved as completed",
    "start after a one-shot",
    "cluster address",
    "move to another gateway",
}
QUICK_MUTATIONS = ("no fence", "data starts first", "data ties nothing")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("first", "end"), [(0, QUICK_SEEDS), pytest.param(QUICK_SEEDS, SEEDS, marks=pytest.mark.full)]
)
def test_every_invariant_holds_while_every_kind_of_fault_strikes(first, end):
    injected, failures = Counter(), {}
    for seed in range(first, end):
        outcome = run_seed(seed)
        injected += outcome.injected
        if outcome.violation:
            failures[seed] = str(outcome.violation)
    assert not failures, "replay one with `python -m tests.simulation --trace --seed N`"
    # A random seed seldom tests a restart policy, a health check, a share or a bad image.
    for favoured, count in (EXITS, TARGETED_SEEDS), (SHARES, 3), (["bad image"], 4):
        for seed in range(first, first + count):
            outcome = run_seed(seed, favoured)
            injected += outcome.injected
            assert not outcome.violation, f"seed {seed}, favouring {favoured}"
    assert set(injected) - MOVE_CASES == KINDS | CASES


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK_MUTATIONS else pytest.param(n, marks=pytest.mark.full) for n in MUTATIONS],
)
def test_without_a_safeguard_some_seed_fails(name, monkeypatch):
    replacement, favoured, invariant = MUTATIONS[name]
    monkeypatch.setattr(*replacement)
    violations = (run_seed(seed, favoured).violation for seed in range(SEEDS))
    assert any(violation and violation.invariant == invariant for violation in violations)


def test_a_seed_replays_exactly_in_another_process_whatever_its_hash_seed(pytestconfig):
    seeds = range(1, 5)  # The last has joined workers.
    script = f"from {run_seed.__module__} import *; print(*(run_seed(n).digest for n in {seeds}))"
    here = [run_seed(seed).digest for seed in reversed(seeds)][::-1]
    assert len(set(here)) == len(seeds)
    for hash_seed in ("1", "2"):
        there = subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert there.split() == here
