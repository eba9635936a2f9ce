"""Each kind of record is corrupted in several ways, under a running leader and before a new one."""

import json

import pytest

from serviced_sched.agent.leader.maintenance import OFFER_TIMEOUT
from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import Filter
from serviced_sched.model.secret import SealedSecret
from serviced_sched.operations.token_store import find_token
from serviced_sched.security.tokens import digest
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Delete, Put
from tests.support.builders import definitions, host
from tests.support.operations import Commands

WEB = {"name": "web", "instances": 2, "requires": "zone != x"}
AGENT = {"name": "agent", "instances": "per-host"}
EDGE = {"name": "edge", "pool": "edge"}
POOL = {"name": "edge", "max_instances_per_host": 3}
DISKS = {"name": "disks", "path": "/mnt", "size": "1T"}
NIGHTLY = {"name": "nightly", "action": "stop", "services": ["web"], "cron": "0 0 1 6 *"}
REVISION = f"revisions/{definitions(WEB).services[0].revision}"

GARBAGE = [b"\xff\x00{", b"", b'"text"', b'{"x":' + b"[" * 100_000, b'{"name":NaN}']


@pytest.fixture
def sim(simulate):
    """Returns a cluster that has a record of every kind."""
    sim = simulate([host("a"), host("b"), host("c"), host("e", pool="edge")])
    sim.apply(WEB | {"image": "old"}, AGENT, EDGE, pools=[POOL], datastores=[DISKS])
    sim.apply({"name": "huge", "memory": "1T"})
    sim.run()
    sim.apply(WEB)
    sim.operator.command("restart", ["web"])
    sim.run(20)
    sim.operator.configure({"max-running-jobs": 5})
    sim.operator.cordon("c")
    sim.operator.set_grant("guest", {"hosts": ["a"]})
    sim.operator.add_filter(Filter("", "pause", "kind = drain"))
    sim.operator.add_schedule(**NIGHTLY)
    sim.operator.create_token("ci", "viewer", [], None)
    sim.run()
    return sim


def damage(sim, key, data):
    """Overwrites a record. If `data` is a dict, it replaces only those fields."""
    record = sim.store.read([key]).get(key)
    if isinstance(data, dict):
        data = json.dumps((json.loads(record.data) if record else {}) | data).encode()
    sim.store.commit([Put(key, data, record and record.version)])


def restart_readers(sim):
    """Starts a new leader and a new cache, which do not know any last good value."""
    sim.change_leader()
    sim.cache = StoreCache(sim.store, sim.clock, lambda: None)
    sim.operator = Commands(sim.store, sim.cache, sim.clock)


def corrupt(sim):
    with sim.cache.current() as cache:
        return dict(cache.corrupt)


def reapply(sim):
    sim.apply(WEB, pools=[POOL], datastores=[DISKS])


def wait_for_sweep(sim):
    sim.run(310, tick=155)


def add_schedule_again(sim):
    if sim.snapshot().schedules:
        sim.operator.remove_schedule("default.nightly")
    sim.operator.add_schedule(**NIGHTLY)


def do_nothing(sim):
    pass


