"""The store's format is raised once, when every agent is known to read the new one."""

import pytest
from msgspec.structs import replace

from serviced_sched.cli.kubernetes.store_format import raise_format
from serviced_sched.model.cluster import Cluster, Member, Settings
from serviced_sched.model.errors import Blocked, Unreachable
from serviced_sched.model.format_1 import additions
from serviced_sched.model.job import Job
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.task import Task, Volume
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.model.value import Value
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put

SHARED = {"source": "/mnt/nfs", "target": "/media", "shared": True}


def overwrite(sim, key, value):
    sim.store.commit([Put(key, layout.encode(value), sim.store.read([key])[key].version)])


@pytest.fixture
def upgrading(sim):
    """Host c last ran the old release, and is down."""
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    sim.kill_agent("c")
    overwrite(sim, "status/c", replace(sim.snapshot().reports["c"], format=HostReport().format))
    overwrite(sim, layout.CLUSTER, Cluster(sim.scheduler.cluster, 1))
    sim.run()
    return sim


def waiting_for(sim):
    with sim.cache.current() as cache:
        return hosts_to_upgrade(cache.snapshot, cache.agents)


@pytest.mark.parametrize("end", ["upgrade", "declare-dead", "remove-host"])
def test_an_old_host_that_is_down_delays_the_format_upgrade_but_no_repair(upgrading, end):
    sim = upgrading
    sim.run(300, tick=10)
    assert (sim.snapshot().format, waiting_for(sim)) == (1, ["c"])
    assert len([host for _, host in sim.placed("web") if host != "c"]) == 3

    if end == "upgrade":
        sim.start_agent("c")
    elif end == "declare-dead":
        sim.operator.declare_dead("c")
    else:
        sim.operator.remove_host("c", False, False)
    sim.run()
    assert sim.snapshot().format == 2
    sim.change_leader()
    sim.run()
    assert [event.kind for event in sim.events("operator")].count("upgrade") == 1


def test_an_old_scheduler_that_has_no_host_also_delays_the_format_upgrade(upgrading):
    sim, old = upgrading, Member("run", "", ("scheduler",), "", "", "0.1.0", 10.0)
    sim.store.commit([Put("agents/old", layout.encode(old), None, ephemeral=True)])
    sim.start_agent("c")
    sim.run()
    assert (sim.snapshot().format, waiting_for(sim)) == (1, ["old"])
    sim.store.commit([Delete("agents/old", 0)])
    sim.run()
    assert sim.snapshot().format == 2


def test_a_definition_that_an_old_agent_would_misread_waits_for_the_upgrade(upgrading):
    sim, new = upgrading, {"name": "db", "volumes": [SHARED]}
    with pytest.raises(Blocked, match=r"Volume\.shared.*upgrade c;"):
        sim.apply(new)
    assert "default.db" not in sim.snapshot().services
    sim.start_agent("c")
    sim.run()
    sim.apply(new)


class NewType(Value, frozen=True):
    pass


@pytest.mark.parametrize(
    ("record", "found"),
    [
        (Service("db", task=Task("db", volumes=(Volume("volume", "d", "/d"),)), instances=2), []),
        (Settings(last_filter=1), []),
        (NewType(), ["NewType"]),
        (Service("db", depends_on=(NewType(),)), ["NewType"]),
        (Job("defragment"), ["Job.kind=defragment"]),
    ],
)
def test_new_types_and_choices_are_found_at_any_depth(record, found):
    assert list(additions(record)) == found


def test_a_schedulers_pod_waits_for_an_old_scheduler_and_not_for_an_old_worker(upgrading):
    store, key = upgrading.store, layout.key(layout.AGENTS, "old")
    old = Member("run", "installation", ("scheduler",), "", "", "0.1.0", 10.0)
    store.commit([Put(key, layout.encode(old), None, True)])
    with pytest.raises(Unreachable, match="the scheduler old"):
        raise_format(store)
    assert upgrading.snapshot().format == 1

    overwrite(upgrading, key, replace(old, roles=("worker",)))
    raise_format(store)
    assert upgrading.snapshot().format == 2
