"""Changes that take several commits, on both stores. The limits are shrunk to a few services."""

from contextlib import closing, suppress
from itertools import count

import pytest

from serviced_sched.agent.leader.commands import LeaderCommands
from serviced_sched.agent.leader.maintenance import sweep
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.task import Task
from serviced_sched.store import layout, staging
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Election
from serviced_sched.store.interface import Conflict, Delete, Put, StoreUnavailable, size_of
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.builders import definitions, service
from tests.support.operations import Commands

SERVICES = 8

slow_on_zookeeper = pytest.mark.parametrize(
    "connect", ["sqlite", pytest.param("zookeeper", marks=pytest.mark.full)], indirect=True
)


@pytest.fixture
def small_commits(monkeypatch):
    monkeypatch.setattr(staging, "ROOM", 6000)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 4000)


class InterceptedStore:
    """A store whose commits go through `intercept(number, operations)`."""

    def __init__(self, store, intercept):
        self.read, self.feed = store.read, store.feed
        numbers = count()
        self.commit = lambda operations: intercept(next(numbers), operations)


def new_cache(store):
    return StoreCache(store, lambda: 1000.0, lambda: None)


def operator(store):
    return Commands(store, new_cache(store), lambda: 1000.0)


def release(tag, services=SERVICES, padding=300):
    entries = (
        {"name": f"s{n}", "image": tag, "environment": {"N": f"{n}".ljust(padding)}}
        for n in range(services)
    )
    return definitions(*entries)


def tag_in(cache):
    """Returns the release that the cache shows, and checks that it shows all of it."""
    with cache.current():
        assert not cache.corrupt
        services = [s for s in cache.snapshot.services.values() if s.name != "other"]
        if not services:
            return None
        [(tag, version)] = {(s.task.image, s.version) for s in services}
        assert len(services) == SERVICES
        assert len(cache.snapshot.history) == SERVICES * (version - 1)
        return tag


def read_raw(store, folders=layout.FOLDERS):
    with closing(store.feed(lambda: None, atomic=folders)) as feed:
        return feed.poll(fresh=True)


def copy_of(store, path):
    database = SqliteDatabase(path)
    database.connect().commit(
        [Put(key, record.data, None) for key, record in read_raw(store).items()]
    )
    return closing(database)


def become_leader(store):
    return Election(store, "leader", "run").campaign(), new_cache(store)


@slow_on_zookeeper
def test_every_write_leaves_a_whole_state_for_old_and_new_caches_and_for_a_copied_store(
    small_commits, connect, tmp_path
):
    store, watcher, seen, copy_numbers = connect(), new_cache(connect()), [], count()

    def checking(_, operations):
        assert sum(map(size_of, operations)) <= staging.ROOM + 500  # its conditions
        store.commit(operations)
        seen.append(tag := tag_in(watcher))
        assert tag_in(new_cache(store)) == tag
        with copy_of(store, tmp_path / f"{next(copy_numbers)}.db") as database:
            copy = database.connect()
            assert tag_in(new_cache(copy)) == tag
            operator(copy).apply(definitions({"name": "other"}))
            assert (tag_in(new_cache(copy)), read_raw(copy, [layout.STAGED])) == (tag, {})

    commands = operator(InterceptedStore(store, checking))
    commands.apply(release("v1"))
    commands.apply(release("v2"))
    commands.apply(definitions({"name": "other"}))
    assert list(dict.fromkeys(seen)) == [None, "v1", "v2"]
    assert seen == sorted(seen, key=[None, "v1", "v2"].index)
    assert min(map(seen.count, set(seen))) > 1
    assert not read_raw(store, [layout.STAGED])


@pytest.mark.parametrize("applies", [False, True])
def test_a_crash_at_any_write_leaves_all_or_nothing(small_commits, connect, applies):
    """The write that got no reply then arrives, late or for the second time."""
    store = connect()
    watcher, outcomes = new_cache(store), []
    for position in count():
        for batch in layout.batches(Delete(key, r.version) for key, r in read_raw(store).items()):
            store.commit(batch)
        operator(store).apply(release("v1"))  # left in chunks, for the next to roll forward
        held = []

        def crashing(number, operations, position=position, held=held):
            if number < position or applies:
                store.commit(operations)
            if number == position:
                held.append(operations)
                raise StoreUnavailable("no reply")

        with suppress(Unreachable):
            operator(InterceptedStore(store, crashing)).apply(release("v2"))
        outcomes.append(tag_in(watcher))
        if not held:
            break
        operator(store).apply(definitions({"name": "other"}))
        with pytest.raises(Conflict):
            store.commit(held[0])
        assert (tag_in(watcher), read_raw(store, [layout.STAGED])) == (outcomes[-1], {})
    stored = 1 + applies
    assert outcomes == ["v1"] * (len(outcomes) - stored) + ["v2"] * stored
    assert len(outcomes) > 5  # rolling forward, staging and committing


