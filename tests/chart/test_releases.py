"""Installs, upgrades and uninstalls against a real API server.

The secrets Job's command runs in this process, under its Role. For the other hooks the tests only
report an outcome, as Kubernetes would; test_containers.py runs them.
"""

from itertools import count

import pytest

from tests.chart.helm import (
    CHART,
    EXTRAS,
    MODES,
    OWN_ENSEMBLE,
    OWN_SECRET,
    PREFIX,
    RELEASE,
    TLS,
    Helm,
    delete_as_advised,
    released_chart,
)
from tests.chart.jobs import Jobs
from tests.support.kubernetes import RESOURCES

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
TOKENS, KEY, PASSWORDS = f"{PREFIX}-tokens", f"{PREFIX}-secret-key", f"{PREFIX}-passwords"
GENERATED = {TOKENS, KEY, PASSWORDS, f"{PREFIX}-api-tls", f"{PREFIX}-zookeeper-tls"}
NODE_PORTS = count(30001)  # Kubernetes chooses these last.
DEFINITIONS = {"definitions.files": {"shop": "services: [{name: web, image: web}]"}}


@pytest.fixture(params=["helm", "helm3"])
def helm(request, new_namespace, tmp_path):
    return Helm(request.param, tmp_path, new_namespace("privileged"))


def contents(namespace):
    return {
        (kind, found["metadata"]["name"])
        for kind in RESOURCES
        for found in namespace.all(kind, labelSelector="owner!=helm")
    }


def secrets(namespace):
    found = namespace.all("Secret", labelSelector="owner!=helm")
    return {secret["metadata"]["name"]: secret["data"] for secret in found}


def workloads(namespace):
    found = [workload for kind in WORKLOADS for workload in namespace.all(kind)]
    return {w["metadata"]["name"].removeprefix(f"{PREFIX}-"): w for w in found}


def restarted(before, namespace):
    now = workloads(namespace)
    return {n for n in before if before[n]["spec"]["template"] != now[n]["spec"]["template"]}


def test_the_defaults_install_as_restricted_pods_with_distinct_keys(new_namespace, tmp_path):
    namespace = new_namespace("restricted")
    helm = Helm("helm", tmp_path, namespace)
    assert "WARNING" not in helm.deploy()
    installed, kept = workloads(namespace), secrets(namespace)
    assert {n: w["spec"]["replicas"] for n, w in installed.items()} == {
        "scheduler": 2,
        "zookeeper": 3,
    }
    assert [namespace.refusal_of(workload) for workload in installed.values()] == [None, None]
    assert kept.keys() == GENERATED
    values = [value for data in kept.values() for value in data.values()]
    assert len(set(values)) == len(values) == 13


@pytest.mark.full
def test_neither_an_upgrade_nor_a_new_install_changes_a_key(helm):
    helm.deploy()
    namespace = helm.namespace
    installed, kept = workloads(namespace), secrets(namespace)
    helm.deploy()
    assert secrets(namespace) == kept
    assert not restarted(installed, namespace)

    helm.run("uninstall", RELEASE)
    assert contents(namespace) == {("Secret", name) for name in GENERATED}
    helm.deploy()
    assert secrets(namespace) == kept


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("own", [{}, OWN_ENSEMBLE | OWN_SECRET], ids=["bundled", "own"])
def test_each_mode_installs_upgrades_and_uninstalls(helm, mode, own):
    namespace, values = helm.namespace, MODES[mode] | EXTRAS | DEFINITIONS | own
    secret, jobs = "mine" if own else TOKENS, Jobs(namespace)
    if own:
        data = {"admin": "a" * 32, "m": "m" * 32}
        namespace.create("Secret", {"metadata": {"name": secret}, "stringData": data})
    before = contents(namespace)
    rendered = helm.render(values, "--no-hooks")

    helm.deploy(values, meanwhile=jobs)
    kept = {
        ("Secret", n) for n in GENERATED - ({TOKENS, f"{PREFIX}-zookeeper-tls"} if own else set())
    }
    listed = {(m["kind"], m["metadata"]["name"]) for m in rendered}
    assert contents(namespace) - before == listed | kept
    assert {"Ingress", "NetworkPolicy", "ServiceMonitor"} <= {m["kind"] for m in rendered}
    installed, tokens = workloads(namespace), namespace.get("Secret", secret)["data"]
    assert ("worker" in installed, "zookeeper" in installed) == (mode != "external", not own)
    assert not any(map(namespace.refusal_of, installed.values()))

    helm.deploy(values, meanwhile=jobs)
    assert not restarted(installed, namespace)
    helm.deploy(values | {"agent.logFormat": "json"}, meanwhile=jobs)
    assert restarted(installed, namespace) == installed.keys() - {"zookeeper"}
    assert namespace.get("Secret", secret)["data"] == tokens
    assert len(jobs.ended) == 3

    helm.run("uninstall", RELEASE)
    assert contents(namespace) == before | kept


