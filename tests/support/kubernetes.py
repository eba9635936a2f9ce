"""A real Kubernetes API server on loopback. No controller, scheduler or kubelet runs."""

import base64
import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx

from tests.support.programs import free_port, program
from tests.support.waiting import until

RESOURCES = {
    "ConfigMap": ("api/v1", "configmaps"),
    "Pod": ("api/v1", "pods"),
    "Secret": ("api/v1", "secrets"),
    "Service": ("api/v1", "services"),
    "ServiceAccount": ("api/v1", "serviceaccounts"),
    "Role": ("apis/rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": ("apis/rbac.authorization.k8s.io/v1", "rolebindings"),
    "DaemonSet": ("apis/apps/v1", "daemonsets"),
    "Deployment": ("apis/apps/v1", "deployments"),
    "StatefulSet": ("apis/apps/v1", "statefulsets"),
    "Job": ("apis/batch/v1", "jobs"),
    "Ingress": ("apis/networking.k8s.io/v1", "ingresses"),
    "NetworkPolicy": ("apis/networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": ("apis/policy/v1", "poddisruptionbudgets"),
    "ServiceMonitor": ("apis/monitoring.coreos.com/v1", "servicemonitors"),
}


class Namespace:
    def __init__(self, http, kubeconfig, ca, security):
        self.name, self.kubeconfig, self._http = f"test-{secrets.token_hex(4)}", kubeconfig, http
        self.ca, self.port = ca, http.base_url.port
        self.variables = {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.port),
        }
        labels = {"pod-security.kubernetes.io/enforce": security}
        metadata = {"name": self.name, "labels": labels}
        _checked(http.post("/api/v1/namespaces", json={"metadata": metadata}))

    def all(self, kind, **query):
        return _checked(self._http.get(self._path(kind), params=query))["items"]

    def get(self, kind, name):
        return _checked(self._http.get(f"{self._path(kind)}/{name}"))

    def create(self, kind, body):
        return _checked(self._http.post(self._path(kind), json=body))

    def delete(self, kind, name):
        _checked(self._http.delete(f"{self._path(kind)}/{name}"))

    def secret(self, name):
        data = self.get("Secret", name)["data"]
        return {key: base64.b64decode(text).decode() for key, text in data.items()}

    def token(self, account, pod=None, node="node"):
        """Returns a service account's token. With `pod`, it is the one that a kubelet would get."""
        spec = {}
        if pod:
            if pod not in [found["metadata"]["name"] for found in self.all("Pod")]:
                container = {"name": "unused", "image": "unused"}
                own = {"serviceAccountName": account, "nodeName": node, "containers": [container]}
                own["terminationGracePeriodSeconds"] = 0
                self.create("Pod", {"metadata": {"name": pod}, "spec": own})
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": pod}
        url = f"{self._path('ServiceAccount')}/{account}/token"
        return _checked(self._http.post(url, json={"spec": spec}))["status"]["token"]

    def set_status(self, kind, name, status):
        url, headers = self._path(kind), {"Content-Type": "application/merge-patch+json"}
        _checked(self._http.patch(f"{url}/{name}/status", json={"status": status}, headers=headers))

    def refusal_of(self, workload):
        """Returns why the pod that a controller would create is not admitted, or None if it is."""
        spec = workload["spec"].get("template", workload)["spec"]
        claims = [c["metadata"]["name"] for c in workload["spec"].get("volumeClaimTemplates", ())]
        volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
        pod = {"metadata": {"name": "trial"}, "spec": spec | {"volumes": spec["volumes"] + volumes}}
        response = self._http.post(self._path("Pod"), json=pod, params={"dryRun": "All"})
        return None if response.is_success else response.json()["message"]

    def _path(self, kind):
        group, plural = RESOURCES[kind]
        return f"/{group}/namespaces/{self.name}/{plural}"


@contextmanager
def api_server(folder):
    """Yields a function that makes a Namespace with the given Pod Security level."""
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    with ExitStack() as cleanup:
        servers = {}

        def start(name, flags):
            command = [program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
            with (folder / f"{name}.log").open("wb") as log:
                servers[name] = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            cleanup.callback(servers[name].wait)
            cleanup.callback(servers[name].kill)

        def alive():
            for name, process in servers.items():
                if process.poll() is not None:
                    log = (folder / f"{name}.log").read_text()
                    raise RuntimeError(f"{name} exited:\n{log[-2000:]}")
            return True

        store, port = f"http://127.0.0.1:{free_port()}", free_port()
        start("etcd", _etcd_flags(store))
        start("kube-apiserver", _api_server_flags(store, port))
        until(lambda: alive() and (folder / "apiserver.key").exists(), what="a certificate")
        url, ca_file = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(ca_file)
        headers = {"Authorization": f"Bearer {token}"}
        http = httpx.Client(base_url=url, headers=headers, verify=tls, timeout=60, trust_env=False)
        cleanup.enter_context(http)
        until(lambda: alive() and _answers(http, "/readyz"), 120, "the API server")
        _define_service_monitors(http)
        kubeconfig = _write_kubeconfig(folder / "kubeconfig", url, ca_file, token)
        yield lambda security: Namespace(http, kubeconfig, ca_file.read_bytes(), security)


def _etcd_flags(url):
    peer = f"http://127.0.0.1:{free_port()}"
    return {
        "data-dir": "etcd",
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "unsafe-no-fsync": "true",
    }


def _api_server_flags(store, port):
    return {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "cert-dir": ".",
        "allow-privileged": "true",
        "service-account-key-file": "apiserver.key",
        "service-account-signing-key-file": "apiserver.key",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        # No controller makes the default service account.
        "disable-admission-plugins": "ServiceAccount",
    }


def _define_service_monitors(http):
    """Defines ServiceMonitor with any fields, in place of the Prometheus Operator's definition."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    definition = {
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
            "versions": [version],
        },
    }
    _checked(http.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition))
    until(lambda: _answers(http, "/".join(("", *RESOURCES["ServiceMonitor"]))), what="the new kind")


def _write_kubeconfig(path, url, ca_file, token):
    cluster = {"server": url, "certificate-authority": str(ca_file)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path


def _answers(http, path):
    with suppress(httpx.TransportError):
        return http.get(path).is_success
    return False


def _checked(response):
    assert response.is_success, f"{response.request.url}: {response.text}"
    return response.json()
