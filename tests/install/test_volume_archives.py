"""Volumes are exported and imported through any agent of a cluster whose hosts have joined."""

import io
import shlex
from hashlib import sha256

import pytest

from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Unreachable
from tests.support.archives import MIB, SlowFile, archive_of, exported, halfway, noise, put
from tests.support.certificates import CertificateAuthority
from tests.support.local import COMMAND, IDLE
from tests.support.waiting import until

pytestmark = pytest.mark.full

OLD, LARGE = {"rows": b"old"}, {"rows": noise(24 * MIB)}


def client_through_new_worker(cluster, folder):
    """A client trusts a worker only by a certificate of the operator's own."""
    authority = CertificateAuthority(folder)
    pair = authority.issue("entry", "127.0.0.1")
    [entry] = cluster.join_hosts("b", tls_cert_file=pair.certificate, tls_key_file=pair.key)
    return Client(entry.url, cluster.entry.token, ca_file=authority.file)


def test_a_killed_agent_loses_nothing(loopback_cluster, tmp_path):
    cluster = loopback_cluster
    cluster.bootstrap("a")
    [holder] = cluster.join_hosts("c")
    db = IDLE | {"name": "db", "volumes": ["data:/data"], "state": "stopped"}
    app = cluster.apply(db)

    def restart_holder():
        holder.start().wait_until_ready()
        until(lambda: cluster.host_states()["c"] == "ready")

    with client_through_new_worker(cluster, tmp_path / "public") as client:
        put(client, "data", OLD, host="c")
        [folder] = holder.folder.glob(f"**/volumes/c/{app}/data")
        file = SlowFile(archive_of(LARGE))
        with halfway(client.import_volume, "data", file, replace=True) as importing:
            until(lambda: list(folder.glob(".*/new/rows")))
            holder.kill()
            assert isinstance(importing.exception(60), Unreachable)
        restart_holder()
        assert len(list(folder.iterdir())) == 2
        client.command("start", app=app)
        cluster.settle(app)
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == OLD

        client.command("stop", app=app)
        cluster.settle(app)
        put(client, "data", LARGE, replace=True)
        with halfway(client.export_volume, "data", file := SlowFile()) as exporting:
            holder.kill()
        assert isinstance(exporting.exception(), Unreachable)
        restart_holder()
        with pytest.raises(BadInput, match="cut short"):
            client.import_volume("data", io.BytesIO(file.getvalue()), replace=True)
        assert exported(client, "data") == LARGE

    events = [event for event in cluster.client.events()["events"] if "volume-" in event["kind"]]
    outcomes = [event["message"].split()[2].strip(",") for event in events[1::2]]
    assert outcomes == ["finished", "failed", "finished", "failed", "failed", "finished"]


def test_data_goes_from_one_daemon_to_another_through_a_pipe(secure_testbed):
    cluster = secure_testbed
    cluster.bootstrap("a")
    cluster.join_hosts("w")
    box = {"image": "box:1", "command": ["sleep", "600"], "stop_signal": "SIGKILL"}
    app = cluster.apply(
        box | {"name": "one", "host": "a", "volumes": ["one:/data"], "state": "stopped"},
        box | {"name": "two", "host": "w", "volumes": ["two:/data"], "state": "stopped"},
    )
    put(cluster.client, "one", LARGE)
    command = f"{shlex.join(COMMAND)} volume"
    script = f"set -o pipefail; {command} export one | {command} import two"
    piping = cluster.entry.host.spawn(["bash", "-c", script], env=cluster.entry.environment)
    assert piping.wait(120) == 0
    cluster.client.command("start", app=app)
    cluster.settle(app)
    [container] = cluster.docker.running(app, "two")
    digest = cluster.docker.execute(container, "sha256sum /data/rows").split()[0]
    assert digest == sha256(LARGE["rows"]).hexdigest()