@pytest.mark.full
@pytest.mark.parametrize("mode", ["dind", "hostSocket"])
def test_only_workers_need_more_than_the_restricted_level(new_namespace, tmp_path, mode):
    namespace = new_namespace("restricted")
    pods = Helm("helm", tmp_path).render(MODES[mode] | DEFINITIONS)
    refusals = {
        workload["metadata"]["name"].removeprefix(f"{PREFIX}-"): namespace.refusal_of(workload)
        for workload in pods.of(*WORKLOADS, "Job", "Pod")
    }
    assert "violates PodSecurity" in refusals.pop("worker")
    assert refusals == dict.fromkeys(["scheduler", "zookeeper", "secrets", "definitions", "test"])


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reuse", [[], ["--reuse-values"]], ids=["new values", "old values"])
def test_an_upgrade_from_the_released_chart_waits_for_its_step_and_keeps_the_secrets(
    helm, tmp_path, mode, reuse
):
    values = MODES[mode] or {"workers.external.service.nodePort": next(NODE_PORTS)}
    helm.run("install", RELEASE, released_chart(tmp_path), values=values)
    installed, old = contents(helm.namespace), secrets(helm.namespace)
    assert old.keys() == {TOKENS, KEY, PASSWORDS}

    advice = helm.run("upgrade", RELEASE, CHART, *reuse, values=values, succeeds=False)
    assert ("cuts\neach outside worker off" in advice) == (mode == "external")
    assert contents(helm.namespace) == installed
    delete_as_advised(helm.namespace, advice)
    helm.run("upgrade", RELEASE, CHART, *reuse, values=values)
    assert secrets(helm.namespace).items() >= old.items()
    assert secrets(helm.namespace).keys() == GENERATED
    assert not any(map(helm.namespace.refusal_of, workloads(helm.namespace).values()))
    if mode == "external":
        return
    worker = workloads(helm.namespace)["worker"]
    assert worker["spec"]["template"]["spec"]["initContainers"][0]["name"] == "network"
    settings = helm.namespace.get("ConfigMap", f"{PREFIX}-worker")["data"]["agent.yaml"]
    assert "network: wireguard\nnetwork-port: 4981\n" in settings


@pytest.mark.full
def test_a_rollback_to_the_released_chart_and_back_changes_no_key(new_namespace, tmp_path):
    helm = Helm("helm", tmp_path, new_namespace("privileged"))  # Helm 3 refuses such a rollback.
    helm.run("install", RELEASE, released_chart(tmp_path))
    delete_as_advised(helm.namespace, helm.deploy(succeeds=False))
    helm.deploy()
    kept = secrets(helm.namespace)
    for revision in "1", "2":
        helm.run("rollback", RELEASE, revision)
        assert secrets(helm.namespace) == kept


