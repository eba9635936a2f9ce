"""The job queue, with the real leader."""

from math import inf

import pytest

from serviced_sched.agent.leader.maintenance import KEPT_JOBS
from serviced_sched.analysis.rebalance.rebalance import WantedMove
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Stale
from serviced_sched.model.job import Filter
from tests.support.builders import definitions, host

CHECK = {"test": "true", "interval": "1s", "start_period": "20s"}


def service(name, image="v1", **keys):
    return {"name": name, "image": image, "instances": 3, "healthcheck": CHECK} | keys


@pytest.fixture
def shop(sim):
    sim.behave("slow", healthy_after=5)
    sim.behave("bad", healthy_after=inf)
    sim.apply(service("web"), service("api"))
    sim.run(1)
    return sim


def job_state(sim, job):
    return sim.job(job)["state"]


def test_a_drain_waits_for_the_rollout_of_a_service_on_its_host(shop):
    (rollout,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    report = shop.drain("a")
    waits = f"rollout {rollout}, which holds service default.web"
    assert report["warnings"] == [f"job {report['job']} will wait for {waits}"]
    shop.run(10)
    assert (shop.job(report["job"])["waits_for"], (0, "a") in shop.placed("api")) == (waits, True)
    shop.run(20)
    assert shop.jobs() == [("rollout", "done"), ("drain", "done")]
    assert shop.job(rollout)["ended"] <= shop.job(report["job"])["started"]


def test_placing_and_repairing_go_on_under_a_freeze(shop):
    shop.operator.add_filter(Filter("", "pause", reason="holidays"))
    shop.apply(service("web", "v2"), service("new"))
    shop.kill_agent("a")
    shop.run(65, tick=5)
    rows = shop.services()
    assert [rows[name]["ready"] for name in ("web", "api", "new")] == [3, 3, 3]
    assert "the removal of filter 1 (holidays)" in rows["web"]["reason"]
    assert rows["web"]["outdated"] == 3
    shop.operator.remove_filter("1")
    shop.run()
    assert shop.services()["web"]["settled"]


def test_a_rejected_change_stores_nothing(shop):
    shop.operator.add_filter(Filter("", "reject", "service = web or kind = drain"))
    before = shop.snapshot()
    with pytest.raises(Blocked, match=r"filter 1 rejects the rollout of default\.web"):
        shop.apply(service("api", "v2"), service("web", "v2"))
    with pytest.raises(Blocked):
        shop.drain("a")
    assert shop.snapshot() == before
    assert shop.apply(service("api", "v2"))["jobs"] == ["1"]


def test_a_failed_update_is_undone_even_under_a_freeze(shop):
    shop.apply(service("web", "bad", update_config={"failure_action": "rollback"}))
    shop.run(1)
    shop.operator.add_filter(Filter("", "pause"))
    shop.run(30)
    assert shop.jobs() == [("rollout", "failed"), ("rollback", "done")]


@pytest.mark.parametrize("remedy", ["rollback", "apply"])
def test_a_stuck_rollout_is_superseded_ahead_of_those_that_wait_for_it(shop, remedy):
    shop.operator.configure({"max-running-jobs": 1})
    shop.apply(service("web", "bad"))
    shop.run(1)
    drain = shop.drain("b")["job"]
    shop.run(30)
    assert "has stalled" in shop.job(drain)["waits_for"]
    answer = (
        shop.operator.rollback("web") if remedy == "rollback" else shop.apply(service("web", "v3"))
    )
    shop.run(5)
    assert [job_state for _, job_state in shop.jobs()] == ["superseded", "done", "done"]
    assert shop.job(answer["jobs"][0])["ended"] <= shop.job(drain)["started"]


def test_a_rollout_that_waits_for_a_dependency_does_not_block_the_fix_of_that_dependency(sim):
    sim.operator.configure({"max-running-jobs": 1})
    sim.apply(service("db"), service("web", depends_on=["db"]))
    sim.run()
    sim.behave("v1", exits_after=0)
    sim.run()
    sim.apply(service("web", "v2", depends_on=["db"]))
    sim.run()
    sim.apply(service("db", "v2"))
    sim.run(10)
    assert sim.images("db") + sim.images("web") == ["v2"] * 6


def test_a_blocked_drain_does_not_keep_a_service_from_being_updated(sim):
    sim.apply(service("db", host="a"))
    sim.run()
    drain = sim.drain("a")["job"]
    sim.run()
    sim.apply(service("db", "v2", host="a"))
    sim.run()
    assert (sim.images("db"), job_state(sim, drain)) == (["v2"] * 3, "running")


def test_a_cancelled_rollout_stays_cancelled_until_it_is_applied_again(shop):
    (job,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    shop.operator.cancel(job)
    shop.run(10)
    shop.change_leader()
    shop.run(400, tick=100)
    assert shop.images("web") == ["slow", "v1", "v1"]
    assert "rollout 1 was cancelled" in shop.services()["web"]["reason"]
    shop.apply(service("web", "slow"))
    assert shop.apply(service("web", "slow"))["jobs"] == []
    shop.run(15)
    assert shop.jobs() == [("rollout", "cancelled"), ("rollout", "done")]


def test_jobs_follow_their_priorities_and_dependencies(shop):
    shop.apply(service("db"), service("log"))
    shop.operator.configure({"max-running-jobs": 1})
    shop.run(1)
    (web,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    (api,) = shop.apply(service("api", "slow"))["jobs"]
    (db,) = shop.apply(service("db", "slow"))["jobs"]
    later = shop.queueing(priority=-20, after=[f"{api}:done"])
    (log,) = later.apply(definitions(service("log", "slow")))["jobs"]
    shop.operator.reprioritise(db, -10)
    shop.run(70)
    assert sorted([web, api, db, log], key=lambda j: shop.job(j)["started"]) == [web, db, api, log]
    with pytest.raises(NotFound, match="no job '99'"):
        shop.queueing(after=["99"]).command("restart", ["web"])


def test_all_kinds_at_once_finish_once_under_changing_leaders(simulate):
    sim = simulate("abc")
    keys = {"instances": 6, "min_available": 5}
    sim.behave("slow", healthy_after=2)
    sim.apply(service("web", **keys), service("api", **keys))
    sim.run(1)
    sim.add_host(host("d")), sim.add_host(host("e"))
    healthy = sim.watch_healthy("web"), sim.watch_healthy("api")
    sim.drain("a")
    sim.apply(service("web", "slow", **keys), service("api", "slow", **keys))
    rebalance = sim.operator.rebalance()["job"]
    for _ in range(12):
        sim.run(3)
        sim.change_leader()
    sim.run(10)
    assert [job_state for _, job_state in sim.jobs()] == ["done"] * 4
    assert min(map(min, healthy)) == 5
    hosts = sorted(name for _, name, _ in sim.containers())
    assert "".join(hosts) == "bbbcccdddeee"
    ends = [event.message for event in sim.events() if event.message.endswith("is done")]
    assert len(ends) == len(set(ends)) == 4
    assert sim.job(rebalance)["started"] >= max(sim.job(str(n))["ended"] for n in (1, 2, 3))


def test_a_rebalance_that_had_to_wait_is_planned_again(simulate):
    sim = simulate("a")
    sim.apply(service("web", instances=4))
    sim.add_host(host("b"))
    sim.operator.cordon("b")
    sim.run()
    sim.operator.uncordon("b")
    sim.operator.add_filter(Filter("", "pause"))
    report = sim.operator.rebalance()
    sim.add_host(host("c")), sim.add_host(host("d"))
    sim.run()
    sim.operator.remove_filter("1")
    sim.run(5)
    assert (len(report["moves"]), job_state(sim, report["job"])) == (2, "done")
    assert sorted(name for _, name in sim.placed("web")) == list("abcd")


def test_a_rebalance_that_was_given_its_moves_makes_no_others_after_a_wait(simulate):
    sim = simulate("a")
    sim.apply(service("web", instances=4))
    sim.run(5)
    sim.add_host(host("b"))
    sim.run()
    moves = [WantedMove(key, 1, "a", "b") for key in sim.snapshot().services]
    for wrong in (moves * 2, [moves[0]._replace(source="b")], [moves[0]._replace(target="x")]):
        with pytest.raises(Stale, match="web/1 cannot move from"):
            sim.operator.rebalance(moves=wrong)
    sim.operator.add_filter(Filter("", "pause"))
    job = sim.operator.rebalance(moves=moves)["job"]
    with pytest.raises(Stale, match=f"job {job} is still open"):
        sim.operator.rebalance(moves=moves)
    sim.add_host(host("c"))
    sim.run(60, tick=30)
    sim.operator.remove_filter("1")
    sim.run(5)
    assert (job_state(sim, job), [name for _, name in sim.placed("web")]) == ("done", list("abaa"))


def test_a_reschedule_waits_for_an_update_and_then_moves(shop):
    shop.apply(service("web", "slow"))
    shop.run(1)
    job = shop.operator.reschedule("web", 2, "a", False)["job"]
    shop.run(25)
    assert (job_state(shop, job), shop.placed("web")[2]) == ("done", (2, "a"))


def test_an_update_that_is_cancelled_and_asked_for_again_at_once_goes_on(shop):
    (job,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    shop.operator.cancel(job)
    shop.apply(service("web", "slow"))
    shop.run(25)
    assert shop.jobs() == [("rollout", "cancelled"), ("rollout", "done")]


@pytest.mark.parametrize(
    ("cancelled", "image", "named"),
    [(True, "slow", "2"), (True, "v1", None), (False, "v2", "2"), (False, "v1", None)],
)
def test_a_service_does_not_name_the_update_that_is_about_to_be_closed(
    shop, cancelled, image, named
):
    """Otherwise, waiting for the second command would end with the result of the first."""
    shop.operator.add_filter(Filter("", "pause"))
    (job,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    if cancelled:
        shop.operator.cancel(job)
    shop.apply(service("web", image))
    assert shop.services()["web"]["job"] == named
    shop.run(1)
    assert shop.services()["web"]["job"] == named


def test_a_job_whose_dependency_could_never_be_met_is_not_stored(shop):
    (job,) = shop.apply(service("web", "slow"))["jobs"]
    shop.run(1)
    with pytest.raises(Blocked, match="supersedes its service's open one"):
        shop.queueing(after=[job]).apply(definitions(service("web", "v3")))
    shop.run(25)
    with pytest.raises(Blocked, match="job 1, which is done"):
        shop.queueing(after=[f"{job}:failed"]).apply(definitions(service("api", "v3")))
    assert [row["version"] for row in shop.services().values()] == [1, 2]


def test_a_new_version_unblocks_a_drain_that_waits_for_instances_that_never_get_ready(simulate):
    sim = simulate("ab")
    sim.behave("bad", healthy_after=inf)
    policy = {"order": "stop-first"}
    warming = CHECK | {"start_period": "9h"}
    sim.apply(service("web", "bad", healthcheck=warming, update_config=policy))
    sim.run(1)
    drain = sim.drain("a")["job"]
    sim.run(1)
    sim.apply(service("web", "v2", update_config=policy))
    sim.run(60, tick=5)
    assert (sim.images("web"), job_state(sim, drain)) == (["v2"] * 3, "done")


def test_a_rebalance_waits_for_an_update_whose_instances_it_cannot_move_yet(simulate):
    sim = simulate("a")
    sim.apply(service("web", instances=4, strategy="balance"))
    sim.run(1)
    sim.apply(service("web", "v2", instances=4))
    sim.add_host(host("b"))
    job = sim.operator.rebalance()["job"]
    sim.run(10)
    assert (job_state(sim, job), [name for _, name in sim.placed("web")].count("b")) == ("done", 2)


@pytest.mark.full
def test_the_job_history_is_trimmed_after_a_burst(sim):
    names = [f"s{n}" for n in range(KEPT_JOBS // 4)]
    sim.operator.configure({"max-running-jobs": 1000})
    for version in range(7):
        sim.apply(*(service(name, f"v{version}", instances=1, memory="1M") for name in names))
        sim.run(0)
    assert len(sim.jobs()) == 6 * len(names)
    sim.run(300, tick=300)
    assert len(sim.jobs()) == len(sim.snapshot().progress) == KEPT_JOBS
    assert sim.operator.command("restart", ["s0"])["jobs"] == [str(6 * len(names) + 1)]


@pytest.mark.parametrize(
    "when", ["kind = rolout", "not (app = a and kind in [drain, Restart])", "automatic = true"]
)
def test_a_filter_on_a_value_that_no_job_has_is_refused(sim, when):
    with pytest.raises(BadInput, match=r"is never .* it may be"):
        sim.operator.add_filter(Filter("", "pause", when=when))
    sim.operator.add_filter(Filter("", "pause", when="kind in [roll*, 'drain'] and new != no"))
    assert len(sim.snapshot().filters) == 1


@pytest.mark.parametrize("reason", ["rate-limit:0:x", "rate-limit:2", "kernel; rate-limit:two:x"])
def test_a_malformed_rate_limit_is_refused(shop, reason):
    with pytest.raises(BadInput, match="is not a rate limit"):
        shop.queueing(reason=reason).command("restart", ["web"])
    assert shop.jobs() == []


def test_a_filter_id_is_never_reused(sim):
    for number in "123":
        assert sim.operator.add_filter(Filter("", "pause"))["id"] == number
        sim.operator.remove_filter(number)
        sim.operator.configure({"max-running-jobs": number})
