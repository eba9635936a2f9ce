"""What the chart renders, with no cluster."""

import base64
import json
import re
from pathlib import Path

import pytest
import yaml

from serviced_sched import __version__
from serviced_sched.formats.load import load_definitions
from serviced_sched.runtime.blob_folder import BlobFolder
from tests.chart.helm import (
    CHART,
    EXTRAS,
    MODES,
    NO_RBAC,
    OWN_ENSEMBLE,
    OWN_SECRET,
    PREFIX,
    TLS,
    Helm,
)

DEFINITIONS = {"definitions.files": {"shop": "services: []"}}


@pytest.mark.parametrize("version", ["helm", "helm3"])
@pytest.mark.parametrize("mode", MODES)
def test_the_chart_passes_a_strict_lint(version, mode, tmp_path):
    values = MODES[mode] and MODES[mode] | EXTRAS | DEFINITIONS
    report = Helm(version, tmp_path).run("lint", "--strict", CHART, values=values)
    assert "0 chart(s) failed" in report


def test_the_image_has_no_default_repository_and_is_of_this_version(helm):
    assert yaml.safe_load((CHART / "values.yaml").read_text())["image"]["repository"] == ""
    [scheduler] = helm.render().pods()["scheduler"]["spec"]["containers"]
    assert scheduler["image"] == f"registry.test/serviced-sched:{__version__}"


def test_the_schedulers_keep_images_on_a_claim_and_nothing_else_there(helm):
    objects = yaml.safe_load_all(helm.run("template", "shop", CHART, values={}))
    [workload] = (
        each["spec"]
        for each in objects
        if each and each["kind"] == "StatefulSet" and each["metadata"]["name"].endswith("scheduler")
    )
    [claim], [scheduler] = (
        workload["volumeClaimTemplates"],
        workload["template"]["spec"]["containers"],
    )
    mounts = {each["name"]: each["mountPath"] for each in scheduler["volumeMounts"]}
    folder = BlobFolder.of_agent(Path(mounts["state"]), "scheduler-0")
    assert mounts[claim["metadata"]["name"]] == str(folder.path.parent)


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


def entries_mounted(rendered):
    """Returns, for each container, the Secrets' entries and the account token that it mounts."""

    def entries(volume):
        for source in volume.get("projected", {}).get("sources", [volume]):
            if "serviceAccountToken" in source:
                yield "account"
            if secret := source.get("secret"):
                name = secret.get("name", secret.get("secretName")).removeprefix(f"{PREFIX}-")
                yield from (f"{name}/{i['key']}" for i in secret.get("items", [{"key": "*"}]))

    return {
        container["name"]: {
            entry
            for volume in pod["spec"]["volumes"]
            if volume["name"] in [mount["name"] for mount in container["volumeMounts"]]
            for entry in entries(volume)
            if not entry.endswith(".crt")
        }
        for pod in rendered.pods().values()
        for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    }


def scheduler_settings(rendered):
    return yaml.safe_load(rendered.part("ConfigMap", "scheduler")["data"]["agent.yaml"])


PASSWORDS = {"passwords/scheduler-password", "passwords/worker-password"}


@pytest.mark.parametrize("mode", MODES)
def test_each_container_gets_only_the_credentials_that_it_needs(helm, mode):
    rendered = helm.render(MODES[mode] | DEFINITIONS)
    for pod in rendered.pods().values():
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["automountServiceAccountToken"] is False
    api, members = {"tokens/token", "api-tls/tls.key"}, {"zookeeper-tls/tls.key"}
    joining = {"worker": {"account"}, "admission": api}
    assert {name: found for name, found in entries_mounted(rendered).items() if found} == {
        "scheduler": api | members | PASSWORDS | {"secret-key/secret-key", "tokens/metrics-token"},
        "zookeeper": members,
        "secrets": {"account"},
        "apply": {"tokens/token", "definitions/*"},
        "doctor": {"tokens/token"},
    } | ({"address": {"account"}} if mode == "external" else joining)
    assert f"{PREFIX}-worker" not in json.dumps(rendered.of("RoleBinding"))


def test_rendering_twice_gives_the_same_output_and_no_generated_secret(helm):
    values = MODES["dind"] | EXTRAS
    assert (first := helm.render(values)) == helm.render(values)
    assert not first.of("Secret")
    templates = "".join(p.read_text() for p in (CHART / "templates").rglob("*") if p.is_file())
    assert not re.findall(r"\b(?:rand[A-Z]\w*|gen[A-Z]\w*|uuidv4)\b", templates)


@pytest.mark.parametrize("values", [{}, {"auth.existingSecret.name": "mine"}], ids=str)
def test_the_cluster_is_encrypted_and_authenticated_without_being_asked(helm, values):
    rendered = helm.render(values | DEFINITIONS)
    wanted = ["tls-cert", "secret-key", "zookeeper-ca", "zookeeper-cert"]
    wanted += ["zookeeper-scheduler-password", "zookeeper-worker-password"]
    assert {f"{name}-file" for name in wanted} <= scheduler_settings(rendered).keys()
    assert entries_mounted(rendered)["scheduler"] >= PASSWORDS
    assert not re.findall(r'http://|"HTTP"|insecure', json.dumps(rendered))
    members = rendered.part("ConfigMap", "zookeeper")["data"]["zoo.cfg"].splitlines()
    assert {"sslQuorum=true", "ssl.clientAuth=need", "ssl.quorum.clientAuth=need"} <= set(members)
    assert not [line for line in members if line.startswith("clientPort")]
    [exposed] = [s["spec"] for s in rendered.of("Service") if s["spec"].get("type") == "NodePort"]
    assert exposed["selector"]["app.kubernetes.io/component"] == "scheduler"
    assert callers(rendered, "zookeeper", 2181) == ["scheduler"]


