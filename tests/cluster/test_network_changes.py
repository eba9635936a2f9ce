"""An app keeps working while its networks change."""

import pytest

from tests.support.cluster_network import apply_compose, compose_who, constant_requests, on_host
from tests.support.waiting import until

# This proxy answers with status 200 only if it reaches db.
PROXY = (
    "mkdir -p /tmp/cgi-bin; printf '%s\\n' '#!/bin/sh' "
    "'timeout 2 wget -qO /dev/null http://db:8000/ && echo HTTP/1.0 200 OK "
    "|| echo HTTP/1.0 502 Bad' 'echo' > /tmp/cgi-bin/index.cgi; "
    "chmod +x /tmp/cgi-bin/index.cgi; exec httpd -f -p 0.0.0.0:8000 -h /tmp"
)


def app(network):
    def keys(host, delay):
        deploy = {"replicas": 2, "update_config": {"order": "start-first", "delay": delay}}
        return {"networks": [network], "deploy": deploy} | on_host(host)

    # With this delay, an old proxy still runs after every old db has stopped.
    proxy = compose_who(command=["sh", "-c", PROXY], ports=["9090:8000"], **keys("a", "15s"))
    services = {"proxy": proxy, "db": compose_who(**keys("b", "0s"))}
    return {"name": "shop", "services": services, "networks": {network: {}}}


@pytest.mark.full
def test_no_request_fails_while_a_network_is_renamed(cluster, tmp_path):
    roles = {"a": ["scheduler", "worker"], "b": "worker"}
    cluster.add_hosts(*roles)
    cluster.join(*(cluster.launch(name, publish=[], role=role) for name, role in roles.items()))
    apply_compose(cluster, tmp_path, app("back"))
    urls = [f"http://{cluster.hosts['a'].address}:9090/"]
    with constant_requests(urls) as outcomes:
        until(lambda: outcomes[200] >= 10)
    with constant_requests(urls) as outcomes:
        apply_compose(cluster, tmp_path, app("backend"))
    assert set(outcomes) == {200}
