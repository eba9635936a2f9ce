import json
import stat
from contextlib import closing
from pathlib import Path

import pytest

from serviced_sched.cli import backups
from serviced_sched.store import backup, layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.local import IDLE
from tests.support.waiting import until

# The first release wrote this file, and every later one must read it. Never regenerate it.
SAMPLE = Path(__file__).parents[1] / "data" / "backup-format-1.jsonl"
RESTORED_MARKER = {layout.RESTORED: b"{}"}


def records_in(path):
    return backups.load_backup(str(path)).records


@pytest.fixture
def restored(machine):
    return machine.json("restore", SAMPLE, "--data-dir", "d")


def test_the_first_format_still_restores_a_cluster_that_opens(machine, restored):
    assert (restored["cluster"], restored["taken"]) == ("74ec5280e45c", "2026-12-25T19:08:17+00:00")
    with closing(SqliteDatabase(machine.folder / "d" / "store.sqlite")) as database:
        cache = StoreCache(database.connect(), lambda: 0, lambda: None)
        snapshot = cache.fresh_snapshot()
    assert (cache.corrupt, snapshot.restored) == ({}, True)
    assert snapshot.services["shop.web"].task.command == "exec sleep 600"
    assert [assignment.id for assignment in snapshot.assignments()] == ["host-1-1", "host-1-2"]


def test_a_backup_passes_through_pipes_to_zookeeper_and_back(machine, zookeeper, zookeeper_root):
    config = machine.write("agent.yaml", {"zookeeper": zookeeper.address, "root": zookeeper_root})
    output = machine.run("restore", "-", "--config", config, stdin=SAMPLE.read_text()).out
    assert "`serviced-sched brake release`" in output

    piped = machine.run("backup", "-", SERVICED_SCHED_CONFIG=config).out
    machine.run("restore", "-", "--data-dir", "d", stdin=piped)
    machine.run("backup", "copy", "--data-dir", "d")

    assert records_in(machine.folder / "copy") == records_in(SAMPLE) | RESTORED_MARKER
    assert "--replace" in machine.run("restore", SAMPLE, "--config", config, status=1).err


def test_a_backup_through_an_agent_keeps_secrets_encrypted(live, app):
    live.client.set_secret(app.name, "key", "hunter2")
    folder = live.folder / "data" / "serviced-sched" / "up"
    for options in ((), ("--data-dir", folder)):
        assert "key is not in the backup" in live.run("backup", "copy", *options).err
        records = records_in(live.folder / "copy")
        assert f"secrets/{app['key']}" in records
        for secret in (b"hunter2", live.token.encode(), (folder / "secret-key").read_bytes()):
            assert secret.strip() not in b"".join(records.values())
    assert "in use" in live.run("restore", "copy", "--data-dir", folder, "--replace", status=2).err
    live.client.remove_secret(app.name, "key")


def test_the_file_is_private_and_replaced_only_by_a_whole_one(machine, restored, monkeypatch):
    (machine.folder / "kept").mkdir()
    path = machine.folder / "kept" / "copy"
    path.write_bytes(SAMPLE.read_bytes())

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        assert "No space" in machine.run("backup", path, "--data-dir", "d", status=2).err
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], SAMPLE.read_bytes())

    machine.run("backup", path, "--data-dir", "d")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert layout.RESTORED in records_in(path)


@pytest.mark.parametrize("cut", [0, 100], ids=["whole", "cut short"])
def test_another_clusters_backup_is_never_replaced(machine, restored, cut):
    sample = backups.load_backup(str(SAMPLE))
    other = sample._replace(records=sample.records | {layout.CLUSTER: b'{"id":"good","format":1}'})
    data = backup.encode(other)
    (path := machine.folder / "nightly").write_bytes(kept := data[: len(data) - cut])
    assert "backup of cluster good" in machine.run("backup", path, "--data-dir", "d", status=1).err
    assert path.read_bytes() == kept


@pytest.mark.parametrize("target", ["shop.yaml", "d/store.sqlite", "d"])
def test_nothing_but_a_backup_is_overwritten(machine, restored, target):
    machine.write("shop.yaml", "app: shop\n")
    assert "is not a" in machine.run("backup", target, "--data-dir", "d", status=2).err
    assert (machine.folder / "shop.yaml").read_text() == "app: shop\n"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (("restore", SAMPLE, "--data-dir", "d", "--dry-run"), 0),
        (("restore", "cut", "--data-dir", "d"), 2),
        (("restore", "absent", "--data-dir", "d"), 2),
        (("restore", SAMPLE, "--data-dir", "d", "--root", "/a"), 2),
        (("restore", SAMPLE), 2),
        (("backup", "copy", "--data-dir", "d"), 2),
        (("backup", "-", "-o", "json"), 2),
        (("backup", "copy"), 3),
    ],
)
def test_a_dry_run_or_a_refusal_creates_nothing(machine, words, status):
    machine.write("cut", SAMPLE.read_text()[:-100])
    machine.run(*words, status=status)
    assert [path.name for path in machine.folder.iterdir()] == ["cut"]


def test_damaged_records_are_restored_with_a_warning_for_each(machine):
    sample = backups.load_backup(str(SAMPLE))
    records = {k: v for k, v in sample.records.items() if not k.startswith("revisions/")}
    records[layout.CLUSTER] = b"\xff"
    odd = sample._replace(records=records | {"pools/not ours": b""})
    (machine.folder / "odd").write_bytes(backup.encode(odd))

    warnings = machine.json("restore", "odd", "--data-dir", "d")["warnings"]
    machine.run("backup", "copy", "--data-dir", "d")

    for warning, key in zip(warnings, (layout.CLUSTER, "revisions/", "not ours"), strict=True):
        assert key in warning
    assert records_in(machine.folder / "copy") == records | RESTORED_MARKER


def test_only_restore_may_use_a_folder_whose_restore_was_interrupted(machine):
    with closing(SqliteDatabase(machine.folder / "d" / "store.sqlite")) as database:
        claim = json.dumps({"id": "restoring", "format": 1}).encode()
        database.connect().commit([Put(layout.CLUSTER, claim, None)])
    for words in (("init",), ("backup", "copy")):
        assert "being restored" in machine.run(*words, "--data-dir", "d", status=1).err
    assert "being restored" in machine.run_apart("up", "--data-dir", "d", status=1).err
    machine.run("restore", SAMPLE, "--data-dir", "d")


@pytest.mark.full
def test_up_starts_what_was_restored_and_places_more_only_once_released(machine, restored):
    more = machine.write("more.json", {"services": [{"name": "more"} | IDLE]})
    assert "brake release" in machine.up("--data-dir", "d").err
    machine.run("apply", more)

    def states():
        return [(row["service"], row["state"]) for row in machine.client.instances()]

    def all_are(state):
        return sorted(states()) == [("more", state), ("web", state), ("web", state)]

    until(lambda: all_are("pending"))
    machine.run("brake", "release")
    until(lambda: all_are("running"))
