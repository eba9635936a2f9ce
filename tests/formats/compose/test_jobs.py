"""Swarm's job modes, and `batch` and `schedule` in a Compose file."""

import pytest

from serviced_sched.model.run import MAX_PARALLELISM, Batch


@pytest.mark.parametrize(
    ("keys", "batch"),
    [
        ("deploy: {mode: replicated-job}", Batch(1, 1, 6)),
        ("deploy: {mode: replicated-job, replicas: 5}", Batch(5, 5, 6)),
        ("deploy: {mode: replicated-job, replicas: 5, max_concurrent: 2}", Batch(5, 2, 6)),
        (
            "deploy: {mode: replicated-job, replicas: 5, max_concurrent: 2}\n"
            "x-serviced-sched: {batch: {retries: 1}}",
            Batch(5, 2, 1),
        ),
        ("deploy: {mode: global-job}\nrestart: 'no'", Batch("per-host", MAX_PARALLELISM, 0)),
        ("restart: on-failure:2\nx-serviced-sched: {batch: 3}", Batch(3, 1, 2)),
        ("restart: 'no'\nx-serviced-sched: {schedule: 0 3 * * *}", Batch(1, 1, 0)),
    ],
)
def test_what_becomes_a_batch(shop, keys, batch):
    assert (shop.web(keys).batch, shop.warning) == (batch, "")


def test_max_concurrent_is_only_for_jobs(shop):
    shop.write_web("deploy: {max_concurrent: 2}")
    assert "is only for jobs" in shop.refusal()


def test_a_job_that_asks_to_be_rolled_back_is_refused(shop):
    shop.write_web("deploy: {mode: replicated-job, update_config: {failure_action: rollback}}")
    assert "deploy.update_config: has no meaning for work that ends" in shop.refusal()


@pytest.mark.parametrize(("time", "names"), [("0 3 * * *", {"web", "dump"}), ("", {"web"})])
def test_a_schedule_applies_whatever_the_profile(shop, monkeypatch, time, names):
    monkeypatch.setenv("WHEN", time)
    keys = "image: d, profiles: [tools], x-serviced-sched: {schedule: '${WHEN:-}'}"
    shop.write_web("", f"  dump: {{{keys}}}\n")
    assert set(shop.load()) == names
