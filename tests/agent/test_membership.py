"""An agent remembers its cluster, and neither creates nor joins another unless it is told to."""

from contextlib import closing

import pytest

from serviced_sched.agent.membership import Membership, Refused
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.model.cluster import FORMAT_VERSION, Member
from serviced_sched.model.errors import BadInput
from serviced_sched.store import layout
from serviced_sched.store.backup import Copier, RawRecords
from serviced_sched.store.interface import Delete
from serviced_sched.store.restore import restore
from serviced_sched.store.sqlite import SqliteDatabase


@pytest.fixture
def store(tmp_path):
    with closing(SqliteDatabase(tmp_path / "store.sqlite")) as database:
        yield database.connect()


@pytest.fixture
def start(store, tmp_path):
    def start(name, leaves_cluster=""):
        member = Member(name, name, ("worker",), "", "", "", 10.0, FORMAT_VERSION)
        with closing(SavedState(tmp_path / f"{name}.state")) as saved:
            membership = Membership(
                store, name, member, lambda: None, saved=saved, leaves_cluster=leaves_cluster
            )
            for _ in range(3):
                membership.step(0)
        assert membership.joined
        return membership

    return start


def wipe(store):
    with closing(RawRecords(store, (*layout.FOLDERS, layout.AGENTS), ())) as stored:
        stored.refresh()
    store.commit([Delete(key, record.version) for key, record in stored.records.items()])


def test_an_agent_refuses_a_wiped_store_until_a_backup_is_restored(store, start):
    cluster, backup = start("a").cluster, Copier(store).take()
    assert cluster.format == FORMAT_VERSION
    wipe(store)
    with pytest.raises(Refused, match=f"belongs to cluster {cluster.id}.*`restore`"):
        start("a")
    assert not store.read([layout.CLUSTER])
    restore(store, backup, replace=False)
    assert start("a").cluster == cluster


@pytest.mark.parametrize("worker", ["runs on", "was refused"])
def test_an_agent_with_no_saved_state_creates_no_cluster_while_an_old_worker_exists(
    store, start, worker
):
    old = start("a")
    wipe(store)
    if worker == "runs on":
        old.step(0)
    else:
        with pytest.raises(Refused):
            start("a")
    with pytest.raises(Refused, match=f"a belongs to cluster {old.cluster.id}.*`restore`"):
        start("new-pod")
    assert start("new-pod", leaves_cluster=old.cluster.id).cluster.id != old.cluster.id


def test_workers_refuse_a_cluster_that_was_created_before_they_noticed(store, start):
    old = start("a")
    wipe(store)
    new = start("new-pod")
    old.step(0)
    assert (old.joined, old.is_orphaned) == (False, True)
    with pytest.raises(Refused, match=f"the store holds cluster {new.cluster.id}"):
        start("a")
    assert start("a", leaves_cluster=old.cluster.id).cluster == new.cluster


def test_a_setting_that_is_left_in_place_does_not_leave_the_next_cluster(store, start):
    first = start("a").cluster.id
    wipe(store)
    second = start("a", leaves_cluster=first).cluster.id
    wipe(store)
    with pytest.raises(Refused, match=f"--leave-cluster {second}"):
        start("a", leaves_cluster=first)


def test_an_unreadable_state_is_not_taken_for_a_new_agent(start, tmp_path):
    (tmp_path / "a.state").write_text("{")
    with pytest.raises(BadInput, match=r"a\.state.*delete the file"):
        start("a")
