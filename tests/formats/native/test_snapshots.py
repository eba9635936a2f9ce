import pytest

from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.host import Host
from serviced_sched.model.network import HostNetwork
from serviced_sched.model.report import NOT_REPORTED, UP_AND_READY, AssignmentReport

CLUSTER = "app: shop\nservices: [{name: web}, {name: db, app: data}]\nhosts: [{name: a1}]\n"


@pytest.fixture
def snapshot(write):
    return lambda text: load_snapshot(write(text))[0]


def test_a_host_is_read_with_all_its_keys(snapshot):
    hosts = snapshot("""
        hosts:
          - {name: a.1, cores: 1.5, memory: 1K, pool: p, labels: {country: no}, address: 10.0.0.1,
             reserve: {cpu: 100m, memory: 10}, runtimes: [docker], faults: {docker: down},
             network: vxlan}
    """).hosts
    assert hosts["a.1"] == Host(
        "a.1",
        1500,
        1024,
        100,
        10,
        "p",
        {"country": "no"},
        ("docker",),
        {"docker": "down"},
        "10.0.0.1",
        network=HostNetwork("vxlan", "", 4981),
    )


def test_a_lost_host_is_unreachable_since_the_snapshots_time(write):
    text = "time: 50\nhosts: [{name: a, state: lost}, {name: b, unreachable_since: 7}]"
    cluster, now, _ = load_snapshot(write(text))
    assert now == 50
    assert [host.unreachable_since for host in cluster.hosts.values()] == [50, 7]
    assert [cluster.is_lost(name) for name in "ab"] == [True, False]


def test_services_keep_the_files_order_and_may_be_removed_or_out_of_bounds(snapshot):
    text = "services: [{name: z, state: removed}, {name: a, instances: 9, max_instances: 2}]"
    z, a = snapshot(text).services.values()
    assert (z.order, z.state, a.order, a.instances) == (0, "removed", 1, 9)


def test_a_placement_is_up_to_date_and_ready_by_default(snapshot):
    cluster = snapshot(CLUSTER + "placements: [{service: web, host: a1}]")
    [assignment] = cluster.assignments()
    web = cluster.services["shop.web"]
    assert (assignment.service, assignment.revision, assignment.restarts) == (
        web.key,
        web.revision,
        web.restarts,
    )
    assert assignment.claims is None
    assert cluster.report(assignment) == UP_AND_READY


def test_missing_serials_are_numbered_after_the_given_ones(snapshot):
    placements = "[{service: web, host: a1}, {service: web, index: 1, host: a1, serial: 7}]"
    on_host = snapshot(CLUSTER + f"placements: {placements}").host_assignments["a1"]
    assert [(assignment.index, assignment.serial) for assignment in on_host.assignments] == [
        (1, 7),
        (0, 8),
    ]
    assert on_host.next_serial == 9


@pytest.mark.parametrize(
    ("keys", "report"),
    [
        ("goal: pause", AssignmentReport("paused")),
        ("goal: stop", AssignmentReport("stopped")),
        ("goal: hold", AssignmentReport("prepared")),
        ("status: {phase: assigned}", NOT_REPORTED),
        ("status: {health: unhealthy}", AssignmentReport("running", "unhealthy")),
        ("status: {health: healthy}", AssignmentReport("running", "healthy", ready=True)),
        ("status: {ready: false}", AssignmentReport("running")),
    ],
)
def test_missing_status_keys_are_derived_from_the_others(snapshot, keys, report):
    cluster = snapshot(CLUSTER + f"placements: [{{service: web, host: a1, {keys}}}]")
    assert [cluster.report(assignment) for assignment in cluster.assignments()] == [report]


@pytest.mark.parametrize(("one", "other"), [("serial: 1", "serial: 2"), ("goal: stop", "")])
def test_a_slot_may_have_two_assignments_if_their_serials_or_goals_differ(snapshot, one, other):
    placements = f"[{{service: web, host: a1, {one}}}, {{service: web, host: a1, {other}}}]"
    assert len(list(snapshot(CLUSTER + f"placements: {placements}").assignments())) == 2


def test_data_may_outlive_its_service(snapshot):
    cluster = snapshot(CLUSTER + "data: [{service: gone, index: 2, host: a1}]")
    assert cluster.host_assignments["a1"].homes == (("shop.gone", 2),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("placements: [{service: web, host: a11}]", "[0].host: there is no host a11; did you"),
        ("placements: [{service: webb, host: a1}]", "no service webb; did you mean web?"),
        ("placements: [{service: db, host: a1}]", "did you mean `app: data`?"),
        ("data: [{service: db, host: zz}]", "data[0].host: there is no host zz"),
        (
            "placements:\n- {service: web, host: a1}\n- {service: web, host: a1}",
            "shop.yaml:6: placements[1]: web/0 is placed at shop.yaml:5 too",
        ),
        (
            "placements:\n- &p {service: web, host: a1, serial: 1}\n- {<<: *p, index: 1}",
            "has this serial at shop.yaml:5",
        ),
        ("time: 2024-01-01", "seconds since 1970"),
    ],
)
def test_an_inconsistent_snapshot_is_refused(problems, text, expected):
    [problem] = problems(CLUSTER + text)
    assert expected in problem


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("name: a", "a is already defined"),
        ("name: b, cpu: 4", "did you mean cores?"),
        ("name: b, state: degraded", "needs faults"),
        ("name: b, state: ready, faults: {docker: down}", "has no faults"),
        ("name: b, state: ready, unreachable_since: 1", "has no unreachable_since"),
    ],
)
def test_a_bad_host_is_refused(problems, keys, expected):
    [problem] = problems(f"hosts: [{{name: a}}, {{{keys}}}]")
    assert expected in problem


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ("{service: wbe}", "app shop has no service wbe"),
        ("{service: web}, {service: web, app: shop}", "estimate of shop.web is already defined"),
        ("{service: web, cpu: -1}", "cpu"),
    ],
)
def test_a_wrong_estimate_is_refused(problems, entries, problem):
    [found] = problems(f"{CLUSTER}estimates: [{entries}]")
    assert problem in found
