"""What the dashboard is served, and how little work that takes."""

import re

import pytest

from serviced_sched.api.dashboard import overview as overseeing
from serviced_sched.api.dashboard.overview import (
    LONGEST_WAIT_FOR_LULL,
    LULL,
    MAX_EVENTS,
    SAVED_UP,
    CpuBudget,
    OverviewCache,
)
from serviced_sched.operations.listings.views import Viewer
from tests.support.stage import Stage
from tests.support.waiting import until


class Watcher:
    """Polls on a clock of its own, and counts the work."""

    def __init__(self, stage, monkeypatch):
        self.now, self.work = 0.0, {"Overview": 0, "assessment": 0}
        for name in self.work:
            monkeypatch.setattr(overseeing, name, self._counted(name, getattr(overseeing, name)))
        self.overseer = OverviewCache(stage.agent.cache, Viewer(), lambda: self.now)

    def poll(self, after=0.0, apps=()):
        self.now += after
        return self.overseer.overview(apps).content

    def assessed(self):
        return until(lambda: (found := self.poll()["assessment"]) and found["current"] and found)

    def _counted(self, name, function):
        def counted(*arguments):
            self.work[name] += 1
            return function(*arguments)

        return counted


@pytest.fixture
def at_rest(stage):
    """The leader tells of ready instances a moment later, which a test would take for a change."""
    until(lambda: [e["kind"] for e in stage.client.events()["events"]].count("ready") == 4)


@pytest.fixture
def watcher(stage, monkeypatch):
    return Watcher(stage, monkeypatch)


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


def test_an_empty_cluster_has_an_overview(unrationed, tmp_path):
    with Stage(tmp_path) as stage:
        overview = until(lambda: (found := stage.overview())["assessment"] and found)
    assert (overview["hosts"], overview["services"], overview["leader"]) == ([], [], "sched-1")
    assert overview["assessment"]["redundant"]


def test_it_agrees_with_the_listings(stage, watcher):
    stage.apply(
        "shop",
        {"name": "huge", "instances": 3, "memory": "20G"},
        {"name": "crash", "image": "broken", "host": "a1"},
        {"name": "sleepy", "image": "slow", "host": "a1"},
        wait=False,
    )
    until(lambda: stage.client.instances(state="restarting"))
    until(lambda: "lack" in stage.client.instances("huge")[0]["reason"])
    overview = watcher.poll()

    assert overview["hosts"][0]["services"] == {
        "shop.web": [1, 0, 0],
        "shop.crash": [0, 1, 0],
        "shop.sleepy": [0, 0, 1],
    }
    reason = stage.client.instances("huge")[0]["reason"]
    assert overview["pending"] == [
        {"app": "shop", "service": "huge", "index": 0, "reason": reason, "count": 3}
    ]
    watcher.poll(after=LULL)
    assessment, check = watcher.assessed(), stage.client.check()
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


def test_the_tag_stands_in_for_an_answer_until_something_changes(unrationed, stage, at_rest):
    tag = until(lambda: (found := stage.overview())["assessment"] and found["tag"])
    assert stage.overview(unless=tag) == {"tag": tag, "lag": 0}
    stage.client.cordon("a1")
    hosts = until(lambda: stage.overview(unless=tag).get("hosts"))
    assert hosts[0]["state"] == "cordoned"


def test_an_overview_that_must_rest_says_how_far_behind_it_may_be(stage, monkeypatch):
    monkeypatch.setattr(overseeing, "OVERVIEW_SHARE", 1e-9)
    watcher = Watcher(stage, monkeypatch)
    watcher.poll()
    stage.client.cordon("a1")
    assert watcher.poll(after=7)["hosts"][0]["state"] == "ready"
    assert watcher.overseer.overview(()).lag == 7
    assert watcher.poll(after=1e9)["hosts"][0]["state"] == "cordoned"
    assert watcher.overseer.overview(()).lag == 0


def test_polls_and_reports_of_load_cause_no_work(stage, at_rest, watcher):
    watcher.poll()
    watcher.poll(after=LULL)
    watcher.assessed()
    before = dict(watcher.work)
    for number in range(20):
        stage.report("a1", load=number / 20)
        watcher.poll(after=600, apps=("shop",) * (number % 2))
    assert watcher.work == before == {"Overview": before["Overview"], "assessment": 1}


def test_a_lost_host_that_reports_is_no_longer_shown_as_lost(stage, watcher):
    stage.cut_off("a1")
    until(lambda: stage.client.hosts()[0]["state"] == "unreachable")
    stage.client.declare_dead("a1")
    until(lambda: all(row["settled"] for row in stage.client.services()))
    stage.agent.stop_leading()  # so that the report is the only change
    assert watcher.poll()["hosts"][0]["lost"]
    stage.report("a1")
    assert watcher.poll(after=600)["hosts"][0]["lost"] is stage.client.hosts()[0]["lost"] is False


def test_a_poll_that_read_the_cluster_earlier_cannot_finish_later(stage, watcher, monkeypatch):
    exclusive, basis_of = [], overseeing._shown_basis

    def noting(snapshot):
        exclusive.append(watcher.overseer._lock.locked())
        return basis_of(snapshot)

    monkeypatch.setattr(overseeing, "_shown_basis", noting)
    watcher.poll()
    assert exclusive == [True]


def test_the_assessment_waits_for_a_lull_but_not_for_ever(stage, watcher):
    polls = 5
    for number in range(polls):
        assert watcher.work["assessment"] == 0
        (stage.client.uncordon if number % 2 else stage.client.cordon)("a1")
        watcher.poll(after=LONGEST_WAIT_FOR_LULL / polls)
    watcher.assessed()
    stage.client.uncordon("a1")
    assert watcher.poll()["assessment"]["current"] is False


def test_work_rests_in_proportion_to_its_cost():
    clock = {"now": 100.0, "spent": 0.0}
    ration = CpuBudget(0.02, lambda: clock["now"], lambda: clock["spent"])
    assert ration.is_due
    with ration.spending():
        clock["spent"] += 2
    clock["now"] = 199 - SAVED_UP
    assert not ration.is_due
    clock["now"] = 200 - SAVED_UP
    assert ration.is_due
