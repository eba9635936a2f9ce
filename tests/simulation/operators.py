"""An operator, who sends the real commands over a connection as unreliable as an agent's."""

from functools import partial

from serviced_sched.model.errors import SchedulerError, Unreachable
from serviced_sched.model.names import DEFAULT_APP, parent_key, service_key
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import TooLarge
from tests.simulation.daemon import STOP_GRACE
from tests.simulation.kinds import DATASTORES
from tests.simulation.machine import START_TIME
from tests.simulation.network import Link
from tests.simulation.threads import report_exception
from tests.support.builders import definitions
from tests.support.operations import Commands

_STATES = {"start": "running", "restart": "running", "stop": "stopped", "remove": "removed"}


class Operator:
    """Its commands wait in virtual time, so call them only through `begin` or `do`."""

    def __init__(self, world):
        self._world, self._kernel = world, world.kernel
        self.process = world.new_process()
        self.link = Link(world, self.process, "operator", self._interfere)
        self.cache = StoreCache(self.link, self._clock, lambda: None, lambda: world.now)
        self.operations = Commands(self.link, self.cache, self._clock)
        self.is_busy = False
        self.is_outcome_unknown = False  # whether its last command's outcome is unknown
        self._known = {}  # by key; a service keeps its size and its mode for a whole run
        self._applies = 0

    def memory_of(self, key):
        return self._known[parent_key(key)].memory

    def mode_of(self, key):
        return self._known[parent_key(key)].on_disconnect

    def restarts_together(self, key):
        return bool(self._known[parent_key(key)].change_options)

    def begin(self, work):
        def run():
            try:
                work()
            except Exception as error:
                report_exception(self._kernel, "operator", error)
            self.is_busy = False

        assert not self.is_busy
        self.is_busy = True
        self.process.spawn(run)

    def do(self, command, *arguments):
        """Runs the world until the command has been answered, and returns the answer."""
        answers = []
        self.begin(lambda: answers.append(command(*arguments)))
        self._world.run_until(lambda: not self.is_busy, within=600, every=0.01)
        return answers[0]

    def call(self, function, *arguments, **options):
        """Sends a command that changes no service. `function` is a method of `Commands`."""
        description = " ".join(map(str, [function.__name__, *arguments, *options.items()]))
        send = partial(function, self.operations, *arguments, **options)
        return self._send(description, send, [], lambda _: True)

    def apply(self, *entries, prune=False):
        """Applies services, with a tag that distinguishes this apply from every other."""
        self._applies += 1
        tag = f"apply-{self._applies}"
        common = {"image": "v1", "stop_grace_period": STOP_GRACE, "tags": [tag]}
        pools = [{"name": "default", "grace": self._world.grace}]
        has_disk = any("size" in mount for entry in entries for mount in entry.get("volumes", ()))
        stores = DATASTORES if has_disk else []
        parsed = definitions(*(common | e for e in entries), pools=pools, datastores=stores)
        self._known |= {service.key: service for service in parsed.services}
        keys = [service.key for service in parsed.services]
        description = ", ".join(f"{s.name} {s.task.image} x{s.instances}" for s in parsed.services)
        return self._send(
            f"{tag}{' --prune' if prune else ''}: {description}",
            lambda: self.operations.apply(parsed, prune),
            list(self._known) if prune else keys,
            lambda services: all(key in services and tag in services[key].tags for key in keys),
        )

    def scale(self, name, instances):
        return self._change(
            f"scale {name} {instances}",
            lambda: self.operations.scale(name, instances),
            name,
            lambda service: service.instances == instances,
        )

    def command(self, verb, name):
        return self._change(
            f"{verb} {name}",
            lambda: self.operations.command(verb, [name]),
            name,
            lambda service: service.state == _STATES[verb],
        )

    def rollback(self, name):
        return self._change(
            f"rollback {name}", lambda: self.operations.rollback(name), name, lambda _: True
        )

    def _change(self, description, send, name, is_done):
        key = service_key(DEFAULT_APP, name)
        return self._send(
            description, send, [key], lambda found: key in found and is_done(found[key])
        )

    def _send(self, description, send, keys, is_done):
        """Returns the answer, or None if the command was refused or its outcome is unknown."""
        intents, answer = self._world.intents, None
        self._kernel.note("operator", f"> {description}")
        intents.sent(keys, is_done)
        self.is_outcome_unknown = False
        try:
            answer = send()
            intents.acknowledged()
        except SchedulerError as error:
            self._kernel.note("operator", f"< {error}")
            if isinstance(error, TooLarge):
                self._kernel.fail("no commit is over the limit", str(error))
            self.is_outcome_unknown = isinstance(error, Unreachable)
            if not self.is_outcome_unknown:
                intents.refused()
        intents.on_view("operator", self.cache)
        return answer

    def _clock(self):
        return START_TIME + self._kernel.now

    def _interfere(self, moment, operations):
        if operations and self._world.fault_happens("pause in a call"):
            self._world.count("pause in a call", "operator", f"at a {moment}")
            self.process.sleep(self._world.fault_duration())
