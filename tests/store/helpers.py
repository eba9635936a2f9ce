import threading

from serviced_sched.store.interface import Put, StoreUnavailable
from tests.support.waiting import until

LONG_SESSION = 60.0  # never expires within a test
SHORT_SESSION = 2.0


def eventually(call, *arguments, **options):
    """Repeats the call until the store is available, and returns its result."""

    def attempt():
        try:
            return [call(*arguments, **options)]
        except StoreUnavailable as error:
            raise AssertionError(error) from error

    return until(attempt, what="the store")[0]


def create(store, *keys, data=b"", ephemeral=False):
    store.commit([Put(key, data, None, ephemeral) for key in keys])


def hold(store, key):
    """Creates an ephemeral record, and tries again if a short session is interrupted."""
    eventually(lambda: store.read([key]) or create(store, key, ephemeral=True))


class Follower:
    """Keeps the records that a feed follows. Like an agent, it polls only when it is woken."""

    def __init__(self, store, **scope):
        self.woken = threading.Event()
        self.feed = store.feed(self.woken.set, **scope)
        self.records = {}

    def poll(self, fresh=False):
        changes = self.feed.poll(fresh=fresh)
        self.records = {key: record for key, record in (self.records | changes).items() if record}
        return changes

    def await_data(self, expected):
        def matches():
            if self.woken.is_set():
                self.woken.clear()
                try:
                    self.poll()
                except StoreUnavailable as error:
                    raise AssertionError(error) from error
            assert {key: record.data for key, record in self.records.items()} == expected
            return True

        until(matches, what=f"the feed to show {expected}")
