"""A release that crashes, on a secured cluster in which each host has its own Docker."""

import json
from pathlib import Path

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.full

PASSWORD = "correct-horse-battery"
SERVE = "trap 'echo bye; exit' TERM; echo $0 serves; while :; do sleep 0.2; done"
CRASH = "echo login $(cat /run/secrets/password); echo KeyError: DATABASE_URL >&2; exit 3"


def service(name, script, host, **keys):
    policy = {"order": "start-first", "failure_action": "rollback", "monitor": 2}
    command = ["sh", "-c", script, name]
    usual = {"image": "box:1", "secrets": ["password"], "update_config": policy}
    return {"name": name, "command": command, "host": host} | usual | keys


def dry_run(agent, *command):
    """Runs the command that would set this host up, and checks that it leaves nothing behind."""
    assert agent.start(*command, "--dry-run").process.wait(120) == 0, agent.log()
    assert not Path(agent.flags["data_dir"]).exists()
    return agent.log()


def test_a_crashed_release_is_read_and_undone_and_its_host_leaves(secure_testbed, tmp_path):
    def apply(*services, status=0):
        (file := tmp_path / "shop.json").write_text(
            json.dumps({"app": "shop", "services": services})
        )
        return a.run("apply", file, "--prune", "--wait", status=status)

    secure_testbed.add_hosts("a", "w")
    a = secure_testbed.new_agent("a")
    assert "would become a scheduler of a new cluster" in dry_run(a, "bootstrap")
    secure_testbed.join(a.start("bootstrap"))
    w, token = secure_testbed.new_agent("w", token_role="worker"), secure_testbed.join_token()
    assert "would ask to join as a worker" in dry_run(w, "join", token)
    cursor = a.client.events()["cursor"].partition(".")[0]
    for words in (["join-token"], ["join-token", "revoke", token], ["ca", "rotate"]):
        assert "would be" in a.run(*words, "--dry-run").stdout
    assert a.client.events()["cursor"].partition(".")[0] == cursor
    secure_testbed.join(w.start("join", token))

    a.client.set_secret("shop", "password", PASSWORD)
    apply(service("web", SERVE, "a"), service("old", SERVE, "w", tty=True))
    crashing = service("web", CRASH, "w", healthcheck={"test": "false"})
    failed = apply(crashing, service("new", SERVE, "a"), status=1).stderr
    assert "  | login ***\n" in failed
    assert "  | KeyError: DATABASE_URL\n" in failed

    until(lambda: {row["service"] for row in a.client.instances()} == {"web", "new"})
    w.stop()
    w.start().wait_until_ready()
    viewer = a.client.create_token("shop", "viewer", apps=["shop"])["token"]
    previous = w.run("logs", "web/0", "--previous", environment={"SERVICED_SCHED_TOKEN": viewer})
    assert set(previous.stdout.splitlines()) == {"login ***", "KeyError: DATABASE_URL"}
    assert "version 2 on w" in previous.stderr
    assert a.run("logs", "shop.old", "--previous").stdout.endswith("bye\n")
    assert a.run("logs", "--app", "shop").stdout.splitlines() == [
        "shop.web/0 | web serves",
        "shop.new/0 | new serves",
    ]
    folder = Path(w.flags["data_dir"]) / "w.logs"
    assert PASSWORD.encode() not in b"".join(path.read_bytes() for path in folder.iterdir())

    a.run("rollback", "--app", "shop", "--wait")
    placed = [(row["service"], row["host"], row["ready"]) for row in a.client.instances()]
    assert sorted(placed) == [("old", "w", True), ("web", "a", True)]

    w.stop()
    partial = a.run("logs", "web", "old", status=3)
    assert (partial.stdout, "shop.old/0: " in partial.stderr) == ("shop.web/0 | web serves\n", True)
    leave = "leave", "--name", "w", "--data-dir", w.flags["data_dir"], "--force"
    assert "w would leave" in w.run(*leave, "--dry-run").stdout
    assert (folder.exists(), len(w.host.docker.api.containers())) == (True, 1)
    w.run(*leave)
    assert not folder.exists()
