from hashlib import sha256

import msgspec

from serviced_sched.model.host import MAX_INSTANCES_PER_HOST
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store.interface import MAX_COMMIT_BYTES
from tests.support.builders import host


def test_the_records_of_the_fullest_host_fit_one_request(simulate, monkeypatch):
    name = "h" * 63
    sim = simulate([host(name)])

    def fail(task):
        raise RuntimeFailure(sha256(task.image.encode()).hexdigest() + "\N{SNOWMAN}" * 240)

    monkeypatch.setattr(sim.runtimes[name], "prepare", fail)
    monkeypatch.setattr(
        "serviced_sched.agent.worker.executor._AT_ONCE", {"prepare": MAX_INSTANCES_PER_HOST}
    )
    services = [
        {"name": f"{n:063}", "memory": 0, "ports": [f"{20 * n + p + 1}:80" for p in range(20)]}
        for n in range(MAX_INSTANCES_PER_HOST)
    ]
    sim.apply(*services, app="a" * 63)
    for _ in range(3):
        sim.turn()

    snapshot = sim.snapshot()
    reports = [snapshot.report(assignment) for assignment in snapshot.assignments()]
    assert [report.phase for report in reports] == ["failed"] * MAX_INSTANCES_PER_HOST
    for record in (snapshot.host_assignments[name], snapshot.reports[name]):
        assert len(msgspec.json.encode(record)) > MAX_COMMIT_BYTES
