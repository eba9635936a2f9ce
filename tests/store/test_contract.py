"""Reads and commits, on every store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Check,
    Conflict,
    Delete,
    Put,
    Record,
    StoreUnavailable,
    TooLarge,
    size_of,
)
from tests.store.helpers import create


def test_a_commit_is_read_by_another_session(connect):
    connect().commit([Put("a/x", b"\x00\xff", None), Put("b/empty", b"", None)])
    assert connect().read(iter(["a/x", "a/x", "a/absent", "b/empty", "absent/x"])) == {
        "a/x": Record(b"\x00\xff", 0),
        "b/empty": Record(b"", 0),
    }


def test_versions_count_puts_and_restart_on_recreation(store):
    create(store, "a/x")
    store.commit([Put("a/x", b"", 0)])
    store.commit([Check("a/x", 1)])
    assert store.read(["a/x"]) == {"a/x": Record(b"", 1)}
    store.commit([Delete("a/x", 1)])
    assert store.read(["a/x"]) == {}
    create(store, "a/x")
    assert store.read(["a/x"]) == {"a/x": Record(b"", 0)}


@pytest.mark.parametrize(
    "failing",
    [
        Put("a/x", b"new", None),
        Put("a/x", b"new", 1),
        Put("a/absent", b"new", 0),
        Put("absent/x", b"new", 0),
        Delete("a/x", 1),
        Delete("a/absent", 0),
        Check("a/x", 1),
        Check("absent/x", 0),
    ],
    ids=repr,
)
def test_a_failed_condition_is_named_and_nothing_is_written(store, failing):
    create(store, "a/x", "a/y")
    others = [Put("new/x", b"", None), Put("new/e", b"", None, ephemeral=True), Delete("a/y", 0)]
    with pytest.raises(Conflict) as raised:
        store.commit([*others, failing, Check("a/fails-too", 0)])
    assert raised.value.key == failing.key
    assert store.read(["a/x", "a/y", "new/x", "new/e", failing.key]) == dict.fromkeys(
        ["a/x", "a/y"], Record(b"", 0)
    )


def test_an_empty_commit_and_an_empty_read_succeed(store):
    store.commit([])
    assert store.read([]) == {}


def test_racing_writers_lose_no_update(connect):
    def increment(store):
        done = 0
        while done < 10:
            data, version = store.read(["a/n"])["a/n"]
            with suppress(Conflict):
                store.commit([Put("a/n", b"%d" % (int(data) + 1), version)])
                done += 1

    shared = connect()
    create(shared, "a/n", data=b"0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, [shared, shared, connect(), connect()]))
    assert shared.read(["a/n"]) == {"a/n": Record(b"40", 40)}


def test_many_threads_read_many_keys_over_one_session(store):
    expected = {f"a/{n}": Record(b"%d" % n, 0) for n in range(300)}
    store.commit([Put(key, record.data, None) for key, record in expected.items()])
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(store.read, [expected] * 8)) == [expected] * 8


def test_an_ephemeral_record_ends_with_the_session_that_created_it(connect):
    owner, other, observer = connect(), connect(), connect()
    owner.commit([Put("a/live", b"", None, ephemeral=True), Put("a/kept", b"", None)])
    owner.commit([Put("a/kept", b"", 0, ephemeral=True)])
    other.commit([Put("a/live", b"changed", 0)])
    other.close()
    assert observer.read(["a/live"]) == {"a/live": Record(b"changed", 1)}
    owner.close()
    assert list(observer.read(["a/live", "a/kept"])) == ["a/kept"]


def test_closing_keeps_an_ephemeral_key_that_another_session_took_over(connect):
    first, second = connect(), connect()
    create(first, "a/live", ephemeral=True)
    second.commit([Delete("a/live", 0)])
    create(second, "a/live", ephemeral=True)
    first.close()
    assert "a/live" in second.read(["a/live"])


def test_a_closed_store_is_unavailable(store):
    feed = store.feed(lambda: None, folders=["a"])
    store.close()
    store.close()
    for call in (lambda: store.read(["a/x"]), lambda: create(store, "a/x"), feed.poll):
        with pytest.raises(StoreUnavailable, match="closed"):
            call()


def test_the_largest_commit_is_stored_and_one_byte_more_is_refused(store):
    data = b"x" * (MAX_COMMIT_BYTES - size_of(Put("a/x", b"", None)))
    with pytest.raises(TooLarge):
        create(store, "a/x", data=data + b"x")
    create(store, "a/x", data=data)
    assert store.read(["a/x"])["a/x"].data == data


def test_malformed_keys_are_bad_input(store):
    for key in ["", "a", "a/", "/a", "a/b/c", "a/..", "./a", "a/b c", "a/\x00", "a/é", "a/b\n"]:
        with pytest.raises(BadInput, match="not a valid key"):
            store.read([key])
        with pytest.raises(BadInput, match="not a valid key"):
            create(store, key)
        with pytest.raises(BadInput, match="not a valid key"):
            store.feed(lambda: None, keys=[key])
    with pytest.raises(BadInput, match="not a valid folder"):
        store.feed(lambda: None, folders=["a/b"])


def test_a_repeated_key_or_an_unconditional_write_is_a_bug(store):
    with pytest.raises(ValueError, match="twice"):
        create(store, "a/x", "a/x")
    with pytest.raises(ValueError, match="negative"):
        store.commit([Delete("a/x", -1)])
