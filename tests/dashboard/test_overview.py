"""What the dashboard is served, and how little work that takes."""

import re

import pytest

from serviced_sched.api.dashboard import assessment, overview
from serviced_sched.api.dashboard.assessment import MAX_WAIT_FOR_QUIET, QUIET_SECONDS
from serviced_sched.api.dashboard.cpu_budget import BURST_SECONDS, CpuBudget
from serviced_sched.api.dashboard.overview import MAX_EVENTS, OverviewCache
from serviced_sched.operations.listings.views import ViewsFactory
from tests.support.stage import Stage
from tests.support.waiting import until


class Poller:
    """Polls on a clock of its own, and counts the work."""

    def __init__(self, stage, monkeypatch):
        self.now, self.work = 0.0, {"Overview": 0, "assess_cluster": 0}
        for module, name in ((overview, "Overview"), (assessment, "assess_cluster")):
            monkeypatch.setattr(module, name, self._counted(name, getattr(module, name)))
        self.cache = OverviewCache(stage.agent.cache, ViewsFactory(), lambda: self.now)

    def poll(self, after=0.0, apps=()):
        self.now += after
        return self.cache.overview(apps).content

    def wait_for_assessment(self):
        return until(lambda: (found := self.poll()["assessment"]) and found["current"] and found)

    def _counted(self, name, function):
        def counted(*arguments):
            self.work[name] += 1
            return function(*arguments)

        return counted


@pytest.fixture
def idle_cluster(stage):
    """Waits for the leader's late `ready` events, which a test would mistake for a change."""
    until(lambda: [e["kind"] for e in stage.client.events()["events"]].count("ready") == 4)


@pytest.fixture
def poller(stage, monkeypatch):
    return Poller(stage, monkeypatch)


def test_the_files_need_no_token_and_allow_nothing_from_outside(stage):
    page = stage.http.get("/")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert set(re.findall(r" ('[\w-]+')", policy)) == {"'none'", "'self'", "'script'"}
    for path in re.findall(r'(?:src|href)="([^"]+)"', page.text):
        file = stage.http.get(path).raise_for_status()
        again = stage.http.get(path, headers={"If-None-Match": file.headers["ETag"]})
        assert (again.status_code, again.content) == (304, b"")


def test_no_other_file_is_served(stage):
    for name in ("absent.js", "__init__.py", "..%2Fserver.py", "%00", ""):
        assert stage.http.get(f"/dashboard/{name}").status_code == 404


def test_an_empty_cluster_has_an_overview(no_cpu_budget, tmp_path):
    with Stage(tmp_path) as stage:
        content = until(lambda: (found := stage.overview())["assessment"] and found)
    assert (content["hosts"], content["services"], content["leader"]) == ([], [], "sched-1")
    assert content["assessment"]["redundant"]


def test_the_overview_agrees_with_the_listings(stage, poller):
    stage.apply(
        "shop",
        {"name": "huge", "instances": 3, "memory": "20G"},
        {"name": "crash", "image": "broken", "host": "a1"},
        {"name": "sleepy", "image": "slow", "host": "a1"},
        wait=False,
    )
    until(lambda: stage.client.instances(state="restarting"))
    until(lambda: "lack" in stage.client.instances("huge")[0]["reason"])
    content = poller.poll()

    assert content["hosts"][0]["services"] == {
        "shop.web": [1, 0, 0],
        "shop.crash": [0, 1, 0],
        "shop.sleepy": [0, 0, 1],
    }
    reason = stage.client.instances("huge")[0]["reason"]
    assert content["pending"] == [
        {"app": "shop", "service": "huge", "index": 0, "reason": reason, "count": 3}
    ]
    poller.poll(after=QUIET_SECONDS)
    assessment, check = poller.wait_for_assessment(), stage.client.check()
    assert assessment["score"] == stage.client.score()["score"]
    assert [row["lose"] for row in assessment["failures"]] == ["a1"]
    assert assessment["redundant"] is check["redundant"] is False


