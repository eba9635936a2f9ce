"""Tests that each container has a fixed address, and that placement knows when none is left."""

import random
from ipaddress import ip_address, ip_network

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.preview import preview
from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.host import Cordon
from serviced_sched.model.network import DEFAULT_RANGE, NetworkUse
from serviced_sched.model.report import COMPLETED, SETTLED, HostReport, NetworkReport
from serviced_sched.model.service import UpdatePolicy
from serviced_sched.model.task import Port, Task, revision_of
from serviced_sched.placement.explain import explain_hosts
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.network import AddressRule, NetworkUpRule
from serviced_sched.planning.network.changes import connection_loss_warnings
from serviced_sched.planning.planner import Planner, plan
from serviced_sched.store import layout, records
from tests.support.builders import (
    G,
    addresses,
    cluster,
    host,
    leave_subnets,
    networked_host,
    reasons,
    service,
    spread,
    unaddressed,
)

FAULT = {"network": "nft is missing"}
INGRESS = Task(image="web", ports=(Port(80, 8080, ingress=True),))


def networked(names, services=(), placed=None):
    return cluster([networked_host(name, memory=64 * G) for name in names], services, placed)


def settled(snapshot):
    return preview(snapshot, 0).outcome


def subnets(snapshot, name):
    return snapshot.host_assignments[name].subnets


def change(snapshot, name, **fields):
    """Changes a service as `apply` would."""
    old = snapshot.services[f"default.{name}"]
    if "task" in fields:
        fields |= {"revision": revision_of(fields["task"]), "version": old.version + 1}
    snapshot.set_service(replace(old, **fields))
    return snapshot


def change_host(snapshot, name, **fields):
    snapshot.hosts[name] = replace(snapshot.hosts[name], **fields)
    return snapshot


def on(*names):
    return tuple(map(NetworkUse, names))


def test_containers_of_one_group_share_subnets_and_other_groups_have_their_own():
    services = [
        service("web", 4),
        service("api", 3),
        service("db", task=Task(image="db", networks=on("back"))),
        service("named", task=Task(image="x", container=ContainerOptions(hostname="n"))),
        service("web", app="other"),
        service("process", task=Task(command="true")),
        service("bare", task=Task(image="x", network_mode="host")),
    ]
    after = settled(networked("a", services))
    sizes = [(s.group.networks, s.group.service, len(s.serials)) for s in subnets(after, "a")]
    assert sorted(sizes) == [
        (("default.back",), "", 1),
        (("default.default",), "", 2),
        (("default.default",), "", 5),
        (("default.default",), "named", 1),
        (("other.default",), "", 1),
    ]
    assert len(set(addresses(after).values())) == 10


def test_only_hosts_with_the_network_have_subnets_and_only_in_format_2():
    before = cluster([networked_host("a"), host("b"), networked_host("c")], [service("web", 2)])
    after = settled(before)
    assert (len(subnets(after, "a")), subnets(after, "b"), subnets(after, "c")) == (1, None, ())
    before.format = 1
    assert {document.subnets for document in settled(before).host_assignments.values()} == {None}


def test_a_cluster_with_no_network_has_no_network_rules():
    rules = Ledger(cluster("ab", [service("web")])).rules
    assert not any(isinstance(rule, AddressRule | NetworkUpRule) for rule in rules)


def test_running_instances_get_addresses_with_no_action_and_then_nothing_changes():
    before = networked("ab", [service("web", 3)], {"web": "aba"})
    planner = Planner(before)
    first = planner.step(0)
    assert (first.actions, sorted(first.documents)) == ([], ["a", "b"])
    assert len(addresses(planner.state.snapshot)) == 3
    assert planner.step(1).documents == plan(planner.state.snapshot, 1).documents == {}


def test_an_old_container_is_in_the_group_of_its_own_revision():
    before = networked("a", [service("web", held=True)], {"web": "a"})
    old = before.services["default.web"]
    change(before, "web", task=Task(image="web", networks=on("front")))
    before.history.clear()
    assert subnets(settled(before), "a") == ()  # A guess might put it on the wrong network.
    before.tasks = {old.revision: old.task}
    assert subnets(settled(before), "a")[0].group.networks == ("default.default",)


