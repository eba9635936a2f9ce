"""The commands that an operator may give while data moves."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

from tests.simulation.kinds import KINDS, TASK_IMAGE, kind_of
from tests.simulation.workload import Workload
from tests.support.operations import Commands

_CRON = {"name": "cron", "image": TASK_IMAGE, "schedule": "* * * * *"} | KINDS["backup"]


class MoveWorkload(Workload):
    def __init__(self, world, kinds, *, one_each):
        super().__init__(world, bad_images=1, favoured=kinds)
        self.has_changed_services = False
        self._one_each, self._source, self._at_first = one_each, "", Counter()
        self.commands = {
            "cancel": self._cancel,
            "uncordon": lambda: self._operator.call(Commands.uncordon, self._source),
            "drain": lambda: self._operator.call(Commands.drain, self._any_host()),
            "reschedule": self._reschedule,
            "remove a copy": self._remove_copy,
            "remove a host": self.rule_on_hosts,
            "task": self._start_task,
            "one-off": self._start_one_off,
            "unmount": self._changing(self._unmount),
            "update": self._changing(self._update),
            "scale": self._changing(self._scale),
            "rename": self._changing(self._rename),
            "stop": self._changing(self._stop),
            "remove a volume": self._changing(self._remove_data),
            "adopt a copy": self._changing(self._adopt_copy),
        }

    def move_from(self, host):
        self._source, self._at_first, draw = host, self._count_running(), self._draw
        own = self._world.documents.by_host[host].assignments
        if draw.random() < 0.7 or not own:
            self._operator.call(Commands.drain, host, bandwidth=draw.choice([0, 0, 1024**2]))
        else:
            chosen = draw.choice(own)
            self._operator.call(Commands.reschedule, chosen.service, chosen.index)

    def find_down(self):
        """Names a service with data that has fewer running containers than before the move."""
        down = self._at_first - self._count_running()
        return next((f"{key} is down" for key in down if kind_of(key) not in ("web", "cache")), "")

    def repair(self):
        super().repair()
        for machine in self._world.hosts if "quorum" in self._names else ():
            # Without its dead replica, `min_available` lets no other one move or be updated.
            if machine.is_dead and machine.name in self._world.intents.snapshot().hosts:
                self._operator.call(Commands.remove_host, machine.name, True, False)
        for run in (each for each in self._world.intents.services.values() if each.is_one_off):
            self._operator.call(Commands.cancel_run, run.key)
        if forgotten := self._world.moves.find_forgotten():
            for job in self._world.intents.snapshot().open_jobs():
                self._operator.call(Commands.cancel, job.id)
            with self._all_stopped(8):
                for host, volume, data in forgotten:
                    slot = volume.slot if volume.per_instance else None
                    # The operator knows where the data is, even if a move has left it locked.
                    is_locked = data.name in self._world.machines[data.host].daemon.storage.locks
                    adopt = partial(
                        self._operator.call, Commands.adopt_volume, volume.name, data.host
                    )
                    adopted = is_locked and adopt(True, slot, data.name)
                    adopted = adopted or adopt(False, slot, data.name)
                    # Replicas share this name, so one goes to that host only when it has no data.
                    if adopted and volume.name == "apart" and data.host != host:
                        self._operator.call(Commands.remove_volume, volume.name, host)

    def _count_running(self):
        return Counter(ref.service for each in self._world.hosts for ref in each.daemon.running())

    def _changing(self, command):
        def send():
            self.has_changed_services = True
            command(self._draw.choice(list(self._names)))

        return send

    def _any_host(self):
        return self._draw.choice(self._world.hosts).name

    def _cancel(self):
        if jobs := self._world.intents.snapshot().open_jobs():
            self._operator.call(Commands.cancel, self._draw.choice(jobs).id)

    def _reschedule(self):
        name, to = self._draw.choice(list(self._names.values())), self._any_host()
        self._operator.call(Commands.reschedule, name, 0, self._draw.choice(["", to]))

    def _start_task(self):
        if "db" in self._names and self._operator.apply(_CRON):
            self._operator.call(Commands.start_run, "cron")

    def _start_one_off(self):
        operator = self._operator
        if "db" in self._names and (
            run := operator.call(Commands.start_one_off, self._names["db"])
        ):
            operator.process.sleep(self._draw.choice([1, 6]))
            operator.call(Commands.cancel_run, run["id"])

    def _update(self, kind):
        self._operator.apply(self._definition(kind, self._draw.choice(self._tags)))

    def _unmount(self, kind):
        """Updates a service to a version with no volume, and back."""
        if list(self._names) in (["db"], ["shard"]):
            self._operator.apply(self._definition(kind, "v2") | {"volumes": []})
            self._operator.process.sleep(self._draw.choice([1, 6]))
            self._operator.apply(self._definition(kind, "v1"))

    def _scale(self, kind):
        if kind != "apart":  # A new instance of it may take over any host's volume.
            self._operator.scale(self._names[kind], self._draw.randrange(4))

    def _stop(self, kind):
        operator, name = self._operator, self._names[kind]
        operator.command(self._draw.choice(["stop", "stop", "restart", "remove"]), name)
        operator.process.sleep(self._draw.choice([0.1, 1, 8]))
        if kind in self._stored():
            operator.command("start", name)
        else:
            operator.apply(self._definition(kind, "v1"))

    def _remove_data(self, _kind):
        if records := self._records():
            self._remove_volume(*self._draw.choice(records), stop_first=self._draw.random() < 0.7)

    def _choose_copy(self):
        self._operator.process.sleep(self._draw.choice([0, 3]))
        copies = [(host, record) for host, record in self._records() if record.id.move]
        return self._draw.choice(copies) if copies else (None, None)

    def _remove_copy(self):
        host, copy = self._choose_copy()
        if copy:
            self._operator.call(Commands.remove_volume, copy.id.name, host, old=True)

    def _adopt_copy(self, _kind):
        host, copy = self._choose_copy()
        if copy:
            with self._all_stopped(self._draw.choice([1, 4, 4])):
                self._operator.call(Commands.adopt_volume, copy.id.name, host, old=True)

    @contextmanager
    def _all_stopped(self, seconds):
        operator, names = self._operator, [each.name for each in self._stored().values()]
        for name in names:
            operator.command("stop", name)
        operator.process.sleep(seconds)
        yield
        operator.process.sleep(self._draw.choice([0, 2]))
        for name in names:
            operator.command("start", name)

    def _stored(self):
        """Leaves out the runs and their timetable, which the first repair removes."""
        stored = super()._stored().items()
        return {kind: service for kind, service in stored if kind_of(service.name) in self._names}

    def _definition(self, kind, tag):
        definition = super()._definition(kind, tag)
        return definition | {"instances": 1} if self._one_each else definition
