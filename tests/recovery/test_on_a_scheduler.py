"""`backup`, `restore` and `init` on a scheduler's host need no --zookeeper."""

import base64
import json
import shutil
from pathlib import Path

import pytest

from tests.recovery.conftest import WITH_PHRASE
from tests.support.local import IDLE
from tests.support.waiting import until

pytestmark = pytest.mark.full

RELEASED = Path(__file__).parents[1] / "data" / "backup-format-1.jsonl"


def report(agent, *arguments, **options):
    return json.loads(agent.run(*arguments, "-o", "json", **options).stdout)


def readable_in(file):
    lines = map(json.loads, file.read_text().splitlines())
    return file.read_bytes() + b"".join(base64.b64decode(each.get("data", "")) for each in lines)


@pytest.mark.parametrize("ensemble", ["managed", "external"])
def test_a_scheduler_backs_up_and_rolls_back_its_own_cluster(cluster, tmp_path, ensemble, request):
    flags = {}
    if ensemble == "external":
        flags = {"zookeeper": request.getfixturevalue("zookeeper").address, "root": cluster.root}
    a = cluster.bootstrap("a", **flags)
    [w] = cluster.join_hosts("w")
    assert report(a, "init", "--max-running-jobs", "7")["max-running-jobs"] == 7
    app = cluster.deploy(IDLE | {"name": "web", "host": "w"})
    [before], file, plain = cluster.report("ps"), tmp_path / "file", tmp_path / "plain"

    assert report(a, "backup", file, environment=WITH_PHRASE)["complete"]
    by_script = report(a, "backup", plain)
    assert (by_script["encrypted"], by_script["complete"]) == (False, False)
    assert "--passphrase-file" in by_script["warnings"][0]
    for each in file, plain:
        for secret in a.identity.secret_key_file.read_text().strip(), a.token, "PRIVATE KEY":
            assert secret.encode() not in readable_in(each)

    a.run("config", "set", "max-running-jobs", "9")
    assert "--replace" in a.run("restore", file, status=1, environment=WITH_PHRASE).stderr
    assert "belongs to cluster" in a.run("restore", RELEASED, "--replace", status=1).stderr
    refusal = w.run("restore", file, "--replace", status=1, environment=WITH_PHRASE)
    assert "run this on a scheduler" in refusal.stderr
    a.run("restore", file, "--replace", environment=WITH_PHRASE)
    until(lambda: a.run("brake", "release", status=None).returncode == 0)
    cluster.settle(app)
    assert a.client.settings()["max-running-jobs"] == 7
    assert cluster.report("ps")[0]["container"] == before["container"]

    a.stop()
    own = "--data-dir", a.flags["data_dir"]
    assert report(a, "backup", file, *own, environment=WITH_PHRASE)["complete"]
    assert not list(a.flags["data_dir"].glob("*.sqlite"))


def test_a_scheduler_whose_zookeeper_has_lost_its_data_restores_it(cluster, tmp_path):
    a = cluster.bootstrap("a")
    app = cluster.deploy(IDLE | {"name": "web"})
    [before] = cluster.report("ps")
    a.run("backup", file := tmp_path / "plain")
    a.crash()
    assert "recover" in a.run("restore", file, status=3).stderr
    shutil.rmtree(a.zookeeper.folder.data)

    cluster.join(a.start("bootstrap", "--restore", file))
    assert "Restored cluster" in a.log()
    a.run("brake", "release")
    cluster.settle(app)
    assert cluster.report("ps")[0]["container"] == before["container"]


def test_a_context_of_another_cluster_is_not_taken_for_this_hosts(cluster, tmp_path):
    a = cluster.bootstrap("a")
    a.run("backup", file := tmp_path / "plain")
    a.run("login", a.url, "--ca-file", a.identity.ca_file, "--token-file", a.identity.token_file)
    assert "name the store" in a.run("restore", file, "--replace", status=2).stderr
