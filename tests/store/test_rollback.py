"""A rollback to a backup gives nobody the access that they have lost since."""

import time
from contextlib import closing

import pytest

from serviced_sched.model.access import Grant
from serviced_sched.model.secret import SealedSecret
from serviced_sched.operations.token_store import find_token, store_admin_token
from serviced_sched.store import layout
from serviced_sched.store.backup import Copier
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put
from serviced_sched.store.restore import restore
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.operations import Commands


class Admin:
    def __init__(self, store):
        store.commit([Put(layout.CLUSTER, b'{"id":"ours","format":2}', None)])
        self.store, self.cache = store, StoreCache(store, time.time, lambda: None)
        self.operations = Commands(store, self.cache, time.time)

    def create(self, name):
        return self.operations.create_token(name, "viewer", (), None)["token"]

    def revoke(self, name):
        self.operations.revoke_token(name)

    def write(self, *records, deletions=()):
        self.operations.store(records, deletions)


@pytest.fixture
def admin(tmp_path):
    with closing(SqliteDatabase(tmp_path / "store.sqlite")) as database:
        yield Admin(database.connect())


def test_a_rollback_brings_back_no_revoked_or_replaced_token(admin):
    store_admin_token(admin.store, "leaked")
    same, revoked, replaced = map(admin.create, ("same", "revoked", "replaced"))
    backup = Copier(admin.store).take()
    admin.revoke("revoked")
    admin.revoke("replaced")
    replacement = admin.create("replaced")
    store_admin_token(admin.store, "present")

    outcome = restore(admin.store, backup, replace=True)

    every = (same, revoked, replaced, replacement, "leaked", "present")
    assert [t for t in every if find_token(admin.store, t)] == [same, replacement, "present"]
    assert outcome.kept == ["tokens/admin", "tokens/replaced", "tokens/revoked"]


def test_a_newer_backup_revokes_what_an_older_one_brought_back(admin):
    token = admin.create("ci")
    backup = Copier(admin.store).take()
    del backup.records["tokens/ci"]
    restore(admin.store, backup._replace(taken="2999-01-01T00:00:00+00:00"), replace=True)
    assert not find_token(admin.store, token)


def test_grants_and_changed_secrets_keep_their_current_values(admin):
    leaked, removed = (SealedSecret("shop", name, "old", updated=1) for name in ("pw", "removed"))
    admin.write(
        *(Grant(app, privileges=("privileged",)) for app in ("shop", "blog")), leaked, removed
    )
    backup = Copier(admin.store).take()
    changed = SealedSecret("shop", "pw", "new", updated=2)
    narrowed = {"shop": Grant("shop"), "*": Grant("*", pools=())}
    admin.write(*narrowed.values(), changed, deletions=["grants/blog", "secrets/shop.removed"])

    restore(admin.store, backup, replace=True)

    with admin.cache.current() as cache:
        assert cache.snapshot.grants == narrowed
        assert cache.secrets == {"shop.pw": changed, "shop.removed": removed}


def test_another_clusters_tokens_are_not_kept(admin):
    backup = Copier(admin.store).take()
    backup.records[layout.CLUSTER] = b'{"id":"theirs","format":2}'
    token = admin.create("ci")
    restore(admin.store, backup, replace=True)
    assert not find_token(admin.store, token)
