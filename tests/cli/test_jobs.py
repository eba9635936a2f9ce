import json

import pytest

from tests.support.waiting import until

NEW = {"environment": {"V": "2"}}


@pytest.fixture
def frozen(live, app):
    app.run(web={}, api={})
    when = f"app = {app.name} and reason != hotfix*"
    rule = live.json("jobs", "filters", "add", "pause", "--when", when, "--reason", "holidays")
    yield f"the removal of filter {rule['id']} (holidays)"
    live.run("jobs", "filters", "remove", rule["id"])


def test_a_freeze_holds_a_job_back_and_lets_a_hotfix_through(live, app, frozen):
    assert "holidays" in live.run("jobs", "filters").out
    file = app.file(web=NEW)
    result = live.run("apply", file, "--priority", "low")
    job = result.rows[-1][-1]
    assert f"warning: job {job} will wait for {frozen}" in result.err
    until(lambda: frozen in app.services()["web"]["reason"])
    result = live.run("apply", file, "--wait", "--timeout", 0, status=1)
    assert frozen in result.err.splitlines()[-1]
    assert f"waits for {frozen}" in live.run("jobs").out
    assert live.run("jobs", "priority", job, "-5").out == f"job {job}: priority -5\n"
    shown = live.run("jobs", "show", job).out
    assert all(text in shown for text in ("admin", "-5", f"service {app['web']} (exclusive)"))
    assert live.json("status")["jobs"]["queued"] == 1
    assert "made no job" in live.run("apply", file, "--reason", "hotfix").err

    live.run("jobs", "cancel", job)
    live.run("apply", file, "--reason", "hotfix 12", "--wait", "--timeout", 60)


def test_a_wait_ends_when_the_job_that_it_depends_on_is_cancelled(live, app, frozen):
    (first,) = live.json("restart", app["web"])["jobs"]
    waiting = live.start("restart", app["api"], "--after", first, "--reason", "hotfix", "--wait")
    until(lambda: f"waits for job {first} to end" in waiting.err)
    live.run("jobs", "cancel", first)
    assert waiting.process.wait(60) == 1
    assert f"is cancelled: it depends on job {first}" in waiting.err.splitlines()[-1]


@pytest.mark.full
def test_reschedule_takes_the_job_options_too(live, app, frozen):
    words = "reschedule", app["web"], "--priority", -3, "--reason", "noisy", "-o", "json"
    waiting = live.start(*words, "--wait")
    until(lambda: f"queued (waits for {frozen}" in waiting.err)
    job = live.json("jobs", "cancel", json.loads(waiting.out)["job"])
    assert waiting.process.wait(60) == 1
    assert (job["priority"], job["reason"]) == (-3, "noisy")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("drain", "host-1", "--dry-run", "--priority", "urgent"), "is not a priority"),
        (("drain", "host-1", "--dry-run", "--reason", "rate-limit:2"), "is not a rate limit"),
        (("rebalance", "--after", "1:running"), "cannot end as 'running'"),
        (("jobs", "filters", "add", "pause", "--when", "knid = drain"), "did you mean"),
        (("jobs", "filters", "add", "pause", "--when", ""), "--when is empty"),
        (("jobs", "filters", "add", "rate-limit"), "limit"),
        (("jobs", "filters", "remove", "99"), "no filter"),
    ],
)
def test_bad_input_is_named(live, words, message):
    assert message in live.run(*words, status=2).err


def test_a_snapshot_has_a_predictive_queue_unless_it_says_otherwise(machine):
    document = {"hosts": [{"name": "a"}], "jobs": [{"kind": "drain", "host": "a"}]}
    cluster = "--cluster", machine.write("cluster.json", document)
    assert machine.run("config", "get", "predictive-queue", *cluster).out == "yes\n"
    assert "predictive-queue yes" in machine.run("status", *cluster).out
    assert sum(machine.json("status", *cluster)["jobs"].values()) == 1


def test_services_shows_whether_a_service_is_held(live, app):
    app.run(web={})
    live.run("hold", app["web"])
    assert "held" in live.run("services", app["web"]).out
    live.run("release", app["web"])
    assert "held" not in live.run("services", app["web"]).out
