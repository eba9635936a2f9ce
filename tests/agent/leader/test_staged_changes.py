"""The leader and the workers, while a change is still in chunks."""

import pytest

from serviced_sched.store import layout, staging

NAMES = [f"s{n}" for n in range(12)]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(staging, "ROOM", 6000)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 2000)


def apply(sim, tag):
    sim.apply(*({"name": name, "image": f"{name}:{tag}"} for name in NAMES))
    assert stored(sim, layout.STAGED)


def stored(sim, folder):
    with sim.cache.current() as cache:
        return [key for key in cache.versions if key.startswith(folder)]


def test_no_worker_is_assigned_a_revision_that_it_cannot_read(sim, monkeypatch):
    commit = sim.scheduler.store.commit

    def commit_and_let_workers_look(operations):
        commit(operations)
        for _, worker in sim.workers.values():
            worker.step(sim.now)

    monkeypatch.setattr(sim.scheduler.store, "commit", commit_and_let_workers_look)
    for tag in ("v1", "v2"):
        apply(sim, tag)
        sim.run(10)
        assert [sim.images(name) for name in NAMES] == [[f"{name}:{tag}"] for name in NAMES]
        assert not stored(sim, layout.STAGED)


def test_services_that_are_created_and_removed_with_no_leader_leave_no_record(sim):
    apply(sim, "v1")
    sim.operator.command("remove", NAMES)
    assert stored(sim, layout.STAGED)
    sim.run()
    assert (stored(sim, layout.SERVICES), sim.containers()) == ([], [])


def test_the_leaders_delete_keeps_a_service_that_has_been_applied_again(sim, monkeypatch):
    apply(sim, "v1")
    sim.run()
    sim.operator.command("remove", NAMES)
    commit, raced = sim.scheduler.store.commit, []

    def apply_before_the_first_delete(operations):
        if len(operations) == 3 and operations[-1].key.startswith(layout.SERVICES) and not raced:
            raced.append(apply(sim, "v2"))
        commit(operations)

    monkeypatch.setattr(sim.scheduler.store, "commit", apply_before_the_first_delete)
    sim.run(10)
    assert raced
    assert [sim.images(name) for name in NAMES] == [[f"{name}:v2"] for name in NAMES]
    assert len(stored(sim, layout.SERVICES)) == len(NAMES)