# For each key: how it is fixed, and values that have the right types but are invalid.
KINDS = {
    "services/default.web": (
        reapply,
        [{"name": "edge"}, {"instances": -1}, {"memory": 2**70}, {"requires": "a = = b"},
         {"min_available": "many"}, {"requires": "(" * 5000}],
    ),
    REVISION: (reapply, [b"{}", {"image": "other"}]),
    "history/default.web.1": (wait_for_sweep, [{"version": 7}, {"revision": "gone"}]),
    "pools/edge": (reapply, [{"name": "default"}, {"grace": -1}, {"cpu_overcommit": 1e11}]),
    "datastores/disks": (reapply, [{"hosts": "= ="}, {"size": -1}]),
    "assignments/a": (
        do_nothing,
        [b"{}", {"next_serial": 1}, {"copies": [["default.web", 0, "b", 1, "r"]]}],
    ),
    "hosts/a": (do_nothing, [{"name": "b"}, {"memory": -1}]),
    "status/a": (do_nothing, [{"pulse": -1}, {"load": 1e300}]),
    "jobs/1": (do_nothing, [{"id": "x"}, {"service": ""}, {"submitted": 1e300}]),
    "jobs/stray": (wait_for_sweep, [b'{"kind":"drain","id":"stray","host":"a"}']),
    "progress/2": (do_nothing, [b'{"state":"running"}', {"state": "queued"}]),
    "waiting/default.huge": (wait_for_sweep, [b'[{"reason":"","spans":[[0,99999999999]]}]']),
    "events/operator-0": (wait_for_sweep, [{"first": -5}]),
    "events/leader-0": (wait_for_sweep, [{"first": -5}]),
    "proposals/p": (wait_for_sweep, [b'{"suggestions":[["default.web",-1,"a"]],"expires":1}']),
    "agents/gone": (wait_for_sweep, []),
    "meta/verdicts": (wait_for_sweep, [b'{"hosts":{"a":{"ruling":"dead","pulse":-1}}}']),
    "meta/settings": (
        lambda sim: sim.operator.configure({"max-running-jobs": 5}),
        [{"max_running_jobs": 0}, {"brake_share": -1}],
    ),
    "cordons/c": (lambda sim: sim.operator.uncordon("c"), [{"host": "a"}]),
    "grants/guest": (lambda sim: sim.operator.remove_grant("guest"), [{"app": "default"}]),
    "filters/1": (lambda sim: sim.operator.remove_filter("1"), [{"when": "= ="}, {"id": "x"}]),
    "schedules/default.nightly": (
        add_schedule_again,
        [{"cron": "often"}, {"timezone": "Mars/Olympus"}, {"app": "other"}, {"cron": ""}],
    ),
    "tokens/ci": (lambda sim: sim.operator.revoke_token("ci"), [{"name": "admin"}]),
    "secrets/default.pw": (
        lambda sim: sim.operator.store([SealedSecret("default", "pw", "sealed")]),
        [b'{"app":"other","name":"pw","ciphertext":""}'],
    ),
    "staged/a.00000.b": (do_nothing, [b"{}"]),
    "leader/lock": (do_nothing, [{"run": "nobody"}]),
}  # fmt: skip


def cases():
    for number, (key, (_, invalid)) in enumerate(KINDS.items()):
        for n, data in enumerate([*invalid, *GARBAGE]):
            for is_new in (False, True):
                is_quick = n == 0 and (is_new or number % 3 == 0)
                marks = () if is_quick else pytest.mark.full
                name = f"{key}-{n}-{'new' if is_new else 'running'}"
                yield pytest.param(key, data, is_new, marks=marks, id=name)


@pytest.mark.parametrize(("key", "data", "is_new"), list(cases()))
def test_an_unreadable_record_is_reported_harms_nothing_and_can_be_fixed(sim, key, data, is_new):
    before = sim.containers()
    damage(sim, key, data)
    if is_new and key != "leader/lock":  # which would go with the old leader
        restart_readers(sim)
    assert "; " in corrupt(sim)[key]

    sim.run()
    sim.apply({"name": "other"})
    sim.run(70, tick=35)
    [other] = sim.containers("other")
    assert sim.containers() == sorted([*before, other])

    KINDS[key][0](sim)
    sim.run(20, tick=5)
    assert not corrupt(sim)
    assert sim.containers() == sorted([*before, other])
    assert not sim.snapshot().restored
    sim.operator.scale("web", 3)
    sim.run()
    assert sim.images("web") == ["web"] * 3


@pytest.mark.parametrize("is_new", [False, True])
def test_no_restriction_is_lifted(sim, is_new):
    for key in ("grants/guest", "cordons/c", "pools/edge", "filters/1", "meta/settings"):
        damage(sim, key, b"{")
    if is_new:
        restart_readers(sim)
    sim.apply({"name": "visitor", "host": "b"}, app="guest")
    sim.apply({"name": "pinned", "host": "c"}, {"name": "many", "pool": "edge", "instances": 5})
    job = sim.drain("a")["job"]
    sim.run(10)
    assert (sim.containers("visitor"), sim.containers("pinned")) == ([], [])
    assert len(sim.containers("many")) == (0 if is_new else 2)
    assert sim.job(job)["state"] == "queued"
    assert sim.snapshot().settings.max_running_jobs <= 5


