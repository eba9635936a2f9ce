import socket
import subprocess
import threading
from contextlib import ExitStack

import pytest
from kazoo.security import make_acl, make_digest_acl

from serviced_sched.store.zookeeper.diagnostics import probe_member
from tests.support.programs import free_port
from tests.support.relay import Relay
from tests.support.waiting import until
from tests.support.zookeeper import JAR, LOGGING_JAR, SMALL_QUICK_JVM


def test_doctor_checks_write_access_without_changing_anything(doctor, znodes):
    znodes.create(doctor.root)
    before = znodes.exists(doctor.root)
    report = doctor(root=f"{doctor.root}/not/yet")
    assert report.having("ok") >= {"zookeeper", "session", "tick", "root"}
    assert znodes.exists(doctor.root) == before


@pytest.mark.parametrize(("closed", "root"), [("", ""), ("", "/not/yet"), ("/agents", "")])
def test_a_root_that_agents_may_not_write_under_fails(doctor, znodes, closed, root):
    znodes.ensure_path(path := doctor.root + closed)
    znodes.set_acls(path, [make_acl("world", "anyone", read=True)])
    report = doctor(root=doctor.root + root, status=1)
    assert f"setAcl {path} world:anyone:cdrwa" in report.says("root", "failed")


def test_records_that_agents_may_not_read_fail(doctor, znodes):
    znodes.ensure_path(f"{doctor.root}/meta")
    znodes.create(f"{doctor.root}/meta/cluster", acl=[make_digest_acl("a", "b", all=True)])
    assert "does not let agents read" in doctor(status=1).says("root", "failed")


def test_a_newer_format_fails(doctor, znodes):
    znodes.create(f"{doctor.root}/meta/cluster", b'{"id": "c", "format": 99}', makepath=True)
    assert "upgrade serviced-sched" in doctor(status=1).says("format", "failed")


def test_an_unreadable_cluster_record_fails(doctor, znodes):
    znodes.create(f"{doctor.root}/meta/cluster", b"{", makepath=True)
    assert "meta/cluster" in doctor(status=1).says("records", "failed")


def test_a_clamped_session_timeout_is_a_warning(doctor):
    text = doctor(session_timeout=90).says("session", "warning")
    assert "of 90 s to 60 s" in text
    assert "maxSessionTimeout=90000" in text


def test_a_member_that_is_down_fails_only_if_none_serves(doctor, zookeeper):
    down = doctor.machine.deaf_address
    assert down in doctor(zookeeper=[zookeeper.address, down]).says("zookeeper", "warning")
    report = doctor(zookeeper=down, status=1)
    assert "Connection refused" in report.says("zookeeper", "failed")
    assert report.having("skipped") >= {"quorum", "root", "format", "leader"}


def test_standalone_servers_listed_as_an_ensemble_fail(doctor, zookeeper):
    with Relay(zookeeper.address) as second:
        report = doctor(zookeeper=[zookeeper.address, second.address], status=1)
    assert "are not one ensemble" in report.says("quorum", "failed")


@pytest.mark.parametrize(("reply", "fix"), [(b"SSH-2.0\r\n", "2181"), (b"", "maxClientCnxns")])
def test_a_port_that_does_not_answer_as_zookeeper_fails(doctor, reply, fix):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(4)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        report = doctor(zookeeper=f"127.0.0.1:{listener.getsockname()[1]}", status=1)
    assert fix in report.says("zookeeper", "failed")


@pytest.fixture
def ensemble(tmp_path, zookeeper):
    """Starts three members with ZooKeeper's default tick, and maps each address to its process."""
    peers = [f"server.{n}=127.0.0.1:{free_port()}:{free_port()}" for n in (1, 2, 3)]
    main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
    members = {}
    with ExitStack() as stack:
        for n in (1, 2, 3):
            (folder := tmp_path / f"zk{n}").mkdir()
            (folder / "myid").write_text(str(n))
            own = [f"dataDir={folder}", f"clientPort={(port := free_port())}"]
            shared = "clientPortAddress=127.0.0.1 admin.enableServer=false preAllocSize=1024 "
            shared += "tickTime=2000 initLimit=10 syncLimit=5"
            (config := folder / "zoo.cfg").write_text("\n".join([*own, *shared.split(), *peers]))
            log = stack.enter_context((folder / "log").open("wb"))
            command = ["java", *SMALL_QUICK_JVM, "-cp", f"{JAR}:{LOGGING_JAR}", main, config]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            members[f"127.0.0.1:{port}"] = process
        until(lambda: all(probe_member(each, 10, 5).state == "serving" for each in members), 120)
        yield members


@pytest.mark.full
def test_an_ensemble_is_followed_as_it_loses_its_members(doctor, ensemble):
    addresses = sorted(
        ensemble, key=lambda each: probe_member(each, 10, 5).detail
    )  # followers first
    whole = doctor(zookeeper=addresses, session_timeout=2)
    assert "3 of 3" in whole.says("quorum", "ok")
    assert "tickTime=500" in whole.says("tick", "warning")
    assert "minSessionTimeout=2000" in whole.says("session", "warning")
    assert "list every member" in doctor(zookeeper=addresses[0]).says("quorum", "warning")

    ensemble[addresses[0]].kill()
    until(lambda: "2 of 3" in doctor(zookeeper=addresses).says("quorum", "ok"))

    ensemble[addresses[1]].kill()
    until(lambda: probe_member(addresses[2], 10, 5).state == "no quorum")
    text = doctor(zookeeper=addresses, status=1).says("zookeeper", "failed")
    assert f"{addresses[2]} runs, but is not part of a quorum" in text
