"""One process's connection to the store, with the faults of an unreliable ZooKeeper connection."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from serviced_sched.store.election import EPOCH
from serviced_sched.store.interface import Conflict, Put, StoreUnavailable, check_commit, folder_of
from tests.simulation.memory_store import Connection, Feed, is_tied_to_session

MAX_LAG = 1.0  # the most seconds by which a feed can be late


class Sender(NamedTuple):
    """The state of a commit's sender at the time when it was sent."""

    link: "Link"
    epoch: bytes | None  # the last epoch that its process had claimed
    step_began: float


class Link(Connection):
    def __init__(self, world, process, name, interfere):
        """`interfere` is called before and after requests, and may pause or kill the process."""
        super().__init__(world.database)
        self.world, self.process, self.name = world, process, name
        self.is_cut, self.is_connected = False, True
        self.step_began = 0.0  # when its control loop began its latest step
        self._kernel, self._interfere = world.kernel, interfere
        self._timeout = world.session_timeout
        self._epoch = None
        self._silence = None  # identifies one unbroken period in which the servers hear nothing
        world.links.append(self)

    @property
    def gets_through(self):
        return not (self.is_cut or self.world.is_store_down)

    def read(self, keys):
        found = {}
        self.round_trip()
        for key in keys:
            found |= super().read([key])
            self._interfere("read", ())
        return found

    def commit(self, operations):
        check_commit(operations)
        self._interfere("commit", operations)
        self.check_open()
        sender, session = Sender(self, self._epoch, self.step_began), self.session
        if not self.gets_through:
            fault = self._kernel.draw.choice(["lost request", "late write", "lost reply"])
            self._fail_commit(fault, operations, session, sender, self._timeout / 2)
        for fault in ("lost request", "late write", "lost reply"):
            if self.world.fault_happens(fault):
                wait = self._kernel.draw.choice([0, self._timeout / 2])
                self._fail_commit(fault, operations, session, sender, wait)
        try:
            self._deliver(operations, session, sender)
        except Conflict as conflict:
            self._kernel.note(self.name, f"is refused a write: {conflict}")
            raise
        self._interfere("reply", operations)

    def make_feed(self, scope, wake):
        return LaggingFeed(self, scope, wake)

    def close(self):
        self.is_closed = True
        if self.is_connected and self.gets_through:
            super().close()
            self.session = None

    def check_open(self):
        if not self.is_connected:
            raise StoreUnavailable("not connected")
        super().check_open()

    def round_trip(self):
        self.check_open()
        if not self.gets_through:
            self._time_out(self._timeout / 2)

    def polled(self):
        self._interfere("poll", ())

    def review(self):
        """Updates the connection after the network, the store or the process has changed state."""
        process, draw = self.process, self._kernel.draw
        is_running = process.is_alive and not process.is_frozen
        is_heard = self.is_connected and self.gets_through and is_running
        if is_heard or self.world.is_store_down:  # sessions do not age while it is down
            self._silence = None
        elif not self._silence and self.session:
            silence = self._silence = object()
            # It was last heard up to a third of a session ago, and expires on a server's tick.
            left = self._timeout * draw.uniform(2 / 3, 1.2)
            self._kernel.after(left, lambda: self._silence is silence and self.expire())
        if is_heard:
            self._wake_feeds()
        elif is_running and self.is_connected:
            process.after(draw.uniform(0, 2 / 3) * self._timeout, self._notice_silence)
        elif is_running and self.gets_through:
            process.after(draw.uniform(0.05, 0.3), self._reconnect)

    def expire(self):
        if self.session:
            self.world.count("session expiry", self.name)
            session, self.session, self._silence = self.session, None, None
            self.database.end_session(session)
            self.hang_up()

    def hang_up(self):
        if self.is_connected:
            self.is_connected = False
            self._wake_feeds()
        self.review()

    def _notice_silence(self):
        if not self.gets_through:
            self.hang_up()

    def _reconnect(self):
        if self.gets_through and not self.is_connected and not self.is_closed:
            self.is_connected, self.session = True, self.session or object()
            for feed in self.feeds:
                feed.needs_full_view = True
            self.review()

    def _wake_feeds(self):
        for feed in self.feeds:
            feed.wake()

    def _time_out(self, wait):
        self.process.sleep(wait)
        self.hang_up()
        raise StoreUnavailable("no answer")

    def _fail_commit(self, fault, operations, session, sender, wait):
        def arrive():
            is_orphan = session is not self.session and any(map(is_tied_to_session, operations))
            if not (is_orphan or self.world.is_store_down):
                with suppress(Conflict):
                    self._deliver(operations, session, sender)

        self.world.count(fault, self.name)
        if fault == "lost reply":
            arrive()
        elif fault == "late write":
            draw = self._kernel.draw
            delay = wait + draw.random() * draw.choice([0.2, 1, 3]) * self._timeout
            self._kernel.after(delay, arrive)
            self.world.calm_from = max(self.world.calm_from, self._kernel.now + delay)
        self._time_out(wait)

    def _deliver(self, operations, session, sender):
        self.database.apply(operations, session, sender)
        for operation in operations:
            if operation.key == EPOCH and isinstance(operation, Put):
                self._epoch = operation.data


class LaggingFeed(Feed):
    """Delivers changes in commit order, but late, and split up where the contract allows."""

    def __init__(self, link, scope, wake):
        super().__init__(link, scope, wake)
        self._world, self._kernel = link.world, link.world.kernel
        self._in_transit = deque()  # (when it arrives, changes)

    def notice(self, changes):
        world, kernel = self._world, self._kernel
        lag = (
            kernel.draw.uniform(0, MAX_LAG) if world.fault_happens("stale feed", count=True) else 0
        )
        self._in_transit.append((kernel.now + lag, changes))
        if world.fault_happens("missed watch", count=True):
            kernel.after(MAX_LAG, self.wake)  # a loop's own timer would have fired by then
        elif lag:
            kernel.after(lag, self.wake)
        elif self.connection.gets_through and self.scope.is_urgent(changes):
            self.wake()

    def poll(self, *, fresh=False):
        link, queue, now = self.connection, self._in_transit, self._kernel.now
        link.check_open()
        is_complete = fresh or self.needs_full_view
        if is_complete or self.unread:
            link.round_trip()
        while queue and (is_complete or (queue[0][0] <= now and link.gets_through)):
            self.unread |= queue.popleft()[1]
        if not (is_complete or self.unread):
            return {}
        held = self._hold_back() if not is_complete else {}
        news = super().poll()
        self.unread = held
        link.polled()
        return news

    def _hold_back(self):
        if len(self.unread) < 2 or not self._world.fault_happens("torn feed", count=True):
            return {}
        chance, atomic = self._kernel.chance, self.scope.atomic
        whole = chance(0.5)
        keys = [k for k in self.unread if (whole if folder_of(k) in atomic else chance(0.5))]
        self.wake()
        return {key: self.unread.pop(key) for key in keys}
