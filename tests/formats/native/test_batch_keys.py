"""The keys `batch` and `schedule`."""

import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document
from serviced_sched.model.run import MAX_PARALLELISM, Batch, Timetable


@pytest.mark.parametrize(
    ("keys", "batch"),
    [
        ("batch: 10", Batch(10, 1, 6)),
        ("batch: {}", Batch(1, 1, 6)),
        ("batch: {}, instances: 4", Batch(4, 4, 6)),
        ("batch: 4, gang: true", Batch(4, 4, 6)),
        ("batch: per-host", Batch("per-host", MAX_PARALLELISM, 6)),
        ("batch: 0", Batch(0, 1, 6)),
        ("batch: 2, restart_policy: {condition: none}", Batch(2, 1, 0)),
        ("batch: 2, restart_policy: {max_attempts: 3}", Batch(2, 1, 3)),
        ("batch: {completions: 9, parallelism: 3, retries: 0, deadline: 2m}", Batch(9, 3, 0, 120)),
        ("schedule: '0 3 * * *'", Batch(1, 1, 6)),
    ],
)
def test_defaults_follow_the_other_keys_and_survive_writing(read, keys, batch):
    definitions = read(f"services: [{{name: web, image: x, {keys}}}]")
    [service] = definitions.services
    assert (service.batch, service.instances) == (batch, 0)
    assert parse_definitions(definitions_document(definitions)).services == (service,)


@pytest.mark.parametrize(
    ("text", "timetable"),
    [
        ("' 0  3 * * * '", Timetable("0 3 * * *")),
        ("'@Daily'", Timetable("0 0 * * *")),
        ("''", None),
        (
            "{cron: '@hourly', timezone: europe/berlin, overlap: Queue, missed: skip}",
            Timetable("0 * * * *", "Europe/Berlin", "queue", "skip"),
        ),
    ],
)
def test_schedules(service, text, timetable):
    assert service(f"schedule: {text}").schedule == timetable


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("batch: true", "give the number of tasks"),
        ("batch: 1000001", "is not a count"),
        ("batch: {parallelism: 0}", "parallelism"),
        ("batch: 3, instances: 3", "takes the place of `instances`"),
        ("batch: {completions: 4, parallelism: 2}, gang: true", "starts all 4 tasks at once"),
        ("batch: 1, healthcheck: {test: x}", "has no meaning for work that ends"),
        ("batch: 1, update_config: {failure_action: rollback}", "not updated or rolled back"),
        ("schedule: '@daily', rollback_config: {delay: 1s}", "not updated or rolled back"),
        ("batch: 1, ports: [{target: 80, published: 80, mode: ingress}]", "remove mode: ingress"),
        (
            "batch: 2000, volumes: [{source: a, target: /a, per_instance: true}]",
            "volume of its own",
        ),
        ("schedule: daily", "does not have five fields"),
        ("schedule: '0 3 30 2 *'", "day"),
        ("schedule: {cron: '@daily', timezone: Berlin}", "did you mean Europe/Berlin?"),
    ],
)
def test_mistakes_are_named(problems, keys, message):
    [problem] = problems(f"services: [{{name: web, image: x, {keys}}}]")
    assert message in problem
