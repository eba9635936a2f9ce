"""The rendered workers with their network sidecars, on two hosts of the testbed."""

import socket
import threading
from base64 import b64encode
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn

from serviced_sched.cli.kubernetes.admission import make_app
from serviced_sched.cli.launch.addresses import address_towards
from tests.chart.helm import PREFIX
from tests.chart.pods import HostedPod
from tests.support.certificates import CertificateAuthority
from tests.support.cluster_network import Inside, ask_host, who
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

KINDS = {"dind": "StatefulSet", "hostSocket": "DaemonSet"}


DOMAIN = "sched.svc.cluster.local"


class NoKubernetes:
    """The testbed has no route to an API server. Here a pod's token is just its name."""

    def __init__(self, ca):
        self.ca, self._secret = b"", {"data": {"ca.crt": b64encode(ca.file.read_bytes())}}

    def get(self, _kind, _name):
        return self._secret

    def token(self, _account, pod, _node):
        return pod

    def owner_of(self, token):
        return {"username": "worker", "extra": {"authentication.kubernetes.io/pod-name": [token]}}


@contextmanager
def admission(testbed, kubernetes, pair):
    """Stands in for a scheduler's sidecar, on the test's own node. Yields its address."""
    app = make_app(kubernetes, "worker", "pod", lambda name: testbed.join_token(host=name))
    tls = {"ssl_certfile": pair.certificate, "ssl_keyfile": pair.key}
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", **tls))
    address = address_towards([testbed.entry.url])
    with socket.create_server((address, 4979)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("mode", KINDS)
def test_containers_on_two_workers_reach_each_other_and_outlive_the_agents(
    helm, docker_client, product_image, secure_testbed, tmp_path, mode
):
    testbed, (repository, tag) = secure_testbed, product_image.split(":")
    archive = b"".join(docker_client.api.get_image(product_image))
    testbed.bootstrap("scheduler", role="scheduler")
    hosts, pods, running = testbed.add_hosts("a", "b"), {}, {}
    kubernetes = NoKubernetes(ca := CertificateAuthority(tmp_path))

    def start(host):
        engine = {"path": str(host.socket), "group": host.socket.stat().st_gid}
        workers = {"mode": mode, "hostSocket": engine}
        rendered = helm.render(
            {"image": {"repository": repository, "tag": tag}, "workers": workers}
        )
        running[host.name] = pods[host.name].start(rendered, rendered.part(KINDS[mode], "worker"))

    with ExitStack() as stack:
        pair = ca.issue("api", f"{PREFIX}.{DOMAIN}")
        address = stack.enter_context(admission(testbed, kubernetes, pair))
        names = {f"{PREFIX}-scheduler.{DOMAIN}": address}
        for host in hosts:
            host.load(archive)
            pods[host.name] = stack.enter_context(HostedPod(host, tmp_path, kubernetes, names))
            start(host)
        until(lambda: testbed.host_states() == {"a": "ready", "b": "ready"}, 120, "both workers")
        assert {row["address"] for row in testbed.client.hosts()} == {h.address for h in hosts}
        checks = {c["check"]: c["status"] for c in testbed.report("doctor")["checks"]}
        assert (checks["network-path"], checks["network-mtu"]) == ("ok", "ok")

        ingress = {"target": 8000, "published": 8080, "mode": "ingress"}
        app = testbed.deploy(who("web", host="a"), who("db", host="b", ports=[ingress]))
        web = Inside(testbed, app, "web")
        assert until(lambda: web.ask("db")) == ["db", "0", "b", "1", web.address]
        assert until(lambda: ask_host(hosts[0], 8080))[0] == "db"

        # As for imports, the sidecar enters a container by the process id that Docker gives.
        sidecar, _ = running["a"]
        pid = hosts[0].docker.api.inspect_container(web.container.id)["State"]["Pid"]
        inside = sidecar.container.exec_run(f"nsenter --net=/proc/{pid}/ns/net ip address")
        assert f"inet {web.address}/" in inside.output.decode()

        assert [agent.terminate() for _, agent in running.values()] == [0, 0]
        assert web.ask("db")[0] == "db"

        assert sidecar.terminate() == 0
        if mode == "hostSocket":  # the node keeps its containers when its pod is replaced
            start(hosts[0])
        else:
            sidecar.container.start()
        assert until(lambda: web.ask("db"), 90)[0] == "db"
        assert Inside(testbed, app, "web").container.id == web.container.id
