"""Bad values are refused, naming the setting."""

import pytest

from tests.chart.helm import CHART, EXTRAS, MODES, NO_RBAC, OWN_ENSEMBLE, Helm

# In each case, the last value is the bad one.
OUTSIDE_THE_SCHEMA = [
    {"workers.mode": "docker"},
    {"workers.external.addresses": ["sched.test"]},
    {"workers.networks": ["10.0.0.300/8"]},
    {"workers.pool": "a b"},
    {"workers.labels": {"version": 1.1}},
    {"workers.namedResources": {"licences": 0.5}},
    {"workers.namedResources": {"memory": 1}},
    {"workers.dind.memory": "4"},
    {"workers.dind.cores": 0},
    {"workers.hostSocket.group": "docker"},
    {"workers.hostSocket.port": 80},
    {"workers.clusterNetwork.kind": "overlay"},
    {"workers.clusterNetwork.port": 65535},
    {"workers.clusterNetwork.mtu": 100},
    {"scheduler.replicas": 0},
    {"scheduler.resources.limits.memory": "1GB"},
    {"zookeeper.replicas": 2},
    {"zookeeper.enabled": False, "zookeeper.externalServers": ["zk1:2181,zk2:2181"]},
    {"zookeeper.enabled": False, "zookeeper.externalServers": ["zk1:70000"]},
    {"zookeeper.persistence.size": 8},
    {"image.tag": 1.1},
    {"image.repository": "sched:1.0"},
    {"agent.logLevel": "loud"},
    {"agent.root": "sched"},
    {"fullnameOverride": "a" * 43},
    {"definitions.files.shop": ["web"]},
]
BAD_COMBINATIONS = [
    ({"zookeeper.enabled": False}, "zookeeper.externalServers"),
    ({"zookeeper.externalServers": ["zk1"]}, "zookeeper.externalServers"),
    ({"zookeeper.resources.limits.memory": "512Mi"}, "zookeeper.heapMegabytes"),
    ({"agent.sessionTimeoutSeconds": 61}, "agent.sessionTimeoutSeconds"),
    ({"agent.root": "/zookeeper/a"}, "agent.root"),
    ({"networkPolicy.enabled": False, "workers.networks": ["10.0.0.0/8"]}, "networkPolicy.enabled"),
    (MODES["dind"] | EXTRAS | {"networkPolicy.enabled": False}, "networkPolicy.apiFrom"),
    ({"workers.mode": "hostSocket"}, "workers.hostSocket.group"),
    ({"workers.pool": "big"}, "workers.pool"),
    (MODES["dind"] | {"workers.external.service.nodePort": 32181}, "workers.external.service"),
    (
        {"workers.external.service.type": "LoadBalancer", "workers.networks": ["fd00::/8"]},
        "workers.networks",
    ),
    (MODES["dind"] | {"workers.dind.extraArgs": ["-Htcp://127.0.0.1"]}, "workers.dind.extraArgs"),
    ({"scheduler.extraEnv": [{"name": "SERVICED_SCHED_NAME"}]}, "scheduler.extraEnv"),
    ({"auth.existingSecret.secretKeyKey": "key"}, "auth.existingSecret.name"),
    (
        {"auth.existingSecret": {"name": "mine", "secretKeyKey": "token"}},
        "auth.existingSecret.secretKeyKey",
    ),
    ({"auth.existingSecret.tokenKey": "admin"}, "auth.existingSecret.name"),
    ({"auth.existingSecret.name": "demo-serviced-sched-tokens"}, "auth.existingSecret.name"),
    (
        {"auth.existingSecret": {"name": "mine", "metricsTokenKey": "token"}},
        "auth.existingSecret.metricsTokenKey",
    ),
    (
        {"auth.existingSecret": {"name": "mine", "schedulerPasswordKey": "s"}},
        "auth.existingSecret.workerPasswordKey",
    ),
    (
        {
            "auth.existingSecret": {
                "name": "a",
                "schedulerPasswordKey": "s",
                "workerPasswordKey": "token",
            }
        },
        "auth.existingSecret.workerPasswordKey",
    ),
    ({"agent.root": "/" + "a" * 64}, "agent.root"),
    ({"zookeeper.tls.clientSecret": "agents"}, "zookeeper.tls.secret"),
    (MODES["dind"] | {"tls": {"secret": "api", "workerSecret": "workers"}}, "tls.workerSecret"),
    ({"image.repository": ""}, "image.repository"),
    ({"image.repository": "serviced-sched"}, "image.repository"),
    ({"zookeeper.authentication": False}, "zookeeper.authentication"),
    (OWN_ENSEMBLE | {"zookeeper.tls.secret": ""}, "zookeeper.insecure"),
    (EXTRAS | {"workers.networks": []}, "workers.networks"),
    ({"workers.clusterNetwork.kind": "vxlan"}, "workers.clusterNetwork"),
    (
        MODES["dind"] | {"workers.clusterNetwork": {"kind": "local", "mtu": 1200}},
        "workers.clusterNetwork.kind",
    ),
    (
        MODES["dind"] | {"workers.clusterNetwork.kind": "vxlan", "ipFamily": "IPv6"},
        "workers.clusterNetwork.kind",
    ),
    (MODES["hostSocket"] | {"workers.hostSocket.port": 4983}, "workers.hostSocket.port"),
    (
        MODES["dind"] | {"workers.extraEnv": [{"name": "SERVICED_SCHED_DNS", "value": "false"}]},
        "workers.extraEnv",
    ),
    ({"workers.dind.service.ports": [{"port": 80}]}, "workers.dind.service.ports"),
    ({"networkPolicy.publishedFrom": [{"podSelector": {}}]}, "networkPolicy.publishedFrom"),
    ({"ingress.enabled": True}, "ingress.host"),
    ({"definitions.prune": True}, "definitions.prune"),
    ({"definitions.files": {"a/b": "services: []"}}, "definitions.files"),
]