def test_a_revision_that_was_altered_is_not_run(sim):
    damage(sim, REVISION, {"image": "other"})
    for name, runtime in sim.runtimes.items():
        for seen in runtime.observe():
            runtime.remove(seen.ref)
        sim.start_agent(name)
    sim.run(10)
    assert sim.images("web") == []
    reapply(sim)
    sim.run(20)
    assert sim.images("web") == ["web"] * 2


@pytest.mark.parametrize("folder", ["jobs", "progress"])
def test_a_cancelled_update_stays_cancelled_until_it_is_applied_again(sim, folder):
    sim.operator.add_filter(Filter("", "pause"))
    [job] = sim.apply(WEB | {"image": "unwanted"})["jobs"]
    sim.operator.cancel(job)
    sim.run()
    sim.operator.remove_filter("2")
    damage(sim, f"{folder}/{job}", b"{")
    restart_readers(sim)
    sim.run(20)
    assert (sim.images("web"), sim.job(job)["state"]) == (["web"] * 2, "cancelled")
    sim.apply(WEB | {"image": "unwanted"})
    sim.run(20)
    assert sim.images("web") == ["unwanted"] * 2


def test_a_service_that_is_applied_again_keeps_its_count_and_its_history(sim):
    before = sim.containers()
    damage(sim, "services/default.web", b"{")
    restart_readers(sim)
    sim.apply({"name": "web", "requires": "zone != x"})
    sim.run(20)
    assert sim.containers() == before
    sim.operator.rollback("web")
    sim.run(20)
    assert sim.images("web") == ["old"] * 2


@pytest.mark.parametrize("outcome", ["returns", "dead"])
def test_what_may_run_on_a_silent_host_with_no_document_is_not_started_twice(simulate, outcome):
    sim = simulate("ab")
    sim.apply({"name": "db", "on_disconnect": "wait"})
    sim.run()
    [(_, home, _)] = before = sim.containers()
    member, worker = sim.workers.pop(home)
    key = f"agents/{home}"
    agent_record = sim.store.read([key])[key]
    sim.store.commit([Delete(key, 0)])
    damage(sim, f"assignments/{home}", b"{")
    restart_readers(sim)
    sim.apply({"name": "other"})
    sim.run(400, tick=50)
    assert (sim.containers("db"), len(sim.containers("other"))) == (before, 1)

    if outcome == "dead":
        sim.operator.declare_dead(home, dry_run=False)
    else:
        member.store.commit([Put(key, agent_record.data, None, ephemeral=True)])
        sim.workers[home] = member, worker
    sim.run()
    assert (corrupt(sim), len(sim.containers("db"))) == ({}, 2 if outcome == "dead" else 1)
    assert not sim.snapshot().services["default.db"].held


def test_an_idle_host_whose_agent_has_nothing_to_offer_gets_an_empty_document(simulate):
    sim = simulate("a")
    damage(sim, "assignments/a", b"{")
    restart_readers(sim)
    sim.apply({"name": "web"})
    sim.run(OFFER_TIMEOUT + 3)
    assert (corrupt(sim), sim.placed("web")) == ({}, [(0, "a")])


@pytest.mark.parametrize("key", ["meta/cluster", "agents/a", "leader/epoch", "meta/intents"])
def test_agents_rewrite_the_records_that_they_depend_on(sim, key):
    before, membership = sim.containers(), sim.workers["a"][0].membership
    damage(sim, key, b"{")
    for _ in range(3):
        membership.step(sim.now)
    sim.apply({"name": "other"})
    sim.run()
    assert membership.joined
    assert sim.store.read([key])[key].data != b"{"
    assert sim.containers() == sorted([*before, *sim.containers("other")]) != before


def test_a_new_agent_learns_the_clusters_id_from_the_assignments(sim):
    cluster = sim.scheduler.cluster
    damage(sim, layout.CLUSTER, b"")
    sim.change_leader()
    assert sim.scheduler.cluster == cluster


def test_a_token_that_has_lost_its_fields_is_not_the_administrators(sim):
    secret = sim.operator.create_token("guest", "viewer", [], None)["token"]
    assert find_token(sim.store, secret).role == "viewer"
    damage(sim, "tokens/guest", json.dumps({"sha256": digest(secret)}).encode())
    assert find_token(sim.store, secret) is None


def test_no_command_stores_what_a_reader_would_refuse(sim):
    with pytest.raises(BadInput, match="limit is out of range"):
        sim.operator.add_filter(Filter("", "rate-limit", limit=2**60))
