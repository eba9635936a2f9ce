import pytest

from serviced_sched.agent.network.record_watcher import RecordWatcher
from serviced_sched.model.cluster import Cluster
from serviced_sched.model.network_records import ServiceEndpoints
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put
from serviced_sched.store.sqlite import SqliteDatabase

KEY, OTHER = "endpoints/shop.web", "endpoints/shop.db"
FIRST, SECOND = ServiceEndpoints("10.192.0.1"), ServiceEndpoints("10.192.0.2")


@pytest.fixture
def store(tmp_path):
    database = SqliteDatabase(tmp_path / "store.db")
    store = database.connect()
    write(store, layout.CLUSTER, Cluster("own", 2))
    write(store, KEY, FIRST)
    yield store
    database.close()


@pytest.fixture
def watcher(store):
    watcher = RecordWatcher(store, "own", lambda: None, {})
    watcher.watch([KEY])
    assert polled(watcher) == {KEY: FIRST}
    return watcher


def write(store, key, value):
    record, data = (
        store.read([key]).get(key),
        value if type(value) is bytes else layout.encode(value),
    )
    store.commit([Put(key, data, record.version if record else None)])


def delete(store, key):
    store.commit([Delete(key, store.read([key])[key].version)])


def polled(watcher, is_ahead=False):
    watcher.poll(is_ahead=is_ahead)
    return watcher.records


def test_it_has_the_records_that_it_watches_and_no_others(store, watcher):
    watcher.take_changed()
    write(store, OTHER, SECOND)
    assert (polled(watcher), watcher.take_changed()) == ({KEY: FIRST}, False)
    watcher.watch([OTHER])
    assert (polled(watcher), watcher.take_changed()) == ({OTHER: SECOND}, True)


def test_it_keeps_watching_through_many_changes_of_its_keys(store, watcher):
    keys = [KEY]
    for number in range(40):
        keys.append(f"endpoints/shop.s{number}")
        watcher.watch(keys)
        write(store, keys[-1], FIRST)
        assert polled(watcher).keys() == set(keys)
    write(store, KEY, SECOND)
    assert polled(watcher)[KEY] == SECOND


def test_a_missing_or_unreadable_record_keeps_its_value(store, watcher):
    write(store, KEY, b"{")
    assert polled(watcher) == {KEY: FIRST}
    delete(store, KEY)
    assert polled(watcher) == {KEY: FIRST}


def test_a_restored_store_is_used_only_after_its_brake_is_released(store, watcher):
    write(store, layout.RESTORED, layout.EMPTY)
    write(store, KEY, SECOND)
    assert polled(watcher) == {KEY: FIRST}
    delete(store, layout.RESTORED)
    assert polled(watcher, is_ahead=True) == {KEY: FIRST}
    assert polled(watcher) == {KEY: SECOND}


def test_another_clusters_records_are_never_used(store, watcher):
    write(store, layout.CLUSTER, Cluster("other", 2))
    write(store, KEY, SECOND)
    assert polled(watcher) == {KEY: FIRST}
    write(store, layout.CLUSTER, Cluster("own", 2))
    assert polled(watcher) == {KEY: FIRST}
