"""The store's contract, kept by `RemoteStore` through a scheduler on real ZooKeeper.

The suite's own tests write records that no worker may, so they run with the policy lifted. Those
that need a folder or an ephemeral record are written again here, within a worker's rights.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from serviced_sched.agent.gateway import policy
from serviced_sched.model.report import HostReport
from serviced_sched.store import layout
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Put, StoreUnavailable, TooLarge
from tests.store import test_contract as commits
from tests.store import test_feed_contract as feeds
from tests.store.helpers import Follower, create
from tests.support.gateways import member, write

pytestmark = pytest.mark.full


@pytest.fixture
def cluster(connect_zookeeper, start_cluster):
    return start_cluster(connect=connect_zookeeper)


@pytest.fixture
def connect(cluster, monkeypatch):
    for check in ("check_read", "check_write"):
        monkeypatch.setattr(policy, check, lambda *_, **__: None)
    numbers = count()
    return lambda: cluster.open_store(f"h{next(numbers)}")


@pytest.fixture
def store(connect):
    return connect()


test_another_session_reads = commits.test_a_commit_is_read_by_another_session
test_versions = commits.test_versions_count_puts_and_restart_on_recreation
test_failed_conditions = commits.test_a_failed_condition_is_named_and_nothing_is_written
test_empty_requests = commits.test_an_empty_commit_and_an_empty_read_succeed
test_racing_writers = commits.test_racing_writers_lose_no_update
test_many_threads = commits.test_many_threads_read_many_keys_over_one_session
test_malformed_keys = commits.test_malformed_keys_are_bad_input
test_repeated_keys = commits.test_a_repeated_key_or_an_unconditional_write_is_a_bug


class _Renamed:
    """Keeps the suite's `a/x` in a folder that schedulers follow, since only those give notices."""

    KEY = "waiting/a.x"

    def __init__(self, inner):
        self._inner = inner

    def commit(self, operations):
        self._inner.commit([each._replace(key=self.KEY) for each in operations])

    def feed(self, wake, keys):
        return _Renamed(self._inner.feed(wake, keys=[self.KEY]))

    def poll(self, fresh):
        changes = self._inner.poll(fresh=fresh)
        return {key.replace(self.KEY, "a/x"): record for key, record in changes.items()}


def test_feeds_of_keys(cluster, connect):
    cluster.schedulers["s1"].agent.stop_leading()  # It would delete the unreadable record.
    scope = {"keys": ["a/x"]}
    feeds.test_each_change_wakes_a_feed_that_began_on_an_empty_store(
        lambda: _Renamed(connect()), scope
    )
    store = _Renamed(connect())
    feeds.test_a_record_that_came_and_went_between_polls_is_not_reported(store, scope)
    feeds.test_a_record_recreated_between_polls_is_noticed_and_still_followed(store, scope)


def test_a_feed_ends_up_right_while_its_record_keeps_changing(cluster):
    store = cluster.open_store("a")
    follower, last = Follower(store, keys=["status/a"]), HostReport(pulse=100)
    with ThreadPoolExecutor(1) as pool:
        reports = [HostReport(pulse=pulse) for pulse in range(1, 101)]
        writing = pool.submit(lambda: [write(store, "status/a", each) for each in reports])
        while not writing.done():
            if follower.woken.wait(0.05):
                follower.woken.clear()
                follower.poll()
        writing.result()
    follower.await_data({"status/a": layout.encode(last)})


def test_an_agents_record_ends_with_the_session_that_created_it(cluster):
    owner, other = cluster.open_store("a"), cluster.open_store("a")
    follower = Follower(cluster.open_store("a"), keys=["agents/a"])
    write(owner, "agents/a", member("a"), ephemeral=True)
    other.close()
    follower.await_data({"agents/a": layout.encode(member("a"))})
    owner.close()
    assert not cluster.store.read(["agents/a"])
    follower.await_data({})


def test_closing_keeps_an_agents_record_that_another_session_took_over(cluster):
    first, second = cluster.open_store("a"), cluster.open_store("a")
    write(first, "agents/a", member("a"), ephemeral=True)
    cluster.delete("agents/a")
    write(second, "agents/a", member("a", run="second"), ephemeral=True)
    first.close()
    assert second.read(["agents/a"])


def test_a_closed_store_is_unavailable(cluster):
    store = cluster.open_store("a")
    feed = store.feed(lambda: None, keys=["status/a"])
    store.close()
    store.close()
    for call in (lambda: store.read(["status/a"]), lambda: create(store, "status/a"), feed.poll):
        with pytest.raises(StoreUnavailable, match="closed"):
            call()


def test_a_commit_over_the_limit_is_refused_before_it_is_sent(cluster):
    with pytest.raises(TooLarge):
        cluster.open_store("a").commit([Put("status/a", b" " * MAX_COMMIT_BYTES, None)])
