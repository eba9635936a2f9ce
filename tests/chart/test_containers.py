"""The rendered containers, run from the project's image on the Docker engine."""

import re
import socket
import ssl
from contextlib import suppress

import httpx
import pytest
from docker.types import Mount
from kazoo.exceptions import NoAuthError

from serviced_sched.security.certificates import holder_of
from serviced_sched.security.tls import speaks_tls
from tests.chart.helm import PREFIX, TLS
from tests.chart.release import SMALL, SOCKET
from tests.support import programs
from tests.support.containers import INDEX_PAGE
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

# These workers use this machine's own Docker. test_worker_network.py runs the sidecar.
LOCAL_NETWORK = {"workers.clusterNetwork.kind": "local"}
SHOP = """
app: shop
services:
  - name: web
    image: {image}
    cpu: 0.1
    ports: ["127.0.0.1::8080"]
    environment: {{VERSION: 1.10, TEXT: "{{{{ .Release.Name }}}}"}}
    healthcheck: {check}
"""


def test_a_service_from_values_runs_on_a_node_and_outlives_the_pods(
    release, docker_client, busybox_image
):
    socket = {"path": str(SOCKET), "group": SOCKET.stat().st_gid, "port": programs.free_port()}
    shop = SHOP.format(image=busybox_image, check="{http: 8080}")
    release.deploy(
        {
            "workers": {"mode": "hostSocket", "hostSocket": socket, "labels": {"zone": "1.10"}},
            **LOCAL_NETWORK,
            "definitions": {"files": {"shop": shop}, "wait": True},
        }
    )
    job = release.run("Job", "definitions")
    until(lambda: "error" in job.log(), what="the Job to find no API")
    schedulers = release.start()
    long_name = "node-1." + "a-long-domain." * 6 + "test"
    worker = release.run("DaemonSet", "worker", node=long_name).wait_until_ready()
    assert job.exit_status() == 0

    [host], [instance] = release.client.hosts(), release.client.instances()
    assert host["name"].startswith(long_name[:54])
    assert host["labels"] == {"zone": "1.10"}
    assert (instance["host"], instance["ready"]) == (host["name"], True)
    container = release.the_container(docker_client)
    assert {"VERSION=1.10", "TEXT={{ .Release.Name }}"} <= set(container.attrs["Config"]["Env"])
    url = f"http://127.0.0.1:{container.ports['8080/tcp'][0]['HostPort']}"
    assert httpx.get(url, trust_env=False).text == INDEX_PAGE
    assert release.run("Pod", "test").exit_status() == 0

    bearer = {"Authorization": f"Bearer {release.token('metrics-token')}"}
    for scheduler in schedulers:
        options = {"headers": bearer, "trust_env": False, "verify": False}
        with httpx.Client(base_url=scheduler.url(), **options) as http:
            assert "serviced_sched_leader" in http.get("/metrics").text
            assert http.get("/v1/status").status_code == 401

    leader = release.client.status()["leader"]
    standby, leading = sorted(schedulers, key=lambda pod: pod.name == leader)
    release.call(standby)
    assert release.client.scale("shop.web", 1)  # A standby passes it on to the leader's pod.
    assert (leading.terminate(), worker.terminate()) == (0, 0)
    release.run("StatefulSet", "scheduler", leader[-1]).wait_until_ready()
    release.run("DaemonSet", "worker", node=long_name).wait_until_ready()
    until(lambda: release.client.status()["leader"] == standby.name, what="the standby to lead")
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be adopted")
    assert [found["name"] for found in release.client.hosts()] == [host["name"]]
    assert release.the_container(docker_client).id == container.id