@pytest.mark.parametrize("rival", ["apply", "sweep"])
@slow_on_zookeeper
def test_a_competing_write_at_any_point_only_makes_the_command_start_over(
    small_commits, connect, rival
):
    store = connect()
    watcher, (term, cache) = new_cache(store), become_leader(store)
    for position in count():
        for batch in layout.batches(Delete(key, r.version) for key, r in read_raw(store).items()):
            store.commit(batch)
        operator(store).apply(release("v1"))
        seen_after_rival = []

        def racing(number, operations, position=position, seen_after_rival=seen_after_rival):
            if number == position:
                if rival == "apply":
                    operator(store).apply(release("rival"))
                else:
                    LeaderCommands(term, cache).roll_forward()
                    sweep(term, cache, cache.fresh_snapshot(), 1000.0)
                    assert cache.overlay.is_pending or not read_raw(store, [layout.STAGED])
                seen_after_rival.append(tag_in(watcher))
            store.commit(operations)

        cache.fresh_snapshot()
        operator(InterceptedStore(store, racing)).apply(release("v2"))
        assert tag_in(watcher) == "v2"
        assert not watcher.overlay.abandoned
        if not seen_after_rival:
            break
        assert seen_after_rival == ["rival" if rival == "apply" else "v1"]
    assert position > 4


def test_a_revision_that_is_swept_during_a_command_is_stored_again(store):
    term, cache = become_leader(store)
    [only] = release("v1", 1).services
    key = layout.key(layout.REVISIONS, only.revision)
    store.commit([Put(key, layout.encode(only.task), None)])

    def sweeping(number, operations):
        if number == 0:
            assert sweep(term, cache, cache.fresh_snapshot(), 1000.0) == [key]
        store.commit(operations)

    operator(InterceptedStore(store, sweeping)).apply(release("v1", 1))
    assert cache.fresh_snapshot().services[only.key].task == only.task


def test_a_damaged_chunk_hides_its_whole_change_unless_it_was_seen_intact(
    small_commits, store, tmp_path
):
    operator(store).apply(release("v1"))
    operator(store).apply(release("v2"))
    term, cache = become_leader(store)
    cache.fresh_snapshot()
    key = max(read_raw(store, [layout.STAGED]))
    store.commit([Put(key, b"{}", 0)])

    with copy_of(store, tmp_path / "copy.db") as database:
        copy = database.connect()
        with new_cache(copy).current() as late:
            assert key in late.corrupt
            assert {each.task.image for each in late.snapshot.services.values()} == {"v1"}
        operator(copy).apply(release("v2"))
        assert tag_in(late) == "v2"

    LeaderCommands(term, cache).roll_forward()
    assert (tag_in(new_cache(store)), read_raw(store, [layout.STAGED])) == ("v2", {})


def large_services(size, names):
    """Builds the definitions directly, because files have a lower size limit."""
    tasks = (Task(image=name, environment={"A": "x" * size}) for name in names)
    return Definitions(services=tuple(service(task.image, task=task) for task in tasks))


def test_a_record_that_fits_no_request_is_bad_input(store):
    with pytest.raises(BadInput, match=r"what default\.a runs.* the limit is 990,000"):
        operator(store).apply(large_services(990_000, "ab"))
    assert not read_raw(store)


def test_the_largest_records_are_staged_and_rolled_forward_under_a_fence(store):
    operator(store).apply(large_services(989_960, "abc"))
    term, cache = become_leader(store)
    assert len(cache.fresh_snapshot().services) == 3
    LeaderCommands(term, cache).roll_forward()
    assert len(read_raw(store, [layout.REVISIONS, layout.STAGED])) == 3
