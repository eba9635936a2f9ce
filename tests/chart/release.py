"""A release that Helm has installed on a real API server, with its pods on the Docker engine."""

import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest
from docker.types import Mount
from kazoo.client import KazooClient

from serviced_sched.client import Client
from tests.chart.ensemble import stand_in_image, start_member
from tests.chart.helm import CHART, PREFIX, RELEASE, Helm, Manifests
from tests.chart.jobs import Jobs
from tests.chart.pods import NODE_ADDRESS, Node
from tests.support import programs
from tests.support.certificates import CertificateAuthority
from tests.support.containers import remove_cluster

SOCKET = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
SMALL = {"zookeeper.replicas": 1, "scheduler.replicas": 1}


@pytest.fixture(scope="module")
def zookeeper_image(docker_client):
    with stand_in_image(docker_client) as image:
        yield image


@pytest.fixture
def release(new_namespace, tmp_path, docker_client, zookeeper_image, product_image, busybox_image):
    if os.geteuid() or not SOCKET.is_socket():
        programs.missing("Root, with a local engine,", "a pod's files belong to other users")
    helm = Helm("helm", tmp_path, new_namespace("privileged"))
    with ExitStack() as cleanup:
        clusters = set()
        # This runs last, or the workers would start their instances again.
        cleanup.callback(lambda: [remove_cluster(docker_client, each) for each in clusters])
        node = cleanup.enter_context(Node(docker_client, tmp_path, helm.namespace, busybox_image))
        yield Release(helm, node, tmp_path, (zookeeper_image, product_image), clusters)


class _JobsInContainers(Jobs):
    def __init__(self, namespace, node):
        super().__init__(namespace)
        self._node = node

    def make_secrets(self, job):
        pod = self._node.run(Manifests(), job, f"secrets-{secrets.token_hex(3)}")
        return pod.exit_status() == 0


class Release:
    def __init__(self, helm, node, folder, images, clusters):
        self.helm, self.node, self.namespace = helm, node, helm.namespace
        self._folder, self._clusters = folder, clusters
        self._zookeeper_image, self.image = images
        repository, tag = self.image.split(":")
        self.values = {"image": {"repository": repository, "tag": tag}}
        self.rendered = self.client = self.members = self.notes = None

    def deploy(self, values=None, chart=CHART):
        """Installs or upgrades with more values. Of the pods, only the secrets Job runs."""
        self.render(values or {}, chart)
        jobs = _JobsInContainers(self.namespace, self.node)
        arguments = "upgrade", "--install", RELEASE, chart
        output = self.helm.run(*arguments, values=self.values, meanwhile=jobs)
        self.notes = output.partition("NOTES:")[2]

    def render(self, values, chart=CHART):
        self.values |= values
        self.rendered = self.helm.render(self.values, chart=chart)
        for secret in self.rendered.of("Secret"):
            if secret["metadata"]["name"] != f"{PREFIX}-definitions":
                self.rendered.remove(secret)  # The released chart draws new ones each time.

    def issue_certificates(self):
        """Makes the Secrets that `helm.TLS` names."""
        ca, domain = CertificateAuthority(self._folder), f"{self.namespace.name}.svc.cluster.local"
        for name, hosts in {
            "api": [f"{PREFIX}.{domain}", "localhost", "127.0.0.1"],
            "members": [f"*.{PREFIX}-zookeeper.{domain}"],
            "agents": ["agent.test"],
        }.items():
            certificate, key = ca.issue(name, *hosts)
            files = {"tls.crt": certificate, "tls.key": key, "ca.crt": ca.file}
            texts = {entry: path.read_text() for entry, path in files.items()}
            self.namespace.create("Secret", {"metadata": {"name": name}, "stringData": texts})

    def token(self, key="token"):
        name = self.values.get("auth.existingSecret.name", f"{PREFIX}-tokens")
        return self.namespace.secret(name)[key]

    def run(self, kind, component, name=None, **options):
        name = f"{PREFIX}-{component}-{secrets.token_hex(3) if name is None else name}"
        return self.node.run(self.rendered, self.rendered.part(kind, component), name, **options)

    def start_member(self, ordinal):
        return start_member(self.node, self.rendered, self._zookeeper_image, ordinal)

    def start(self, kind="StatefulSet", **options):
        """Starts ZooKeeper and the schedulers at once, as Kubernetes does. Returns the latter."""
        self.members = list(map(self.start_member, self._ordinals("StatefulSet", "zookeeper")))
        ordinals = self._ordinals(kind, "scheduler")
        schedulers = [self.run(kind, "scheduler", ordinal, **options) for ordinal in ordinals]
        for scheduler in schedulers:
            scheduler.wait_until_ready()
        self.call(schedulers[0])
        return schedulers

    def call(self, scheduler):
        """Points `client` at a scheduler, through a forwarded `port`."""
        self.port, self.ca_file = programs.free_port(), self._folder / "api-ca.crt"
        self.node.forward("127.0.0.1", self.port, scheduler)
        if scheduler.url().startswith("https"):
            secret = self.namespace.secret(self.values.get("tls.secret", f"{PREFIX}-api-tls"))
            self.ca_file.write_text(secret["ca.crt"])
            self.client = Client(
                f"https://127.0.0.1:{self.port}", self.token(), ca_file=self.ca_file
            )
        else:
            self.client = Client(scheduler.url(), self.token())
        self.node.callback(self.client.close)
        self.cluster = self.client.status()["cluster"]
        self._clusters.add(self.cluster)

    def open_node_port(self, scheduler):
        """Does what kube-proxy would for the outside Service."""
        [port] = self.namespace.get("Service", f"{PREFIX}-outside")["spec"]["ports"]
        self.node.forward(NODE_ADDRESS, port["nodePort"], scheduler)

    def run_outside(self, *command, mounts=(), **environment):
        """Runs the agent of a host named "outside", whose data folder outlives the container."""
        (data := self._folder / "outside").mkdir(exist_ok=True)
        os.chown(data, 10001, 10001)
        settings = {"NAME": "outside", "NETWORK": "local"}
        settings["LISTEN"] = f"127.0.0.1:{programs.free_port()}"
        return self.node.run_outside(
            self.image,
            command,
            environment={f"SERVICED_SCHED_{k}": v for k, v in settings.items()} | environment,
            mounts=[
                Mount("/var/run/docker.sock", str(SOCKET), "bind"),
                Mount("/var/lib/serviced-sched", str(data), "bind"),
                *mounts,
            ],
            group_add=[str(SOCKET.stat().st_gid)],
        )

    def connect(self, member):
        """Returns a client of ZooKeeper that has the members' certificate, and no password."""
        for name, text in self.namespace.secret(f"{PREFIX}-zookeeper-tls").items():
            (self._folder / f"member-{name}").write_text(text)
        files = {"ca": "ca.crt", "certfile": "tls.crt", "keyfile": "tls.key"}
        paths = {option: str(self._folder / f"member-{name}") for option, name in files.items()}
        client = KazooClient(f"{member.address}:2181", use_ssl=True, **paths)
        self.node.callback(client.close)
        self.node.callback(client.stop)
        client.start(60)
        return client

    def containers(self, docker_client):
        label = f"serviced-sched.cluster={self.cluster}"
        return docker_client.containers.list(filters={"label": label})

    def the_container(self, docker_client):
        [container] = self.containers(docker_client)
        return container

    def _ordinals(self, kind, component):
        return range(self.rendered.part(kind, component)["spec"]["replicas"])
