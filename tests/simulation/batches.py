"""Runs one seed of a batch and a cron service, with faults for as long as the batch takes.

The store is not damaged, because a restore forgets what has finished since its backup.
"""

from random import Random
from typing import NamedTuple

from serviced_sched.model.names import is_run_key
from tests.simulation.faults import Faults
from tests.simulation.invariants.tasks import ONCE
from tests.simulation.kernel import Violation
from tests.simulation.kinds import LONG_TASK_IMAGE, TASK_IMAGE
from tests.simulation.seeds import RECOVERY, Outcome, make_world, run_faults
from tests.simulation.workload import Workload
from tests.simulation.world import TINY_PARALLELISM
from tests.support.operations import Commands

RUN = "default.work.run-1"
_MAX_ROUNDS = 100
_MAX_LONG_TASKS = 20


class Tally(NamedTuple):
    starts: int = 0
    completions: int = 0  # containers that really exited with 0
    retries: int = 0  # as the run's status records them
    occurrences: int = 0


def run_batch_seed(seed, tasks, favoured=()):
    """Returns the outcome and the tally."""
    with make_world(seed, Random(f"shape {seed}")) as world:
        try:
            tally = _run(world, tasks, favoured)
        except Violation as violation:
            return Outcome(violation, world.injected, world.kernel), Tally()
        return Outcome(None, world.injected, world.kernel), tally


def _run(world, tasks, favoured):
    draw, operator = world.kernel.draw, world.operator
    rulings = Workload(world, bad_images=0)
    parallelism = TINY_PARALLELISM if world.has_tiny_commits else 24
    work = {
        "name": "work",
        "image": LONG_TASK_IMAGE if tasks <= _MAX_LONG_TASKS else TASK_IMAGE,
        "memory": "512M",
        "on_disconnect": draw.choice(["replace", "replace", "stop", "wait"]),
        "batch": {"completions": tasks, "parallelism": parallelism, "retries": 1000},
    }
    timetable = {"cron": "* * * * *", "overlap": draw.choice(["skip", "queue", "replace", "allow"])}
    nightly = {"name": "nightly", "image": TASK_IMAGE, "memory": "512M", "schedule": timetable}
    world.run(1)
    operator.do(operator.apply, work, nightly, {"name": "web", "instances": 2})

    def act():
        host = draw.choice(world.hosts).name
        match draw.randrange(6):
            case 0 | 1:
                operator.call(Commands.drain, host, False, False)
            case 2:
                operator.call(Commands.rebalance, 3)
            case 3:
                operator.command("stop", "work")
                operator.process.sleep(draw.choice([0.1, 3]))
                operator.command("start", "work")
            case _:
                rulings.rule_on_hosts()

    def repair():
        rulings.repair_hosts()
        if world.intents.services["default.work"].state != "running":
            operator.command("start", "work")

    def has_ended():
        return RUN in world.tasks.statuses and not world.tasks.statuses[RUN].is_open

    for _ in range(_MAX_ROUNDS):
        run_faults(world, Faults(world, control_plane_only=False, favoured=favoured), act, 3)
        operator.do(repair)
        if has_ended():
            break
    operator.do(operator.command, "stop", "nightly")
    for _ in range(int(RECOVERY / 10)):
        if world.run_until(lambda: not _leftovers(world), within=10, every=2):
            return _check_result(world, tasks)
        operator.do(repair)
    world.kernel.fail("it converges", _leftovers(world))
    return world.run(0)


def _leftovers(world):
    """Names a record, an assignment or a container that a run has left."""
    live = (machine for machine in world.hosts if not machine.is_dead)
    keys = [
        *world.intents.services,
        *(each.service for each in world.documents.assignments()),
        *(ref.service for machine in live for ref in machine.daemon.container_ids()),
    ]
    return next((f"{key} is left" for key in keys if is_run_key(key)), "")


def _check_result(world, tasks):
    status, completions = world.tasks.statuses[RUN], world.tasks.completions()
    own = [(RUN, index) for index in range(tasks)]
    if (status.result, status.succeeded_count) != ("succeeded", tasks):
        world.kernel.fail("a batch completes", f"it has {status.result}: {status.message}")
    for task in own:
        if not completions[task]:
            world.kernel.fail("a batch completes", f"task {task[1]} never completed")
        if len(completions[task] - world.tasks.retried[task]) > 1:
            world.kernel.fail(ONCE, f"task {task[1]} completed twice")
    tally = Tally(
        starts=sum(len(world.tasks.started[task]) for task in own),
        completions=sum(len(completions[task]) for task in own),
        retries=status.retries,
        occurrences=sum(bool(each.run.occurrence) for each in world.tasks.statuses.values()),
    )
    if tally.starts > tasks + tally.retries:
        world.kernel.fail(ONCE, str(tally))
    world.run(0)
    return tally
