"""Running Helm on the chart."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.chart.jobs import Jobs
from tests.support.kubernetes import RESOURCES
from tests.support.programs import program
from tests.support.waiting import until

CHART = Path(__file__).parents[2] / "charts" / "serviced-sched"
RELEASE = "demo"
PREFIX = "demo-serviced-sched"
IMAGE = {"image.repository": "registry.test/serviced-sched"}
MODES = {
    "external": {},
    "dind": {"workers.mode": "dind"},
    "hostSocket": {"workers.mode": "hostSocket", "workers.hostSocket.group": 998},
}
EXTRAS = {
    "ingress": {"enabled": True, "host": "sched.test", "tlsSecret": "tls", "className": "nginx"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy.apiFrom": [{"namespaceSelector": {"matchLabels": {"team": "ops"}}}],
    "workers.networks": ["10.1.0.0/16"],
}
OWN_ENSEMBLE = {
    "zookeeper": {"enabled": False, "externalServers": ["zk1.test:2181", "zk2.test"]},
    "zookeeper.tls.secret": "ensemble",
}
OWN_SECRET = {"auth.existingSecret": {"name": "mine", "tokenKey": "admin", "metricsTokenKey": "m"}}
TLS = {"tls.secret": "api", "zookeeper.tls": {"secret": "members", "clientSecret": "agents"}}
NO_RBAC = TLS | {
    "rbac.create": False,
    "auth.existingSecret": {
        "name": "mine",
        "secretKeyKey": "key",
        "schedulerPasswordKey": "s",
        "workerPasswordKey": "w",
    },
    "workers.external.addresses": ["sched.test:4980"],
}


class Helm:
    """Values are YAML text, or a map whose top keys may be dotted paths. An image is added."""

    def __init__(self, name, folder, namespace=None):
        self._program, self._folder, self.namespace = program(name), folder, namespace
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HELM_", "KUBE"))}
        homes = {f"HELM_{kind}_HOME": str(folder / kind) for kind in ("CACHE", "CONFIG", "DATA")}
        # Whatever cluster the developer's own configuration names must stay out of reach.
        access = {
            "KUBECONFIG": str(namespace.kubeconfig if namespace else folder / "no-cluster"),
            "KUBECACHEDIR": str(folder / "kube-cache"),
            "HELM_NAMESPACE": namespace.name if namespace else "sched",
        }
        self._environment = inherited | homes | access

    def shell(self, script, **variables):
        """Runs commands whose `kubectl` reaches this namespace's server. Returns their output."""
        folders = [Path(program("kubectl")).parent, Path(sys.executable).parent, os.environ["PATH"]]
        variables |= {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(self._folder)}
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            env=self._environment | variables,
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(self, *arguments, values=None, succeeds=True, meanwhile=None):
        """Returns its output if it is to succeed, and its errors if not."""
        command = [self._program, *arguments]
        if arguments[0] in ("template", "lint", "install", "upgrade"):
            for number, each in enumerate(filter(None, [IMAGE, values])):
                file = self._folder / f"values-{number}.yaml"
                file.write_text(each if isinstance(each, str) else yaml.safe_dump(_nested(each)))
                command += ["--values", file]
        meanwhile = meanwhile or (Jobs(self.namespace) if self.namespace else lambda: None)
        output, errors = self._folder / "helm.out", self._folder / "helm.err"
        with output.open("w") as out, errors.open("w") as err:
            process = subprocess.Popen(command, env=self._environment, stdout=out, stderr=err)

        def ended():
            meanwhile()
            return process.poll() is not None

        try:
            until(ended, 120, f"helm {arguments[0]}")
        finally:
            process.kill()
            process.wait()
        assert (process.returncode == 0) == succeeds, output.read_text() + errors.read_text()
        if succeeds:
            # For example, the API server warns of a field that it does not know.
            assert "warning" not in errors.read_text().lower(), errors.read_text()
        return (output if succeeds else errors).read_text()

    def render(self, values=None, *arguments, release=RELEASE, chart=CHART):
        text = self.run("template", release, chart, *arguments, values=values)
        return Manifests(found for found in yaml.safe_load_all(text) if found)

    def refusal(self, values, release=RELEASE):
        return self.run("template", release, CHART, values=values, succeeds=False)

    def deploy(self, values=None, **options):
        return self.run("upgrade", "--install", RELEASE, CHART, values=values, **options)


def released_chart(folder):
    archive = ["git", "archive", "5c49b3b:charts", "serviced-sched"]
    files = subprocess.check_output(archive, cwd=CHART.parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    return folder / "serviced-sched"


def delete_as_advised(namespace, advice):
    """Does what the `kubectl delete` in a refusal says."""
    kinds = {kind.lower(): kind for kind in RESOURCES}
    for word in advice.partition("--cascade=foreground")[2].partition("\n")[0].split():
        kind, name = word.split("/")
        if name in [found["metadata"]["name"] for found in namespace.all(kinds[kind])]:
            namespace.delete(kinds[kind], name)


class Manifests(list):
    def named(self, kind, name):
        [found] = [m for m in self.of(kind) if m["metadata"]["name"] == name]
        return found

    def part(self, kind, component):
        return self.named(kind, f"{PREFIX}-{component}")

    def of(self, *kinds):
        return [manifest for manifest in self if manifest["kind"] in kinds]

    def pods(self):
        workloads = self.of("Deployment", "StatefulSet", "DaemonSet", "Job", "Pod")
        return {w["metadata"]["name"].removeprefix(f"{PREFIX}-"): pod_of(w) for w in workloads}


def pod_of(workload):
    return workload["spec"].get("template", workload)


def _nested(values):
    tree = {}
    for path, value in values.items():
        *parents, last = path.split(".")
        node = tree
        for parent in parents:
            node[parent] = dict(node.get(parent, {}))
            node = node[parent]
        node[last] = value
    return tree
