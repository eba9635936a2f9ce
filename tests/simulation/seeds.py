"""Runs one seed: a period of faults and commands, then recovery, and then a quiet period."""

from collections import Counter
from hashlib import sha256
from random import Random
from typing import NamedTuple

from tests.simulation.damage import DAMAGES, Damage
from tests.simulation.faults import Faults
from tests.simulation.invariants.convergence import check_stays_quiet, unsettled
from tests.simulation.kernel import Kernel, Violation
from tests.simulation.workload import Workload
from tests.simulation.world import BOTH, SCHEDULER, WORKER, World

FAULT_TIME = 45.0  # seconds of faults
RECOVERY = 600.0  # the time allowed for converging, which covers the longest back-off
JOINED_EVERY = 5  # in one seed of this many, workers reach the store through the gateways
_CHECK_INTERVAL = 10.0  # between the operator's checks of a recovering cluster


class Outcome(NamedTuple):
    violation: Violation | None
    injected: Counter
    kernel: Kernel

    @property
    def digest(self):
        return sha256("\n".join(self.kernel.lines()).encode()).hexdigest()[:16]


def run_seed(seed, favoured=()):
    """Runs one seed. `favoured` lists kinds of service to run, and faults to inject in order."""
    draw = Random(f"shape {seed}")
    with make_world(seed, draw) as world:
        try:
            _run_phases(world, favoured, control_plane_only=draw.random() < 0.25)
        except Violation as violation:
            return Outcome(violation, world.injected, world.kernel)
        return Outcome(None, world.injected, world.kernel)


def make_world(seed, draw):
    roles = dict.fromkeys("abcde"[: draw.choice([3, 3, 3, 3, 4, 5])], WORKER)
    roles |= draw.choice(
        [{"a": BOTH, "b": BOTH}, {"s": SCHEDULER, "t": SCHEDULER}, {"a": BOTH, "s": SCHEDULER}]
    )
    shape = {"grace": draw.choice([12.0, 18.0]), "tiny_commits": draw.random() < 0.5}
    shape["networked"] = seed % 3 == 0
    shape["gateways"] = seed % JOINED_EVERY == JOINED_EVERY - 1
    world = World(seed, roles, session_timeout=4.0, **shape)
    world.kernel.note("world", f"{roles} {shape}")
    return world


def _run_phases(world, favoured, *, control_plane_only):
    draw, damage = world.kernel.draw, Damage(world)
    bad_images = 4 if "bad image" in favoured else draw.randrange(2)
    workload = Workload(world, bad_images=bad_images, favoured=favoured)
    if control_plane_only or draw.random() < 0.7:
        world.run(1)
        world.operator.do(workload.deploy)
        converge(world, workload)
    if control_plane_only:
        world.containers.protect()
    elif "bad image" in favoured:
        world.operator.do(workload.deploy, "broken")
    world.kernel.after(draw.uniform(2, FAULT_TIME), damage.back_up)
    act = workload.rule_on_hosts if control_plane_only else workload.act
    faults = Faults(world, control_plane_only=control_plane_only, favoured=favoured)
    run_faults(world, faults, act, draw.randint(2, 9))
    converge(world, workload)
    if draw.random() < 0.15:
        world.containers.protect()
        damage.inflict(draw.choice(DAMAGES))
        run_faults(world, Faults(world, control_plane_only=True), act, 0)
        world.containers.unprotect()
        damage.repair()
        converge(world, workload)
    world.may_idle_long = True
    world.addresses.check_at_rest()
    check_stays_quiet(world)


def run_faults(world, faults, act, commands):
    operator, draw, end = world.operator, world.kernel.draw, world.now + FAULT_TIME

    def keep_busy():
        for _ in range(commands):
            operator.process.sleep(draw.choice([0.1, 1, 10, 20]) * draw.random())
            if world.now < end:
                act()

    faults.begin(FAULT_TIME - 5)
    operator.begin(keep_busy)
    world.run(FAULT_TIME)
    faults.end()
    world.run_until(lambda: not operator.is_busy and world.is_calm, within=RECOVERY)


def converge(world, workload):
    end = world.now + RECOVERY
    while world.now < end:
        world.operator.do(workload.repair)
        if world.run_until(lambda: not unsettled(world), within=_CHECK_INTERVAL, every=2):
            # A change that has not reached the leader or a worker yet may still unsettle the
            # cluster.
            writes = world.documents.writes
            world.run(2)
            if writes == world.documents.writes and not unsettled(world):
                return world.kernel.note("world", "has converged")
    world.kernel.fail("it converges", unsettled(world))
    return world.run(0)
