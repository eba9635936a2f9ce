"""What the chart renders, with no cluster."""

import base64
import json
import re

import pytest
import yaml

from serviced_sched import __version__
from serviced_sched.formats.load import load_definitions
from tests.chart.helm import CHART, EXTRAS, MODES, OWN_ENSEMBLE, OWN_SECRET, PREFIX, TLS, Helm

DEFINITIONS = {"definitions.files": {"shop": "services: []"}}


@pytest.mark.parametrize("version", ["helm", "helm3"])
@pytest.mark.parametrize("mode", MODES)
def test_the_chart_passes_a_strict_lint(version, mode, tmp_path):
    values = MODES[mode] and MODES[mode] | EXTRAS | DEFINITIONS
    report = Helm(version, tmp_path).run("lint", "--strict", CHART, values=values)
    assert "0 chart(s) failed" in report


def test_the_default_image_is_of_this_version(helm):
    [scheduler] = helm.render().pods()["scheduler"]["spec"]["containers"]
    assert scheduler["image"] == f"serviced-sched:{__version__}"


def test_the_manuals_first_values_render(helm, tmp_path):
    manual = (CHART.parents[1] / "docs" / "kubernetes.md").read_text()
    values = tmp_path / "first.yaml"
    values.write_text(re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)[0])
    rendered = helm.run("template", "serviced-sched", CHART, "-f", values)
    assert 'requests: {cpu: "0.5", memory: 1Gi}' in rendered


def test_the_manual_lists_every_setting():
    manual = (CHART.parents[1] / "docs" / "kubernetes.md").read_text()
    table = manual.partition("## Values")[2].partition("\n## ")[0]
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", table))))

    def keys(tree):
        for key, value in tree.items():
            yield key
            if isinstance(value, dict) and key != "resources":
                yield from keys(value)

    assert set(keys(yaml.safe_load((CHART / "values.yaml").read_text()))) <= words


@pytest.mark.parametrize("mode", MODES)
def test_no_pod_gets_service_variables_or_an_api_token_and_no_worker_the_tokens(helm, mode):
    pods = helm.render(MODES[mode] | DEFINITIONS).pods()
    assert {"scheduler", "zookeeper", "definitions", "test"} <= pods.keys()
    for name, pod in pods.items():
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["automountServiceAccountToken"] is False
        assert (f"{PREFIX}-tokens" in json.dumps(pod)) == (name not in ("worker", "zookeeper"))


@pytest.mark.parametrize(
    ("own", "source"),
    [
        ({}, (f"{PREFIX}-secret-key", "secret-key")),
        ({"name": "mine", "secretKeyKey": "k"}, ("mine", "k")),
        ({"name": "mine"}, None),
    ],
    ids=["generated", "own", "none"],
)
def test_only_agents_get_the_secrets_key(helm, own, source):
    rendered = helm.render(MODES["dind"] | DEFINITIONS | {"auth.existingSecret": own})
    agents = ("scheduler", "worker") if source else ()
    mounted = {
        name: (volume["secret"]["secretName"], *(i["key"] for i in volume["secret"]["items"]))
        for name, pod in rendered.pods().items()
        for volume in pod["spec"].get("volumes", ())
        if volume["name"] == "secret-key"
    }
    assert mounted == dict.fromkeys(agents, source)
    assert json.dumps(rendered).count("secret-key-file") == len(agents)
    assert (f"{PREFIX}-secret-key" in json.dumps(rendered)) == (not own)


def test_each_pod_gets_only_its_own_keys_and_passwords(helm):
    rendered = helm.render(MODES["dind"] | DEFINITIONS | EXTRAS | TLS)

    def secrets(name):
        sources = [v["secret"] for v in rendered.pods()[name]["spec"]["volumes"] if "secret" in v]
        return {
            f"{source['secretName'].removeprefix(f'{PREFIX}-')}/{item['key']}"
            for source in sources
            for item in source.get("items", [{"key": "*"}])
            if not item["key"].endswith(".crt") and "token" not in item["key"]
        }

    shared = {"agents/tls.key", "passwords/worker-password", "secret-key/secret-key"}
    assert secrets("scheduler") == shared | {"api/tls.key", "passwords/scheduler-password"}
    assert secrets("worker") == shared | {"workers/tls.key"}
    assert (secrets("zookeeper"), secrets("test")) == ({"members/*"}, set())
    assert "http://" not in json.dumps(rendered)
    assert '"HTTP"' not in json.dumps(rendered)
    [endpoint] = rendered.named("ServiceMonitor", PREFIX)["spec"]["endpoints"]
    assert (endpoint["scheme"], endpoint["tlsConfig"]["ca"]["secret"]["name"]) == ("https", "api")


def test_passwords_come_from_an_existing_secret_under_its_own_keys(helm):
    own = {"name": "mine", "schedulerPasswordKey": "s", "workerPasswordKey": "w"}
    rendered = helm.render(OWN_ENSEMBLE | {"auth.existingSecret": own})
    settings = yaml.safe_load(rendered.part("ConfigMap", "scheduler")["data"]["agent.yaml"])
    assert settings["zookeeper-scheduler-password-file"] == "/etc/serviced-sched/passwords/s"
    volumes = {v["name"]: v for v in rendered.pods()["scheduler"]["spec"]["volumes"]}
    assert volumes["passwords"]["secret"]["secretName"] == "mine"


