"""`up` with its data folder on a small file system that fills up."""

import os
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.support.local import IDLE, Machine
from tests.support.programs import missing
from tests.support.waiting import until


class FullDisk:
    """Two idle instances run, and a one-shot completes while the disk is full."""

    def __init__(self, machine, disk):
        self.machine, self.disk = machine, disk
        self.runs, go = machine.folder / "runs", machine.folder / "go"
        script = f"echo ran >> {self.runs}; until [ -e {go} ]; do sleep 0.1; done"
        once = {"name": "once", "command": script, "one_shot": True}
        self.up = machine.up("--data-dir", disk)
        machine.client.apply({"services": [once, IDLE | {"name": "idle", "instances": 2}]})
        until(lambda: self.states() == ["running"] * 3 and self.runs.exists())
        sleepers = until(lambda: [p for p in machine.sleepers() if "600" in p.info["cmdline"]][1:])

        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        go.touch()
        sleepers[0].kill()
        until(
            lambda: (
                not any(
                    script in " ".join(p.info["cmdline"] or ())
                    for p in machine.instance_processes()
                )
            )
        )
        until(lambda: self.readiness() == 503, what="the fault to show")

    def states(self):
        return [row["state"] for row in self.machine.client.instances()]

    def readiness(self):
        return httpx.get(f"{self.machine.server}/readyz", trust_env=False).status_code

    def check_recovers(self):
        until(lambda: self.readiness() == 200)
        until(lambda: self.states() == ["running", "running", "completed"])
        assert self.runs.read_text() == "ran\n"


@pytest.fixture
def full_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if os.geteuid() or subprocess.run(mount).returncode:
        missing("the right to mount a tmpfs", "run the tests as root")
    try:
        with Machine(tmp_path) as machine:
            yield FullDisk(machine, disk)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_the_fault_is_shown_and_nothing_is_repeated_once_there_is_room(full_disk):
    for command in ("ps", "status"):
        assert "disk is full" in full_disk.machine.run(command, status=3).err
    (full_disk.disk / "filler").unlink()
    full_disk.check_recovers()


@pytest.mark.full
def test_nothing_is_repeated_if_up_is_stopped_while_the_disk_is_full(full_disk):
    full_disk.up.signal()
    assert full_disk.machine.sleepers() == []
    (full_disk.disk / "filler").unlink()
    full_disk.machine.up("--data-dir", full_disk.disk)
    full_disk.check_recovers()
