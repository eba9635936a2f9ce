"""`backup` and `restore`, run directly on a ZooKeeper with TLS and passwords."""

from pathlib import Path

import pytest

from serviced_sched.cli import backups
from tests.security.credentials import S, W, rights

SAMPLE = Path(__file__).parents[1] / "data" / "backup-format-1.jsonl"


@pytest.mark.full
def test_only_a_schedulers_settings_restore_and_every_znode_is_protected(
    machine, secure_zookeeper, ca, zookeeper_root, znodes
):
    common = {
        "zookeeper": secure_zookeeper.secure_address,
        "root": zookeeper_root,
        "zookeeper-ca-file": str(ca.file),
        "zookeeper-worker-password-file": machine.write("w", W),
    }
    more = {"zookeeper-scheduler-password-file": machine.write("s", S)}
    worker = ("--config", machine.write("worker.yaml", common))
    scheduler = ("--config", machine.write("scheduler.yaml", common | more))

    machine.run("restore", SAMPLE, *scheduler)
    assert "again" not in machine.run("restore", SAMPLE, *worker, "--replace", status=3).err
    machine.run("backup", "copy", *scheduler)

    copied, sample = (backups.load_backup(str(path)) for path in (machine.folder / "copy", SAMPLE))
    assert sample.records.items() <= copied.records.items()
    granted = rights(znodes(f"scheduler:{S}"), zookeeper_root)
    assert {frozenset(users) for users in granted.values()} == {frozenset({"scheduler", "worker"})}
