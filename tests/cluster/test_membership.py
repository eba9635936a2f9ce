"""One agent's hold on its name, stepped by hand against real ZooKeeper."""

from contextlib import suppress
from itertools import count

import pytest

from serviced_sched.agent.membership import Membership, Refused
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Pool
from serviced_sched.store import election, layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put, StoreUnavailable
from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.support.waiting import until

NAME_KEY = layout.key(layout.AGENTS, "a")


def presence(run):
    return Member(run, f"{run}'s folder", ("worker",), f"http://{run}", "secret", "1", 10)


@pytest.fixture
def relay(cluster):
    return cluster.relay()


@pytest.fixture
def member(cluster, relay):
    store = ZooKeeperStore(relay.address, cluster.root, 2)
    yield Membership(store, "a", presence("mine"), lambda: None)
    store.close()


def answered(member, now):
    with suppress(StoreUnavailable):
        member.step(now)
        return True
    return False


def test_an_agent_out_of_touch_does_not_count_on_still_having_its_name(member, relay):
    until(lambda: answered(member, 0) and member.joined)

    relay.cut()
    until(lambda: not answered(member, 0))
    assert not member.joined

    relay.heal()
    until(lambda: answered(member, 0) and member.joined)


def test_an_outage_is_no_proof_that_the_names_holder_lives(cluster, member, relay):
    cluster.store.commit([Put(NAME_KEY, layout.encode(presence("rival")), None, ephemeral=True)])
    until(lambda: answered(member, 0) and member.cluster)

    relay.cut()
    until(lambda: not answered(member, 0))
    relay.heal()

    until(lambda: answered(member, 100))
    assert not member.joined
    with pytest.raises(Refused, match="already running, at http://rival"):
        until(lambda: answered(member, 200))


def test_an_unreadable_record_under_its_name_is_waited_out_and_replaced(cluster, member):
    cluster.store.commit([Put(NAME_KEY, b"{", None)])
    until(lambda: answered(member, 0) and member.cluster)
    assert cluster.store.read([NAME_KEY])[NAME_KEY].data == b"{"

    seconds = count()
    until(lambda: answered(member, next(seconds)) and member.joined)
    assert next(seconds) > presence("mine").session_timeout


def test_an_unreadable_lock_hides_no_other_record(cluster):
    pool = Put(layout.key(layout.POOLS, "edge"), layout.encode(Pool("edge")), None)
    cluster.store.commit([Put(election.LOCK, b"{", None), pool])

    with StoreCache(cluster.store, lambda: 0, lambda: None).current() as cache:
        assert list(cache.corrupt) == [election.LOCK]
        assert list(cache.snapshot.pools) == ["edge"]
