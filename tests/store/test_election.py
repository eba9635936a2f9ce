"""The leader's election and its fence, on every store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.store.election import (
    EPOCH,
    LOCK,
    Deposed,
    Election,
    Holder,
    holder,
)
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Check,
    Conflict,
    Put,
    StoreUnavailable,
    TooLarge,
    size_of,
)
from tests.store.helpers import SHORT_SESSION, eventually
from tests.support.waiting import until

WRITE = [Put("plan/x", b"", None)]


def leader(store):
    lock = store.read([LOCK]).get(LOCK)
    return lock and holder(lock)


def assert_deposed(term, observer):
    with pytest.raises(Deposed):
        eventually(term.commit, WRITE)
    assert observer.read(["plan/x"]) == {}


class Interrupted:
    """A store that reads key by key, and lets something happen after a number of its steps."""

    def __init__(self, store, steps, interruption):
        self._store, self._steps, self._interruption = store, steps, interruption

    def read(self, keys):
        records = {}
        for key in keys:
            records |= self._store.read([key])
            self._step()
        return records

    def commit(self, operations):
        self._store.commit(operations)
        self._step()

    def _step(self):
        self._steps -= 1
        if self._steps == 0:
            self._interruption()


def test_the_first_candidate_leads_and_the_second_waits(connect):
    store = connect()
    term = Election(store, "a", "run-a").campaign()
    assert Election(connect(), "b", "run-b").campaign() is None
    assert Election(connect(), "a", "another-run").campaign() is None
    term.commit(WRITE)
    assert term.epoch == 1
    assert {key: record.data for key, record in store.read([LOCK, EPOCH, "plan/x"]).items()} == {
        LOCK: b'{"name":"a","run":"run-a"}',
        EPOCH: b"1",
        "plan/x": b"",
    }


def test_one_of_many_simultaneous_candidates_wins(connect):
    elections = [Election(connect(), f"agent-{n}", f"run-{n}") for n in range(6)]
    with ThreadPoolExecutor(len(elections)) as pool:
        terms = list(pool.map(Election.campaign, elections))
    assert [term.epoch for term in terms if term] == [1]


def test_resigning_ends_the_term_before_and_after_a_rival_takes_over(connect):
    store = connect()
    election = Election(store, "a", "run-a")
    term = election.campaign()
    election.resign()
    assert_deposed(term, store)
    assert Election(connect(), "b", "run-b").campaign().epoch == 2
    assert_deposed(term, store)
    election.resign()
    assert leader(store) == Holder("b", "run-b")


def test_the_lock_ends_with_the_leaders_session(connect):
    store = connect()
    Election(store, "a", "run-a").campaign()
    store.close()
    assert Election(connect(), "b", "run-b").campaign().epoch == 2


def test_campaigning_again_fences_the_earlier_term(store):
    election = Election(store, "a", "run-a")
    earlier, later = election.campaign(), election.campaign()
    assert_deposed(earlier, store)
    later.commit(WRITE)
    assert (earlier.epoch, later.epoch) == (1, 2)


def test_a_win_whose_reply_was_lost_is_claimed_by_the_next_campaign(store):
    def lose_reply():
        raise StoreUnavailable("no reply")

    election = Election(Interrupted(store, 3, lose_reply), "a", "run-a")
    with pytest.raises(StoreUnavailable):
        election.campaign()
    assert election.campaign().epoch == 2


def test_only_the_named_predecessor_is_superseded(connect):
    old_store, store = connect(), connect()
    old_term = Election(old_store, "a", "old").campaign()
    election = Election(store, "a", "new")
    assert election.campaign(supersede="older") is None
    assert election.campaign(supersede="old").epoch == 2
    assert_deposed(old_term, store)
    old_store.close()
    assert leader(store) == Holder("a", "new")


@pytest.mark.parametrize("steps", [1, 2], ids=["between-reads", "before-commit"])
@pytest.mark.parametrize(
    ("run", "act"),
    [
        ("old", Election.resign),
        ("old", Election.campaign),
        ("new", lambda election: election.campaign(supersede="old")),
    ],
    ids=["resign", "campaign", "supersede"],
)
def test_a_rival_that_takes_over_meanwhile_is_left_alone(connect, steps, run, act):
    old_store, store = connect(), connect()
    Election(old_store, "a", "old").campaign()
    rival_terms = []

    def take_over():
        old_store.close()
        rival_terms.append(Election(connect(), "b", "rival").campaign())

    assert act(Election(Interrupted(store, steps, take_over), "a", run)) is None
    rival_terms[0].commit(WRITE)
    assert leader(store) == Holder("b", "rival")


def test_a_conflict_on_another_key_does_not_end_the_term(store):
    term = Election(store, "a", "run-a").campaign()
    with pytest.raises(Conflict, match="plan/x"):
        term.commit([Put("plan/x", b"", 3)])
    term.commit(WRITE)
    assert "plan/x" in store.read(["plan/x"])


def test_the_fence_takes_exactly_the_room_of_two_checks(store):
    term = Election(store, "a", "run-a").campaign()
    room = MAX_COMMIT_BYTES - sum(map(size_of, (Check(EPOCH, 0), Check(LOCK, 0), WRITE[0])))
    with pytest.raises(TooLarge):
        term.commit([Put("plan/x", bytes(room + 1), None)])
    term.commit([Put("plan/x", bytes(room), None)])


def test_a_leader_cut_off_until_its_session_expires_cannot_write(connect_zookeeper, relay):
    other = connect_zookeeper()
    election = Election(connect_zookeeper(relay.address, SHORT_SESSION), "a", "run-a")
    term = eventually(election.campaign)
    relay.cut()
    with pytest.raises(StoreUnavailable):
        term.commit(WRITE)  # held in the relay, and delivered when it heals
    until(lambda: leader(other) is None)
    relay.heal()
    assert_deposed(term, other)  # though nobody has taken over
    assert Election(other, "b", "run-b").campaign().epoch == term.epoch + 1
    assert_deposed(term, other)
    assert eventually(election.campaign) is None


def test_a_write_that_arrives_after_a_takeover_is_rejected(connect_zookeeper, relay):
    other = connect_zookeeper()
    term = Election(connect_zookeeper(relay.address), "a", "old").campaign()
    relay.cut()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(term.commit, WRITE)
        until(lambda: b"plan/x" in relay.sent)
        Election(other, "a", "new").campaign(supersede="old").commit([Put("plan/y", b"", None)])
        relay.heal()
        with pytest.raises(Deposed):
            late.result()
    assert other.read(["plan/x"]) == {}