def test_an_instance_keeps_its_address_when_its_service_cannot_be_read():
    before = settled(networked("a", [service("web", 2), service("api")]))
    del before.services["default.web"]
    after = settled(change(before, "api", instances=2))
    assert addresses(before).items() < addresses(after).items()


def test_a_freed_address_is_used_last_and_an_empty_subnet_is_freed():
    snapshot, used = settled(networked("a", [service("db"), service("web", 0)])), []
    for _ in range(9):
        snapshot = settled(change(snapshot, "web", instances=1))
        used.append(list(addresses(snapshot).values())[-1])
        snapshot = settled(change(snapshot, "web", instances=0))
    assert len(set(used[:4])) == 4
    assert used[4:] == used[:5]
    assert subnets(settled(change(snapshot, "db", instances=0)), "a") == ()


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
def test_an_update_in_a_full_range_reuses_the_addresses_that_it_frees(order):
    web = service("web", 5, update_config=UpdatePolicy(order=order, monitor=0))
    before = settled(leave_subnets(networked("a", [web]), 1))
    after = settled(change(before, "web", task=Task(image="web:2")))
    assert {assignment.revision for assignment in after.assignments()} == {
        after.services["default.web"].revision
    }
    assert sorted(addresses(after).values()) == [f"10.9.0.{n}" for n in range(34, 39)]


def test_a_standby_has_its_address_before_it_is_needed():
    after = settled(networked("ab", [service("db", standby=True)]))
    assert (sorted(c.goal for c in after.assignments()), unaddressed(after)) == (
        ["run", "standby"],
        [],
    )


def test_a_faulty_host_keeps_its_subnets_and_gets_more_when_the_fault_clears():
    before = settled(networked("a", [service("web")]))
    held = subnets(before, "a")
    extra = networked("a", [service("web"), service("db", app="x")], {"web": "a"})
    stray = replace(before.host_assignments["a"].assignments[0], service="x.db", serial=2)
    stray = replace(stray, revision=extra.services["x.db"].revision)
    before.services["x.db"] = extra.services["x.db"]
    document = before.host_assignments["a"]
    before.host_assignments["a"] = replace(
        document, assignments=(*document.assignments, stray), next_serial=3
    )
    planner = Planner(change_host(before, "a", faults=FAULT))
    assert (planner.step(0).documents, subnets(planner.state.snapshot, "a")) == ({}, held)
    planner.set_hosts([replace(before.hosts["a"], faults={})])
    step = planner.step(1)
    assert (step.actions, len(step.documents["a"].subnets)) == ([], 2)


def test_a_faulty_host_takes_only_what_needs_no_address():
    bare = service("bare", 2, Task(image="x", network_mode="host"))
    after = settled(change_host(networked("ab", [service("web", 2), bare]), "a", faults=FAULT))
    assert (spread(after, "web"), "a" in spread(after, "bare")) == ({"b": 2}, True)
    after = settled(change_host(networked("a", [service("web")]), "a", faults=FAULT))
    assert reasons(after, "web") == {0: "a has its cluster network down"}


def test_a_host_that_leaves_the_network_loses_its_subnets_and_claims_ingress_ports():
    before = settled(networked("a", [service("web", 1, INGRESS)]))
    assert [assignment.claims for assignment in before.assignments()] == [()]
    after = settled(change(change_host(before, "a", network=None), "web", instances=2))
    assert [assignment.claims for assignment in after.assignments()] == [("port:8080/tcp",)]
    assert (subnets(after, "a"), list(reasons(after, "web"))) == (None, [1])


def test_an_absent_host_whose_record_is_missing_keeps_its_subnets():
    before = settled(networked("a", [service("web", 2)]))
    change_host(before, "a", network=None, unreachable_since=-999)
    after = settled(change(before, "web", instances=1))
    assert after.host_assignments["a"].lost
    assert addresses(after)["a-1"] == addresses(before)["a-1"]


def test_a_removed_hosts_subnets_are_freed():
    before = settled(leave_subnets(networked("ab", [service("web")]), 1))
    change_host(before, "a", unreachable_since=-1, cordon=Cordon("a", removed=True))
    after = settled(before)
    assert (subnets(after, "a"), addresses(after)) == ((), {"b-1": "10.9.0.34"})


