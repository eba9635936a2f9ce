"""Storing secrets and delivering them to containers, with the real leader and workers."""

from functools import partial
from unittest import mock

import pytest
from msgspec.structs import replace

from serviced_sched.agent.worker.secrets import MaskedLogs
from serviced_sched.agent.worker.worker import Worker
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.secret import MAX_SECRET_BYTES, missing_secret_warnings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.keyring import Keyring, new_key, parse_keys
from serviced_sched.store import layout
from serviced_sched.store.interface import Put

OLD, NEW = new_key(), new_key()
WEB = {"name": "web", "image": "web", "secrets": [{"source": "pw", "environment": "PW"}]}


def keyring_with(*keys):
    return Keyring(keys, "a")


@pytest.fixture
def sim(simulate):
    sim = simulate("a")
    restart_with(sim, OLD)
    return sim


def restart_with(sim, *keys):
    sim.keyring = keyring_with(*keys)
    with mock.patch("tests.support.simulation.Worker", partial(Worker, keyring=sim.keyring)):
        sim.start_agent("a")


def put(sim, value, name="pw", app="default", **options):
    return sim.operator.set_secret(sim.keyring, app, name, value, **options)


def stored(sim):
    with sim.cache.current() as cache:
        return dict(cache.secrets)


def only_container(sim):
    [seen] = sim.runtimes["a"].observe()
    return seen


def delivered_values(sim):
    return sim.runtimes["a"].secrets(only_container(sim).ref)


def report(sim):
    snapshot = sim.snapshot()
    [assignment] = snapshot.assignments()
    return snapshot.report(assignment)


def test_a_service_waits_for_its_own_apps_secret(sim):
    put(sim, b"another app's", app="other")
    sim.apply(WEB)
    sim.run()
    assert report(sim).phase == "failed"
    assert report(sim).message == "secret default.pw does not exist; run `secret set default.pw`"
    [warning] = missing_secret_warnings(sim.snapshot().services.values(), stored(sim))
    assert warning.startswith("default.web cannot start until secret default.pw exists")
    put(sim, b"hunter2")
    sim.run(10)
    assert (report(sim).phase, delivered_values(sim)) == ("running", [b"hunter2"])


@pytest.mark.parametrize(("keys", "held"), [((), "no key"), ((NEW,), "another key")])
def test_a_worker_without_the_key_names_the_fix(sim, keys, held):
    put(sim, b"hunter2")
    restart_with(sim, *keys)
    sim.apply(WEB)
    sim.run()
    assert f"agent a has {held}; restart it with the cluster's --secret-key" in report(sim).message


@pytest.mark.parametrize("relabelled", [False, True])
def test_a_record_copied_from_another_app_cannot_be_decrypted(sim, relabelled):
    put(sim, b"hunter2", app="other")
    record = stored(sim)["other.pw"]
    record = replace(record, app="default") if relabelled else record
    sim.store.commit([Put("secrets/default.pw", layout.encode(record), None)])
    sim.apply(WEB)
    sim.run()
    assert "copied from another name" in report(sim).message


def test_an_error_of_the_store_is_reported_with_the_secrets_name(sim):
    sim.store.commit([Put("secrets/default.pw", b"{", None)])
    sim.apply(WEB)
    sim.run()
    assert report(sim).message.startswith("secret default.pw: the store's record")


@pytest.mark.parametrize("value", [b"hun\0ter2", b"hun\xffter2"])
def test_a_value_that_no_variable_can_hold_fails_until_it_is_fixed(sim, value):
    put(sim, value)
    sim.apply(WEB)
    sim.run()
    assert report(sim).message.startswith("secret pw is not UTF-8 text, so PW cannot hold it")
    put(sim, b"hunter2")
    sim.run(10)
    assert delivered_values(sim) == [b"hunter2"]


def test_a_new_value_arrives_with_restart_and_not_with_a_crash(sim):
    put(sim, b"first-value")
    sim.apply(WEB)
    sim.run()
    assert put(sim, b"second-value")["services"] == ["default.web"]
    sim.runtimes["a"].crash(only_container(sim).ref)
    sim.run()
    assert (report(sim).restarts, delivered_values(sim)) == (1, [b"first-value"])
    sim.operator.command("restart", ["web"])
    sim.run(30)
    assert delivered_values(sim) == [b"second-value"]


