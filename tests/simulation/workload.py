"""The random commands of an operator, and the repairs that it makes once the faults are over."""

from posixpath import basename

from tests.simulation import kinds
from tests.simulation.kinds import BAD_TAGS, GOOD_TAGS, KINDS, WITH_DATA, kind_of, tag_of
from tests.support.operations import Commands

_VERBS = ("start", "start", "stop", "restart", "remove")
_STOP_TIMEOUT = 15  # seconds for which the operator waits for a service to stop


class Workload:
    def __init__(self, world, *, bad_images, favoured=()):
        self._world, self._operator = world, world.operator
        self._draw = draw = world.kernel.draw
        chosen = draw.sample(kinds.USUAL_KINDS, draw.choice([2, 2, 3, 3, 4]))
        chosen = [kind for kind in favoured if kind in KINDS] or chosen
        chosen += [kinds.COMPANIONS[kind] for kind in chosen if kind in kinds.COMPANIONS]
        self._names = {kind: kind for kind in chosen}  # a rename changes the name
        self._modes = {kind: draw.choice(_modes_of(kind)) for kind in self._names}
        self._tags = [*GOOD_TAGS] * 3 + [*BAD_TAGS] * bad_images

    def deploy(self, tag="v1"):
        return self._operator.apply(*(self._definition(kind, tag) for kind in self._names))

    def act(self):
        draw, operator, world = self._draw, self._operator, self._world
        kind, host = draw.choice(list(self._names)), draw.choice(world.hosts).name
        name = self._names[kind]
        match draw.randrange(19 if kind in WITH_DATA else 15):
            case 0 | 1 | 2 | 3:
                some = draw.sample(list(self._names), draw.randint(1, len(self._names)))
                operator.apply(*(self._definition(k, draw.choice(self._tags)) for k in some))
            case 4 | 5:
                operator.scale(name, draw.randrange(2 if kind == "nfs" else 5))
            case 6 | 7:
                operator.command(draw.choice(_VERBS), name)
            case 8:
                operator.rollback(name)
            case 9:
                operator.call(Commands.drain, host, False, False)
            case 10:
                operator.call(draw.choice([Commands.cordon, Commands.uncordon]), host)
            case 11:
                operator.call(Commands.rebalance, 3)
            case 12 if open_jobs := world.intents.snapshot().open_jobs():
                operator.call(Commands.cancel, draw.choice(open_jobs).id)
            case 13:
                operator.call(Commands.reschedule, name, draw.randrange(2), "", False)
            case 15 | 16:
                self._rename(kind)
            case 17:
                operator.command("remove", name)
                operator.process.sleep(draw.choice([0.1, 5]))
                operator.apply(self._definition(kind, draw.choice(self._tags)))
            case 18 if records := self._records():
                self._remove_volume(*draw.choice(records), stop_first=draw.random() < 0.7)
            case _:
                self.rule_on_hosts()

    def rule_on_hosts(self):
        dead = [machine.name for machine in self._world.hosts if machine.is_dead]
        if not dead or self._draw.random() < 0.4:
            self._operator.call(Commands.release_brake)
        elif self._draw.random() < 0.6:
            self._operator.call(Commands.declare_dead, self._draw.choice(dead))
        else:
            self._operator.call(Commands.remove_host, self._draw.choice(dead), True, False)

    def repair_hosts(self):
        world, operator = self._world, self._operator
        snapshot = world.intents.snapshot()
        for machine in world.hosts:
            host = snapshot.hosts.get(machine.name)
            if host and host.cordon:
                operator.call(Commands.uncordon, machine.name)
            if host and machine.is_dead and host.ruling != "dead":
                operator.call(Commands.declare_dead, machine.name)

    def repair(self):
        """Makes only the repairs that no scheduler could make for its operator."""
        world, operator = self._world, self._operator
        self.repair_hosts()
        snapshot = world.intents.snapshot()
        defined = (s for s in world.intents.services.values() if s.state != "removed")
        is_behind = any(service.name not in self._names.values() for service in defined)
        if is_behind or any(
            c.service not in snapshot.services for c in world.documents.assignments()
        ):
            self._apply_all(self._names)
        if snapshot.restored:
            operator.call(Commands.release_brake)
        blocked = {job.service for job in snapshot.jobs.values() if snapshot.blocks_updates(job)}
        for kind, service in self._stored().items():
            # The dependents of a one-shot that was rolled back wait for a new version of it.
            is_undone = service.task.one_shot and service.cause
            if tag_of(service.task.image) in BAD_TAGS or service.key in blocked or is_undone:
                operator.apply(self._definition(kind, "v2") | {"instances": service.instances})
            for needed in filter(None, map(snapshot.services.get, service.dependencies)):
                if needed.state == "stopped" and service.state == "running":
                    operator.command("start", needed.name)
        self._unblock_updates(snapshot)
        missing = {name for machine in world.hosts for name in machine.daemon.take_missing()}
        for host, record in self._records():
            if basename(record.place[2]) in missing and self._is_missing(host, record):
                self._remove_volume(host, record, stop_first=True)

    def _unblock_updates(self, snapshot):
        world, operator = self._world, self._operator
        for job in (job for job in snapshot.open_jobs() if job.is_update):
            service = snapshot.services.get(job.service)
            if not service or not job.aims_at(service) or service.state != "running":
                continue
            own = [
                assignment
                for assignment in world.documents.assignments()
                if assignment.service == service.key
            ]
            failing = any(snapshot.report(assignment).is_failing for assignment in own)
            is_good = tag_of(service.task.image) in GOOD_TAGS
            # A crash counts against an update, whether the instance has recovered or stays down.
            reports = map(snapshot.report, own)
            is_retrying = any(report.is_failing and not report.has_ended for report in reports)
            if snapshot.status(job).stalled and is_good and not is_retrying:
                operator.command("restart", service.name)
            # A broken version cannot be replaced while its dependency's data is on a dead host.
            if not failing:
                continue
            for host, record in self._records():
                is_needed = any(key in service.dependencies for key, _ in record.users)
                if is_needed and world.machines[host].is_dead:
                    operator.call(Commands.remove_host, host, True, False)

    def _stored(self):
        """Returns the services that are not removed, by kind."""
        services = self._world.intents.services.values()
        return {
            kind_of(service.name): service for service in services if service.state != "removed"
        }

    def _records(self):
        documents = sorted(self._world.documents.by_host.items())
        return [(host, record) for host, document in documents for record in document.volumes]

    def _is_missing(self, host, record):
        storage, name = self._world.machines[host].daemon.storage, basename(record.place[2])
        data = (storage.shared if record.datastore == "nas" else storage.local).get(name)
        return not (data and data.exists)

    def _rename(self, kind):
        """Renames a service, and repeats that until the outcome, and so the name, is known."""
        if not (old := self._stored().get(kind)):
            return
        name = self._draw.choice(kinds.other_names(old.name))
        before, self._names = self._names, self._names | {kind: name}
        while not self._apply_all(self._stored()) and self._operator.is_outcome_unknown:
            self._operator.process.sleep(2)
        if self._stored()[kind].name != name:
            self._names = before

    def _apply_all(self, wanted):
        """Applies the services with --prune. A stored service keeps its image and its count."""
        stored, entries = self._stored(), []
        for kind in wanted:
            if service := stored.get(kind):
                entry = self._definition(kind, tag_of(service.task.image))
                entries.append(entry | {"instances": service.instances})
            else:
                entries.append(self._definition(kind, "v1"))
        return self._operator.apply(*entries, prune=True)

    def _remove_volume(self, host, record, *, stop_first):
        operator, world, volume = self._operator, self._world, record.id
        keys = {key for key, _ in record.users} if stop_first else set()
        users = [s for s in self._stored().values() if s.key in keys and s.state == "running"]
        for service in users:
            operator.command("stop", service.name)
        for _ in range(_STOP_TIMEOUT):
            if any(assignment.service in keys for assignment in world.documents.assignments()):
                operator.process.sleep(1)
        slot = volume.slot if volume.per_instance else None
        operator.call(Commands.remove_volume, volume.name, host, slot)
        operator.process.sleep(self._draw.choice([0, 2]))
        for service in users:
            operator.command("start", service.name)

    def _definition(self, kind, tag):
        draw, mode = self._draw, self._modes[kind]
        targets = {mount["target"] for mount in KINDS[kind].get("volumes", ()) if "target" in mount}
        # On a mount that instances may share, `start-first` would opt out of having one writer.
        has_own_data = kind == "pg" or bool(targets & kinds.OWN_TARGETS)
        may_overlap = mode in ("auto", "replace") and (has_own_data or kind not in WITH_DATA)
        policy = {
            "order": draw.choice(["auto", "stop-first", *["start-first"] * may_overlap]),
            "parallelism": draw.randrange(3),
            "monitor": draw.choice([0, 0, 2]),
            "deadline": draw.choice([20, 600]),
            "failure_action": draw.choice(["pause", "rollback", "continue"]),
        }
        keys = {
            "name": self._names[kind],
            "image": kinds.image_of(kind, tag),
            "instances": 1 if kind == "nfs" else draw.randint(1, 3),
            "on_disconnect": mode,
            "update_config": policy,
        }
        needs = [self._names[needed] for needed in KINDS[kind].get("depends_on", ())]
        return keys | KINDS[kind] | {"depends_on": needs}


def _modes_of(kind):
    """Returns the `on_disconnect` modes to try. On shared storage, `replace` allows two writers."""
    usual = "auto" if kind in kinds.ON_SHARED_STORAGE else "replace"
    return ["auto", usual, "stop", "wait"] if kind in WITH_DATA else [usual, "stop", "wait"]