@pytest.mark.parametrize("own", [False, True], ids=["defaults", "own certificates"])
def test_an_outside_host_joins_by_the_commands_in_the_notes(
    release, docker_client, busybox_image, own
):
    if own:
        release.issue_certificates()
    shop = SHOP.format(image=busybox_image, check="{http: 8080}")
    release.deploy({"definitions.files": {"shop": shop}} | (TLS | SMALL if own else {}))
    schedulers = release.start()
    release.open_node_port(schedulers[-1])
    assert release.run("Job", "definitions").exit_status() == 0
    assert [instance["state"] for instance in release.client.instances()] == ["pending"]
    assert not any("serviced-sched join " in scheduler.log() for scheduler in schedulers)

    # No kubelet runs, so the test forwards the port itself.
    commands = re.findall(r"^  +(?!helm|.*port-forward)(\S.*)", release.notes, re.MULTILINE)
    *at_the_desk, make_token, on_the_host = commands
    release.helm.shell("\n".join(at_the_desk).replace(":4980", f":{release.port}"))
    token = release.helm.shell(make_token).strip()
    release.run_outside(*on_the_host.replace("TOKEN", token).split()[1:], "--foreground")
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be ready")
    assert release.the_container(docker_client).labels["serviced-sched.host"] == "outside"


def answer_in_clear_text(address, port, request):
    with socket.create_connection((address, port), 10) as connection, suppress(ConnectionError):
        connection.sendall(request)
        return connection.recv(4096)
    return b""


def test_with_only_a_token_of_ones_own_every_port_has_tls_and_the_store_has_passwords(release):
    secret = {"metadata": {"name": "mine"}, "stringData": {"token": "t" * 32}}
    release.namespace.create("Secret", secret)
    release.deploy({"auth.existingSecret.name": "mine", "workers.mode": "dind"})
    scheduler, _ = release.start()
    [leader] = [
        member
        for member in release.members
        if b"leader" in member.wait_until_ready().run_probe("readiness").output
    ]
    for pod, ports in (scheduler, {4979, 4980}), (leader, {2181, 2888, 3888}):
        until(lambda pod=pod, ports=ports: pod.open_ports() == ports, what=f"only {ports}")
        for port in ports:
            assert speaks_tls(pod.address, port, 10), port
    assert b"HTTP" not in answer_in_clear_text(scheduler.address, 4980, b"GET / HTTP/1.0\r\n\r\n")
    assert b"Mode" not in answer_in_clear_text(leader.address, 2181, b"srvr\r\n")

    # TLS 1.2 refuses a client with no certificate during the handshake, and 1.3 only after it.
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    anonymous.maximum_version = ssl.TLSVersion.TLSv1_2
    for port in 2181, 2888, 3888:
        with (
            socket.create_connection((leader.address, port), 10) as connection,
            pytest.raises((ssl.SSLError, ConnectionError)),
        ):
            anonymous.wrap_socket(connection)
    with pytest.raises(NoAuthError):
        release.connect(leader).get_children("/serviced-sched")


READ_MEMORY = """python -c '
from serviced_sched.runtime.docker.cgroups import Cgroups
[found] = (cgroups := Cgroups()).locate([("{}", None)])
print(cgroups.memory(found)[0])'"""


