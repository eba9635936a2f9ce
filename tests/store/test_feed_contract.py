"""Feeds, on every store."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.store.interface import Delete, Put, Record, StoreUnavailable
from tests.store.helpers import Follower, create

BY_FOLDER_OR_KEY = pytest.mark.parametrize(
    "scope",
    [{"folders": ["a"]}, {"keys": ["a/x"]}, {"atomic": ["a"], "keys": ["a/x"]}],
    ids=["folder", "key", "both"],
)


def test_the_first_poll_gives_all_that_is_followed_and_the_next_nothing(store):
    create(store, "a/x", "a0/x", "a.b/x", "b/x", "b/y", "c/x")
    create(store, "a/live", "c/live", ephemeral=True)
    follower = Follower(store, folders=["a", "absent"], keys=["b/x", "b/absent"])
    assert follower.woken.is_set()
    assert follower.poll() == dict.fromkeys(["a/x", "a/live", "b/x"], Record(b"", 0))
    assert follower.poll(fresh=True) == {}


@BY_FOLDER_OR_KEY
def test_each_change_wakes_a_feed_that_began_on_an_empty_store(connect, scope):
    writer, follower = connect(), Follower(connect(), **scope)
    follower.await_data({})
    for _ in range(2):
        create(writer, "a/x", data=b"1")
        follower.await_data({"a/x": b"1"})
        writer.commit([Put("a/x", b"2", 0)])
        follower.await_data({"a/x": b"2"})
        writer.commit([Delete("a/x", 1)])
        follower.await_data({})


def test_a_muted_folder_wakes_nobody_but_is_still_followed(connect):
    writer, follower = connect(), Follower(connect(), folders=["a", "b"])
    create(writer, "a/x", "b/x")
    follower.await_data({"a/x": b"", "b/x": b""})
    follower.poll(fresh=True)
    follower.feed.mute(["a"])
    follower.woken.clear()
    create(writer, "a/y")
    assert follower.poll(fresh=True).keys() == {"a/y"}
    assert not follower.woken.is_set()
    create(writer, "a/z", "b/z")
    follower.await_data(dict.fromkeys(["a/x", "b/x", "a/y", "a/z", "b/z"], b""))


@BY_FOLDER_OR_KEY
def test_a_record_recreated_between_polls_is_noticed_and_still_followed(store, scope):
    create(store, "a/x", data=b"old")
    follower = Follower(store, **scope)
    follower.poll()
    store.commit([Delete("a/x", 0)])
    create(store, "a/x", data=b"new")
    assert follower.poll(fresh=True) == {"a/x": Record(b"new", 0)}
    store.commit([Put("a/x", b"newer", 0)])
    follower.await_data({"a/x": b"newer"})


@BY_FOLDER_OR_KEY
def test_a_record_that_came_and_went_between_polls_is_not_reported(store, scope):
    follower = Follower(store, **scope)
    follower.poll()
    create(store, "a/x")
    store.commit([Delete("a/x", 0)])
    assert follower.poll(fresh=True) == {}


def test_a_poll_gives_only_what_changed(store):
    create(store, "a/same", "a/changed", "a/gone")
    follower = Follower(store, folders=["a"])
    follower.poll()
    store.commit([Put("a/changed", b"1", 0), Delete("a/gone", 0), Put("a/new", b"2", None)])
    assert follower.poll(fresh=True) == {
        "a/changed": Record(b"1", 1),
        "a/gone": None,
        "a/new": Record(b"2", 0),
    }


def test_the_end_of_a_session_reaches_other_feeds(connect):
    owner, follower = connect(), Follower(connect(), folders=["a"])
    create(owner, "a/live", ephemeral=True)
    follower.await_data({"a/live": b""})
    owner.close()
    follower.await_data({})


def test_a_change_wakes_only_the_open_feeds_that_follow_it(store):
    create(store, "a/x", "b/x")
    closed, unconcerned, concerned = (Follower(store, folders=[name]) for name in "aba")
    for follower in (closed, unconcerned, concerned):
        follower.poll()
        follower.woken.clear()
    closed.feed.close()
    store.commit([Put("a/x", b"1", 0)])
    assert concerned.poll(fresh=True) == {"a/x": Record(b"1", 1)}
    assert concerned.woken.is_set()
    assert not closed.woken.is_set()
    assert not unconcerned.woken.is_set()
    with pytest.raises(StoreUnavailable, match="closed"):
        closed.poll()


def test_a_fresh_poll_includes_what_another_session_just_committed(connect):
    writer, follower = connect(), Follower(connect(), folders=["a"])
    for number in range(50):
        create(writer, f"a/{number}")
        assert follower.poll(fresh=True) == {f"a/{number}": Record(b"", 0)}


def test_commits_are_seen_whole_while_a_writer_races_the_reader(connect):
    writer, follower = connect(), Follower(connect(), atomic=["a", "b"])
    counters = [f"{folder}/{index}" for folder in "ab" for index in range(5)]
    last = 150

    def state(step):
        return dict.fromkeys([*counters, f"b/only-at-{step}"], b"%d" % step)

    def write():
        for step in range(1, last + 1):
            data = b"%d" % step
            moved = [Delete(f"b/only-at-{step - 1}", 0), Put(f"b/only-at-{step}", data, None)]
            writer.commit([*(Put(key, data, step - 1) for key in counters), *moved])

    create(writer, *state(0), data=b"0")
    follower.poll()
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            if follower.woken.wait(0.05):
                follower.woken.clear()
                follower.poll()
                seen = {key: record.data for key, record in follower.records.items()}
                assert seen == state(int(seen["a/0"]))
        writing.result()
    follower.await_data(state(last))


def test_a_feed_ends_up_right_after_keys_change_at_random_while_it_polls(connect):
    writer, follower = connect(), Follower(connect(), folders=["a"], keys=["b/0", "b/1"])
    keys = ["a/0", "a/1", "a/2", "b/0", "b/1"]

    def churn():
        chance = random.Random(1)
        for step in range(300):
            key = chance.choice(keys)
            record = writer.read([key]).get(key)
            if record and chance.random() < 0.7:
                writer.commit([Delete(key, record.version)])
            else:
                writer.commit([Put(key, b"%d" % step, record and record.version)])

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        while not churning.done():
            if follower.woken.wait(0.05):
                follower.woken.clear()
                follower.poll()
        churning.result()
    follower.await_data({key: record.data for key, record in writer.read(keys).items()})