def test_a_subnet_is_not_given_to_another_host_in_the_plan_that_frees_it(monkeypatch):
    monkeypatch.setattr("serviced_sched.model.address_range.crc32", lambda _: 0)
    before = settled(networked("ab", [service("web")]))
    step = plan(change_host(before, "a", unreachable_since=-999), 0)
    assert step.documents["a"].subnets == ()
    assert step.documents["b"].subnets[0].cidr != subnets(before, "a")[0].cidr


def test_an_interim_document_keeps_the_address_of_each_assignment():
    before = settled(networked("ab", [service("job", completes=True)]))
    before.reports["a"] = HostReport({1: COMPLETED})
    step = plan(change_host(before, "a", unreachable_since=-999), 0)
    assert step.interim["a"].subnets == subnets(before, "a")
    assert step.documents["a"].subnets == ()


def test_a_subnet_that_two_documents_claim_stays_where_more_is_running():
    before = settled(networked("ab", [service("web", 3)], {"web": "abb"}))
    (own,), (other,) = subnets(before, "a"), subnets(before, "b")
    twin = replace(own, cidr=other.cidr)
    before.host_assignments["a"] = replace(before.host_assignments["a"], subnets=(twin,))
    step = plan(before, 0)
    assert (step.actions, list(step.documents)) == ([], ["a"])
    assert [subnet.serials for subnet in step.documents["a"].subnets] == [(1,)]
    assert step.documents["a"].subnets[0].cidr != other.cidr


def test_a_new_range_changes_no_address_and_gives_the_new_subnets():
    before = settled(networked("a", [service("web", 5)]))
    before.settings = replace(before.settings, network_range="172.30.0.0/16")
    after = addresses(settled(change(before, "web", instances=6)))
    assert addresses(before).items() < after.items()
    assert after["a-6"].startswith("172.30.")


def test_a_full_range_leaves_instances_pending_with_the_reason_and_the_fix():
    after = settled(leave_subnets(networked("abc", [service("web", 12)]), 2))
    assert (spread(after, "web"), unaddressed(after)) == ({"a": 5, "b": 5}, [])
    assert reasons(after, "web")[11].startswith(
        "a has no free address for it, and the network range 10.9.0.0/24 has no subnet left"
    )
    found = explain_hosts(Ledger(after), PlacementRequest(after.services["default.web"]))
    assert found.fix == "fits on a with a larger range (`config set network-range`)"


def test_a_pending_instance_is_placed_when_another_app_frees_a_subnet():
    first, second = service("web", app="x"), service("web", app="y")
    planner = Planner(settled(leave_subnets(networked("a", [first, second]), 1)))
    planner.set_service("x.web", replace(first, state="stopped"))
    for now in range(4):
        for name, document in planner.step(now).documents.items():
            reports = {
                assignment.serial: SETTLED[assignment.goal] for assignment in document.assignments
            }
            planner.set_report(name, HostReport(reports))
    after = planner.state.snapshot
    assert ([assignment.service for assignment in after.assignments()], unaddressed(after)) == (
        ["y.web"],
        [],
    )


def test_running_instances_without_an_address_get_one_before_any_new_instance():
    services = [service("web", 2), service("new", app="x")]
    before = settled(leave_subnets(networked("ab", services, {"web": "ab"}), 1))
    assert (unaddressed(before), len(list(before.assignments()))) == (["b-1"], 2)
    before.endpoints.popitem()
    after = settled(before)
    assert (unaddressed(after), len(list(after.assignments()))) == ([], 2)


def test_capacity_counts_addresses():
    snapshot = leave_subnets(networked("abc"), 3)
    found = capacity(snapshot, 0, service("web"), "host")
    assert (found.fit, found.limits) == (15, [("address", 3)])


def test_an_ingress_port_limits_only_a_local_host():
    before = cluster([networked_host("a"), host("b")], [service("web", 5, INGRESS)])
    assert spread(settled(before), "web") == {"a": 4, "b": 1}
    before.format = 1
    assert spread(settled(before), "web") == {"a": 1, "b": 1}


