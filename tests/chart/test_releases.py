"""Installs, upgrades and uninstalls against a real API server.

Nothing runs the hooks' pods here, so the tests report their outcome, as Kubernetes would.
test_containers.py runs them.
"""

import base64
import subprocess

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
)
from tests.support.kubernetes import RESOURCES, api_server

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
TOKENS, KEY, PASSWORDS = f"{PREFIX}-tokens", f"{PREFIX}-secret-key", f"{PREFIX}-passwords"
KEPT = {("Secret", KEY), ("Secret", PASSWORDS)}
DEFINITIONS = {"definitions.files": {"shop": "services: [{name: web, image: web}]"}}
TIME = "2030-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def new_namespace(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as make:
        yield make


@pytest.fixture(params=["helm", "helm3"])
def helm(request, new_namespace, tmp_path):
    return Helm(request.param, tmp_path, new_namespace("privileged"))


class Jobs:
    """Ends each Job that appears."""

    def __init__(self, namespace, succeed=True):
        self.ended, self._namespace = [], namespace
        kinds = ("SuccessCriteriaMet", "Complete") if succeed else ("FailureTarget", "Failed")
        conditions = [{"type": kind, "status": "True", "reason": "Test"} for kind in kinds]
        outcome = {"succeeded": 1, "completionTime": TIME} if succeed else {"failed": 1}
        self._status = {"startTime": TIME, "conditions": conditions} | outcome

    def __call__(self):
        for job in self._namespace.all("Job"):
            if not job["status"]:
                self._namespace.set_status("Job", job["metadata"]["name"], self._status)
                self.ended.append(job)


def contents(namespace):
    return {
        (kind, found["metadata"]["name"])
        for kind in RESOURCES
        for found in namespace.all(kind, labelSelector="owner!=helm")
    }


def workloads(namespace):
    found = [workload for kind in WORKLOADS for workload in namespace.all(kind)]
    return {w["metadata"]["name"].removeprefix(f"{PREFIX}-"): w for w in found}


def restarted(before, namespace):
    now = workloads(namespace)
    return {n for n in before if before[n]["spec"]["template"] != now[n]["spec"]["template"]}


def test_the_defaults_install_as_restricted_pods_and_an_upgrade_changes_nothing(
    new_namespace, tmp_path
):
    namespace = new_namespace("restricted")
    helm = Helm("helm", tmp_path, namespace)
    notes = helm.deploy()
    assert "ZooKeeper asks for passwords, but they travel in clear" in notes
    assert f"NodePort Service {PREFIX}-zookeeper-outside" in notes
    installed, tokens = workloads(namespace), namespace.get("Secret", TOKENS)["data"]
    assert {n: w["spec"]["replicas"] for n, w in installed.items()} == {
        "scheduler": 2,
        "zookeeper": 3,
    }
    assert [namespace.refusal_of(workload) for workload in installed.values()] == [None, None]
    assert len({base64.b64decode(token) for token in tokens.values()}) == 2
    kept = {each: namespace.get(*each)["data"] for each in KEPT}

    helm.deploy()
    assert {each: namespace.get(*each)["data"] for each in KEPT} == kept
    assert namespace.get("Secret", TOKENS)["data"] == tokens
    assert not restarted(installed, namespace)

    helm.run("uninstall", RELEASE)
    assert contents(namespace) == KEPT
    helm.deploy()
    assert {each: namespace.get(*each)["data"] for each in KEPT} == kept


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
    assert contents(namespace) - before == {(m["kind"], m["metadata"]["name"]) for m in rendered}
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
    assert contents(namespace) == before | (set() if own else KEPT)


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
    assert refusals == dict.fromkeys(["scheduler", "zookeeper", "definitions", "test"])