def test_each_service_selects_only_its_own_pods(helm):
    values = {"scheduler.podLabels": {"app.kubernetes.io/component": "mine"}}
    rendered = helm.render(MODES["dind"] | DEFINITIONS | values)
    selected = {
        service["metadata"]["name"].removeprefix(PREFIX): [
            name
            for name, pod in rendered.pods().items()
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        ]
        for service in rendered.of("Service")
    }
    assert selected == {"": ["scheduler"], "-worker": ["worker"], "-zookeeper": ["zookeeper"]}


def test_long_release_names_give_distinct_names_that_fit(helm):
    names = []
    for release in ("a.b" + "c" * 49 + "1", "a.b" + "c" * 49 + "2"):
        rendered = helm.render(MODES["dind"] | DEFINITIONS, release=release)
        assert all(len(s["metadata"]["name"]) <= 52 for s in rendered.of("StatefulSet"))
        names.append({manifest["metadata"]["name"] for manifest in rendered})
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,62}", name) for name in names[0])
    assert not names[0] & names[1]


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        (DEFINITIONS | EXTRAS, set()),
        ({"workers.labels": {"zone": "a"}}, {"worker"}),
        ({"agent.logLevel": "debug"}, {"worker", "scheduler"}),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_concerns(helm, change, restarted):
    values = MODES["dind"] | OWN_SECRET
    before, after = helm.render(values).pods(), helm.render(values | change).pods()
    assert {name for name in before if before[name] != after[name]} == restarted


def zookeepers_callers(rendered):
    rules = rendered.part("NetworkPolicy", "zookeeper")["spec"]["ingress"]
    [peers] = [rule["from"] for rule in rules if {"protocol": "TCP", "port": 2181} in rule["ports"]]
    return [
        peer["ipBlock"]["cidr"]
        if "ipBlock" in peer
        else peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"]
        for peer in peers
    ]


def test_by_default_only_private_addresses_reach_zookeeper_from_outside(helm):
    rendered = helm.render()
    service = rendered.part("Service", "zookeeper-outside")["spec"]
    assert (service["type"], service["externalTrafficPolicy"]) == ("NodePort", "Local")
    assert [port["port"] for port in service["ports"]] == [2181]
    private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"]
    assert zookeepers_callers(rendered) == ["scheduler", *private]


@pytest.mark.parametrize(("mode", "workers"), [("dind", "worker"), ("hostSocket", "10.1.0.0/16")])
def test_workers_in_the_cluster_reach_zookeeper_with_no_outside_service(helm, mode, workers):
    rendered = helm.render(MODES[mode] | {"workers.networks": ["10.1.0.0/16"]})
    assert zookeepers_callers(rendered) == ["scheduler", workers]
    assert {s["spec"].get("type", "ClusterIP") for s in rendered.of("Service")} == {"ClusterIP"}


def test_a_load_balancer_admits_only_the_workers_networks(helm):
    values = {
        "workers.external.service.type": "LoadBalancer",
        "workers.networks": ["10.1.0.0/16", "fd00::/8"],
    }
    service = helm.render(values).part("Service", "zookeeper-outside")
    assert service["spec"]["loadBalancerSourceRanges"] == ["10.1.0.0/16"]


def test_an_external_ensemble_replaces_the_bundled_one(helm):
    rendered = helm.render(OWN_ENSEMBLE)
    assert not [m for m in rendered if "zookeeper" in m["metadata"]["name"]]
    settings = yaml.safe_load(rendered.part("ConfigMap", "scheduler")["data"]["agent.yaml"])
    assert settings["zookeeper"] == "zk1.test:2181,zk2.test"


@pytest.mark.parametrize(
    ("values", "credentials"),
    [({}, (f"{PREFIX}-tokens", "metrics-token")), (OWN_SECRET, ("mine", "m"))],
)
def test_prometheus_is_given_the_metrics_token(helm, values, credentials):
    [endpoint] = helm.render(EXTRAS | values).named("ServiceMonitor", PREFIX)["spec"]["endpoints"]
    given = endpoint["authorization"]["credentials"]
    assert (given["name"], given["key"]) == credentials


def test_an_existing_secret_needs_no_metrics_token(helm):
    rendered = helm.render({"auth.existingSecret.name": "mine"})
    assert not rendered.of("Secret")
    assert "metrics-token" not in json.dumps(rendered)


def test_the_nested_daemon_has_no_tcp_listener_and_its_files_keep_their_group(helm):
    pod = helm.render(MODES["dind"]).pods()["worker"]["spec"]
    [daemon] = [each for each in pod["initContainers"] if each["name"] == "docker"]
    assert "command" not in daemon
    assert daemon["args"][0] == "dockerd"
    assert [a for a in daemon["args"] if "://" in a] == ["--host=unix:///run/engine/docker.sock"]
    assert "fsGroup" not in pod.get("securityContext", {})


