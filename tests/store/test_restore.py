"""Restoring into each kind of store, with crashes and with running agents."""

from contextlib import closing, suppress
from itertools import count

import pytest

from serviced_sched.agent.membership import Membership
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.store import layout
from serviced_sched.store.backup import RESTORING, Backup, Copier, RawRecords, decode_cluster
from serviced_sched.store.election import EPOCH, LOCK, Deposed, Election
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Delete, Put, StoreUnavailable
from serviced_sched.store.restore import restore
from tests.store.helpers import create
from tests.support.waiting import until

OURS, THEIRS = b'{"id":"ours","format":1}', b'{"id":"theirs","format":1}'
SMALL = {layout.CLUSTER: OURS, layout.INTENT_HEAD: b"{}", "services/a.web": b"1", "status/h": b"1"}
LARGE = SMALL | {f"revisions/{n}": bytes([n]) * (MAX_COMMIT_BYTES // 4) for n in range(5)}
EPOCH_MARGIN = 3
BRAKE = {layout.RESTORED: b"{}"}


@pytest.fixture(autouse=True)
def few_elections(monkeypatch):
    monkeypatch.setattr("serviced_sched.store.restore.EPOCH_MARGIN", EPOCH_MARGIN)


def backup_of(records, epoch=0):
    return Backup(records, epoch, "2026-01-01T00:00:00+00:00", "1")


def contents(store):
    with closing(RawRecords(store, layout.FOLDERS, ())) as stored:
        stored.refresh()
    return {key: record.data for key, record in stored.records.items() if key not in (EPOCH, LOCK)}


def wipe(store):
    with closing(RawRecords(store, (*layout.FOLDERS, layout.AGENTS), ())) as stored:
        stored.refresh()
    store.commit([Delete(key, record.version) for key, record in stored.records.items()])


def new_membership(store, name="a"):
    member = Member(name, name, ("worker",), "", "", "1", 10)
    return Membership(store, name, member, lambda: None)


def has_joined(membership):
    membership.step(0)
    return membership.joined


class ObservedStore:
    """Calls `after` once each commit has applied."""

    def __init__(self, store, after):
        self.read, self.feed, self._commit, self._after = (
            store.read,
            store.feed,
            store.commit,
            after,
        )

    def commit(self, operations):
        self._commit(operations)
        self._after()


def at_commit(number, action):
    commits = count(1)
    return lambda: next(commits) == number and action()


def crash():
    raise StoreUnavailable("no reply")


@pytest.mark.parametrize(
    "before", [{}, {layout.CLUSTER: THEIRS, "services/b.db": b"", "status/h": b""}]
)
def test_a_crash_after_any_commit_shows_no_cluster_and_a_repeat_finishes(store, before):
    for number in count(1):
        store.commit([Put(key, data, None) for key, data in before.items()])
        with suppress(StoreUnavailable):
            restore(
                ObservedStore(store, at_commit(number, crash)),
                backup_of(LARGE),
                replace=bool(before),
            )
        if contents(store)[layout.CLUSTER] == OURS:
            break
        with pytest.raises(Blocked, match="being restored"):
            Copier(store).take()
        assert restore(store, backup_of(LARGE), replace=False).replaced == (
            "theirs" if before else ""
        )
        assert contents(store) == LARGE | BRAKE
        wipe(store)
    assert number > 6
    assert contents(store) == LARGE | BRAKE
    with pytest.raises(Blocked, match="as restored, and waits for `brake release`"):
        restore(store, backup_of(LARGE), replace=False)


def test_a_live_agent_stays_out_until_the_restore_is_complete(connect):
    store, views = connect(), []
    create(store, layout.CLUSTER, data=OURS)
    live = new_membership(connect())
    until(lambda: has_joined(live))
    wipe(store)
    until(lambda: not has_joined(live) and live.is_orphaned)

    def look():
        views.append(contents(store) if any(has_joined(live) for _ in range(3)) else None)

    restore(ObservedStore(store, look), backup_of(LARGE), replace=False)

    until(lambda: has_joined(live))
    assert all(view in (None, LARGE | BRAKE) for view in views)


def test_an_agent_that_starts_meanwhile_waits_and_joins_the_restored_cluster(connect):
    store, ids = connect(), set()
    late = new_membership(connect())

    def look():
        assert not has_joined(late) or contents(store) == LARGE | BRAKE
        ids.add(decode_cluster(contents(store)[layout.CLUSTER]).id)
        assert layout.RESTORED in contents(store)

    restore(ObservedStore(store, look), backup_of(LARGE), replace=False)

    assert ids == {RESTORING, "ours"}
    until(lambda: has_joined(late))
    assert late.cluster.id == "ours"
    assert contents(store) == LARGE | BRAKE


def test_a_cluster_that_is_created_just_before_the_claim_is_not_overwritten(store):
    class Overtaken(ObservedStore):
        def commit(self, operations):
            create(store, layout.CLUSTER, data=THEIRS)
            store.commit(operations)

    with pytest.raises(Blocked, match="if an agent created it after the store was wiped"):
        restore(Overtaken(store, None), backup_of(SMALL), replace=False)
    assert contents(store) == {layout.CLUSTER: THEIRS}


def test_the_later_of_two_restores_wins_completely(store):
    other = {layout.CLUSTER: THEIRS, "pools/p": b""}
    overtake = at_commit(6, lambda: restore(store, backup_of(other), replace=False))

    with pytest.raises(Blocked, match="another restore"):
        restore(ObservedStore(store, overtake), backup_of(LARGE), replace=True)
    assert contents(store) == other | BRAKE


def test_a_report_that_lands_after_the_claim_does_not_stop_the_restore(store):
    late_report = at_commit(2, lambda: create(store, "status/h", data=b"late"))
    restore(ObservedStore(store, late_report), backup_of(SMALL), replace=False)
    assert contents(store) == SMALL | BRAKE


@pytest.mark.parametrize(
    ("before", "advice"),
    [
        ({layout.CLUSTER: OURS}, "to roll it back"),
        ({layout.CLUSTER: THEIRS, "services/b.db": b""}, "name another --root"),
        ({layout.CLUSTER: b"{"}, "missing or unreadable"),
        ({"services/b.db": b""}, "missing or unreadable"),
    ],
)
def test_only_replace_discards_what_a_store_holds(store, before, advice):
    store.commit([Put(key, data, None) for key, data in before.items()])
    with pytest.raises(Blocked, match=f"{advice}.* --replace"):
        restore(store, backup_of(SMALL), replace=False)
    restore(store, backup_of(SMALL), replace=True, dry_run=True)
    assert contents(store) == before

    restore(store, backup_of(SMALL), replace=True)
    assert contents(store) == SMALL | BRAKE


@pytest.mark.parametrize(("held", "old_agents"), [(OURS, []), (THEIRS, ["a"])])
def test_agents_that_missed_the_restore_join_again_or_are_listed(connect, held, old_agents):
    store = connect()
    create(store, layout.CLUSTER, data=held)
    live = new_membership(connect())
    until(lambda: has_joined(live))

    assert restore(store, backup_of(SMALL), replace=True).old_agents == old_agents

    until(lambda: live.step(0) or (live.is_orphaned if old_agents else live.joins == 2))


@pytest.mark.parametrize("wiped", [True, False])
def test_every_leader_from_before_or_after_the_backup_stays_fenced(connect, wiped):
    store, old = connect(), Election(connect(), "a", "old")
    create(store, layout.CLUSTER, data=OURS)
    terms = [old.campaign() for _ in range(5)]
    backup = Copier(store).take()
    terms += [old.campaign() for _ in range(EPOCH_MARGIN)]
    if wiped:
        wipe(store)

    def all_are_fenced():
        for term in terms:
            with pytest.raises(Deposed):
                term.commit([Put("assignments/h", b"", None)])

    restore(ObservedStore(store, all_are_fenced), backup, replace=True)

    for _ in terms:
        assert Election(store, "b", "new").campaign()
        all_are_fenced()


def test_records_of_a_newer_format_are_refused_before_any_write(store):
    with pytest.raises(BadInput, match="upgrade"):
        restore(store, backup_of({layout.CLUSTER: b'{"id":"ours","format":99}'}), replace=False)
    assert contents(store) == {}


def test_records_that_cannot_be_stored_are_skipped(store):
    odd = {"status/large": bytes(MAX_COMMIT_BYTES), "status/a b": b"", LOCK: b""}
    restore(store, backup_of(SMALL | odd), replace=False)
    assert contents(store) == SMALL | BRAKE
    assert not store.read([LOCK])