@pytest.mark.full
@pytest.mark.parametrize("mode", ["dind", "hostSocket"])
@pytest.mark.parametrize("reuse", [[], ["--reuse-values"]], ids=["new values", "old values"])
def test_an_upgrade_from_the_released_chart_gives_workers_the_network(helm, tmp_path, mode, reuse):
    archive = ["git", "archive", "5c49b3b:charts", "serviced-sched"]
    files = subprocess.check_output(archive, cwd=CHART.parents[1])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=files, check=True)
    helm.run("install", RELEASE, tmp_path / "serviced-sched", values=MODES[mode])
    installed = workloads(helm.namespace)

    helm.run("upgrade", RELEASE, CHART, *reuse, values=MODES[mode])
    assert restarted(installed, helm.namespace) == {"scheduler", "worker"}
    worker = workloads(helm.namespace)["worker"]
    assert worker["spec"]["template"]["spec"]["initContainers"][0]["name"] == "network"
    assert helm.namespace.refusal_of(worker) is None
    settings = helm.namespace.get("ConfigMap", f"{PREFIX}-worker")["data"]["agent.yaml"]
    assert "network: wireguard\nnetwork-port: 4981\n" in settings


@pytest.mark.full
def test_the_mode_can_change_and_the_node_port_stays_the_same(helm):
    def node_port():
        service = helm.namespace.get("Service", f"{PREFIX}-zookeeper-outside")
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
    assert "the token travels in clear" in helm.deploy(values | MODES[mode])
    for name, workload in workloads(helm.namespace).items():
        assert helm.namespace.refusal_of(workload) is None
        if name != "zookeeper":
            assert workload["spec"]["template"]["spec"]["nodeSelector"]["disk"] == "ssd"


@pytest.mark.full
def test_failed_definitions_fail_the_release_and_a_rollback_applies_the_old_ones(helm):
    namespace = helm.namespace
    helm.deploy(DEFINITIONS, meanwhile=Jobs(namespace))
    good = namespace.get("Secret", f"{PREFIX}-definitions")["data"]
    bad = {"definitions.files": {"shop": "services: [{nmae: web}]"}}
    errors = helm.deploy(bad, meanwhile=Jobs(namespace, succeed=False), succeeds=False)
    assert "post-upgrade hooks failed" in errors
    assert len(namespace.all("Job")) == 1

    helm.run("rollback", RELEASE, "1", meanwhile=(jobs := Jobs(namespace)))
    assert len(jobs.ended) == 1
    assert namespace.get("Secret", f"{PREFIX}-definitions")["data"] == good


@pytest.mark.full
def test_helm_test_reports_the_hooks_outcome(helm):
    def end_pods(phase):
        for pod in helm.namespace.all("Pod", fieldSelector="status.phase=Pending"):
            helm.namespace.set_status("Pod", pod["metadata"]["name"], {"phase": phase})

    helm.deploy()
    helm.run("test", RELEASE, meanwhile=lambda: end_pods("Failed"), succeeds=False)
    assert "Succeeded" in helm.run("test", RELEASE, meanwhile=lambda: end_pods("Succeeded"))


@pytest.mark.full
def test_deleting_the_secret_and_upgrading_gives_the_schedulers_new_tokens(helm):
    helm.deploy(MODES["dind"])
    installed, old = workloads(helm.namespace), helm.namespace.get("Secret", TOKENS)["data"]
    helm.namespace.delete("Secret", TOKENS)
    helm.deploy(MODES["dind"])
    assert not helm.namespace.get("Secret", TOKENS)["data"].items() & old.items()
    assert restarted(installed, helm.namespace) == {"scheduler"}


@pytest.mark.full
def test_an_installed_ensemble_cannot_be_resized(helm):
    helm.deploy({"zookeeper.replicas": 1})
    refusal = helm.deploy({"zookeeper.replicas": 3}, succeeds=False)
    assert "zookeeper.replicas: keep it at 1" in refusal


@pytest.mark.full
def test_an_upgrade_that_would_lock_agents_out_is_refused(helm):
    helm.deploy({"zookeeper.authentication": False})
    helm.namespace.delete("Secret", PASSWORDS)  # an older chart made no passwords
    on = {"zookeeper.authentication": True}
    assert "would lock out the outside workers" in helm.deploy(on, succeeds=False)
    assert "worker-password" in helm.deploy({"zookeeper.authentication": False})
    helm.deploy(on)
    for values in ({"zookeeper.authentication": False}, OWN_SECRET):
        assert "the store is protected" in helm.deploy(values, succeeds=False)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["dind", "hostSocket"])
def test_tls_makes_valid_objects(helm, mode):
    assert "in clear" not in helm.deploy(MODES[mode] | EXTRAS | TLS)
    assert not any(map(helm.namespace.refusal_of, workloads(helm.namespace).values()))
