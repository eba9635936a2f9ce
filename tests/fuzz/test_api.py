"""No request makes a real agent answer with a 5xx, or makes one of its loops fail."""

import json
from functools import partial

import pytest
import requests
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.fuzz.conftest import TOKEN
from tests.fuzz.mutations import APPLICATION, NATIVE_KEYS, mutants, quick_and_deep
from tests.support.waiting import until

# Each request changes the cluster, so a failure could be neither replayed nor shrunk.
ONCE = settings(phases=[Phase.generate])
# Generated names would nearly always end in a 404.
REAL_NAMES = {
    "service": ["web", "shop.db", "train", "probe"],
    "host": ["a1", "a2", "a3"],
    "app": ["shop", "ops"],
    "name": ["password", "robot"],
    "job": ["1", "2", "3"],
    "filter": ["1"],
    "schedule": ["shop.nightly"],
    "id": ["a1-1", "a2-1"],
}
JOB = {"priority": "low", "reason": "rate-limit:2:fuzz", "after": []}
SCHEDULE = {
    "name": "nightly",
    "action": "scale",
    "services": ["web"],
    "app": "shop",
    "instances": 2,
}
SUGGESTION = {"service": "shop.train", "index": 3, "host": "a2", "claims": ["device:gpu0=500"]}
VALID_BODIES = [
    ("/plan", {"definitions": APPLICATION, "without": ["zone=a"]}),
    ("/plan", {"prune": True, "without": ["a2"], "optimize": {"time_limit": "2s"}}),
    ("/apply", {"definitions": APPLICATION, "prune": True, "job": JOB}),
    ("/apply", {"expect": {}, "proposal": [SUGGESTION]}),
    ("/services/train/scale", {"instances": 4}),
    ("/commands/start", {"services": ["web"], "app": "shop", "job": JOB}),
    ("/rebalance", {"max_moves": 1, "pool": "default", "dry_run": True, "job": JOB}),
    ("/services/web/reschedule", {"index": 0, "to": "", "dry_run": True}),
    ("/grants/ops", {"hosts": ["a*"], "privileges": ["process"], "cpu": 9, "memory": "9G"}),
    ("/filters", {"action": "rate-limit", "when": "kind = drain", "limit": 9, "reason": "calm"}),
    ("/schedules", SCHEDULE | {"cron": "0 2 * * *", "timezone": "Europe/Berlin"}),
    ("/schedules", SCHEDULE | {"name": "once", "at": "2999-01-01T00:00+01:00"}),
    ("/settings", {"settings": {"rebalance-settle": "1m", "max-running-jobs": 9}}),
    ("/secrets/shop/password", {"value": "hunter3"}),
    ("/secrets/shop/password", {"base64": "aHVudGVyNA=="}),
    ("/tokens/robot", {"role": "operator", "apps": ["shop"], "expires": "2999-01-01"}),
]

schemathesis.serializer.alias("application/gzip", "application/octet-stream")


@pytest.fixture
def session():
    with requests.Session() as session:
        session.trust_env = False
        session.max_redirects = 0
        session.headers["Authorization"] = f"Bearer {TOKEN}"
        yield session


def drop_auth_and_size_limits(described):
    """Removes the token and size rules from the schema.

    Otherwise most bad requests would only lack their token or be huge, which other tests cover.
    """
    return {k: v for k, v in described.items() if k not in ("security", "maxLength", "maxItems")}


def assert_all_handled(answers):
    """Checks all answers at the end, so that one run reports every route that fails."""
    # After a 401 the fuzzer would be testing nothing.
    failed = [a for a in answers if a.status_code >= 500 or a.status_code == 401]
    assert not failed, "\n".join(
        f"{a.request.url} {a.request.body!r:.300}: {a.text}" for a in failed
    )
    assert {200, 400} <= {answer.status_code for answer in answers}


@pytest.mark.full
@quick_and_deep(2, 20)
def test_schemathesis_finds_no_server_error(cluster, session, examples):
    described = session.get(f"{cluster.server}/openapi.json").json(
        object_hook=drop_auth_and_size_limits
    )
    schema = schemathesis.openapi.from_dict(described)
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) > 40
    answers = []

    @settings(ONCE, max_examples=examples)
    @given(data=st.data())
    def check(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        for name in sorted((case.path_parameters or {}).keys() & REAL_NAMES.keys()):
            names = [*REAL_NAMES[name], case.path_parameters[name]]
            case.path_parameters[name] = data.draw(st.sampled_from(names))
        answers.append(case.call(cluster.server, session))

    for operation in sorted(operations, key=lambda each: (each.method, each.path)):
        check(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query:
            check(operation, GenerationMode.NEGATIVE)
        if operation.method == "post":  # it may have removed what the next one needs
            session.post(f"{cluster.server}/v1/apply", json={"definitions": APPLICATION})
    assert_all_handled(answers)


@quick_and_deep(5, 60)
def test_a_mutated_request_finds_no_server_error(cluster, session, examples):
    answers = []

    def post(path, body):
        return session.post(f"{cluster.server}/v1{path}", data=json.dumps(body), timeout=120)

    @settings(ONCE, max_examples=examples)
    @given(data=st.data())
    def check(path, valid, data):
        answers.append(post(path, data.draw(mutants(valid, NATIVE_KEYS))))

    def is_found(path, valid):  # what a mutant removed takes time to be placed again
        answers.append(post(path, valid))
        assert answers[-1].status_code != 404, answers[-1].text
        return True

    for path, valid in VALID_BODIES:
        until(partial(is_found, path, valid), what=f"the subject of {path}")
        assert answers[-1].status_code in (200, 412), answers[-1].text
        check(path, valid)
        post("/apply", {"definitions": APPLICATION, "prune": True})
    for path in ("status", "instances", "snapshot", "events", "schedules", "grants", "tokens"):
        answers.append(session.get(f"{cluster.server}/v1/{path}"))
    assert_all_handled(answers)
