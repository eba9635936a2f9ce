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
def small(monkeypatch):
    monkeypatch.setattr(staging, "ROOM", 6000)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 4000)


class Intercepted:
    """A store whose commits go through `intercept(number, operations)`."""

    def __init__(self, store, intercept):
        self.read, self.feed = store.read, store.feed
        numbers = count()
        self.commit = lambda operations: intercept(next(numbers), operations)


def mirror_of(store):
    return StoreCache(store, lambda: 1000.0, lambda: None)


def operator(store):
    return Commands(store, mirror_of(store), lambda: 1000.0)


def release(tag, services=SERVICES, padding=300):
    entries = (
        {"name": f"s{n}", "image": tag, "environment": {"N": f"{n}".ljust(padding)}}
        for n in range(services)
    )
    return definitions(*entries)


def tag_in(cache):
    """The one release that it shows, which must be whole."""
    with cache.current():
        assert not cache.corrupt
        own = [s for s in cache.snapshot.services.values() if s.name != "other"]
        if not own:
            return None
        [(tag, version)] = {(s.task.image, s.version) for s in own}
        assert len(own) == SERVICES
        assert len(cache.snapshot.history) == SERVICES * (version - 1)
        return tag


def raw(store, folders=layout.FOLDERS):
    with closing(store.feed(lambda: None, atomic=folders)) as feed:
        return feed.poll(fresh=True)


def copy_of(store, path):
    database = SqliteDatabase(path)
    database.connect().commit([Put(key, record.data, None) for key, record in raw(store).items()])
    return closing(database)


def leading(store):
    return Election(store, "leader", "run").campaign(), mirror_of(store)


@slow_on_zookeeper
def test_every_write_leaves_a_whole_state_for_old_readers_new_readers_and_copies(
    small, connect, tmp_path
):
    store, watcher, seen, assignments = connect(), mirror_of(connect()), [], count()

    def checking(_, operations):
        assert sum(map(size_of, operations)) <= staging.ROOM + 500  # its conditions
        store.commit(operations)
        seen.append(tag := tag_in(watcher))
        assert tag_in(mirror_of(store)) == tag
        with copy_of(store, tmp_path / f"{next(assignments)}.db") as database:
            assignment = database.connect()
            assert tag_in(mirror_of(assignment)) == tag
            operator(assignment).apply(definitions({"name": "other"}))
            assert (tag_in(mirror_of(assignment)), raw(assignment, [layout.STAGED])) == (tag, {})

    commands = operator(Intercepted(store, checking))
    commands.apply(release("v1"))
    commands.apply(release("v2"))
    commands.apply(definitions({"name": "other"}))
    assert list(dict.fromkeys(seen)) == [None, "v1", "v2"]
    assert seen == sorted(seen, key=[None, "v1", "v2"].index)
    assert min(map(seen.count, set(seen))) > 1
    assert not raw(store, [layout.STAGED])


@pytest.mark.parametrize("applies", [False, True])
def test_a_crash_at_any_write_leaves_all_or_nothing(small, connect, applies):
    """The write that got no reply then arrives, late or for the second time."""
    store = connect()
    watcher, outcomes = mirror_of(store), []
    for position in count():
        for batch in layout.batches(Delete(key, r.version) for key, r in raw(store).items()):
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
            operator(Intercepted(store, crashing)).apply(release("v2"))
        outcomes.append(tag_in(watcher))
        if not held:
            break
        operator(store).apply(definitions({"name": "other"}))
        with pytest.raises(Conflict):
            store.commit(held[0])
        assert (tag_in(watcher), raw(store, [layout.STAGED])) == (outcomes[-1], {})
    stored = 1 + applies
    assert outcomes == ["v1"] * (len(outcomes) - stored) + ["v2"] * stored
    assert len(outcomes) > 5  # rolling forward, staging and committing


@pytest.mark.parametrize("rival", ["apply", "sweep"])
@slow_on_zookeeper
def test_a_rival_at_any_write_only_makes_it_start_over(small, connect, rival):
    store = connect()
    watcher, (term, cache) = mirror_of(store), leading(store)
    for position in count():
        for batch in layout.batches(Delete(key, r.version) for key, r in raw(store).items()):
            store.commit(batch)
        operator(store).apply(release("v1"))
        met = []

        def racing(number, operations, position=position, met=met):
            if number == position:
                if rival == "apply":
                    operator(store).apply(release("rival"))
                else:
                    LeaderCommands(term, cache).roll_forward()
                    sweep(term, cache, cache.fresh_snapshot(), 1000.0)
                    assert cache.overlay.is_pending or not raw(store, [layout.STAGED])
                met.append(tag_in(watcher))
            store.commit(operations)

        cache.fresh_snapshot()
        operator(Intercepted(store, racing)).apply(release("v2"))
        assert tag_in(watcher) == "v2"
        assert not watcher.overlay.abandoned
        if not met:
            break
        assert met == ["rival" if rival == "apply" else "v1"]
    assert position > 4


def test_a_revision_that_is_swept_under_a_command_is_stored_again(store):
    term, cache = leading(store)
    [only] = release("v1", 1).services
    key = layout.key(layout.REVISIONS, only.revision)
    store.commit([Put(key, layout.encode(only.task), None)])

    def sweeping(number, operations):
        if number == 0:
            assert sweep(term, cache, cache.fresh_snapshot(), 1000.0) == [key]
        store.commit(operations)

    operator(Intercepted(store, sweeping)).apply(release("v1", 1))
    assert cache.fresh_snapshot().services[only.key].task == only.task


def test_a_damaged_chunk_hides_its_whole_change_unless_it_was_seen_intact(small, store, tmp_path):
    operator(store).apply(release("v1"))
    operator(store).apply(release("v2"))
    term, cache = leading(store)
    cache.fresh_snapshot()
    key = max(raw(store, [layout.STAGED]))
    store.commit([Put(key, b"{}", 0)])

    with copy_of(store, tmp_path / "copy.db") as database:
        assignment = database.connect()
        with mirror_of(assignment).current() as late:
            assert key in late.corrupt
            assert {each.task.image for each in late.snapshot.services.values()} == {"v1"}
        operator(assignment).apply(release("v2"))
        assert tag_in(late) == "v2"

    LeaderCommands(term, cache).roll_forward()
    assert (tag_in(mirror_of(store)), raw(store, [layout.STAGED])) == ("v2", {})


def bulky(size, names):
    """Files have a lower limit of their own."""
    tasks = (Task(image=name, environment={"A": "x" * size}) for name in names)
    return Definitions(services=tuple(service(task.image, task=task) for task in tasks))


def test_a_record_that_fits_no_request_is_bad_input(store):
    with pytest.raises(BadInput, match=r"what default\.a runs.* the limit is 990,000"):
        operator(store).apply(bulky(990_000, "ab"))
    assert not raw(store)


def test_the_largest_records_are_staged_and_rolled_forward_under_a_fence(store):
    operator(store).apply(bulky(989_960, "abc"))
    term, cache = leading(store)
    assert len(cache.fresh_snapshot().services) == 3
    LeaderCommands(term, cache).roll_forward()
    assert len(raw(store, [layout.REVISIONS, layout.STAGED])) == 3
