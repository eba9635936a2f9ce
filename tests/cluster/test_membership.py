"""How an agent keeps its name in the cluster. The tests step it by hand, on real ZooKeeper."""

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


def member_record(run):
    return Member(run, f"{run}'s folder", ("worker",), f"http://{run}", "secret", "1", 10)


@pytest.fixture
def relay(cluster):
    return cluster.relay()


@pytest.fixture
def member(cluster, relay):
    store = ZooKeeperStore(relay.address, cluster.root, 2)
    yield Membership(store, "a", member_record("mine"), lambda: None)
    store.close()


def step_succeeds(member, now):
    with suppress(StoreUnavailable):
        member.step(now)
        return True
    return False


def test_a_disconnected_agent_does_not_assume_that_it_still_has_its_name(member, relay):
    until(lambda: step_succeeds(member, 0) and member.joined)

    relay.cut()
    until(lambda: not step_succeeds(member, 0))
    assert not member.joined

    relay.heal()
    until(lambda: step_succeeds(member, 0) and member.joined)


@pytest.mark.full
def test_an_outage_does_not_count_as_proof_that_the_names_holder_is_alive(cluster, member, relay):
    cluster.store.commit(
        [Put(NAME_KEY, layout.encode(member_record("rival")), None, ephemeral=True)]
    )
    until(lambda: step_succeeds(member, 0) and member.cluster)

    relay.cut()
    until(lambda: not step_succeeds(member, 0))
    relay.heal()

    until(lambda: step_succeeds(member, 100))
    assert not member.joined
    with pytest.raises(Refused, match="already running, at http://rival"):
        until(lambda: step_succeeds(member, 200))


def test_an_unreadable_record_under_its_name_is_replaced_after_a_session_timeout(cluster, member):
    cluster.store.commit([Put(NAME_KEY, b"{", None)])
    until(lambda: step_succeeds(member, 0) and member.cluster)
    assert cluster.store.read([NAME_KEY])[NAME_KEY].data == b"{"

    seconds = count()
    until(lambda: step_succeeds(member, next(seconds)) and member.joined)
    assert next(seconds) > member_record("mine").session_timeout


def test_an_unreadable_lock_hides_no_other_record(cluster):
    pool = Put(layout.key(layout.POOLS, "edge"), layout.encode(Pool("edge")), None)
    cluster.store.commit([Put(election.LOCK, b"{", None), pool])

    with StoreCache(cluster.store, lambda: 0, lambda: None).current() as cache:
        assert list(cache.corrupt) == [election.LOCK]
        assert list(cache.snapshot.pools) == ["edge"]
