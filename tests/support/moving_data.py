"""Helpers for simulations and snapshots in which data moves."""

import pytest
from msgspec.structs import replace

from serviced_sched.model.report import HostReport
from serviced_sched.model.storage import MeasuredVolume, StorageReport, VolumeToMeasure
from serviced_sched.model.transfer import DataSize
from serviced_sched.planning.state import PlanState
from tests.support.builders import host
from tests.support.operations import volumes_report

STAGES = ["copy", "stop", "final", "start"]


class Writers:
    """Every running container writes a row at each step, and must find all the earlier ones."""

    def __init__(self, sim):
        self._sim, self.written = sim, {}
        sim.invariants.append(self._write)

    def _write(self):
        for runtime in self._sim.runtimes.values():
            for ref, keys in runtime.running_mounts().items():
                for volume, key in zip(runtime.task_of(ref).volumes, keys, strict=True):
                    is_shared = volume.target in ("/data", "/more")
                    owner = volume.target if is_shared else (volume.target, ref.slot)
                    rows, written = runtime.data.rows.setdefault(key, []), self.written
                    assert rows == written.setdefault(owner, []), f"{ref} lacks rows in {key}"
                    rows.append(len(rows))
                    written[owner].append(rows[-1])


@pytest.fixture(name="sim")
def sim_with_writers(simulate):
    """Import this to replace `sim`. It has only host a, until `deploy` adds the others."""
    sim = simulate([host("a")])
    sim.writers = Writers(sim)
    return sim


def deploy(sim, *services, others="bc", **top):
    sim.apply(*services, **top)
    sim.run()
    for each in others:
        sim.add_host(host(each) if isinstance(each, str) else each)
    sim.run()


def volumes(sim):
    return [(row["name"], row["host"], row["state"]) for row in volumes_report(sim.snapshot())]


def stage(sim):
    documents = sim.snapshot().host_assignments.values()
    live = (r for document in documents for r in document.volumes if not r.id.move)
    return next((record.transfer.stage for record in live if record.transfer), None)


def run_to(sim, wanted):
    """Stops just after the leader has stored that stage, before any worker has seen it."""
    for _ in range(100):
        sim.leader.step(sim.scheduler.cluster)
        if stage(sim) == wanted:
            return
        for _, worker in sim.workers.values():
            worker.step(sim.now)
        sim.now += 0.2
    raise AssertionError(f"the move never reached {wanted}")


def with_sizes(snapshot, sizes, **free):
    """Records each running instance's data, with sizes by volume name, and free space by host."""
    state = PlanState(snapshot)
    state.take_edits()
    sized = state.snapshot
    for name in sized.hosts:
        named = (r.id for r in state.ledger.volumes.on_host(name) if r.id.name in sizes)
        known = {v: DataSize(sizes[v.name]) for v in named} | sized.measured_sizes(name)
        measured = tuple(MeasuredVolume(*pair) for pair in known.items())
        storage = StorageReport(sizes=measured, free=free.get(name))
        sized.reports[name] = replace(sized.reports.get(name, HostReport()), storage=storage)
    return sized


def measure_all(sim):
    """Has every worker report the sizes of its volumes, as a dry run would."""
    snapshot = sim.snapshot()
    for name, document in snapshot.host_assignments.items():
        for record in document.volumes:
            store = snapshot.datastores.get(record.datastore)
            wanted = VolumeToMeasure(record.id, store.path if store else "")
            sim.workers[name][1].transfers.begin_measuring(wanted)
    sim.run()
