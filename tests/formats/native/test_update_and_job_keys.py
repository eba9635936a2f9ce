"""The keys for updates, standbys, cordons, settings, history and jobs."""

import pytest
from msgspec import Struct, structs

from serviced_sched.formats.load import convert, load_definitions, load_snapshot
from serviced_sched.formats.native.records import derive_entry
from serviced_sched.formats.native.write import snapshot_document, to_yaml
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.cluster import Settings
from serviced_sched.model.errors import BadInput
from serviced_sched.model.host import Cordon, Host
from serviced_sched.model.job import Job, JobStatus, Move
from serviced_sched.model.service import Service, UpdatePolicy
from serviced_sched.model.snapshot import Snapshot

CLUSTER = "app: shop\ntime: 50\nservices: [{name: web, version: 3}]\nhosts: [{name: a1}]\n"


@pytest.fixture
def snapshot(write):
    return lambda text: load_snapshot(write(text))[0]


def test_an_update_is_configured_with_composes_keys(service):
    keys = "parallelism: 0, order: start-first, monitor: 5s, delay: 1m, failure_action: rollback"
    web = service(f"update_config: {{{keys}, max_failure_ratio: 0.25, deadline: 0}}")
    assert web.update_config == UpdatePolicy(0, "start-first", 5, 60, 0, "rollback", 0.25)


@pytest.mark.parametrize(
    ("text", "minimum"), [("2", 2), ("'2'", 2), ("50%", "50%"), ("050 %", "50%"), ("0%", "0%")]
)
def test_the_minimum_available_is_a_count_or_a_percentage(service, text, minimum):
    assert service(f"min_available: {text}").min_available == minimum


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("min_available: 33.3%", "nor a whole percentage"),
        ("min_available: 101%", "up to 100"),
        ("min_available: 0.5", "like 50%"),
        ("update_config: {order: start_first}", "did you mean start-first?"),
        ("update_config: {max_failure_ratio: 2}", "from 0 to 1"),
        ("standby: true, host: a1", "`host` pins it"),
        ("standby: true, instances: per-host", "give a count"),
        ("standby: true, volumes: ['db:/db']", "volume db would not be on the second host"),
    ],
)
def test_invalid_update_and_standby_keys_are_refused(problems, keys, expected):
    [problem] = problems(f"services: [{{name: web, {keys}}}]")
    assert expected in problem


@pytest.mark.parametrize(
    "keys",
    [
        "volumes: ['db:/db'], disposable_data: true",
        "volumes: ['/srv:/srv']",
        "volumes: [{source: db, target: /db, size: 1G}]",
    ],
)
def test_a_standby_may_have_volumes_that_do_not_tie_it_to_a_host(service, keys):
    assert service(f"standby: true, {keys}").standby


def test_an_applied_file_cannot_set_snapshot_only_keys(service):
    assert service("version: 4, applied: 9, restores: 2, cause: x") == service("cpu: 0")


@pytest.mark.parametrize(
    ("text", "loss"),
    [("true", "host"), ("Host", "host"), ("false", ""), ("none", ""), ("zone", "zone")],
)
def test_a_pool_names_the_loss_that_it_must_survive(read, text, loss):
    assert read(f"pools: [{{name: p, redundancy: {text}}}]").pools[0].redundancy == loss


@pytest.mark.parametrize(
    ("keys", "cordon", "state"),
    [
        ("cordoned: true", Cordon("a", 50), "cordoned"),
        ("state: cordoned", Cordon("a", 50), "cordoned"),
        ("cordoned_since: 7, removed: true", Cordon("a", 7, True), "cordoned"),
        ("cordoned: true, state: lost", Cordon("a", 50), "unreachable"),
        ("cordoned: false", None, "ready"),
    ],
)
def test_a_host_may_be_cordoned(snapshot, keys, cordon, state):
    host = snapshot(f"time: 50\nhosts: [{{name: a, {keys}}}]").hosts["a"]
    assert (host.cordon, host.state) == (cordon, state)


@pytest.mark.parametrize("keys", ["ready, cordoned: true", "cordoned, cordoned: false"])
def test_a_host_that_both_is_and_is_not_cordoned_is_refused(problems, keys):
    [problem] = problems(f"hosts: [{{name: a, state: {keys}}}]")
    assert "cordoned; remove" in problem


def test_settings_may_be_spelt_with_hyphens(snapshot):
    text = "settings: {auto-rebalance: on, rebalance_settle: 2m, rebalance-gain: 0.5, x-a: 1}"
    assert snapshot(text).settings == Settings(
        auto_rebalance=True, rebalance_gain=0.5, rebalance_settle=120
    )


def test_a_drain_written_by_hand_gets_an_id_and_cordons_its_host(snapshot):
    cluster = snapshot(CLUSTER + "jobs: [{kind: drain, host: a1}, {kind: rebalance, id: a7}]")
    assert cluster.jobs["8"] == Job("drain", "8", 50, host="a1")
    assert cluster.hosts["a1"].cordon == Cordon("a1", 50)