@pytest.fixture(params=["helm", pytest.param("helm3", marks=pytest.mark.full)])
def helm(request, tmp_path):
    return Helm(request.param, tmp_path)


@pytest.mark.parametrize("values", OUTSIDE_THE_SCHEMA, ids=lambda values: [*values][-1])
def test_a_value_outside_the_schema_is_refused(helm, values):
    refusal = helm.refusal(values)
    assert "schema" in refusal
    assert [*values][-1] in refusal.replace("/", ".")


@pytest.mark.parametrize("path", ["replicaCount", "scheduler.replica", "workers.dind.image.name"])
def test_an_unknown_key_is_refused(helm, path):
    assert f"'{path.rpartition('.')[2]}' not allowed" in helm.refusal({path: 1})


@pytest.mark.parametrize(
    ("values", "setting"), BAD_COMBINATIONS, ids=[s for _, s in BAD_COMBINATIONS]
)
def test_a_bad_combination_is_refused(helm, values, setting):
    assert f"\n{setting}: " in helm.refusal(values)


@pytest.mark.full
@pytest.mark.parametrize(
    ("values", "setting"),
    [
        (OWN_ENSEMBLE | {"zookeeper.authentication": False}, "zookeeper.insecure"),
        ({"zookeeper.insecure": True}, "zookeeper.insecure"),
        ({"tls": {"secret": "api", "extraHosts": ["a.test"]}}, "tls.extraHosts"),
        (MODES["dind"] | {"workers.external.addresses": ["a:1"]}, "workers.external.addresses"),
        (MODES["dind"] | {"workers.dind.extraArgs": ["--cgroup-parent=/a"]}, "extraArgs"),
        ({"service.type": "NodePort", "workers.networks": ["10.0.0.0/8"]}, "networkPolicy.apiFrom"),
        (NO_RBAC | {"tls.secret": ""}, "tls.secret"),
        (NO_RBAC | {"zookeeper.tls": {}}, "zookeeper.tls.secret"),
        (NO_RBAC | {"auth.existingSecret": {"name": "mine"}}, "auth.existingSecret"),
        (NO_RBAC | {"workers.external.addresses": []}, "workers.external.addresses"),
    ],
)
def test_a_security_setting_that_would_not_work_is_refused(helm, values, setting):
    assert f"{setting}: " in helm.refusal(values)


@pytest.mark.full
def test_workers_on_nodes_need_a_kubernetes_whose_tokens_name_the_node(helm):
    arguments = ("template", "demo", CHART, "--kube-version=1.29.9")
    assert "needs Kubernetes 1.30" in helm.run(
        *arguments, values=MODES["hostSocket"], succeeds=False
    )


def test_the_node_port_may_be_opened_to_all_by_saying_so(helm):
    rendered = helm.render({"networkPolicy.enabled": False, "workers.networks": ["0.0.0.0/0"]})
    assert not rendered.of("NetworkPolicy")


def test_a_release_that_cannot_name_a_service_is_refused(helm):
    assert "fullnameOverride: " in helm.refusal({}, release="1st")


@pytest.mark.parametrize(
    ("entry", "path"),
    [
        ("environment: {VERSION: 1.10}", "environment.VERSION"),
        ("environment: {NO: way}", "environment"),
        ("command: [echo, no]", "command[1]"),
        ("configs: [{target: /a, content: a, mode: 0644}]", "configs[0].mode"),
    ],
)
def test_text_that_helm_has_altered_is_refused(helm, entry, path):
    values = f"definitions: {{files: {{shop: {{services: [{{name: web, {entry}}}]}}}}}}"
    assert f"definitions.files.shop.services[0].{path}: Helm read" in helm.refusal(values)
