import signal
import sys
from pathlib import Path

import psutil
import pytest

from serviced_sched.store import layout
from tests.faults.rig import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def test_a_leader_frozen_between_deciding_and_writing_changes_nothing_when_it_wakes(rig, tmp_path):
    outcome = tmp_path / "outcome"
    # Four old assignments and two new ones come before the seventh, so the update is half done.
    stalling = sys.executable, "-P", Path(__file__).with_name("stalling_agent.py"), "7", outcome
    rig.start("a", "b", role="worker")
    (first,) = rig.start("first", role="scheduler", command=stalling)
    rig.set_grace("1h")
    history = rig.new_app()

    def apply(version, instances=4):
        keys = {"environment": {"VERSION": version}, "update_config": {"parallelism": 1}}
        rig.apply(rig.service("web", instances=instances, **keys), app=history.app)

    def is_settled():
        return rig.client.services(app=history.app)[0]["settled"]

    apply("1")
    eventually(is_settled, "the first version")
    apply("2")
    process = psutil.Process(first.process.pid)
    eventually(lambda: process.status() == psutil.STATUS_STOPPED, "the leader to freeze")
    updated = history.runs()[4:]
    assert len(updated) == 2

    (second,) = rig.start("second", role="scheduler")
    eventually(is_settled, "the next leader to finish the update")
    finished = history.runs()
    assert finished[4:6] == updated
    assert history.running() == finished[4:]
    versions = [rig.docker.execute(c, "echo $VERSION") for c in rig.docker.running(history.app)]
    assert versions == ["2\n"] * 4
    documents = [layout.key(layout.ASSIGNMENTS, host) for host in "ab"]
    host_assignments = eventually(lambda: rig.store.read(documents), "the assignments")

    first.send(signal.SIGCONT)

    assert eventually(lambda: outcome.exists() and outcome.read_text(), "the write") == "Deposed"
    assert eventually(lambda: rig.store.read(documents), "the assignments") == host_assignments
    assert history.runs() == finished

    # When it leads again, it uses what is stored, and not what it knew before.
    second.stop()
    apply("2", instances=5)
    eventually(lambda: len(history.running()) == 5, "the old leader to scale up")
    assert rig.leader() is first
    assert history.runs()[:-1] == finished