def test_a_crashed_container_restarts_with_no_store_and_no_key(sim):
    put(sim, b"hunter2")
    sim.apply(WEB)
    sim.run()
    restart_with(sim)
    member, worker = sim.workers["a"]
    member.store.close()
    sim.runtimes["a"].crash(only_container(sim).ref)
    for _ in range(5):
        sim.now += 1
        worker.step(sim.now)
    assert only_container(sim).state == "running"


def test_a_later_agent_masks_a_value_that_has_changed_since(sim, monkeypatch):
    runtime = sim.runtimes["a"]
    sim.behave("web", output=b"using first-value\n")
    put(sim, b"first-value")
    sim.apply(WEB | {"healthcheck": {"test": "check", "interval": 1, "retries": 1}})
    sim.run()
    put(sim, b"second-value")
    restart_with(sim, OLD)
    monkeypatch.setattr(runtime, "execute", lambda *_: (1, "first-value was refused"))
    sim.run(5)
    assert report(sim).message == "health check failed: exit code 1: *** was refused"
    logs = MaskedLogs(runtime, sim.workers["a"][1].secrets).logs(
        only_container(sim).ref, None, False
    )
    assert b"".join(logs) == b"using ***\n"


def test_a_runtimes_error_is_masked(sim, monkeypatch, caplog):
    def refuse(ref, task):
        raise RuntimeFailure("bad variable PW=hunter2")

    monkeypatch.setattr(sim.runtimes["a"], "start", refuse)
    put(sim, b"hunter2")
    sim.apply(WEB)
    sim.run()
    assert report(sim).message == "bad variable PW=***"
    assert "could not start: bad variable PW=***" in caplog.text


def test_another_key_stores_nothing_unless_forced(sim):
    put(sim, b"hunter2")
    before, sim.keyring = stored(sim), keyring_with(NEW)
    for name in ("pw", "other"):
        with pytest.raises(Blocked, match="which agent a lacks"):
            put(sim, b"value", name)
    assert stored(sim) == before
    put(sim, b"value", force=True)
    assert keyring_with(NEW).open("default.pw", stored(sim)["default.pw"]) == b"value"
    sim.keyring = keyring_with()
    with pytest.raises(Blocked, match=r"has no key .* --secret-key-file"):
        put(sim, b"value", force=True)


def test_changing_the_key_keeps_more_secrets_than_one_commit_holds(sim):
    values = {f"default.s{n}": bytes([n]) * MAX_SECRET_BYTES for n in range(14)}
    for key, value in values.items():
        put(sim, value, key.partition(".")[2])
    with pytest.raises(Blocked):
        sim.operator.rekey_secrets(keyring_with(NEW))
    counts = [sim.operator.rekey_secrets(keyring_with(NEW, OLD))["encrypted"] for _ in "12"]
    assert counts == [14, 0]
    assert {
        key: keyring_with(NEW).open(key, sealed) for key, sealed in stored(sim).items()
    } == values


def test_a_key_file_may_have_comments_and_windows_line_ends():
    assert parse_keys(f"# new\r\n{NEW} \r\n\r\n{OLD}  # old", "file") == (NEW, OLD)


@pytest.mark.parametrize("text", ["", "# none\n", "hunter2", f"{64 * 'a'}\nhunter2"])
def test_a_missing_or_short_key_is_refused_without_being_shown(text):
    with pytest.raises(BadInput, match="secret keygen") as refusal:
        parse_keys(text, "file")
    assert "hunter2" not in str(refusal.value)


def test_applying_a_service_whose_secret_is_missing_gives_a_warning(sim):
    (warning,) = sim.apply(WEB)["warnings"]
    assert "cannot start until secret default.pw exists" in warning
    put(sim, b"hunter2")
    assert sim.apply(WEB)["warnings"] == []


def test_a_secret_can_be_removed_as_soon_as_its_service_is_removed(sim):
    put(sim, b"hunter2")
    sim.apply(WEB)
    sim.run()
    sim.operator.command("remove", ["web"])
    sim.operator.remove_secret("default", "pw")
    assert stored(sim) == {}


def test_a_rollback_warns_of_a_secret_that_has_gone_since(sim):
    put(sim, b"hunter2")
    for web in (WEB, WEB | {"secrets": []}):
        sim.apply(web)
        sim.run(20)
    sim.operator.remove_secret("default", "pw")
    assert "until secret default.pw exists" in sim.operator.rollback("web")["warnings"][0]
