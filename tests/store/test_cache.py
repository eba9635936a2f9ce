from contextlib import closing

import pytest

from serviced_sched.model.host import Pool
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put
from serviced_sched.store.sqlite import SqliteDatabase


@pytest.fixture
def store(tmp_path):
    with closing(SqliteDatabase(tmp_path / "store")) as database:
        yield database.connect()


def add_pool(store):
    store.commit([Put(layout.key(layout.POOLS, "late"), layout.encode(Pool("late")), None)])


def test_a_fresh_cache_does_not_change_while_it_is_held(store):
    """A command would otherwise be committed against versions that it was not decided on."""
    cache = StoreCache(store, lambda: 0.0, lambda: None)
    with cache.current():
        versions = dict(cache.versions)
        add_pool(store)
        with cache.current():
            assert cache.versions == versions
    assert "late" in cache.fresh_snapshot().pools


def test_a_fresh_read_inside_another_kind_of_read_sees_new_writes(store):
    cache = StoreCache(store, lambda: 0.0, lambda: None)
    with cache.current(fresh=False):
        add_pool(store)
        assert "late" in cache.fresh_snapshot().pools