def test_a_limited_token_gets_its_own_events_however_busy_the_others(stage):
    stage.apply("blog", *({"name": f"s{n}", "instances": 0} for n in range(MAX_EVENTS + 1)))
    latest = stage.overview()["events"]
    assert len(latest) == MAX_EVENTS
    assert {event["app"] for event in latest if event["kind"] == "apply"} == {"blog"}
    own = stage.overview(stage.token("viewer", "shop"))
    assert {event["app"] for event in own["events"]} == {"shop"}
    assert "apply" in {event["kind"] for event in own["events"]}
    assert own["assessment"] is None


def test_the_tag_replaces_the_answer_until_something_changes(no_cpu_budget, stage, idle_cluster):
    tag = until(lambda: (found := stage.overview())["assessment"] and found["tag"])
    assert stage.overview(unless=tag) == {"tag": tag, "lag": 0}
    stage.client.cordon("a1")
    hosts = until(lambda: stage.overview(unless=tag).get("hosts"))
    assert hosts[0]["state"] == "cordoned"


def test_an_overview_over_its_cpu_budget_says_how_far_behind_it_may_be(stage, monkeypatch):
    monkeypatch.setattr(overview, "OVERVIEW_SHARE", 1e-9)
    poller = Poller(stage, monkeypatch)
    poller.poll()
    stage.client.cordon("a1")
    assert poller.poll(after=7)["hosts"][0]["state"] == "ready"
    assert poller.cache.overview(()).lag == 7
    assert poller.poll(after=1e9)["hosts"][0]["state"] == "cordoned"
    assert poller.cache.overview(()).lag == 0


def test_polls_and_reports_of_load_cause_no_work(stage, idle_cluster, poller):
    poller.poll()
    poller.poll(after=QUIET_SECONDS)
    poller.wait_for_assessment()
    before = dict(poller.work)
    for number in range(20):
        stage.report("a1", load=number / 20)
        poller.poll(after=600, apps=("shop",) * (number % 2))
    assert poller.work == before == {"Overview": before["Overview"], "assess_cluster": 1}


def test_a_lost_host_that_reports_is_no_longer_shown_as_lost(stage, poller):
    stage.cut_off("a1")
    until(lambda: stage.client.hosts()[0]["state"] == "unreachable")
    stage.client.declare_dead("a1")
    until(lambda: all(row["settled"] for row in stage.client.services()))
    stage.agent.stop_leading()  # so that the report is the only change
    assert poller.poll()["hosts"][0]["lost"]
    stage.report("a1")
    assert poller.poll(after=600)["hosts"][0]["lost"] is stage.client.hosts()[0]["lost"] is False


def test_a_poll_that_read_the_cluster_earlier_cannot_finish_later(stage, poller, monkeypatch):
    exclusive, inputs_of = [], overview._overview_inputs

    def record_lock_state(snapshot):
        exclusive.append(poller.cache._lock.locked())
        return inputs_of(snapshot)

    monkeypatch.setattr(overview, "_overview_inputs", record_lock_state)
    poller.poll()
    assert exclusive == [True]


def test_the_assessment_waits_for_a_quiet_moment_but_not_for_ever(stage, poller):
    polls = 5
    for number in range(polls):
        assert poller.work["assess_cluster"] == 0
        (stage.client.uncordon if number % 2 else stage.client.cordon)("a1")
        poller.poll(after=MAX_WAIT_FOR_QUIET / polls)
    poller.wait_for_assessment()
    stage.client.uncordon("a1")
    assert poller.poll()["assessment"]["current"] is False


def test_the_cpu_budget_delays_work_in_proportion_to_its_cost():
    clock = {"now": 100.0, "spent": 0.0}
    budget = CpuBudget(0.02, lambda: clock["now"], lambda: clock["spent"])
    assert budget.is_due
    with budget.spending():
        clock["spent"] += 2
    clock["now"] = 199 - BURST_SECONDS
    assert not budget.is_due
    clock["now"] = 200 - BURST_SECONDS
    assert budget.is_due
