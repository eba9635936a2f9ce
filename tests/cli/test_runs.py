"""`runs`, and the other commands for batch and scheduled services, with real processes."""

import pytest

from tests.support.local import Machine
from tests.support.waiting import until

pytestmark = pytest.mark.full

TASK = 'echo "task $SERVICED_SCHED_INDEX of run $SERVICED_SCHED_RUN"; test ! -e {flag}'


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("runs")) as machine:
        machine.up("--hosts", 2)
        machine.flag = machine.folder / "fail"
        task = {"command": TASK.format(flag=machine.flag)}
        services = [
            task | {"name": "work", "batch": {"completions": 3, "parallelism": 2, "retries": 0}},
            task | {"name": "dump", "schedule": "0 3 29 2 *", "batch": {"retries": 1}},
            {"name": "slow", "command": "sleep 600", "schedule": "0 3 29 2 *"},
        ]
        file = machine.write("app.json", {"app": "etl", "services": services})
        machine.applied = machine.run("apply", file, "--wait")
        yield machine


def test_apply_waits_for_a_batch_but_not_for_a_schedule(machine):
    assert "etl.work: 3/3 succeeded" in machine.applied.err
    assert "etl.dump: next run at" in machine.applied.err
    rows = {row[0]: row[1:3] for row in machine.run("services").rows[1:]}
    assert (rows["etl.work"], rows["etl.dump"]) == (["completed", "3/3"], ["scheduled", "-"])
    [run] = machine.json("runs", "list", "work")
    assert (run["id"], run["state"], run["exit_code"]) == ("etl.work.run-1", "succeeded", 0)
    assert "etl.work.run-1  succeeded  apply" in machine.run("runs").out
    assert machine.run("runs", "logs", "work/2").out == "task 2 of run 1\n"
    assert "has no output of task 9" in machine.run("runs", "logs", "work/9", status=1).err


def test_apply_prints_the_output_of_a_batch_that_fails(machine):
    broken = {"name": "job", "command": "echo oops; exit 4", "batch": {"retries": 0}}
    file = machine.write("broken.json", {"app": "broken", "services": [broken]})
    failed = machine.run("apply", file, "--wait", status=1)
    assert "run 1 has failed: exited with code 4" in failed.err
    assert "| oops" in failed.err
    assert machine.run("services", "--app", "broken").rows[1][:2] == ["broken.job", "failed"]
    assert machine.json("status")["services"]["failed"] == 1


def test_a_failed_run_shows_its_attempts(machine):
    machine.flag.touch()
    failed = machine.run("runs", "start", "dump", "--wait", status=1)
    machine.flag.unlink()
    assert "etl.dump.run-1: failed, 0/1 succeeded (exited with code 1)" in failed.err
    assert "| task 0 of run 1" in failed.err
    machine.run("runs", "start", "dump", "--wait")
    assert machine.run("runs", "logs", "dump").out == "task 0 of run 2\n"
    assert machine.run("runs", "logs", "dump.run-1").out.count("task 0 of run 1") == 2
    assert machine.json("runs", "show", "dump")["number"] == 2
    shown = machine.run("runs", "show", "dump.run-1").out
    assert (shown.count("exited with code 1"), "1 retry" in shown) == (3, True)
    assert "has no run 7" in machine.run("runs", "show", "etl.dump.run-7", status=2).err


def test_a_run_can_be_seen_exported_and_cancelled(machine):
    assert "would be started" in machine.run("runs", "start", "slow", "--dry-run").out
    assert machine.json("runs", "list", "slow") == []
    machine.run("runs", "start", "slow")
    until(lambda: machine.json("runs", "show", "slow")["state"] == "running")
    assert machine.run("ps", "slow").rows[1][0] == "etl.slow.run-1/0"
    assert [len(machine.json("stats", name)) for name in ("slow", "slow/0", "slow/1")] == [1, 1, 0]
    assert "leave out the index" in machine.run("stats", "slow/0", "--by", "host", status=2).err
    assert machine.json("explain", "slow")["state"] == "placed"
    file = machine.write("cluster.yaml", machine.run("snapshot").out)
    assert machine.json("runs", "--cluster", file) == machine.json("runs")
    assert "would be cancelled" in machine.run("runs", "cancel", "slow", "--dry-run").out
    assert machine.run("runs", "cancel", "slow").out == "etl.slow.run-1 cancelled\n"
    until(lambda: not machine.json("ps", "slow"))
    assert machine.json("runs", "show", "slow")["reason"] == "by admin"
    assert "has no open run" in machine.run("runs", "cancel", "slow", status=2).err
