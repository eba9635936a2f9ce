"""The rendered workers with their network sidecars, on two hosts of the testbed."""

from contextlib import ExitStack

import pytest

from tests.chart.pods import HostedPod
from tests.support.cluster_network import Inside, ask_host, who
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

KINDS = {"dind": "StatefulSet", "hostSocket": "DaemonSet"}


@pytest.mark.parametrize("mode", KINDS)
def test_containers_on_two_workers_reach_each_other_and_outlive_the_agents(
    helm, docker_client, product_image, testbed, tmp_path, mode
):
    repository, tag = product_image.split(":")
    archive = b"".join(docker_client.api.get_image(product_image))
    testbed.start("scheduler", role="scheduler")
    hosts, pods, running = testbed.add_hosts("a", "b"), {}, {}

    def start(host):
        socket = {"path": str(host.socket), "group": host.socket.stat().st_gid}
        rendered = helm.render(
            {
                "image": {"repository": repository, "tag": tag},
                "agent.root": testbed.root,
                "zookeeper": {"enabled": False, "authentication": False},
                "zookeeper.externalServers": [testbed.zookeeper.address],
                "workers": {"mode": mode, "hostSocket": socket},
            }
        )
        running[host.name] = pods[host.name].start(rendered, rendered.part(KINDS[mode], "worker"))

    with ExitStack() as stack:
        for host in hosts:
            host.load(archive)
            pods[host.name] = stack.enter_context(HostedPod(host, tmp_path))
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
