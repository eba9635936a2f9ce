"""The faults of a run.

Each seed picks only a few, which reach states that all together would not.
"""

from functools import partial

# The faults that happen during a call, each with its highest probability.
CONTROL_RATES = {
    "lost request": 0.03,
    "lost reply": 0.04,
    "late write": 0.04,
    "crash at a write": 0.02,
    "pause in a call": 0.03,
    "slow call": 0.3,
    "stale feed": 0.4,
    "torn feed": 0.5,
    "missed watch": 0.3,
}
RUNTIME_RATES = {"failing daemon call": 0.15, "hanging daemon call": 0.05}
# The faults that happen at random times.
CONTROL_EVENTS = (
    "agent crash",
    "leader crash",
    "agent restart",
    "leader shutdown",
    "pause",
    "dropped session",
    "partition",
    "mass partition",
    "outage",
    "clock jump",
)
RUNTIME_EVENTS = (
    "daemon down",
    "broken host",
    "container crash",
    "hung container",
    "reboot",
    "host death",
    "lost volume",
    "unmounted share",
)


class Faults:
    def __init__(self, world, *, control_plane_only, favoured=()):
        self._world, self._kernel, self._draw = world, world.kernel, world.kernel.draw
        self._rates = CONTROL_RATES | ({} if control_plane_only else RUNTIME_RATES)
        self._events = CONTROL_EVENTS + (() if control_plane_only else RUNTIME_EVENTS)
        self._favoured = favoured

    def begin(self, seconds):
        draw, rates = self._draw, self._rates.items()
        self._world.rates = {k: draw.uniform(0, most) for k, most in rates if draw.random() < 0.45}
        kinds = draw.sample(self._events, draw.randint(1, 5))
        kinds += ["partition"] * draw.randrange(3)  # most of the guarantees are about partitions
        self._world.rates |= {kind: most for kind, most in rates if kind in self._favoured}
        favoured = [kind for kind in self._favoured if kind in self._events]
        for turn, kind in enumerate(favoured):
            self._kernel.after(turn * self._world.grace / 2, partial(self.inject, kind))
        for _ in range(0 if favoured else draw.randint(2, 7)):
            self._kernel.after(
                draw.triangular(0, seconds, 0), partial(self.inject, draw.choice(kinds))
            )

    def end(self):
        """Ends the faults. Pauses and late writes that have already begun still finish."""
        world = self._world
        world.rates = {}
        self._kernel.note("world", "the faults end")
        self._set_outage(False)
        for machine in world.machines.values():
            machine.skew = 0.0
            machine.daemon.down = machine.daemon.is_broken = False
            machine.daemon.storage.is_full = False
            machine.daemon.storage.has_share = True
            machine.set_cut(False)
            machine.start_agent()

    def inject(self, kind, victim=None):
        world, draw = self._world, self._draw
        among = world.hosts if kind in RUNTIME_EVENTS else world.machines.values()
        living = [machine for machine in among if not machine.is_dead]
        machine = victim or (kind.startswith("leader") and world.leader) or draw.choice(living)
        seconds, daemon = world.fault_duration(), machine.daemon
        later = partial(self._kernel.after, seconds)
        who, detail = machine.name, f"for {seconds:.1f} s"
        match kind:
            case "agent crash" | "leader crash":
                machine.kill_agent()
                later(machine.start_agent)
            case "agent restart":
                machine.kill_agent()
                self._kernel.after(draw.random(), machine.start_agent)
            case "leader shutdown" if machine.is_up:
                machine.stop_agent(then=partial(later, machine.start_agent))
            case "pause":
                machine.freeze(seconds)
            case "dropped session" if not world.is_store_down:
                detail = ""
                self._kernel.after(0, machine.link.expire)
            case "partition":
                self._cut(machine, seconds)
            case "mass partition":
                who, many = "store", draw.sample(living, draw.randint(2, len(living)))
                detail = f"of {', '.join(each.name for each in many)}, {detail}"
                for each in many:
                    self._cut(each, seconds + draw.uniform(0, 2))
            case "outage":
                who = "store"
                self._set_outage(True)
                later(partial(self._set_outage, False))
            case "clock jump":
                machine.skew += draw.choice([-1, 1]) * draw.choice([3, 30, 600, 86400])
                detail = f"to {machine.skew:+g} s"
            case "daemon down":
                daemon.down = machine.has_failed = True
                machine.impair(seconds)
                later(partial(setattr, daemon, "down", False))
            case "full disk":
                daemon.storage.is_full = True
                later(partial(setattr, daemon.storage, "is_full", False))
            case "broken host":
                detail = ""
                daemon.is_broken = machine.has_failed = True
            case "container crash" if running := list(daemon.running()):
                machine.has_failed = True
                daemon.crash(detail := draw.choice(running))
            case "hung container" if healthy := self._healthy_containers():
                machine, detail = draw.choice(healthy)
                who, machine.has_failed = machine.name, True
                machine.daemon.hang(detail)
            case "reboot":
                machine.power_off()
                later(machine.start_agent)
            case "host death" if self._can_spare(machine, living):
                detail = ""
                machine.power_off()
                machine.is_dead = True
            case "lost volume" if stored := self._existing_data():
                self._lose(data := draw.choice(stored))
                who, detail = data.host or who, str(data)
            case "unmounted share" if world.shared_storage:
                daemon.storage.has_share = False
                later(partial(setattr, daemon.storage, "has_share", True))
            case _:
                return
        world.count(kind, who, detail)

    def _healthy_containers(self):
        """Returns the containers that are reported as healthy.

        A container that hangs before it is known to have been healthy is not restarted, by design.
        """
        reports = self._world.intents.snapshot().reports
        return [
            (machine, ref)
            for machine in self._world.hosts
            for ref in machine.daemon.running()
            if machine.name in reports
            and (own := reports[machine.name].assignments.get(ref.serial))
            if own.health == "healthy" and own.started_at == machine.daemon.started_at(ref)
        ]

    def _existing_data(self):
        """Returns the data that can be lost.

        A mount cannot tell that NFS was emptied, so NFS is left out.
        """
        places = [self._world.shared_storage, *(m.daemon.storage.local for m in self._world.hosts)]
        return [d for place in places for d in place.values() if d.exists and d.name != "nfs"]

    def _lose(self, data):
        """Deletes data as a person would by hand, after removing the containers that mount it."""
        for machine, ref in self._world.users_of(data):
            machine.has_failed = True
            machine.daemon.discard(ref)
        data.exists = False
        if data.host:
            self._world.machines[data.host].has_lost_data = True

    def _can_spare(self, machine, living):
        others = [m for m in self._world.machines.values() if not m.is_dead and m is not machine]
        return len(living) > 2 and any("scheduler" in other.roles for other in others)

    def _cut(self, machine, seconds):
        machine.set_cut(True)
        self._kernel.after(seconds, partial(machine.set_cut, False))

    def _set_outage(self, is_down):
        if self._world.is_store_down != is_down:
            self._kernel.note("store", "is down" if is_down else "is back")
            self._world.set_store_down(is_down)
