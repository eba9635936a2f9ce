"""The `kubernetes` commands that the pods run, against a real API server and under their Roles."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
from cryptography import x509
from starlette.testclient import TestClient

from serviced_sched.cli.kubernetes.address import outside_addresses
from serviced_sched.cli.kubernetes.admission import host_name, make_app
from serviced_sched.cli.kubernetes.api import Kubernetes
from serviced_sched.cli.kubernetes.secrets import (
    OldObjects,
    Plan,
    WantedSecret,
    carry_out,
    new_entries,
)
from serviced_sched.model.errors import Denied, Forbidden
from tests.chart.helm import MODES, PREFIX, RELEASE, Helm, delete_as_advised, released_chart
from tests.chart.jobs import Jobs, run_step
from tests.support.waiting import until

NOW = 2e9


def encoded(entries):
    return {name: text.encode() for name, text in entries.items()}


def test_only_missing_entries_are_made():
    assert new_entries(WantedSecret(("a", "b")), {"a": b""}, NOW).keys() == {"b"}


def test_a_new_name_gets_a_new_certificate_from_the_same_ca_for_the_same_key():
    made = encoded(new_entries(WantedSecret(hosts=("a.test", "::1")), {}, NOW))
    assert new_entries(WantedSecret(hosts=("0::1",)), made, NOW) == {}
    [(name, text)] = new_entries(WantedSecret(hosts=("b.test",)), made, NOW).items()
    ca, old, new = map(x509.load_pem_x509_certificate, (made["ca.crt"], made[name], text.encode()))
    new.verify_directly_issued_by(ca)
    assert (name, new.public_key()) == ("tls.crt", old.public_key())
    assert new.not_valid_after_utc.timestamp() > NOW + 19 * 365 * 86400

    del made["ca.key"]  # as in a Secret that the user has made
    assert new_entries(WantedSecret(hosts=("b.test",)), made, NOW) == {}


@pytest.mark.parametrize(
    ("kind", "balancers", "addresses"),
    [
        ("NodePort", [], ["[fd00::5]:30001"]),
        ("LoadBalancer", [], []),
        ("LoadBalancer", [{"ip": "10.0.0.9"}, {"hostname": "a"}], ["10.0.0.9:4980", "a:4980"]),
    ],
)
def test_a_services_outside_addresses(kind, balancers, addresses):
    spec = {"type": kind, "ports": [{"port": 4980, "nodePort": 30001}]}
    service = {"spec": spec, "status": {"loadBalancer": {"ingress": balancers}}}
    assert outside_addresses(service, "fd00::5") == addresses


def test_only_a_pod_of_the_workers_account_has_a_host_name():
    extra = {"authentication.kubernetes.io/pod-name": ["worker-0"]}
    assert host_name({"username": "w", "extra": extra}, "w", "pod") == "worker-0"
    for user in {"username": "other", "extra": extra}, {"username": "w"}:
        with pytest.raises(Forbidden):
            host_name(user, "w", "pod")


@pytest.fixture
def helm(new_namespace, tmp_path):
    helm = Helm("helm", tmp_path, new_namespace("privileged"))
    with mock.patch.dict(os.environ, helm.namespace.variables):
        (tmp_path / "ca.crt").write_bytes(helm.namespace.ca)
        yield helm


def create_jobs_account(helm, folder, rendered):
    """Does what Argo CD does before the Job. Returns the API as the Job sees it."""
    for kind in "ServiceAccount", "Role", "RoleBinding":
        helm.namespace.create(kind, rendered.part(kind, "secrets"))
    (folder / "token").write_text(helm.namespace.token(f"{PREFIX}-secrets"))
    kubernetes = Kubernetes(folder)

    def has_its_role():
        try:
            kubernetes.get("v1", "Secret", helm.namespace.name, f"{PREFIX}-tokens")
        except Denied:
            return False
        return True

    until(has_its_role)
    return kubernetes


@pytest.mark.full
def test_a_sync_over_the_released_chart_waits_and_then_protects_its_secrets(helm, tmp_path):
    namespace, names = helm.namespace, [f"{PREFIX}-{n}" for n in ("tokens", "secret-key")]
    helm.run("install", RELEASE, released_chart(tmp_path))
    old, rendered = [namespace.secret(name) for name in names], helm.render()
    create_jobs_account(helm, tmp_path, rendered)
    jobs, job = Jobs(namespace), rendered.part("Job", "secrets")
    before = namespace.all("Secret")
    assert not jobs.make_secrets(job)
    assert namespace.all("Secret") == before

    delete_as_advised(namespace, jobs.refusal)
    assert jobs.make_secrets(job)
    assert [namespace.secret(name) for name in names] == old
    for name in names:
        annotations = namespace.get("Secret", name)["metadata"]["annotations"]
        assert "Prune=false" in annotations["argocd.argoproj.io/sync-options"]
    before = namespace.all("Secret")
    assert jobs.make_secrets(job)
    assert namespace.all("Secret") == before


@pytest.mark.full
def test_a_later_sync_adds_to_the_secrets_and_changes_only_the_apis_certificate(helm):
    def entries():
        found = helm.namespace.all("Secret", labelSelector="owner!=helm")
        return {(s["metadata"]["name"], k): v for s in found for k, v in s["data"].items()}

    helm.deploy({"auth.existingSecret.name": "mine", "serviceMonitor.enabled": True})
    before = entries()
    helm.deploy({"workers.external.addresses": ["[fd00::1]:4980"], "tls.extraHosts": ["a.test"]})
    after = entries()
    assert before.keys() < after.keys()
    assert {entry for entry, _ in after.items() - before.items()} == {
        (f"{PREFIX}-tokens", "token"),
        (f"{PREFIX}-api-tls", "tls.crt"),
    }
    text = helm.namespace.secret(f"{PREFIX}-api-tls")["tls.crt"]
    extensions = x509.load_pem_x509_certificate(text.encode()).extensions
    listed = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"fd00::1", "a.test", "localhost"} <= {str(name.value) for name in listed}


@pytest.mark.full
def test_of_two_jobs_that_both_find_no_secret_only_one_writes_it(helm, tmp_path):
    kubernetes, both = create_jobs_account(helm, tmp_path, helm.render()), Barrier(2)
    plan = Plan({f"{PREFIX}-secret-key": WantedSecret(("secret-key",))}, OldObjects("", (), ""))

    class Racing(Kubernetes):
        def get(self, *arguments):
            if not (found := kubernetes.get(*arguments)):
                both.wait(60)
            return found

    def run(_):
        return next(carry_out(plan, Racing(tmp_path), helm.namespace.name)).partition(": ")[2]

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(run, range(2))) == ["kept as it is", "wrote secret-key"]


@pytest.mark.full
def test_the_job_can_neither_read_nor_create_another_secret(helm, tmp_path):
    kubernetes = create_jobs_account(helm, tmp_path, helm.render())
    with pytest.raises(Denied):
        kubernetes.get("v1", "Secret", helm.namespace.name, "other")
    metadata = {"name": "other", "namespace": helm.namespace.name}
    with pytest.raises(Denied):
        kubernetes.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}, "a", force=False
        )


@pytest.mark.full
def test_a_scheduler_finds_its_load_balancers_address(helm, tmp_path):
    namespace, service = helm.namespace, f"{PREFIX}-outside"
    helm.deploy({"workers.external.service.type": "LoadBalancer"})
    namespace.set_status(
        "Service", service, {"loadBalancer": {"ingress": [{"hostname": "lb.test"}]}}
    )
    pod = namespace.get("StatefulSet", f"{PREFIX}-scheduler")["spec"]["template"]["spec"]
    arguments = [*pod["initContainers"][0]["args"][:-1], str(tmp_path / "address")]
    run_step(namespace, pod["serviceAccountName"], arguments)
    assert (tmp_path / "address").read_text() == "lb.test:4980\n"


@pytest.mark.full
@pytest.mark.parametrize(("named_for", "names"), [("pod", ["w-0", "w-1"]), ("node", ["n0", "n1"])])
def test_a_pod_gets_a_join_token_only_for_its_own_name_and_only_while_it_exists(
    helm, tmp_path, named_for, names
):
    namespace, account = helm.namespace, f"{PREFIX}-worker"
    helm.deploy(MODES["dind"])
    namespace.create("ServiceAccount", {"metadata": {"name": "other"}})
    user = f"system:serviceaccount:{namespace.name}:{account}"
    http = TestClient(make_app(Kubernetes(tmp_path), user, named_for, json.dumps))

    def ask(token):
        return http.post("/join-token", headers={"Authorization": f"Bearer {token}"})

    tokens = [namespace.token(account, f"w-{number}", f"n{number}") for number in range(2)]
    assert [ask(token).json() for token in tokens] == names
    assert ask(namespace.token("other", "another-pod")).status_code == 403
    assert ask(namespace.token(account)).status_code == 403
    assert [ask(token).status_code for token in ("", "nonsense")] == [401, 401]
    namespace.delete("Pod", "w-0")
    until(lambda: ask(tokens[0]).status_code == 401, what="the deleted pod's token to be refused")