def test_a_dind_worker_has_its_own_identity_and_capacity_and_runs_a_service_with_a_secret(
    release, docker_client, busybox_image
):
    shop = SHOP.format(image=busybox_image, check="{test: echo checked > /proc/1/fd/1}")
    release.deploy(
        SMALL
        | {
            "workers": {"mode": "dind", "dind": {"cores": 1.5, "memory": "3Gi"}, "pool": "pods"},
            **LOCAL_NETWORK,
            "definitions.files": {"shop": f"{shop}    pool: pods\n    secrets: [word]\n"},
            "definitions.wait": True,
        }
    )

    def start_worker():
        # The engine itself stands in for the sidecar, whose image no test can fetch.
        socket = Mount("/run/engine/docker.sock", str(SOCKET), "bind")
        return release.run(
            "StatefulSet", "worker", 0, mounts=[socket], groups=[SOCKET.stat().st_gid]
        )

    worker = start_worker()
    until(lambda: "waiting" in worker.log(), what="the worker to find no scheduler")
    [scheduler] = release.start()
    worker.wait_until_ready()
    release.client.set_secret("shop", "word", "hidden")
    assert release.run("Job", "definitions").exit_status() == 0

    [host], [instance] = release.client.hosts(), release.client.instances()
    assert (host["name"], host["address"], host["pool"]) == (worker.name, worker.address, "pods")
    assert host["capacity"] == {"cpu": 1.4, "memory": (3072 - 256) * 2**20}
    assert (
        release.the_container(docker_client).exec_run("cat /run/secrets/word").output == b"hidden"
    )
    # The agent's user can read the instance's cgroup, so it need not ask Docker for samples.
    assert int(worker.output(READ_MEMORY.format(release.the_container(docker_client).id))) > 0
    # The scheduler fetches this from the address that the worker advertises.
    assert b"checked" in b"".join(release.client.logs(instance["id"]))
    assert (test := release.run("Pod", "test")).exit_status() == 0
    assert "in clear" not in test.log()

    held = worker.output(
        "find /etc/serviced-sched /var/lib/serviced-sched -type f | xargs cat; env"
    )
    for secret in "secret-key", "passwords", "tokens":
        for value in release.namespace.secret(f"{PREFIX}-{secret}").values():
            assert value not in held
    certificate = worker.output("cat /var/lib/serviced-sched/*.identity/host.pem")
    assert certificate in held
    assert holder_of(certificate).name == worker.name

    # A container that restarts needs no scheduler, and finds the scheduler's next pod.
    assert (scheduler.terminate(), worker.terminate()) == (0, 0)
    release.node.delete(scheduler.name)
    worker.container.start()
    until(lambda: worker.passes("liveness"), what="the worker to run alone")
    release.call(release.run("StatefulSet", "scheduler", 0).wait_until_ready())
    worker.wait_until_ready()
    assert [row["state"] for row in release.client.hosts()] == ["ready"]

    # A pod that is killed leaves its session behind, and its successor has no key.
    assert start_worker().wait_until_ready().address != worker.address
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be adopted")


def test_the_job_refuses_bad_definitions_and_prunes_only_on_request(release):
    def apply(*services, **settings):
        files = {"shop": {"app": "shop", "services": list(services)}}
        release.render({"definitions": {"files": files} | settings})
        job = release.run("Job", "definitions")
        return job.exit_status(), job.log()

    def services():
        return {row["service"] for row in release.client.services()}

    web, db = ({"name": name, "image": "unused"} for name in ("web", "db"))
    release.deploy(SMALL)
    assert apply(web, timeoutSeconds=1)[0] == 3
    assert release.run("Pod", "test").exit_status() != 0
    early = release.run("StatefulSet", "scheduler", 0)
    until(lambda: "waiting" in early.log(), what="the scheduler to outwait a missing ZooKeeper")
    assert early.terminate() == 0

    release.start()
    assert release.run("Pod", "test").exit_status() == 0
    status, log = apply(web, db | {"memroy": "1G"})
    assert (status, services()) == (2, set())
    assert "did you mean memory?" in log
    assert apply(web, db)[0] == 0
    assert (apply(web)[0], services()) == (0, {"web", "db"})
    assert apply(web, prune=True)[0] == 0
    until(lambda: services() == {"web"}, what="db to go")
    assert apply(web | {"instances": 2}, wait=True, timeoutSeconds=2)[0] == 1


def test_a_member_is_live_alone_and_ready_in_a_quorum_and_keeps_its_data(release):
    release.deploy()
    start = release.start_member
    first = start(0)
    until(lambda: first.passes("startup"), what="a lone member to answer")
    assert first.passes("liveness")
    assert not first.passes("readiness")

    second = start(1).wait_until_ready()
    client = release.connect(first.wait_until_ready())
    client.create("/kept", b"data")
    client.stop()
    second.terminate()
    until(lambda: not first.passes("readiness"), what="the quorum to be lost")
    assert first.passes("liveness")
    first.terminate()

    # Only the first one's volume has the data now, and its address is new.
    members = [start(0), start(2)]
    for member in members:
        assert release.connect(member.wait_until_ready()).get("/kept")[0] == b"data"
