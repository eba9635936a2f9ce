"""Two scenarios that drain a host with data, and strike at chosen steps of the move.

`run_kill_seed` kills one host at one step, and the drain must then end with no operator's help.
`run_move_seed` aims several faults and commands at the move, and may restore a backup.
"""

from functools import partial
from itertools import product
from random import Random

from tests.simulation.damage import Damage
from tests.simulation.faults import CONTROL_RATES, RUNTIME_RATES, Faults
from tests.simulation.invariants.convergence import unsettled
from tests.simulation.kernel import Violation, suspend
from tests.simulation.move_workload import MoveWorkload
from tests.simulation.seeds import RECOVERY, Outcome, converge
from tests.simulation.world import BOTH, SCHEDULER, WORKER, World
from tests.support.operations import Commands

STEPS = (
    "begin",  # the first of the move's two documents is stored
    "create",  # the target has created a volume
    "round",  # half of a round has arrived, while the instances run
    "copied",  # such a round has ended
    "stop",  # the instances have been told to stop
    "final",  # they have stopped
    "last round",  # half of the final copy has arrived
    "verified",  # it is all on the target's disk, which only the source knows
    "switch",  # the first document of the switch is stored
    "start",  # a container has started on the target
)
VICTIMS = ("source", "target", "leader")
KILLS = list(product(STEPS, VICTIMS))
ENDS = "every move ends"
# What a run counts besides the kills. The general seeds come across these only by chance.
MOVE_CASES = {
    "switch to a copy",
    "start on moved data",
    "deleted incomplete copy",
    "adopted copy",
    "pause above a minimum",
    "copy onto a full disk",
}

_DATA_KINDS = (["db"], ["shard"], ["pg"], ["vm"], ["db", "backup"], ["db", "multi"])
_RARER_KINDS = (["quorum"], ["apart"], ["twins", "shard"], ["db", "web"], ["pg", "vm", "cache"])
_RATES = CONTROL_RATES | RUNTIME_RATES | {"broken copy": 0.3}
_ON_ANY_MACHINE = ("agent crash", "agent restart", "pause", "partition", "clock jump", "outage")
_ON_A_HOST = ("reboot", "full disk", "daemon down", "container crash", "host death")
_STRIKING_TIME = 30.0


def run_kill_seed(seed):
    """Each run of 30 seeds kills each victim at each step."""
    return _run(seed, partial(_kill, *KILLS[seed % len(KILLS)]), [2])


def run_move_seed(seed, favoured=()):
    """`favoured` lists kinds of service to run, faults or commands, and steps and victims."""
    scenario = _restore if "restore" in favoured or (seed % 5 == 0 and not favoured) else _strike
    return _run(seed, partial(scenario, favoured), [2, 3, 3])


def _run(seed, scenario, host_counts):
    draw = Random(f"shape {seed}")
    roles = dict.fromkeys("abc"[: draw.choice(host_counts)], WORKER)
    roles |= draw.choice(
        [{"s": SCHEDULER}, {"s": SCHEDULER, "t": SCHEDULER}, {"a": BOTH, "b": BOTH}]
    )
    shape = {"tiny_commits": draw.random() < 0.7, "gateways": draw.random() < 0.2}
    with World(seed, roles, grace=12.0, session_timeout=4.0, **shape) as world:
        world.kernel.note("world", f"{roles} {shape}")
        try:
            scenario(world)
            world.run(0)
        except Violation as violation:
            return Outcome(violation, world.injected, world.kernel)
        return Outcome(None, world.injected, world.kernel)


class Ambush:
    """Acts when a move comes to a step."""

    def __init__(self, world):
        self._world, self._waiting = world, []
        world.on_step = self._on_step

    @property
    def is_over(self):
        return not self._waiting

    def at(self, step, action):
        self._waiting.append((step, action))

    def end(self):
        self._waiting = []

    def _on_step(self, step):
        due = [action for awaited, action in self._waiting if awaited == step]
        self._waiting = [each for each in self._waiting if each[0] != step]
        for action in due:
            action()


def _deploy(world, kinds, *, one_each=False):
    """Returns the workload, and a host that has data.

    The leader stores documents in the order of their hosts' names, so either host may come first.
    """
    operator, draw = world.operator, world.kernel.draw
    workload, avoided = MoveWorkload(world, kinds, one_each=one_each), draw.choice("ab")
    world.run_until(lambda: all(each.agent.is_ready for each in world.machines.values()), 10)
    is_spread = {"quorum", "apart"} & set(kinds)
    if not is_spread:
        operator.do(operator.call, Commands.cordon, avoided)
    operator.do(workload.deploy)
    world.run_until(world.documents.assignments, within=10)
    operator.do(operator.call, Commands.uncordon, avoided)
    _expect(world, "it converges", lambda: unsettled(world))
    return workload, draw.choice([each for each in world.hosts if each.daemon.storage.local])


def _expect(world, invariant, find_problem):
    if not world.run_until(lambda: not find_problem(), within=RECOVERY, every=2):
        world.kernel.fail(invariant, find_problem())
        world.run(0)


def _find_victim(world, role, source):
    if role != "target":
        return source if role == "source" else world.leader or world.schedulers[0]
    records = (r for document in world.documents.by_host.values() for r in document.volumes)
    targets = (world.machines[record.transfer.target] for record in records if record.transfer)
    return next(targets, next(each for each in world.hosts if each is not source))


def _at_once(machine, strike):
    """Strikes after the running thread's turn, or before the machine's next commit if sooner."""

    def once():
        if machine.before_commit is before_commit:
            machine.before_commit = None
            strike()

    def before_commit(_operations):
        process = machine.process
        once()
        if not process.is_alive:
            suspend()

    machine.before_commit = before_commit
    machine.world.kernel.after(0, once)


