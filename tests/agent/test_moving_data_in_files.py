"""Snapshots and backups that are taken before, during and after a move of data."""

import io

import pytest
from jsonschema import Draft202012Validator

from serviced_sched.analysis.preview import preview
from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.formats.load import load_snapshot
from serviced_sched.formats.native.schema import json_schema
from serviced_sched.formats.native.write import snapshot_document, to_yaml
from serviced_sched.store import backup
from serviced_sched.store.restore import restore
from tests.support.builders import host
from tests.support.moving_data import STAGES, Writers, deploy, measure_all, run_to, volumes
from tests.support.operations import volumes_report

DISK = {"source": "wal", "target": "/more", "size": "1G"}
SERVICES = (
    {"name": "db", "volumes": ["data:/data", DISK]},
    {"name": "dump", "volumes": ["data:/data"]},
)
DATASTORES = [{"name": "ssd", "path": "/ssd", "size": "10G"}]


@pytest.fixture
def sim(simulate):
    sim = simulate([host("a")])
    Writers(sim)
    deploy(sim, *SERVICES, datastores=DATASTORES)
    sim.runtimes["b"].data.problem = "rsync is not installed"
    sim.run(10)
    measure_all(sim)
    return sim


def check_file_against_cluster(sim, path):
    live = sim.snapshot()
    path.write_text(to_yaml(snapshot_document(live, sim.now)))
    read, file = load_snapshot(path)[0], SnapshotFile(path)
    for name, document in live.host_assignments.items():
        assert read.host_assignments[name].volumes == document.volumes
    assert file.volumes() == volumes_report(live)
    for job in live.open_jobs():
        assert file.job(job.id) == sim.job(job.id)
    live_end, file_end = preview(live, sim.now), preview(read, sim.now)
    assert steps_of(file_end) == steps_of(live_end)
    assert volumes_report(file_end.outcome) == volumes_report(live_end.outcome)
    for name in "ac":
        from_file = file.drain(name, ignore_soft=False, move_data=True, bandwidth=0)
        assert from_file == sim.drain(name, dry_run=True)
    return read


def steps_of(result):
    return [(each.kind, each.service, each.host) for each in result.actions + result.copies]


def test_a_snapshot_gives_the_live_answers_before_and_after_a_move(sim, tmp_path):
    before = check_file_against_cluster(sim, tmp_path / "before.yaml")
    assert before.reports["b"].storage == sim.snapshot().reports["b"].storage
    assert before.measured_sizes("a") == sim.snapshot().measured_sizes("a") != {}
    sim.drain("a")
    sim.run(10)
    measure_all(sim)
    assert ("data", "a", "old") in volumes(sim)
    check_file_against_cluster(sim, tmp_path / "after.yaml")


@pytest.mark.parametrize("at", STAGES)
def test_a_snapshot_gives_the_live_answers_during_a_move(sim, tmp_path, at):
    sim.drain("a", bandwidth=2**20)
    run_to(sim, at)
    read, live = check_file_against_cluster(sim, tmp_path / "cluster.yaml"), sim.snapshot()
    assert (read.jobs, read.progress) == (live.jobs, live.progress)
    for name in "ac":
        assert read.reports[name].storage.transfers == live.reports[name].storage.transfers


@pytest.mark.full
def test_the_schema_accepts_a_snapshot_of_a_move(sim):
    validator = Draft202012Validator(json_schema())
    sim.drain("a", bandwidth=2**20)
    for at in ("final", "start"):
        run_to(sim, at)
        assert list(validator.iter_errors(snapshot_document(sim.snapshot(), sim.now))) == []


@pytest.mark.full
@pytest.mark.parametrize("at", [None, *STAGES])
def test_no_instance_runs_on_an_old_copy_after_a_restore(sim, at):
    """`Writers` fails the test if a container starts on data that lacks a row."""
    if at:
        sim.drain("a")
        run_to(sim, at)
    saved = backup.encode(backup.Copier(sim.store).take())
    sim.drain("a")
    sim.run(10)
    assert sim.placed("db") == [(0, "c")]
    sim.cut(*sim.workers)
    restore(sim.store, backup.decode(io.BytesIO(saved), "backup"), replace=True)
    sim.change_leader()
    sim.heal(*sim.workers)
    sim.run(10)
    sim.operator.release_brake()
    sim.run(30)
    assert sim.placed("db") == sim.placed("dump") == [(0, "c")]
    assert volumes(sim)[:2] == [("data", "c", "in use"), ("data", "a", "old")]