def test_secrets_of_ones_own_need_no_role_and_no_job(helm):
    rendered = helm.render(NO_RBAC)
    assert not rendered.of("Role", "RoleBinding", "ServiceAccount", "Job", "Secret")
    own = {"mine/token", "mine/key", "mine/s", "mine/w", "api/tls.key", "agents/tls.key"}
    mounted = entries_mounted(rendered)
    assert (mounted["scheduler"], mounted["zookeeper"]) == (own, {"members/tls.key"})
    assert "metrics-token" not in json.dumps(rendered)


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
    assert selected == {
        "": ["scheduler"],
        "-scheduler": ["scheduler"],
        "-worker": ["worker"],
        "-zookeeper": ["zookeeper"],
    }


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


def callers(rendered, component, port):
    """Returns None if the NetworkPolicy admits everyone."""
    rules = rendered.part("NetworkPolicy", component)["spec"]["ingress"]
    [rule] = [rule for rule in rules if {"protocol": "TCP", "port": port} in rule["ports"]]

    def describe(peer):
        if "podSelector" in peer:
            return peer["podSelector"]["matchLabels"].get("app.kubernetes.io/component", "release")
        return peer["ipBlock"]["cidr"] if "ipBlock" in peer else peer["namespaceSelector"]

    return [describe(peer) for peer in rule["from"]] if "from" in rule else None


@pytest.mark.parametrize(
    ("networks", "policy", "admitted"),
    [([], "Cluster", None), (["10.1.0.0/16"], "Local", ["release", {}, "10.1.0.0/16"])],
)
def test_the_node_port_keeps_callers_addresses_only_to_filter_them(
    helm, networks, policy, admitted
):
    rendered = helm.render({"workers.networks": networks})
    assert rendered.part("Service", "outside")["spec"]["externalTrafficPolicy"] == policy
    assert callers(rendered, "scheduler", 4980) == admitted


@pytest.mark.parametrize(("mode", "workers"), [("dind", "worker"), ("hostSocket", "10.1.0.0/16")])
def test_workers_in_the_cluster_reach_the_schedulers_and_not_zookeeper(helm, mode, workers):
    rendered = helm.render(MODES[mode] | EXTRAS)
    assert callers(rendered, "zookeeper", 2181) == ["scheduler"]
    assert callers(rendered, "scheduler", 4979) == [workers]
    assert ("10.1.0.0/16" in callers(rendered, "scheduler", 4980)) == (mode == "hostSocket")
    assert {s["spec"].get("type", "ClusterIP") for s in rendered.of("Service")} == {"ClusterIP"}


@pytest.mark.parametrize(
    ("networks", "ranges"),
    [
        (["10.1.0.0/16", "fd00::/8"], ["10.1.0.0/16"]),
        ([], ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]),
    ],
)
def test_a_load_balancer_admits_only_the_workers_networks(helm, networks, ranges):
    values = {"workers.external.service.type": "LoadBalancer", "workers.networks": networks}
    service = helm.render(values).part("Service", "outside")
    assert service["spec"]["loadBalancerSourceRanges"] == ranges


def test_an_external_ensemble_replaces_the_bundled_one(helm):
    rendered = helm.render(OWN_ENSEMBLE)
    assert not [m for m in rendered if "zookeeper" in m["metadata"]["name"]]
    settings = scheduler_settings(rendered)
    assert settings["zookeeper"] == "zk1.test:2181,zk2.test"
    assert ("zookeeper-ca-file" in settings, "zookeeper-cert-file" in settings) == (True, False)


@pytest.mark.parametrize(
    ("values", "credentials", "ca"),
    [
        (
            {"auth.existingSecret.name": "a"},
            (f"{PREFIX}-tokens", "metrics-token"),
            f"{PREFIX}-api-tls",
        ),
        (OWN_SECRET | TLS, ("mine", "m"), "api"),
    ],
)
def test_prometheus_and_the_ingress_use_https(helm, values, credentials, ca):
    rendered = helm.render(EXTRAS | values)
    monitor = rendered.named("ServiceMonitor", PREFIX)["spec"]
    [endpoint] = monitor["endpoints"]
    assert endpoint["honorLabels"]
    given = endpoint["authorization"]["credentials"]
    assert (given["name"], given["key"]) == credentials
    assert (endpoint["scheme"], endpoint["tlsConfig"]["ca"]["secret"]["name"]) == ("https", ca)
    labels = monitor["selector"]["matchLabels"].items()
    [service] = [s for s in rendered.of("Service") if labels <= s["metadata"]["labels"].items()]
    assert [port["name"] for port in service["spec"]["ports"]] == [endpoint["port"]]
    assert "HTTPS" in rendered.named("Ingress", PREFIX)["metadata"]["annotations"].values()


def test_the_nested_daemon_has_no_tcp_listener_and_its_files_keep_their_group(helm):
    pod = helm.render(MODES["dind"]).pods()["worker"]["spec"]
    [daemon] = [each for each in pod["initContainers"] if each["name"] == "docker"]
    assert daemon["command"][2].endswith('exec dockerd-entrypoint.sh dockerd "$@"\n')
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


def test_named_resources_reach_the_workers_as_whole_numbers(helm):
    amounts = {"no": 0, "bandwidth": 10**10}
    rendered = helm.render(MODES["dind"] | {"workers.namedResources": amounts})
    assert worker_settings(rendered)["resources"] == amounts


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
    assert not entries_mounted(rendered)["network"]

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
