"""The rendered containers, run from the project's image on the Docker engine."""

import base64
import os
import re
import secrets
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from docker.types import Mount
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from serviced_sched.client import Client
from tests.chart.ensemble import stand_in_image, start_member
from tests.chart.helm import CHART, PREFIX, RELEASE, TLS
from tests.chart.pods import DOMAIN, Node
from tests.support import programs
from tests.support.certificates import CertificateAuthority
from tests.support.cluster import AgentProcess
from tests.support.containers import INDEX_PAGE, remove_cluster
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

SOCKET = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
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


@pytest.fixture(scope="module")
def zookeeper_image(docker_client):
    with stand_in_image(docker_client) as image:
        yield image


@pytest.fixture
def node(docker_client, tmp_path):
    if os.geteuid() or not SOCKET.is_socket():
        programs.missing("Root, with a local engine,", "a pod's files belong to other users")
    with Node(docker_client, tmp_path) as node:
        yield node


class Release:
    def __init__(self, helm, node, images, clean_up):
        self._helm, self._node, self._clean_up = helm, node, clean_up
        self._zookeeper_image, (repository, tag) = images[0], images[1].split(":")
        self._values = {"image": {"repository": repository, "tag": tag}}
        self.rendered = self.client = self.members = self.ca = None
        self._own_secrets = []

    def render(self, values):
        """Renders with more values. The tokens and the key stay, as `lookup` would keep them."""
        self._values |= values
        before, self.rendered = self.rendered, self._helm.render(self._values)
        if before:
            for name in ("tokens", "secret-key", "passwords"):
                self.rendered.part("Secret", name).update(before.part("Secret", name))
        self.rendered += self._own_secrets

    def issue_certificates(self, folder):
        """Makes the Secrets that TLS names. The addresses are for callers without cluster DNS."""
        self.ca, addresses = CertificateAuthority(folder), self._node.addresses[:8]
        for name, hosts in {
            "api": [f"{PREFIX}.{DOMAIN}", *addresses],
            "workers": [f"*.{PREFIX}-worker.{DOMAIN}"],
            "members": [f"*.{PREFIX}-zookeeper.{DOMAIN}", *addresses],
            "agents": ["agent.test"],
        }.items():
            certificate, key = self.ca.issue(name, *hosts)
            files = {"tls.crt": certificate, "tls.key": key, "ca.crt": self.ca.file}
            data = {entry: base64.b64encode(path.read_bytes()) for entry, path in files.items()}
            self._own_secrets.append({"kind": "Secret", "metadata": {"name": name}, "data": data})

    def notes(self):
        arguments = ("install", RELEASE, CHART, "--dry-run=client")
        return self._helm.run(*arguments, values=self._values).partition("NOTES:")[2]

    def token(self, key):
        return base64.b64decode(self.rendered.part("Secret", "tokens")["data"][key]).decode()

    def run(self, kind, component, name=None, **options):
        name = f"{PREFIX}-{component}-{name or secrets.token_hex(3)}"
        return self._node.run(self.rendered, self.rendered.part(kind, component), name, **options)

    def start(self):
        """Starts all pods at once, as Kubernetes does. Returns the schedulers."""
        self.members = [
            start_member(self._node, self.rendered, self._zookeeper_image, ordinal)
            for ordinal in range(self.replicas("StatefulSet", "zookeeper"))
        ]
        count = self.replicas("Deployment", "scheduler")
        schedulers = [self.run("Deployment", "scheduler") for _ in range(count)]
        for scheduler in schedulers:
            scheduler.wait_until_ready()
        self.call(schedulers[0])
        self._clean_up(self.client.status()["cluster"])
        return schedulers

    def call(self, scheduler):
        self.client = Client(scheduler.url(), self.token("token"), ca_file=self.ca and self.ca.file)
        self._node.callback(self.client.close)

    def replicas(self, kind, component):
        return self.rendered.part(kind, component)["spec"]["replicas"]

    def services(self):
        return {row["service"] for row in self.client.services()}