def _kill(step, role, world):
    draw, ambush = world.kernel.draw, Ambush(world)
    _, source = _deploy(world, draw.choice(_DATA_KINDS), one_each=True)
    faults = Faults(world, control_plane_only=False)

    def kill(victim):
        world.count_case(f"{role} killed at {step}")
        faults.inject(draw.choice(["agent crash", "agent restart", "reboot"]), victim)

    def aim():
        victim = _find_victim(world, role, source)
        _at_once(victim, partial(kill, victim))

    ambush.at(step, aim)
    job = world.operator.do(world.operator.call, Commands.drain, source.name)["job"]
    _expect(world, ENDS, lambda: unsettled(world) if ambush.is_over else f"it never came to {step}")
    snapshot = world.intents.snapshot()
    status = snapshot.status(snapshot.jobs[job])
    # A drain fails only if the instance does not become ready on the target, which has its data.
    # The target must have been lost for that, or have been down for a part of a short deadline.
    was_down = any(world.fault_counts[m.name] for m in world.hosts if m is not source)
    is_hurried = any(s.update_config.deadline < RECOVERY for s in snapshot.services.values())
    may_fail = world.losses.ever_lost - {source.name} or (was_down and is_hurried)
    if status.state != "done" and not may_fail:
        world.kernel.fail(ENDS, f"the drain has {status.state}: {status.message}")
    if source.daemon.running():
        world.kernel.fail(ENDS, f"{source.name} still runs {list(source.daemon.running())}")


def _strike(favoured, world):
    draw, operator, ambush = world.kernel.draw, world.operator, Ambush(world)
    workload, source = _deploy(world, _choose_kinds(draw, favoured))
    faults, commands = Faults(world, control_plane_only=False), []

    def inject(kind, role):
        victim = _find_victim(world, role, source)
        if not victim.is_dead and (victim in world.hosts or kind in _ON_ANY_MACHINE):
            _at_once(victim, partial(faults.inject, kind, victim))

    def send_commands():
        workload.move_from(source.name)
        while world.now < end:
            operator.process.sleep(0.05)
            if commands:
                commands.pop(0)()

    strikes = (*_ON_ANY_MACHINE, *_ON_A_HOST, "agent crash", *workload.commands)
    steps, victims = _among(favoured, STEPS) or STEPS, _among(favoured, VICTIMS) or VICTIMS
    for kind in _among(favoured, strikes) or draw.choices(strikes, k=draw.randint(1, 5)):
        if kind in workload.commands:
            action = partial(commands.append, workload.commands[kind])
        else:
            action = partial(inject, kind, draw.choice(victims))
        if kind == "adopt a copy":  # There is one only after the switch.
            ambush.at(draw.choice(STEPS[-3:]), action)
            ambush.at("adoption", partial(inject, "agent crash", draw.choice(VICTIMS)))
        elif draw.random() < 0.8:
            ambush.at(draw.choice(steps), action)
        else:
            world.kernel.after(draw.uniform(0, _STRIKING_TIME / 2), action)
    world.rates = {k: draw.uniform(0, most) for k, most in _RATES.items() if draw.random() < 0.25}
    world.rates |= {kind: most for kind, most in _RATES.items() if kind in favoured}
    end = world.now + _STRIKING_TIME
    operator.begin(send_commands)
    world.run(_STRIKING_TIME)
    ambush.end()
    faults.end()
    world.run_until(lambda: not operator.is_busy and world.is_calm, within=RECOVERY)
    if not (workload.has_changed_services or any(each.is_dead for each in world.hosts)):
        # The source is still cordoned, so only the move itself can start an instance there.
        _expect(world, ENDS, lambda: world.moves.unsettled() or workload.find_down())
    converge(world, workload)


def _restore(favoured, world):
    """Takes a backup at one step, and restores it at another step or after the move."""
    draw, operator, ambush = world.kernel.draw, world.operator, Ambush(world)
    workload, source = _deploy(world, _choose_kinds(draw, favoured))
    damage, faults = Damage(world), Faults(world, control_plane_only=False)
    first, last = sorted(draw.choices(range(-1, len(STEPS) + 3), k=2))
    damage.back_up()
    if 0 <= first < len(STEPS):
        ambush.at(STEPS[first], partial(world.kernel.after, 0, damage.back_up))
    ambush.at(STEPS[last] if 0 <= last < len(STEPS) else "never", lambda: None)
    if draw.random() < 0.5:
        kind, role = draw.choice(["partition", "reboot", "agent crash"]), draw.choice(VICTIMS[:2])
        ambush.at(draw.choice(STEPS), lambda: _hit(faults, kind, _find_victim(world, role, source)))
    operator.do(workload.move_from, source.name)
    world.run_until(lambda: ambush.is_over, within=20, every=0.05)
    ambush.end()
    restarted = [each for each in world.machines.values() if draw.random() < 0.5]
    for machine in restarted:
        machine.kill_agent()
    damage.inflict("restore")
    for machine in restarted:
        world.kernel.after(draw.choice([0, 0, 10]), machine.start_agent)
    world.run(draw.choice([1, 5]))
    operator.do(operator.call, Commands.release_brake)
    world.run(10)
    faults.end()
    converge(world, workload)


def _hit(faults, kind, victim):
    _at_once(victim, partial(faults.inject, kind, victim))


def _choose_kinds(draw, favoured):
    known = {kind for kinds in (*_DATA_KINDS, *_RARER_KINDS) for kind in kinds}
    return _among(favoured, known) or draw.choice([*_DATA_KINDS, *_RARER_KINDS])


def _among(favoured, choices):
    return [each for each in favoured if each in choices]
