"""Tests which of a service's instances get traffic."""

import pytest
from msgspec.structs import replace

from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.model.task import Task
from serviced_sched.planning.network import endpoints
from tests.support.builders import cluster, networked_host, service

RUNNING = AssignmentReport("running", on_network=True)
READY = replace(RUNNING, ready=True, ready_at=1.0)
ABSENT = {"unreachable_since": 0.0}
# Each kind has a report, a host condition, a goal, and whether its host is lost.
KINDS = {
    "ready": (READY, {}, "run", False),
    "overlapping": (READY, {}, "overlap", False),
    "absent": (READY, ABSENT, "run", False),
    "docker down": (replace(READY, phase="unknown", ready=False), {}, "run", False),
    "network down": (READY, {"faults": {"network": "why"}}, "run", False),
    "running": (RUNNING, {}, "run", False),
    "running, absent": (RUNNING, ABSENT, "run", False),
    "lost": (READY, ABSENT, "run", True),
    "dead": (READY, ABSENT | {"ruling": "dead"}, "run", True),
    "stopping": (READY, {}, "stop", False),
    "paused": (replace(RUNNING, phase="paused"), {}, "pause", False),
    "completed": (replace(READY, phase="completed"), {}, "run", False),
    "exited": (replace(RUNNING, phase="exited"), {}, "run", False),
    "restarting": (replace(RUNNING, phase="restarting"), {}, "run", False),
    "not on the network": (replace(READY, on_network=False), {}, "run", False),
}
TIERS = [
    ["ready", "overlapping"],
    ["absent", "docker down", "network down"],
    ["running"],
    ["running, absent", "lost"],
    [],
]


def members(kinds, task=None, goal=None):
    hosts = [networked_host(f"h{n}", **KINDS[kind][1]) for n, kind in enumerate(kinds)]
    snapshot = cluster(hosts, [service("web", task=task)], {"web": [each.name for each in hosts]})
    for each, kind in zip(hosts, kinds, strict=True):
        report, _, own_goal, lost = KINDS[kind]
        document = snapshot.host_assignments[each.name]
        assignment = replace(document.assignments[0], goal=goal or own_goal)
        snapshot.host_assignments[each.name] = replace(
            document, assignments=(assignment,), lost=lost
        )
        snapshot.reports[each.name] = HostReport({1: report})
    assignments = list(snapshot.assignments())
    addresses = {each.name: {1: "10.0.0.2"} for each in hosts}
    tasks = endpoints.tasks_of(snapshot, "default.web", assignments)
    return endpoints.endpoints_of(snapshot, "default.web", assignments, tasks, addresses).members


@pytest.mark.parametrize("tier", range(len(TIERS)))
def test_only_the_first_tier_that_has_an_instance_serves(tier):
    kinds = [kind for kind in KINDS if not any(kind in better for better in TIERS[:tier])]
    found = members(kinds)
    assert len(found) == len(kinds)
    assert [kinds[member.index] for member in found if member.state == "serving"] == TIERS[tier]


@pytest.mark.parametrize("goal", ["hold", "follow", "standby"])
def test_a_dormant_assignment_is_not_a_member(goal):
    assert members(["ready"], goal=goal) == ()


def test_a_hostname_is_filled_in_for_each_instance_and_left_out_if_invalid():
    def names(hostname):
        task = Task(image="x", container=ContainerOptions(hostname=hostname), templated=True)
        return [member.names for member in members(["ready", "ready"], task)]

    assert names("zk@{index+1}.@{host.name}") == [("zk1.h0",), ("zk2.h1",)]
    assert names("two words") == [(), ()]
