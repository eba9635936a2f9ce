"""One file and one phrase recover a cluster that has lost every scheduler."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from serviced_sched.agent.ensemble.managed import keep_trying
from serviced_sched.client import Client, Denied
from serviced_sched.model.artifacts import Blob
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.store import backup
from tests.recovery.conftest import WITH_PHRASE, lose
from tests.support.cluster import as_arguments
from tests.support.local import IDLE
from tests.support.waiting import until

pytestmark = pytest.mark.full

RELEASED = Path(__file__).parents[1] / "data" / "backup-format-1.jsonl"
SECRET = "open-sesame-4711"
# This runs a command, and ends the process when that reaches the function in the first argument.
DIES_IN = """
import os, sys
from unittest import mock
from serviced_sched.cli.main import main
with mock.patch(sys.argv.pop(1), lambda *_, **__: os._exit(99)):
    main()
"""


PROJECT = {
    "compose.yaml": """
        name: site
        x-service: &service {stop_grace_period: 0s, x-serviced-sched: {update_config: {monitor: 0}}}
        services:
          web: {<<: *service, build: ., command: sleep 600, volumes: ["./page:/page:ro"]}
          tool: {<<: *service, image: site-base, command: sleep 600}
    """,
    "Dockerfile": "FROM box:1\nCOPY release /release\n",
    "release": "1",
    "page": "old",
}


def deploy_with_secret(cluster, copy):
    """Runs an instance on `w` that copies its secret to a file."""
    cluster.run("secret", "set", "shop.db", input=SECRET)
    command = f'cat "$SERVICED_SCHED_DIR/run/secrets/db" > {copy}; exec sleep 600'
    service = IDLE | {"name": "web", "host": "w", "secrets": ["db"], "command": command}
    cluster.deploy(service, app="shop")
    return cluster.report("ps")[0]["container"]


def take_backup(cluster, folder):
    cluster.run("backup", file := folder / "cluster.backup", environment=WITH_PHRASE)
    return file


def restore_on(agent, file):
    agent.start("bootstrap", "--restore", file).wait_until_ready()
    return agent


def wait_for_hosts(cluster, *names):
    until(lambda: {each["name"] for each in cluster.client.status()["agents"]} == set(names), 90)


def check_nothing_restarted_and_secret_opens(cluster, container, copy):
    assert cluster.client.status()["brake"]
    cluster.run("brake", "release")
    cluster.settle("shop")
    [row] = cluster.report("ps")
    assert (row["container"], row["restarts"]) == (container, 0)
    copy.unlink()
    cluster.run("restart", "shop.web")
    until(lambda: copy.exists() and copy.read_text() == SECRET, 60)


@pytest.mark.parametrize("ensemble", ["managed", "external"])
def test_at_the_same_address_workers_and_contexts_return_by_themselves(
    cluster, tmp_path, ensemble, request
):
    flags = new_flags = {}
    if ensemble == "external":
        address = request.getfixturevalue("zookeeper").address
        flags = {"zookeeper": address, "root": f"{cluster.root}-lost"}
        new_flags = {"zookeeper": address, "root": f"{cluster.root}-new"}
    a = cluster.bootstrap("a", **flags)
    [w] = cluster.join_hosts("w")
    container = deploy_with_secret(cluster, copy := tmp_path / "copy")
    token = cluster.report("token", "create", "ann", "--role", "viewer")["token"]
    w.run(
        "login", a.url, "--ca-file", w.identity.ca_file, environment={"SERVICED_SCHED_TOKEN": token}
    )
    old_token, join_token, file = a.token, cluster.join_token(), take_backup(cluster, tmp_path)
    lose(a)

    new = cluster.new_agent(
        "a", advertise=a.flags["advertise"], environment=WITH_PHRASE, **new_flags
    )
    restore_on(new, file)
    assert "return by themselves" in new.log()
    assert "brake release" in new.log()
    wait_for_hosts(cluster, "a", "w")
    check_nothing_restarted_and_secret_opens(cluster, container, copy)
    assert "web" in w.run("ps").stdout
    with Client(new.url, old_token, ca_file=new.identity.ca_file) as thief, pytest.raises(Denied):
        thief.status()
    late = cluster.new_agent("x", token_role="worker").start("join", join_token)
    assert late.exit_status() != 0
    assert "revoked" in late.log()

    # A supervisor repeats the command, which must not roll the cluster back.
    cluster.run("secret", "set", "shop.newer", input="1")
    new.stop()
    restore_on(new, file)
    assert "nothing is restored" in new.log()
    assert "newer" in cluster.run("secret", "list").stdout


def test_lost_schedulers_that_return_form_no_second_cluster(cluster, tmp_path):
    a = cluster.bootstrap("a")
    b, c = cluster.join_hosts("b", "c", token_role="scheduler")
    cluster.wait_for_voters(3)
    file = take_backup(cluster, tmp_path)
    b.crash()
    c.crash()
    lose(a)
    place = {"advertise": a.flags["advertise"], **a.setup_flags}
    restore_on(cluster.new_agent("a", environment=WITH_PHRASE, **place), file)

    for former in b.start(), c.start():
        assert former.exit_status() == 2
        assert "is no longer a scheduler" in former.log()
        assert not former.zookeeper.is_running


def test_at_another_address_workers_and_former_schedulers_join_again(cluster, tmp_path):
    a = cluster.bootstrap("a")
    b, c = cluster.join_hosts("b", "c", token_role="scheduler")
    [w] = cluster.join_hosts("w")
    cluster.wait_for_voters(3)
    container = deploy_with_secret(cluster, copy := tmp_path / "copy")
    file = take_backup(cluster, tmp_path)
    lose(a)
    lose(c)

    new = cluster.new_agent("n", environment=WITH_PHRASE)
    assert new.start("bootstrap", "--restore", file).exit_status() == 1
    assert "still has a scheduler, b" in new.log()
    assert not new.flags["data_dir"].exists()
    b.crash()
    restore_on(new, file)
    assert "do not know this address" in new.log()
    assert "no longer schedulers: a, b" in new.log()

    w.stop()
    cluster.join(w.start("join", cluster.join_token(host="w")))
    cluster.join(b.start("join", cluster.join_token("scheduler", host="b")))
    for name in "a", "c":
        new.run("remove-host", name, "--force")
    cluster.join_hosts("d", token_role="scheduler")
    cluster.wait_for_voters(3)
    wait_for_hosts(cluster, "n", "b", "d", "w")
    check_nothing_restarted_and_secret_opens(cluster, container, copy)

    # The same backup, as a rollback, must not make the lost hosts schedulers again.
    new.run("restore", file, "--replace")
    wait_for_hosts(cluster, "n", "b", "d", "w")
    assert "run `brake release`, and then remove d" in new.run("remove-host", "d", status=1).stderr
    assert [each["name"] for each in new.client.ca_status()["hosts"]] == ["b", "d", "n", "w"]


def test_an_ensemble_that_still_holds_the_cluster_gets_only_the_key(cluster, tmp_path, zookeeper):
    flags = {"zookeeper": zookeeper.address, "root": cluster.root}
    a = cluster.bootstrap("a", **flags)
    file = take_backup(cluster, tmp_path)
    cluster.run("secret", "set", "shop.newer", input="1")
    lose(a)

    new = restore_on(cluster.new_agent("n", environment=WITH_PHRASE, **flags), file)
    assert "keeps its records" in new.log()
    assert "newer" in cluster.run("secret", "list").stdout
    assert not new.client.status()["brake"]

    other = cluster.new_agent("x", **flags)
    assert other.start("bootstrap", "--restore", RELEASED).exit_status() == 1
    assert "name another --root" in other.log()
    assert not other.flags["data_dir"].exists()


def test_a_backup_that_cannot_recover_the_cluster_changes_nothing(cluster, tmp_path):
    a = cluster.bootstrap("a")
    cluster.join_hosts("w")
    file, plain, cut = take_backup(cluster, tmp_path), tmp_path / "plain", tmp_path / "cut"
    assert "alone cannot recover the cluster" in cluster.run("backup", plain).stderr
    cut.write_bytes(file.read_bytes()[:-200])
    (key := tmp_path / "key").write_bytes(a.identity.secret_key_file.read_bytes())
    lose(a)

    for name, given, environment, status, message in [
        ("n", file, {"SERVICED_SCHED_PASSPHRASE": "another phrase"}, 2, "passphrase is wrong"),
        ("n", file, {}, 2, "needs a passphrase"),
        ("n", cut, WITH_PHRASE, 2, "cut short"),
        ("n", tmp_path / "missing", WITH_PHRASE, 2, "cannot be read"),
        ("n", plain, WITH_PHRASE, 1, "lacks the key"),
        ("w", file, WITH_PHRASE, 1, "a worker in the backup is named w"),
    ]:
        new = cluster.new_agent(name, environment=environment)
        assert new.start("bootstrap", "--restore", given).exit_status() == status, new.log()
        assert message in new.log()
        assert not new.flags["data_dir"].exists()

    restore_on(cluster.new_agent("n", secret_key_file=key), plain)


@pytest.mark.parametrize("stage", ["before the records", "among the records", "after them"])
def test_an_interrupted_restore_can_be_repeated(cluster, tmp_path, stage):
    a = cluster.bootstrap("a")
    cluster.run("secret", "set", "shop.db", input=SECRET)
    file, cluster_id = take_backup(cluster, tmp_path), a.client.status()["cluster"]
    lose(a)
    new = cluster.new_agent("n", environment=WITH_PHRASE)

    function = {
        "before the records": "cli.setup.from_backup.RestoreJob.write",
        "among the records": "store.restore._differences",
        "after them": "cli.setup.bootstrap.enrol_scheduler",
    }[stage]
    command = [sys.executable, "-c", DIES_IN, f"serviced_sched.{function}", "bootstrap"]
    flags = ["--foreground", "--restore", file, *as_arguments(new.flags | new.setup_flags)]
    assert subprocess.run([*command, *flags], env=new.environment).returncode == 99
    if stage == "among the records":
        assert new.start("bootstrap").exit_status() == 1
        assert "bootstrap --restore" in new.log()

    restore_on(new, file)
    assert "brake release" in new.log()
    assert new.client.status()["cluster"] == cluster_id
    cluster.run("secret", "set", "shop.other", input="1")  # This needs the key of every secret.


def test_a_backup_of_the_released_version_becomes_a_secure_cluster(cluster):
    new = restore_on(cluster.new_agent("n"), RELEASED)
    with RELEASED.open("rb") as file:
        released = backup.decode(file, "").records
    with closing(cluster.open_store()) as store:
        definitions = [key for key in released if key.startswith(("services/", "revisions/"))]
        stored = keep_trying(lambda: store.read(definitions))
    assert {key: stored[key].data for key in stored} == {key: released[key] for key in definitions}
    assert new.client.status()["cluster"] == "74ec5280e45c"
    cluster.join_hosts("host-1", token=cluster.join_token(host="host-1"))
    cluster.run("brake", "release")
    until(lambda: [row["ready"] for row in cluster.report("ps")] == [True, True], 60)


def test_containers_on_another_daemon_outlive_the_recovery(secure_testbed, laptop, tmp_path):
    testbed = secure_testbed
    a = testbed.bootstrap("a", role="scheduler")
    [w] = testbed.join_hosts("w")
    testbed.run("secret", "set", "shop.db", input=SECRET)
    testbed.deploy({"name": "web", "image": "box:1", "secrets": ["db"]}, app="shop")
    laptop.write(PROJECT)
    laptop.host.docker.images.build(path=str(laptop.project), tag="site-base", labels={"a": "b"})
    laptop.run("apply", ".", "--wait")
    laptop.write({"release": "2", "page": "new"})
    laptop.run("apply", ".", "--wait")
    [before], file = testbed.report("ps", "--app", "shop"), take_backup(testbed, tmp_path)
    lose(a)
    shutil.rmtree(w.flags["data_dir"] / "blobs")  # With several schedulers it would keep no copy.

    new = restore_on(testbed.new_agent("n", role="scheduler", environment=WITH_PHRASE), file)
    assert "A backup holds no built images" in new.log()
    w.stop()
    testbed.join(w.start("join", testbed.join_token(host="w")))

    def kept():
        return {(row["kind"], tuple(row["hosts"])) for row in testbed.client.images()}

    until(lambda: kept() == {("files", ("n", "w")), ("image", ())}, 60)
    assert "images or files of site.tool, site.web" in testbed.run("status").stdout
    testbed.run("brake", "release")
    # The old files come from the backup, and the worker's Docker still has the old image.
    assert "cluster has lost" in laptop.run("rollback", "--app", "site", "--wait").stderr
    assert laptop.run("exec", "site.web", "--", "cat", "/release", "/page").stdout == "1old"
    laptop.run("apply", ".", "--wait")
    assert testbed.client.status()["lost_images"] == []
    testbed.run("scale", "shop.web", "2")  # The new container starts only if its secret opens.
    testbed.settle("shop")
    first, second = testbed.report("ps", "--app", "shop")
    assert (first["container"], first["restarts"]) == (before["container"], 0)
    assert second["ready"]

    # Straight from the store, `backup` and `restore` use the folder of that scheduler.
    here, file = ("--data-dir", new.flags["data_dir"]), tmp_path / "direct.backup"
    new.run("backup", file, *here, "--no-encrypt")
    blobs = BlobFolder.of_agent(new.flags["data_dir"], "n")
    bundles = [Blob("site", e["digest"]) for e in testbed.client.images() if e["kind"] == "files"]
    w.stop()
    shutil.rmtree(blobs.path)
    new.run("restore", file, "--replace", *here)
    assert list(map(blobs.verify, bundles)) == [True, True]