def test_a_fixed_port_beside_an_ingress_port_is_still_claimed():
    task = replace(INGRESS, ports=(*INGRESS.ports, Port(81, 81)))
    after = settled(networked("a", [service("web", 2, task)]))
    assert [assignment.claims for assignment in after.assignments()] == [("port:81/tcp",)]


def test_an_update_starts_first_on_the_same_host_with_an_ingress_port():
    web = service("web", 1, INGRESS, update_config=UpdatePolicy(order="start-first"))
    before = change(settled(networked("a", [web])), "web", task=replace(INGRESS, image="web:2"))
    assert [assignment.goal for assignment in plan(before, 0).documents["a"].assignments] == [
        "run",
        "overlap",
    ]


def moving_app(**networks):
    """Returns an app whose networks have changed, while its old containers still run."""
    services = [service(name, held=True) for name in ("proxy", "web", "db")]
    snapshot = settled(networked("abc", services, {"proxy": "a", "web": "b", "db": "c"}))
    for name, own in networks.items():
        change(snapshot, name, task=Task(image=name, networks=on(*own)), applied=5)
    return settled(snapshot)


def joining(snapshot):
    return {host: subnets(snapshot, host)[0].joining for host in "abc"}


def test_old_containers_join_the_networks_that_their_services_move_to():
    before = moving_app(proxy=["front"], web=["front", "back"], db=["back"])
    assert joining(before) == {
        "a": ("default.front",),
        "b": ("default.back", "default.front"),
        "c": ("default.back",),
    }
    for name in ("proxy", "web", "db"):
        change(before, name, held=False)
    assert set(joining(settled(before)).values()) == {()}


def test_old_containers_join_no_network_that_has_a_service_which_they_could_not_reach():
    planner = Planner(moving_app(web=["back"], db=["back"]))
    assert planner.step(0).documents == {}
    secret = service("secret", 0, Task(image="x", networks=on("back")), applied=9)
    planner.set_service(secret.key, secret)
    assert sorted(planner.step(1).documents) == ["b", "c"]
    assert set(joining(planner.state.snapshot).values()) == {()}


def renamed(old, new, newcomer=""):
    """Returns the networks that the bridges join, and the warnings.

    `old` and `new` map each service to its networks.
    """
    tasks = {name: Task(image=name, networks=on(*own)) for name, own in old.items()}
    services = [service(name, 1, task, held=True) for name, task in tasks.items()]
    snapshot = settled(networked("abc", services, dict(zip(old, "abc", strict=True))))
    if newcomer:
        snapshot.set_service(service("late", 0, Task(image="x", networks=on(newcomer)), applied=5))
    for name, own in new.items():
        change(snapshot, name, task=Task(image=name, networks=on(*own)), applied=5)
    warnings = list(
        connection_loss_warnings(snapshot, [(s, snapshot.services[s.key]) for s in services])
    )
    return list(joining(settled(snapshot)).values()), warnings


@pytest.mark.parametrize("name", ["backend", "default"])
def test_old_containers_join_a_renamed_network(name):
    old = {"proxy": ["back"], "db": ["back"], "other": ["side"]}
    joined = (f"default.{name}",)
    assert renamed(old, {"proxy": [name], "db": [name]}) == ([joined, joined, ()], [])


def test_a_change_that_cannot_be_bridged_safely_warns_to_make_it_in_two_steps():
    old = {"proxy": ["back"], "db": ["back"], "vault": ["side"]}
    new = {"proxy": ["new"], "db": ["new", "side"]}
    assert renamed(old, new) == ([("default.new",), ("default.new",), ()], [])
    # The old bridges may also hold vault, which never shares a network with the newcomer.
    old = {"proxy": ["back"], "db": ["back"], "vault": ["back"]}
    joined, [warning] = renamed(old, {"proxy": ["new"], "db": ["new"]}, newcomer="new")
    assert joined == [(), (), ()]
    assert warning.startswith("default.db will lose connections with default.proxy during")
    assert warning.endswith("add the new network, wait for the rollout, then drop the old one")


def test_a_subnet_of_an_earlier_range_takes_no_new_container_and_counts_as_no_room():
    before = settled(networked("a", [service("web", 2)]))
    leave_subnets(before, 1)
    assert capacity(before, 0, service("api"), "host").fit == 5
    after = settled(change(before, "web", instances=8))
    new = addresses(after).items() - addresses(before).items()
    assert sorted(address for _, address in new) == [f"10.9.0.{n}" for n in range(34, 39)]
    assert (list(reasons(after, "web")), unaddressed(after)) == ([7], [])


