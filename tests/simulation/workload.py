"""What a random operator asks for, and what it does once the faults are over."""

from serviced_sched.api import brake, jobs, maintenance
from serviced_sched.api.balancing import Rebalancing
from tests.simulation.daemon import BAD_IMAGES, GOOD_IMAGES

_VERBS = ("start", "start", "stop", "restart", "remove")
_CHECK = {"test": "true", "interval": 5, "retries": 2}
KINDS = {
    "web": {"ports": ["80:80"]},
    "api": {"healthcheck": _CHECK, "memory": "2G"},
    "db": {"volumes": ["data:/data"], "memory": "2G"},
    "cache": {"volumes": ["scratch:/data"], "disposable_data": True},
    "log": {"instances": "per-host"},
    "pair": {"standby": True},
    "app": {"depends_on": ["db"]},
    "job": {"strategy": "pack"},
    "zk": {"change_options": ["restartAllOnInstanceChanged"], "start_level": 1},
}


def rebalance(operations):
    return Rebalancing(max_moves=3).submit(operations)


class Workload:
    def __init__(self, world, *, bad_images):
        self._world, self._operator = world, world.operator
        self._draw = draw = world.kernel.draw
        names = draw.sample(list(KINDS), draw.choice([2, 2, 3, 3, 4]))
        names += ["db"] * ("app" in names and "db" not in names)
        self._modes = {name: draw.choice(["replace", "stop", "wait"]) for name in names}
        self._names, self._images = names, [*GOOD_IMAGES] * 3 + [*BAD_IMAGES] * bad_images

    def deploy(self):
        return self._operator.apply(*(self._definition(name, "v1") for name in self._names))

    def act(self):
        draw, operator, world = self._draw, self._operator, self._world
        name, host = draw.choice(self._names), draw.choice(world.hosts).name
        match draw.randrange(15):
            case 0 | 1 | 2 | 3:
                names = draw.sample(self._names, draw.randint(1, len(self._names)))
                operator.apply(*(self._definition(n, draw.choice(self._images)) for n in names))
            case 4 | 5:
                operator.scale(name, draw.randrange(5))
            case 6 | 7:
                operator.command(draw.choice(_VERBS), name)
            case 8:
                operator.rollback(name)
            case 9:
                operator.call(maintenance.drain, host, False, False)
            case 10:
                operator.call(draw.choice([maintenance.cordon, maintenance.uncordon]), host)
            case 11:
                operator.call(rebalance)
            case 12 if open_jobs := world.intents.snapshot().open_jobs():
                operator.call(jobs.cancel, draw.choice(open_jobs).id)
            case 13:
                operator.call(maintenance.reschedule, name, draw.randrange(2), "", False)
            case _:
                self.rule_on_hosts()

    def rule_on_hosts(self):
        dead = [machine.name for machine in self._world.hosts if machine.is_dead]
        if dead and self._draw.random() < 0.5:
            self._operator.call(brake.declare_dead, self._draw.choice(dead))
        else:
            self._operator.call(brake.release)

    def mend(self):
        """Only what no scheduler could do for its operator."""
        world, operator = self._world, self._operator
        snapshot = world.intents.snapshot()
        for machine in world.hosts:
            host = snapshot.hosts.get(machine.name)
            if host and host.cordon:
                operator.call(maintenance.uncordon, machine.name)
            if host and machine.is_dead and host.ruling != "dead":
                operator.call(brake.declare_dead, machine.name)
        if any(copy.service not in snapshot.services for copy in world.documents.copies()):
            known = {s.name for s in snapshot.services.values() if s.state != "removed"}
            operator.apply(*(self._definition(n, "v1") for n in self._names if n not in known))
        if snapshot.restored:
            operator.call(brake.release)
        barred = {job.service for job in snapshot.jobs.values() if snapshot.bars_update(job)}
        for service in list(snapshot.services.values()):
            is_bad = service.task.image in BAD_IMAGES or service.key in barred
            if is_bad and service.state != "removed":
                operator.apply(
                    self._definition(service.name, "v2") | {"instances": service.instances}
                )
            for needed in filter(None, map(snapshot.services.get, service.dependencies)):
                if needed.state == "stopped" and service.state == "running":
                    operator.command("start", needed.name)

    def _definition(self, name, image):
        draw, mode = self._draw, self._modes[name]
        may_overlap = mode == "replace" and "volumes" not in KINDS[name]
        policy = {
            "order": draw.choice(["auto", "stop-first", *["start-first"] * may_overlap]),
            "parallelism": draw.randrange(3),
            "monitor": draw.choice([0, 0, 2]),
            "deadline": draw.choice([20, 600]),
            "failure_action": draw.choice(["pause", "rollback", "continue"]),
        }
        keys = {"name": name, "image": image, "instances": draw.randint(1, 3)}
        return keys | {"on_disconnect": mode, "update_config": policy} | KINDS[name]
