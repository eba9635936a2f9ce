"""Taking a backup of a store that keeps changing, and its file."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import pytest

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.store import layout, staging
from serviced_sched.store.backup import Backup, Copier, decode, encode, find_missing_records
from serviced_sched.store.election import Election
from serviced_sched.store.interface import Delete, Put
from tests.store.helpers import create, eventually

CLUSTER = b'{"id":"c1","format":1}'
SMALL = Backup({layout.CLUSTER: CLUSTER, "pools/a": b"\xff\0\r\n"}, 3, "2026-01-01T00:00:00", "1")


def document(revision):
    return layout.encode(HostAssignments(assignments=(Assignment("a.web", 0, "h", 1, revision),)))


def decode_bytes(data):
    return decode(io.BytesIO(data), "f")


def test_a_backup_holds_every_durable_record_unchanged_and_no_transient_one(store):
    records = {f"{folder}/x": b"\xff{" + folder.encode() for folder in layout.FOLDERS}
    records |= {layout.CLUSTER: CLUSTER, "pools/empty": b""}
    store.commit([Put(key, data, None) for key, data in records.items()])
    create(store, "agents/a", ephemeral=True)
    election = Election(store, "a", "run")
    election.campaign()
    term = election.campaign()

    backup = decode_bytes(encode(Copier(store).take()))

    assert (backup.records, backup.epoch) == (records, term.epoch)


def test_a_store_with_no_cluster_gives_no_backup(store):
    with pytest.raises(Blocked, match="holds no cluster"):
        Copier(store).take()


def test_a_backup_holds_whole_commands_while_commands_and_reports_keep_coming(connect):
    store, done = connect(), threading.Event()
    together = [f"{folder}/{n}" for folder in ("services", "pools", "staged") for n in range(3)]
    create(store, layout.CLUSTER, data=CLUSTER)
    create(store, *together, "status/h", data=b"0")
    create(store, *(f"history/{n}" for n in range(100)))  # so that reading takes a while

    def rewrite(keys, reads_first):
        writer = connect()
        view = Copier(writer)
        for version in takewhile(lambda _: not done.is_set(), count()):
            for _ in range(reads_first):
                eventually(view.take)
            writer.commit([Put(key, b"%d" % (version + 1), version) for key in keys])

    seen, kept = set(), Copier(store)
    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(rewrite, together, 3), threads.submit(rewrite, ["status/h"], 0)]
        try:
            while len(seen) < 10 and not any(writer.done() for writer in writers):
                for copier in (kept, Copier(store)):
                    records = eventually(copier.take).records
                    (value,) = {records[key] for key in together}
                    seen.add(value)
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None, None]


class LaggingStore:
    """Its first poll shows the assignments as they were before `meanwhile`, as ZooKeeper's may."""

    def __init__(self, store, meanwhile):
        self._store, self._meanwhile, self._held = store, meanwhile, {}

    def feed(self, *arguments, **scope):
        self._feed = self._store.feed(*arguments, **scope)
        return self

    def poll(self, fresh):
        changes, self._held = self._held | self._feed.poll(fresh=fresh), {}
        if meanwhile := self._meanwhile:
            self._meanwhile = None
            self._store.commit(meanwhile)
            later = self._feed.poll(fresh=True)
            self._held = {"assignments/h": later.pop("assignments/h")}
            changes |= later
        return changes


@pytest.mark.parametrize(
    "meanwhile",
    [
        [Put("assignments/h", document("new"), 0), Delete("revisions/old", 0)],
        [Put("assignments/h", b"{}", 0), Delete("services/a.web", 0)],
    ],
    ids=["a revision is swept", "a service is removed"],
)
def test_assignments_refer_to_no_record_that_was_deleted_during_the_backup(store, meanwhile):
    create(store, layout.CLUSTER, data=CLUSTER)
    create(store, "revisions/old", "revisions/new", "services/a.web")
    create(store, "assignments/h", data=document("old"))

    records = Copier(LaggingStore(store, meanwhile)).take().records

    assert records["assignments/h"] == meanwhile[0].data
    assert meanwhile[1].key not in records


def test_a_store_that_lacks_a_revision_itself_is_still_backed_up(store):
    create(store, layout.CLUSTER, "services/a.web", data=CLUSTER)
    create(store, "assignments/h", data=document("gone"))

    assert find_missing_records(Copier(store).take().records) == {
        "assignments/h": {"revisions/gone"}
    }


def test_a_staged_record_is_missing_only_until_its_change_is_committed():
    commit, chunks = staging.chunks({"services/a.web": b"{}", "revisions/new": b"{}"}, 0)
    records = chunks | {"assignments/h": document("new")}

    assert find_missing_records(records) == {"assignments/h": {"services/a.web", "revisions/new"}}
    assert find_missing_records(records | {commit: b"{}"}) == {}


def test_a_file_that_is_cut_short_or_altered_anywhere_is_refused():
    data = encode(SMALL)
    assert decode_bytes(data) == SMALL
    lines = data.splitlines(keepends=True)
    damaged = [data[:end] for end in range(len(data) - 1)]
    damaged += (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    damaged += (b"".join(lines[:at] + lines[at + 1 :]) for at in range(len(lines)))
    for each in (*damaged, data + data):
        with pytest.raises(BadInput, match=r"^f: "):
            decode_bytes(each)


def test_changed_line_ends_and_a_byte_order_mark_are_accepted():
    data = encode(SMALL)
    assert decode_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n") == SMALL
    assert decode_bytes(data.rstrip()) == SMALL


def test_a_newer_format_is_named_whatever_follows_its_number():
    with pytest.raises(BadInput, match=r"backup format 3, .* upgrade"):
        decode_bytes(b'{"serviced_sched_backup":3}\n\xff')