def check_documents(before, after):
    assigned = addresses(after)
    assert len(set(assigned.values())) == len(assigned)
    assert all(assigned[name] == address for name, address in before.items() if name in assigned)
    present = {assignment.id for assignment in after.assignments()}
    assert before.keys() & present <= assigned.keys() <= present
    for name, document in after.host_assignments.items():
        stamped = replace(document, cluster="c")
        layout.check(name, layout.encode(stamped), stamped, records.ASSIGNMENTS)
        for subnet in document.subnets or ():
            own = [
                assignment
                for assignment in document.assignments
                if assignment.serial in subnet.serials
            ]
            tasks = (
                (after.task_of(assignment), *assignment.service.split(".")) for assignment in own
            )
            assert {task.group(app, key) for task, app, key in tasks} == {subnet.group}


@pytest.mark.parametrize(
    "seeds", [[*range(6), 280], pytest.param(range(6, 150), marks=pytest.mark.full)]
)
def test_no_address_is_shared_or_changed_in_random_histories(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        services = [service(name, 0, app=app) for app in "xy" for name in "pq"]
        snapshot = leave_subnets(networked("abc", services), draw.choice([3, 6, 28]))
        planner = Planner(snapshot)
        for now in range(40):
            own = planner.state.snapshot
            old = own.services[draw.choice(services).key]
            if draw.random() < 0.3:
                planner.set_service(old.key, replace(old, instances=draw.randint(0, 9)))
            elif draw.random() < 0.2:
                task = Task(image=f"v{now}", networks=draw.choice([(), on("n")]))
                policy = UpdatePolicy(2, draw.choice(["stop-first", "start-first"]), monitor=0)
                own.tasks = {**own.tasks, old.revision: old.task}
                new = replace(old, task=task, revision=revision_of(task), update_config=policy)
                planner.set_service(old.key, new)
            elif draw.random() < 0.2:
                planner = Planner(own)
            before = addresses(planner.state.snapshot)
            for name, document in planner.step(now).documents.items():
                reports = {
                    assignment.serial: SETTLED[assignment.goal]
                    for assignment in document.assignments
                }
                planner.set_report(name, HostReport(reports))
            check_documents(before, planner.state.snapshot)
            warm, fresh = planner.state.ledger.subnets, Ledger(planner.state.snapshot).subnets
            assert warm.demand.free_subnets == fresh.demand.free_subnets
        assert unaddressed(settled(planner.state.snapshot)) == [], seed


def test_one_host_holds_200_apps():
    services = [service("web", app=f"app{number}", memory=0) for number in range(200)]
    after = settled(networked("a", services))
    assert len({subnet.cidr for subnet in subnets(after, "a")}) == 200


@pytest.mark.full
def test_the_default_range_holds_5000_hosts_with_150000_instances_that_share_no_subnet():
    services = [service("web", 5000, app=f"app{n}", strategy="require-separate") for n in range(30)]
    services += [service("web", app=f"more{n}", host="h0", memory=0) for n in range(200)]
    planner = Planner(networked([f"h{number}" for number in range(5000)], services))
    step = planner.step(0)
    cidrs = {subnet.cidr for document in step.documents.values() for subnet in document.subnets}
    assert len(step.actions) == len(cidrs) == 150_200
    assert (unaddressed(planner.state.snapshot), len(step.documents["h0"].subnets)) == ([], 230)
    assert ip_address(max(map(ip_network, cidrs))[0]) in ip_network(DEFAULT_RANGE)
    assert planner.step(1).documents == {}


def test_a_subnet_on_which_another_clusters_containers_run_is_left_out():
    snapshot = networked("a", [service("web", 1, Task(image="web"))])
    [usual] = plan(snapshot, 0).documents["a"].subnets
    snapshot.reports["a"] = HostReport(network=NetworkReport(foreign_subnets=(usual.cidr,)))
    [chosen] = plan(snapshot, 0).documents["a"].subnets
    assert chosen.cidr != usual.cidr