@pytest.mark.parametrize("keys", ["cancelled: true", "status: {state: done}"])
def test_a_finished_or_cancelled_drain_cordons_nothing(snapshot, keys):
    cluster = snapshot(CLUSTER + f"jobs: [{{kind: drain, host: a1, {keys}}}]")
    assert cluster.hosts["a1"].cordon is None


def test_a_job_written_by_hand_refers_to_the_files_app_and_revisions(snapshot):
    move = "{service: web, index: 0, source: a1, serial: 1}"
    cluster = snapshot(CLUSTER + f"jobs: [{{kind: rollout, service: web, moves: [{move}]}}]")
    job = cluster.jobs["1"]
    assert (job.service, job.revision) == ("shop.web", cluster.services["shop.web"].revision)
    assert job.moves == (Move("shop.web", 0, "a1", 1),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("settings: {auto-rebalanse: true}", "did you mean auto_rebalance?"),
        ("settings: {rebalance_gain: -1}", "of at least 0"),
        ("settings: {rebalance_moves: 1, rebalance-moves: 2}", "given twice"),
        ("placements: [{service: web, host: a1, goal: standby, devices: [g]}]", "give `claims`"),
        ("history: [{name: web}]", "history[0].version: is missing"),
        ("history: [{name: web, version: 3}]", "web is at version 3"),
        ("history: [{name: webb, version: 1}]", "did you mean web?"),
        ("history: [&v {name: web, version: 1}, *v]", "version 1 of shop.web is already defined"),
        ("jobs: [{kind: drian, host: a1}]", "did you mean drain?"),
        ("jobs: [{kind: drain}]", "a drain needs a `host`"),
        ("jobs: [{kind: drain, host: a2}]", "jobs[0].host: there is no host a2"),
        ("jobs: [{kind: rollout, service: db}]", "app shop has no service db"),
        ("jobs: [{kind: rebalance, id: first}]", "like 12 or a3"),
        ("jobs: [&j {kind: rebalance, id: 1}, *j]", "job 1 is already defined"),
        ("jobs: [{kind: rebalance, moves: [{service: web, index: 0, source: a1}]}]", "serial: is"),
        ("jobs: [{kind: rebalance, status: {skipped: {one: x}}}]", "not a whole number"),
    ],
)
def test_invalid_records_are_refused(snapshot, text, expected):
    with pytest.raises(BadInput) as caught:
        snapshot(CLUSTER + text)
    [problem] = map(str, caught.value.problems)
    assert problem.startswith("shop.yaml:5: ")
    assert expected in problem


def test_records_in_an_applied_file_are_ignored_with_a_warning(write):
    history = "history: [{name: web, version: 1}, {name: web, version: 2, state: removed}]"
    file = write(
        f"services: [{{name: web, version: 3}}]\nsettings: {{auto_rebalance: on}}\n{history}"
    )
    [warning] = load_definitions([file])[1]
    assert "are ignored (settings, history)" in warning
    assert [entry["version"] for entry in convert(file)[0]["history"]] == [1, 2]


def test_only_records_that_still_matter_are_written():
    web = Service("web", version=12)
    jobs = [Job("rebalance", "1"), Job("rebalance", "a2"), Job("drain", "3", host="gone")]
    cluster = Snapshot(
        services={web.key: web},
        history={f"{web.key}.{n}": structs.replace(web, version=n) for n in (1, 11, 12)},
        jobs={job.id: job for job in jobs},
        progress={"1": JobStatus("done")},
    )
    document = snapshot_document(cluster, 0)
    assert [entry["version"] for entry in document["history"]] == [11]
    assert document["jobs"] == [{"id": "a2", "kind": "rebalance"}]


def test_restart_counts_agree_after_reading_as_they_did_before(snapshot):
    web = Service("web", restarts=4)
    assignments = tuple(Assignment(web.key, n, "h", n, "", restarts=n) for n in (3, 4))
    live = Snapshot(
        hosts={"h": Host("h")},
        services={web.key: web},
        host_assignments={"h": HostAssignments(assignments=assignments)},
        jobs={str(n): Job("restart", str(n), service=web.key, restarts=n) for n in (3, 4)},
    )
    read = snapshot(to_yaml(snapshot_document(live, 0)))
    earlier, present = (assignment.restarts for assignment in read.assignments())
    assert earlier < present == read.services[web.key].restarts
    assert [job.restarts for job in read.jobs.values()] == [earlier, present]


class Inner(Struct, frozen=True):
    on: bool


class Outer(Struct, frozen=True):
    share: float = 0.5
    count: int | None = None
    inner: Inner = Inner(False)
    groups: dict[str, tuple[Inner, ...]] = {}


def test_an_entry_can_be_derived_from_any_struct():
    keys = {"count": "3", "inner": {"on": "yes"}, "groups": {"a": [{"on": "no"}]}}
    value = derive_entry(Outer).model_validate(keys).to_struct()
    assert value == Outer(0.5, 3, Inner(True), {"a": (Inner(False),)})
