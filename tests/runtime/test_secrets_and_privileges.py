import pytest

from serviced_sched.agent.worker.health import probe
from serviced_sched.model.report import Endpoint
from serviced_sched.model.task import HealthCheck, HostDevice, HttpCheck, Port, SecretUse
from serviced_sched.runtime.interface import RuntimeFailure
from tests.runtime.benches import OTHER, WEB, page_at
from tests.support.programs import free_port
from tests.support.waiting import until

USES = (SecretUse("key", "/run/secrets/key", mode=0o400), SecretUse("pw", environment="PW"))
VALUES = {"key": b"\x00\xff\r\n", "pw": "pä ss=$x\n".encode()}
SHOW = 'f="$SERVICED_SCHED_DIR/run/secrets/key"; od -An -tx1 "$f"; stat -c %a "$f"; echo "[$PW]"'
CHOWN, NET_ADMIN, SYS_ADMIN = 1 << 0, 1 << 12, 1 << 21


@pytest.mark.parametrize("kind", [pytest.param("in_docker", marks=pytest.mark.full), "as_process"])
def test_a_copy_keeps_its_secrets_for_a_later_agent_that_has_none(request, kind):
    bench = request.getfixturevalue(kind)
    shown = " 00 ff 0d 0a\n400\n[pä ss=$x\n]\n"
    assert bench.output_of(SHOW, secrets=USES, revealed=VALUES) == shown
    bench.runtime = bench.new_runtime()
    assert set(bench.runtime.secrets(WEB)) == set(VALUES.values())
    assert bench.output_of(SHOW, secrets=USES) == shown * 2
    with pytest.raises(RuntimeFailure, match="has lost secret"):
        bench.run(ref=OTHER, secrets=USES)
    bench.runtime.remove(WEB)
    assert bench.runtime.secrets(WEB) == []


def test_secrets_of_a_process_are_in_private_files_that_are_removed_with_it(as_process, tmp_path):
    def holders():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return [p for p in files if any(v in p.read_bytes() for v in (b"hunter2", b"aHVudGVyM"))]

    as_process.run(secrets=USES, revealed=dict.fromkeys(VALUES, b"hunter2"))
    modes = {path.name: path.stat().st_mode & 0o777 for path in holders()}
    assert modes == {"key": 0o400, "launch.json": 0o600, "secrets.json": 0o600}
    as_process.runtime.remove(WEB)
    assert not holders()


@pytest.mark.full
@pytest.mark.parametrize("change", ["true", "mkdir $f", "head -c 999999 /dev/zero > $f"])
def test_a_secret_file_that_the_container_replaced_is_ignored(in_docker, change):
    in_docker.output_of(f"f=/run/secrets/key; rm $f; {change}", secrets=USES, revealed=VALUES)
    assert in_docker.runtime.secrets(WEB) == [VALUES["pw"]]


def capabilities(bench, **fields):
    return int(bench.output_of("grep CapEff /proc/self/status", **fields).split()[1], 16)


def test_capabilities_are_added_and_dropped(in_docker):
    assert capabilities(in_docker, cap_drop=("ALL",), cap_add=("NET_ADMIN",)) == NET_ADMIN


@pytest.mark.full
def test_only_a_privileged_container_has_the_dangerous_capabilities(in_docker, docker_client):
    assert capabilities(in_docker) & (CHOWN | SYS_ADMIN) == CHOWN
    try:
        assert capabilities(in_docker, ref=OTHER, privileged=True) & SYS_ADMIN
    except RuntimeFailure as error:
        if "unable to apply caps" not in str(error):
            raise
        container = docker_client.api.inspect_container(in_docker.seen(OTHER).id)
        assert container["HostConfig"]["Privileged"]
        pytest.skip(f"this engine runs no privileged container: {error}")


def test_a_host_device_appears_at_its_target(in_docker):
    devices = (HostDevice("/dev/null", "/dev/nothing", "r"),)
    shown = in_docker.output_of("stat -c '%F %t:%T' /dev/nothing", host_devices=devices)
    assert shown == "character special file 1:3\n"


def test_on_the_hosts_network_a_port_is_reported_and_checked_where_it_listens(in_docker):
    port = free_port()
    script = f"mkdir /s; echo here > /s/index.html; exec httpd -f -p 127.0.0.1:{port} -h /s"
    in_docker.run(script, network_mode="host", ports=(Port(port),))
    in_docker.runtime = in_docker.new_runtime()
    assert until(in_docker.seen).endpoints == (Endpoint(port, port),)
    assert in_docker.runtime.address(WEB, port) == ("127.0.0.1", port)
    assert page_at("127.0.0.1", port) == "here\n"
    probe(in_docker.runtime, WEB, HealthCheck(http=HttpCheck(port)))
