"""The commands that an operator may give while data moves."""

from tests.simulation.kinds import KINDS, TASK_IMAGE, kind_of
from tests.simulation.workload import Workload
from tests.support.operations import Commands

_CRON = {"name": "cron", "image": TASK_IMAGE, "schedule": "* * * * *"} | KINDS["backup"]


class MoveWorkload(Workload):
    def __init__(self, world, kinds, *, one_each):
        super().__init__(world, bad_images=1, favoured=kinds)
        self.has_changed_services = False
        self._one_each, self._source = one_each, ""
        self.commands = {
            "cancel": self._cancel,
            "uncordon": lambda: self._operator.call(Commands.uncordon, self._source),
            "drain": lambda: self._operator.call(Commands.drain, self._any_host()),
            "reschedule": self._reschedule,
            "remove a copy": self._remove_copy,
            "remove a host": self.rule_on_hosts,
            "task": self._start_task,
            "one-off": self._start_one_off,
            "update": self._changing(self._update),
            "scale": self._changing(self._scale),
            "rename": self._changing(self._rename),
            "stop": self._changing(self._stop),
            "remove a volume": self._changing(self._remove_data),
            "adopt a copy": self._changing(self._adopt_copy),
        }

    def move_from(self, host):
        self._source, draw = host, self._draw
        own = self._world.documents.by_host[host].assignments
        if draw.random() < 0.7 or not own:
            self._operator.call(Commands.drain, host, bandwidth=draw.choice([0, 0, 1024**2]))
        else:
            chosen = draw.choice(own)
            self._operator.call(Commands.reschedule, chosen.service, chosen.index)

    def find_down(self):
        """Names a service that lacks a running container."""
        running = [ref.service for each in self._world.hosts for ref in each.daemon.running()]
        services = self._stored().values()
        down = (s for s in services if s.task.volumes and running.count(s.key) < s.instances)
        return next((f"{s.key} is down" for s in down if not s.disposable_data), "")

    def repair(self):
        super().repair()
        for data in self._world.moves.find_forgotten():
            self._operator.call(Commands.adopt_volume, data.name.partition(".")[0], data.host)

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
        if "db" in self._names:
            self._operator.call(Commands.start_one_off, self._names["db"], image=TASK_IMAGE)

    def _update(self, kind):
        self._operator.apply(self._definition(kind, self._draw.choice(self._tags)))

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
        operator, (host, copy) = self._operator, self._choose_copy()
        names = [service.name for service in self._stored().values()] if copy else []
        for name in names:
            operator.command("stop", name)
        operator.process.sleep(self._draw.choice([1, 4, 4]))
        if copy:
            operator.call(Commands.adopt_volume, copy.id.name, host, old=True)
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
