"""A joined worker's connection to the gateways. It takes the place of only the WebSocket."""

from contextlib import suppress
from itertools import count
from math import inf

from greenlet import getcurrent

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.security.certificates import Holder
from serviced_sched.store import layout
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.remote import protocol
from tests.simulation.kernel import suspend
from tests.simulation.threads import report_exception

_LATENCY = 0.001


class GatewayLink:
    """It is the `Channel` of a `RemoteStore`, and takes the same faults as a `Link`."""

    def __init__(self, machine, on_stale):
        self.is_cut, self.step_began = False, 0.0
        self.scheduler = None  # the machine that it is connected to
        self._world, self._kernel = machine.world, machine.world.kernel
        self._name, self._process, self._on_stale = machine.name, machine.process, on_stale
        self._timeout = machine.world.session_timeout
        self._holder = Holder(self._name, f"id of {self._name}", "", 0.0, inf, "", frozenset())
        self._client, self._attempts = self._kernel.draw.randbytes(4).hex(), count()
        self._connection = self._agent = None
        self._held = []  # the notices that a partition is holding up
        self._is_closed = False
        self._process.spawn(self._stay_connected)

    def check_connected(self):
        if not self._connection:
            raise StoreUnavailable("not connected")

    def call(self, request):
        self.check_connected()
        connection, gateway = self._connection, self._agent.gateway

        def handle():
            gateway.hear(connection)
            outcome = connection.handle(request)
            if getattr(outcome, "kind", "") == "not allowed":
                self._check_refusal(request, outcome)
            return outcome

        outcome = self._ask(self.scheduler, self._agent, handle, self._timeout / 2)
        if not outcome:
            if self._connection is connection:
                self.hang_up()
            raise StoreUnavailable("no answer")
        return outcome

    def close(self):
        self._is_closed = True
        self.hang_up()

    def hang_up(self):
        if connection := self._connection:
            if self._gets_through(self.scheduler, self._agent):
                connection.end("the connection is closed")
            self._connection, self._held = None, []
            self._on_stale(None)

    def review(self):
        pass  # `_stay_connected` notices every change.

    expire = close_feeds = hang_up

    def _stay_connected(self):
        draw = self._kernel.draw
        while not self._is_closed:
            if not self._connection:
                self._connect(draw.choice(self._world.schedulers))
            elif self._gets_through(self.scheduler, self._agent) and self._is_awake(self.scheduler):
                self._agent.gateway.hear(self._connection)
                self._deliver()
            else:
                self._process.sleep(self._timeout / 4)
                self.hang_up()
            self._process.sleep(self._timeout / 4 * (1 if self._connection else draw.random() / 2))

    def _connect(self, scheduler):
        agent, made = scheduler.agent, []
        hello = protocol.Hello(self._client, next(self._attempts), self._timeout)

        def send(notice):
            if made and made[0] is self._connection:
                self._held.append(notice)
                self._process.after(_LATENCY, self._deliver)

        def connect():
            connection, outcome = agent.gateway.connect(self._holder, hello, send)
            made.append(connection)
            return outcome

        outcome = agent and self._ask(scheduler, agent, connect, self._timeout / 8)
        if getattr(outcome, "kind", "") == "removed":
            self._kernel.fail("only a removal is taken for one", self._name)
        if isinstance(outcome, protocol.Done) and not made[0].end_reason:
            if self.scheduler not in (None, scheduler):
                self._world.count_case("move to another gateway")
            self.scheduler, self._agent, self._connection = scheduler, agent, made[0]
            self._kernel.note(self._name, f"connects to {scheduler.name}, as {made[0].standing}")
            self._on_stale(None)

    def _deliver(self):
        while self._held and self._gets_through(self.scheduler, self._agent):
            notice = self._held.pop(0)
            if isinstance(notice, protocol.Stale):
                self._on_stale(notice.keys)
            else:
                self.hang_up()

    def _ask(self, scheduler, agent, work, timeout):
        """Runs the work in the scheduler's process. Returns None if no answer comes in time."""
        caller, answers = getcurrent(), []

        def answer(outcome):
            if not answers:
                answers.append(outcome)
                caller.switch()

        def run():
            try:
                outcome = work()
            except Exception as error:
                return report_exception(self._kernel, scheduler.name, error)
            if self._gets_through(scheduler, agent):
                self._process.after(_LATENCY, lambda: answer(outcome))
            return None

        if self._gets_through(scheduler, agent):
            scheduler.process.spawn(run, _LATENCY)
        self._process.after(timeout, lambda: answer(None))
        suspend()
        return answers[0]

    def _gets_through(self, scheduler, agent):
        return scheduler.agent is agent and not (self.is_cut or scheduler.is_cut)

    def _is_awake(self, scheduler):
        return not scheduler.process.is_frozen

    def _check_refusal(self, request, outcome):
        """An honest worker is refused only the revisions of a document that has just changed."""
        keys = getattr(request, "keys", ())
        is_for_revisions = keys and all(key.startswith(layout.REVISIONS) for key in keys)
        named = set()
        with suppress(KeyError, layout.CorruptRecord):
            record = self._world.database.records[layout.key(layout.ASSIGNMENTS, self._name)]
            named = {a.revision for a in layout.decode(record.data, HostAssignments).assignments}
        if not is_for_revisions or named >= {key.partition("/")[2] for key in keys}:
            self._kernel.fail("the policy allows what a worker needs", outcome.text)


class VirtualLock:
    """A re-entrant lock between greenlets, which a real one would take for a single thread."""

    def __init__(self, process):
        self._process, self._owner, self._depth, self._waiting = process, None, 0, []

    def __enter__(self):
        while self._depth and self._owner is not getcurrent():
            self._waiting.append(getcurrent())
            suspend()
        self._owner, self._depth = getcurrent(), self._depth + 1

    def __exit__(self, *_):
        self._depth -= 1
        while self._waiting and not self._depth:
            self._process.after(0, self._waiting.pop(0).switch)