@pytest.mark.full
def test_the_mode_can_change_and_the_node_port_stays_the_same(helm):
    def node_port():
        service = helm.namespace.get("Service", f"{PREFIX}-outside")
        return service["spec"]["ports"][0]["nodePort"]

    helm.deploy()
    port = node_port()
    helm.deploy({"scheduler.replicas": 3})
    assert node_port() == port
    for mode, kinds in [("dind", {"StatefulSet"}), ("hostSocket", {"DaemonSet"})]:
        helm.deploy(MODES[mode])
        found = {kind for kind, name in contents(helm.namespace) if name == f"{PREFIX}-worker"}
        assert found & set(WORKLOADS) == kinds


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
def test_the_optional_settings_make_valid_objects(helm, mode):
    placing = {
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "podLabels": {"team": "ops"},
        "podAnnotations": {"note": "1"},
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    }
    spread = [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]
    apart = {"antiAffinity": "hard", "topologySpreadConstraints": spread}
    outside = {"external": {"service": {"type": "LoadBalancer", "annotations": {"a": "b"}}}}
    inside = placing | {"registrySecret": "pull", "dind": {"persistence": {"enabled": False}}}
    if mode == "dind":
        inside["dind"]["service"] = {"type": "NodePort", "ports": [{"port": 80}]}
    values = {
        "ipFamily": "IPv6",
        "image.digest": "sha256:" + "0" * 64,
        "imagePullSecrets": [{"name": "pull"}],
        "scheduler": placing | apart,
        "zookeeper": apart | {"replicas": 5, "persistence": {"enabled": mode == "dind"}},
        "service": {"type": "NodePort", "port": 80, "annotations": {"a": "b"}},
        "workers": outside if mode == "external" else inside,
    }
    helm.deploy(values | MODES[mode])
    for name, workload in workloads(helm.namespace).items():
        assert helm.namespace.refusal_of(workload) is None
        if name != "zookeeper":
            assert workload["spec"]["template"]["spec"]["nodeSelector"]["disk"] == "ssd"


@pytest.mark.full
def test_failed_definitions_fail_the_release_and_a_rollback_applies_the_old_ones(helm):
    namespace = helm.namespace
    helm.deploy(DEFINITIONS, meanwhile=Jobs(namespace))
    good = secrets(namespace)
    bad = {"definitions.files": {"shop": "services: [{nmae: web}]"}}
    errors = helm.deploy(bad, meanwhile=Jobs(namespace, succeed=False), succeeds=False)
    assert "post-upgrade hooks failed" in errors
    assert len(namespace.all("Job")) == 1

    helm.run("rollback", RELEASE, "1", meanwhile=(jobs := Jobs(namespace)))
    assert len(jobs.ended) == 1
    assert secrets(namespace) == good  # the definitions, and every key


@pytest.mark.full
def test_helm_test_reports_the_hooks_outcome(helm):
    def end_pods(phase):
        for pod in helm.namespace.all("Pod", fieldSelector="status.phase=Pending"):
            helm.namespace.set_status("Pod", pod["metadata"]["name"], {"phase": phase})

    helm.deploy()
    helm.run("test", RELEASE, meanwhile=lambda: end_pods("Failed"), succeeds=False)
    assert "Succeeded" in helm.run("test", RELEASE, meanwhile=lambda: end_pods("Succeeded"))


@pytest.mark.full
def test_deleting_the_tokens_and_upgrading_replaces_only_the_tokens(helm):
    helm.deploy()
    old = secrets(helm.namespace)
    helm.namespace.delete("Secret", TOKENS)
    helm.deploy()
    new = secrets(helm.namespace)
    assert not new.pop(TOKENS).items() & old.pop(TOKENS).items()
    assert new == old


@pytest.mark.full
def test_an_installed_ensemble_cannot_be_resized(helm):
    helm.deploy({"zookeeper.replicas": 1})
    refusal = helm.deploy({"zookeeper.replicas": 3}, succeeds=False)
    assert "zookeeper.replicas: keep it at 1" in refusal


@pytest.mark.full
def test_an_upgrade_that_would_lock_the_schedulers_out_is_refused(helm):
    helm.deploy(OWN_ENSEMBLE)
    without = OWN_ENSEMBLE | {"zookeeper.authentication": False, "zookeeper.insecure": True}
    assert "the store is protected" in helm.deploy(without, succeeds=False)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["dind", "hostSocket"])
def test_tls_makes_valid_objects(helm, mode):
    assert "WARNING" not in helm.deploy(MODES[mode] | EXTRAS | TLS)
    assert not any(map(helm.namespace.refusal_of, workloads(helm.namespace).values()))