def test_a_zero_reserve_and_a_large_group_id_survive_helm(helm):
    dind = helm.render(MODES["dind"] | {"workers.reserveCpu": 0})
    assert yaml.safe_load(dind.part("ConfigMap", "worker")["data"]["agent.yaml"]).items() >= {
        ("reserve-cpu", 0),
        ("reserve-memory", "256M"),
    }
    for group in (0, 1234567890):
        pod = helm.render(MODES["hostSocket"] | {"workers.hostSocket.group": group}).pods()
        assert pod["worker"]["spec"]["securityContext"]["supplementalGroups"] == [group]


def worker_settings(rendered):
    return yaml.safe_load(rendered.part("ConfigMap", "worker")["data"]["agent.yaml"])


@pytest.mark.parametrize(
    ("mode", "sharing", "mtu"),
    [("dind", "shareProcessNamespace", 1320), ("hostSocket", "hostPID", None)],
)
def test_workers_get_a_network_sidecar_that_sees_dockers_processes(helm, mode, sharing, mtu):
    rendered = helm.render(MODES[mode])
    pod, settings = rendered.pods()["worker"]["spec"], worker_settings(rendered)
    sidecar, [agent] = pod["initContainers"][0], pod["containers"]
    assert (settings["network"], settings["network-sidecar"]) == ("wireguard", True)
    assert (settings.get("network-mtu"), pod[sharing]) == (mtu, True)
    assert (sidecar["image"], sidecar["restartPolicy"]) == (agent["image"], "Always")
    assert sidecar["securityContext"]["privileged"]
    assert agent["securityContext"]["runAsNonRoot"]
    secrets = {volume["name"] for volume in pod["volumes"] if "secret" in volume}
    assert secrets.isdisjoint(mount["name"] for mount in sidecar["volumeMounts"])

    local = helm.render(MODES[mode] | {"workers.clusterNetwork.kind": "local"})
    pod = local.pods()["worker"]["spec"]
    assert [key for key in worker_settings(local) if "network" in key] == ["network"]
    assert sharing not in pod
    assert "network" not in [each["name"] for each in pod.get("initContainers", ())]


def test_only_workers_reach_the_tunnel_and_ingress_ports_get_a_service(helm):
    published = {"type": "LoadBalancer", "ports": [{"port": 80}, {"port": 53, "protocol": "UDP"}]}
    values = {
        "workers.clusterNetwork": {"kind": "vxlan", "port": 6000, "mtu": 1200},
        "workers.dind.service": published,
        "networkPolicy.publishedFrom": [{"ipBlock": {"cidr": "10.1.0.0/16"}}],
    }
    rendered = helm.render(MODES["dind"] | values)
    wanted = {"network": "vxlan", "network-port": 6000, "network-mtu": 1200}
    assert worker_settings(rendered).items() >= wanted.items()
    policy = rendered.part("NetworkPolicy", "worker")["spec"]
    tunnel, rest = policy["ingress"]
    assert tunnel["ports"] == [{"protocol": "UDP", "port": port} for port in (6000, 6001)]
    assert tunnel["from"] == [{"podSelector": policy["podSelector"]}]
    assert [(p["protocol"], p.get("port"), p.get("endPort")) for p in rest["ports"]] == [
        ("TCP", None, None),
        ("UDP", 1, 5999),
        ("UDP", 6003, 65535),
    ]
    assert rest["from"][1:] == values["networkPolicy.publishedFrom"]
    service = rendered.part("Service", "published")["spec"]
    assert service["selector"] == policy["podSelector"]["matchLabels"]
    assert [(p["port"], p["protocol"]) for p in service["ports"]] == [(80, "TCP"), (53, "UDP")]


def definition_files(rendered):
    data = rendered.part("Secret", "definitions")["data"]
    return {name: base64.b64decode(text) for name, text in data.items()}


def test_a_definition_given_as_a_string_arrives_byte_for_byte(helm):
    text = " # é \r\nx-a: {v: 1.10, n: 12345678901234567890, t: '{{ .Release.Name }} $(A)'}\n\n"
    rendered = helm.render({"definitions.files": {"shop": text}})
    assert definition_files(rendered) == {"shop.yaml": text.encode()}


def test_a_definition_given_as_a_map_means_what_the_same_file_would(helm, tmp_path):
    text = """{app: shop, services: [{name: web, image: web, memory: 1073741824, cpu: 0.5,
        ports: [80, "22:22"], environment: {V: "1.10", T: "{{ .Release.Name }} <&>"}}]}"""
    [(name, data)] = definition_files(
        helm.render(f"definitions: {{files: {{service: {text}}}}}")
    ).items()
    (tmp_path / name).write_bytes(data)
    (tmp_path / "typed.yaml").write_text(text)
    rendered, typed = (load_definitions([tmp_path / file])[0] for file in (name, "typed.yaml"))
    assert rendered.services == typed.services
