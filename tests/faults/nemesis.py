"""Injects random faults and commands, and records them so that what ran can be checked."""

import time
from collections import Counter
from typing import NamedTuple

from serviced_sched.client import SchedulerError, Unreachable
from tests.faults.faults import DOCKER_FAULTS, FAULTS
from tests.faults.history import overlaps
from tests.faults.rig import eventually

GRACE = 25
NEVER_KILLED = ("a", "d")  # never killed, since a restart would hide a memory leak
DRAINED = "e"
_START_DELAY = 30  # from the leader's decision to a running container, on a loaded machine


class Trouble(NamedTuple):
    """The record of one fault."""

    kind: str
    role: str
    victims: tuple[str, ...]
    began: float
    ended: float  # when the victims were back


class Nemesis:
    """The source of faults, named as in Jepsen.

    Each method that takes `random` is one step of its own thread, with its own random numbers.
    """

    def __init__(self, rig, app, stopping):
        self.troubles, self.drains, self.commands = [], [], Counter()
        self._rig, self._app, self._stopping = rig, app, stopping
        self._last_victim = None

    def harm_an_agent(self, random):
        rig, leader = self._rig, self._rig.leader()
        # Never pick the same agent twice in a row, since two short absences could become one long
        # one.
        choices = [agent for agent in rig.agents if agent is not self._last_victim]
        wants_leader, other = random.random() < 0.3, random.choice(choices)
        self._last_victim = victim = leader if wants_leader and leader in choices else other
        faults = FAULTS | DOCKER_FAULTS
        kind = random.choice(
            [k for k in faults if k != "killed" or victim.name not in NEVER_KILLED]
        )

        def recover():
            victim.wait_until_ready()
            eventually(lambda: rig.is_present(victim), f"{victim.name} to be back")

        role = "docker" if kind in DOCKER_FAULTS else "leader" if victim is leader else "worker"
        seconds = GRACE + 15 if random.random() < 0.2 else random.uniform(1, 14)
        self._inflict(kind, role, [victim], seconds, recover)

    def harm_zookeeper(self, random):
        ensemble = self._rig.ensemble
        leader = eventually(ensemble.leader, "all of ZooKeeper to serve")
        count = 2 if random.random() < 0.15 else 1
        victims, kind = random.sample(ensemble.members, count), random.choice([*FAULTS])
        if count == 2 and kind not in ("killed", "frozen"):
            victims = ensemble.members  # cut off from the agents, though not from each other
        role = "zookeeper leader" if victims == [leader] else "zookeeper follower"
        seconds = GRACE + 5 if count == 2 else random.uniform(5, 30)

        def recover():
            eventually(ensemble.leader, "all of ZooKeeper to serve")

        self._inflict(kind, "quorum" if count == 2 else role, victims, seconds, recover)
        self._stopping.wait(random.uniform(5, 25))  # the agents' faults go on meanwhile

    def give_a_command(self, random):
        service, count = random.choice(("web", "stops", "waits")), random.randint(1, 5)
        name, update = (
            f"{self._app}.{service}",
            self.definitions(f"{random.getrandbits(32)}", count),
        )
        commands = {
            "scale": lambda client: client.scale(f"{self._app}.web", count),
            "update": lambda client: client.apply(update),
            "restart": lambda client: client.command("restart", name),
            "stop": lambda client: client.command("stop", name),
            "start": lambda client: client.command("start", app=self._app),
            "reschedule": lambda client: client.reschedule(name, 0),
            "drain": self._drain,
            "uncordon": lambda client: client.uncordon(DRAINED),
        }
        (verb,) = random.choices([*commands], weights=(3, 2, 2, 1, 3, 3, 1, 2))
        with random.choice(self._rig.agents).new_client() as client:
            try:
                commands[verb](client)
                outcome = "acknowledged"
            except Unreachable:
                outcome = "unanswered"
            except SchedulerError:
                outcome = "refused"
        self.commands[outcome] += 1
        self._stopping.wait(random.uniform(1, 5))

    def definitions(self, version, web_instances):
        """Returns the app's definitions. Only a drain ever affects the service `steady`."""
        service = self._rig.service
        services = [
            service("steady", instances=5, strategy="prefer-separate"),
            service("web", instances=web_instances, environment={"VERSION": version}),
            service("stops", instances=2, on_disconnect="stop", stop_grace_period=10),
            service("waits", instances=2, on_disconnect="wait", strategy="prefer-separate"),
        ]
        return {"app": self._app, "services": services}

    def _drain(self, client):
        self.drains.append(time.time())
        client.drain(DRAINED)

    def _inflict(self, kind, role, victims, seconds, recover):
        names, began = tuple(victim.name for victim in victims), time.time()
        print(f"{time.strftime('%X')} {kind}: {role} {' '.join(names)}, for {seconds:.0f} s")
        with (FAULTS | DOCKER_FAULTS)[kind](self._rig, *victims):
            self._stopping.wait(seconds)
        recover()
        self.troubles.append(Trouble(kind, role, names, began, time.time()))


def forbidden_overlaps(runs, troubles):
    """Returns the overlaps that `on_disconnect` forbids.

    `wait` allows none. `stop` allows one only if the agent or its Docker was dead or frozen.
    """

    def could_not_stop(first, second):
        return any(
            first.host in trouble.victims
            and trouble.kind in ("killed", "frozen", *DOCKER_FAULTS)
            and trouble.began + GRACE <= second.started <= trouble.ended + _START_DELAY
            for trouble in troubles
        )

    return [
        f"{first} overlaps {second}"
        for first, second in overlaps(runs)
        if first.service == "waits"
        or (first.service == "stops" and not could_not_stop(first, second))
    ]


def disturbances(runs, troubles, drains):
    """Returns the wrong replacements of `steady`.

    It must never stop, and may be replaced only if its host is drained or away beyond its grace
    period.
    """

    def was_due(run, successor):
        drained = run.host == DRAINED and any(time < successor.started for time in drains)
        return drained or any(
            run.host in trouble.victims
            and trouble.kind in FAULTS
            and trouble.began + GRACE <= min(trouble.ended, successor.started)
            and run.started - _START_DELAY < trouble.ended
            and successor.started <= trouble.ended + _START_DELAY
            for trouble in troubles
        )

    steady, problems = [run for run in runs if run.service == "steady"], []
    for position, run in enumerate(steady):
        later = (each for each in steady[position + 1 :] if each.index == run.index)
        successor = next(later, None)
        if successor and (successor.id == run.id or not was_due(run, successor)):
            problems.append(f"{run} gave way to {successor} for no reason")
    return problems