@pytest.fixture
def release(helm, node, docker_client, zookeeper_image, product_image, busybox_image):
    with ExitStack() as cleanup:

        def clean_up(cluster):
            cleanup.callback(remove_cluster, docker_client, cluster)

        yield Release(helm, node, (zookeeper_image, product_image), clean_up)
        node.close()  # first, or the workers would start their instances again


def the_container(docker_client, release):
    label = f"serviced-sched.cluster={release.client.status()['cluster']}"
    [container] = docker_client.containers.list(filters={"label": label})
    return container


def test_a_service_from_values_runs_on_a_node_and_outlives_the_pods(
    release, docker_client, busybox_image
):
    socket = {"path": str(SOCKET), "group": SOCKET.stat().st_gid, "port": programs.free_port()}
    shop = SHOP.format(image=busybox_image, check="{http: 8080}")
    release.render(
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
    container = the_container(docker_client, release)
    assert {"VERSION=1.10", "TEXT={{ .Release.Name }}"} <= set(container.attrs["Config"]["Env"])
    url = f"http://127.0.0.1:{container.ports['8080/tcp'][0]['HostPort']}"
    assert httpx.get(url, trust_env=False).text == INDEX_PAGE
    assert release.run("Pod", "test").exit_status() == 0

    bearer = {"Authorization": f"Bearer {release.token('metrics-token')}"}
    for scheduler in schedulers:
        with httpx.Client(base_url=scheduler.url(), headers=bearer, trust_env=False) as http:
            assert "serviced_sched_leader" in http.get("/metrics").text
            assert http.get("/v1/status").status_code == 401

    leader = release.client.status()["leader"]
    standby, leading = sorted(schedulers, key=lambda pod: pod.name == leader)
    release.call(standby)
    assert (leading.terminate(), worker.terminate()) == (0, 0)
    release.run("DaemonSet", "worker", node=long_name).wait_until_ready()
    until(lambda: release.client.status()["leader"] == standby.name, what="the standby to lead")
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be adopted")
    assert [found["name"] for found in release.client.hosts()] == [host["name"]]
    assert the_container(docker_client, release).id == container.id


@pytest.mark.parametrize("tls", [False, True], ids=["defaults", "TLS"])
def test_an_outside_host_joins_by_the_commands_in_the_notes(
    release, node, docker_client, busybox_image, tmp_path, tls
):
    if tls:
        release.issue_certificates(tmp_path)
        release.ca.issue("host", "127.0.0.1")
        release.render(TLS | {"tls": {"secret": "api"}})
    shop = SHOP.format(image=busybox_image, check="{http: 8080}")
    release.render({"definitions.files": {"shop": shop}})
    release.start()
    assert release.run("Job", "definitions").exit_status() == 0
    assert [instance["state"] for instance in release.client.instances()] == ["pending"]

    notes = release.notes()
    for secret, entry, file in re.findall(r'secret (\S+) \\\n.*"(\S+)" .* > (\S+)\)', notes):
        data = release.rendered.named("Secret", secret)["data"][entry]
        (tmp_path / file).write_bytes(base64.b64decode(data))
    servers = ",".join(f"{member.address}:2181" for member in release.members)
    command = notes.partition("serviced-sched agent")[2].partition("\n\n")[0]
    command = command.replace("SERVERS", servers).replace("ADDRESS:4980", "127.0.0.1:0")
    flags = dict(re.findall(r"--(\S+) (\S+)", command)) | {"name": "outside"}
    flags |= {flag: tmp_path / file for flag, file in flags.items() if flag.endswith("-file")}
    host = AgentProcess(tmp_path / "host", flags, {}, release.token("token")).start()
    node.callback(host.kill)
    until(lambda: release.client.instances()[0]["ready"], what="the instance to be ready")
    assert the_container(docker_client, release).labels["serviced-sched.host"] == "outside"
    if not tls:
        anyone = KazooClient(servers)
        node.callback(anyone.close)
        node.callback(anyone.stop)
        anyone.start(60)
        with pytest.raises(NoAuthError):
            anyone.get_children(flags["root"])


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
def test_a_dind_worker_offers_its_configured_capacity_and_runs_a_service(
    release, docker_client, busybox_image, tmp_path, tls
):
    if tls:
        release.issue_certificates(tmp_path)
        release.render(TLS | {"workers.mode": "dind"})
    shop = SHOP.format(image=busybox_image, check="{test: echo checked > /proc/1/fd/1}")
    release.render(
        {
            "zookeeper.replicas": 1,
            "scheduler.replicas": 1,
            "workers": {"mode": "dind", "dind": {"cores": 1.5, "memory": "3Gi"}},
            **LOCAL_NETWORK,
            "definitions": {"files": {"shop": shop}, "wait": True},
        }
    )
    release.start()
    # The engine itself stands in for the sidecar, whose image no test can fetch.
    socket = Mount("/run/engine/docker.sock", str(SOCKET), "bind")
    worker = release.run(
        "StatefulSet", "worker", "0", mounts=[socket], groups=[SOCKET.stat().st_gid]
    ).wait_until_ready()
    assert release.run("Job", "definitions").exit_status() == 0

    [host], [instance] = release.client.hosts(), release.client.instances()
    address = f"{worker.name}.{PREFIX}-worker.{DOMAIN}" if tls else worker.address
    assert (host["name"], host["address"]) == (worker.name, address)
    assert host["capacity"] == {"cpu": 1.4, "memory": (3072 - 256) * 2**20}
    assert the_container(docker_client, release).status == "running"
    # The scheduler fetches this from the address that the worker advertises.
    assert b"checked" in b"".join(release.client.logs(instance["id"]))
    assert (test := release.run("Pod", "test")).exit_status() == 0
    assert ("in clear" in test.log()) != tls


def test_the_job_refuses_bad_definitions_and_prunes_only_on_request(release):
    def apply(*services, **settings):
        files = {"shop": {"app": "shop", "services": list(services)}}
        release.render({"definitions": {"files": files} | settings})
        job = release.run("Job", "definitions")
        return job.exit_status(), job.log()

    web, db = ({"name": name, "image": "unused"} for name in ("web", "db"))
    release.render({"zookeeper.replicas": 1, "scheduler.replicas": 1})
    assert apply(web, timeoutSeconds=1)[0] == 3
    assert release.run("Pod", "test").exit_status() != 0

    release.start()
    assert release.run("Pod", "test").exit_status() == 0
    status, log = apply(web, db | {"memroy": "1G"})
    assert (status, release.services()) == (2, set())
    assert "did you mean memory?" in log
    assert apply(web, db)[0] == 0
    assert (apply(web)[0], release.services()) == (0, {"web", "db"})
    assert apply(web, prune=True)[0] == 0
    until(lambda: release.services() == {"web"}, what="db to go")
    assert apply(web | {"instances": 2}, wait=True, timeoutSeconds=2)[0] == 1


def test_a_member_is_live_alone_and_ready_in_a_quorum_and_keeps_its_data(
    helm, node, zookeeper_image
):
    rendered = helm.render()

    def start(ordinal):
        return start_member(node, rendered, zookeeper_image, ordinal)

    def connect(member):
        client = KazooClient(f"{member.address}:2181")
        node.callback(client.close)
        node.callback(client.stop)
        client.start(60)
        return client

    first = start(0)
    until(lambda: first.passes("startup"), what="a lone member to answer")
    assert first.passes("liveness")
    assert not first.passes("readiness")

    second = start(1).wait_until_ready()
    client = connect(first.wait_until_ready())
    client.create("/kept", b"data")
    client.stop()
    second.terminate()
    until(lambda: not first.passes("readiness"), what="the quorum to be lost")
    assert first.passes("liveness")
    first.terminate()

    # Only the first one's volume has the data now, and its address is new.
    members = [start(0), start(2)]
    for member in members:
        assert connect(member.wait_until_ready()).get("/kept")[0] == b"data"
