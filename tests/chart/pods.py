"""Runs rendered pods on the Docker engine, as a kubelet would.

Each gets its command, environment, mounts, user, groups, capabilities, read-only root, memory
limit and probes from its manifest. Network aliases stand in for the cluster's DNS. Secrets and
service accounts' tokens come from a real API server, which each pod reaches on its own loopback.
"""

import base64
import os
import re
import secrets
import socket
import socketserver
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from docker.types import Mount

from serviced_sched.model.units import parse_size
from tests.chart.helm import pod_of
from tests.support.network import in_namespace
from tests.support.relay import Relay
from tests.support.waiting import until

NODE_ADDRESS = "127.0.0.2"
# An engine that lacks any one capability starts no privileged container. So the network's sidecar
# gets only these. It cannot change sysctls, so its host has the one that it needs set beforehand.
_PART_OF_PRIVILEGED = {
    "cap_add": ["NET_ADMIN", "SYS_ADMIN", "SYS_PTRACE"],
    "devices": ["/dev/net/tun"],
}


class Pod:
    def __init__(self, name, container, spec, address):
        self.name, self.container, self.spec, self.address = name, container, spec, address

    def passes(self, probe):
        self.container.reload()
        if self.container.status != "running":
            raise RuntimeError(f"{self.name} has exited:\n{self.log()}")
        action = self.spec[f"{probe}Probe"]
        if "exec" in action:
            return self.run_probe(probe).exit_code == 0
        with suppress(httpx.TransportError):
            url = self.url(action["httpGet"]["port"]) + action["httpGet"]["path"]
            timeout = action["timeoutSeconds"]  # and a kubelet verifies no certificate
            return httpx.get(url, timeout=timeout, trust_env=False, verify=False).is_success
        return False

    def run_probe(self, probe):
        return self.container.exec_run(self.spec[f"{probe}Probe"]["exec"]["command"])

    def output(self, script):
        return self.container.exec_run(["sh", "-c", script]).output.decode(errors="replace")

    def open_ports(self):
        """Returns the TCP ports on which the pod listens beyond loopback."""
        rows = map(str.split, self.output("cat /proc/net/tcp /proc/net/tcp6").splitlines())
        listening = [row[1].split(":") for row in rows if row[3] == "0A"]
        return {int(port, 16) for address, port in listening if not address.endswith("7F")}

    def wait_until_ready(self):
        for probe in ("startup", "readiness", "liveness"):
            until(lambda probe=probe: self.passes(probe), 120, f"{self.name}'s {probe} probe")
        return self

    def url(self, port_name=None):
        [port] = [p["containerPort"] for p in self.spec["ports"] if port_name in (None, p["name"])]
        scheme = self.spec["readinessProbe"]["httpGet"]["scheme"].lower()
        return f"{scheme}://{self.address}:{port}"

    def exit_status(self):
        return self.container.wait(timeout=120)["StatusCode"]

    def terminate(self):
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            assert self.container.exec_run(hook["exec"]["command"]).exit_code == 0
        self.container.stop(timeout=30)
        return self.exit_status()

    def log(self):
        return self.container.logs().decode(errors="replace")


class _NoSuchName(socketserver.BaseRequestHandler):
    """Answers at once for unknown pods, as cluster DNS does. No answer would stall elections."""

    def handle(self):
        query, connection = self.request
        connection.sendto(query[:2] + b"\x81\x83" + query[4:], self.client_address)


class Forwarder(Relay):
    """Relays from a given socket, as a node port or `kubectl port-forward` does."""

    def __init__(self, listener, target):
        self._listener, self._target = listener, target
        self._open()


class Node(ExitStack):
    """A simulated node, with its own Docker network. Closing it removes its containers."""

    def __init__(self, engine, folder, namespace, pause_image):
        super().__init__()
        self._engine, self._namespace, self._pause_image = engine, namespace, pause_image
        self._volumes, self._hosts, self._pods = _Volumes(folder, namespace), {}, {}
        name = f"serviced-sched-test-{secrets.token_hex(6)}"
        # Pods learn their address before they start, which Docker allows only in a given subnet.
        # Making a network first finds a free one.
        trial = engine.networks.create(name)
        ranges = trial.attrs["IPAM"]
        trial.remove()
        self._network = engine.networks.create(name, ipam=ranges)
        self.callback(self._network.remove)
        prefix = ranges["Config"][0]["Subnet"].rpartition(".")[0]
        self.addresses = [f"{prefix}.{number}" for number in range(2, 250)]
        self._addresses = iter(self.addresses)
        self._gateway = ranges["Config"][0]["Gateway"]
        resolver = self.enter_context(socketserver.UDPServer((self._gateway, 53), _NoSuchName))
        threading.Thread(target=resolver.serve_forever, daemon=True).start()
        self.callback(resolver.shutdown)

    def run(
        self,
        rendered,
        workload,
        name,
        *,
        node="node",
        image=None,
        mounts=(),
        groups=(),
        environment=None,
    ):
        """Starts a pod, and removes any earlier one of its name. Returns its main container.

        Privileged sidecars are left out. The last three options add to the manifest's.
        """
        pod, empty_dirs = pod_of(workload)["spec"], {}
        self.delete(name)
        cleanup = self._pods[name] = self.enter_context(ExitStack())
        pause, address = self._start_sandbox(rendered, workload, name, cleanup)
        fields = {"metadata.name": name, "spec.nodeName": node}
        fields |= {"status.podIP": address, "status.hostIP": NODE_ADDRESS}
        for spec in [*pod.get("initContainers", ()), *pod["containers"]]:
            if spec["securityContext"].get("privileged"):
                continue
            options = _options(pod, spec, fields, groups)
            options["environment"] |= self._namespace.variables | (environment or {})
            container = self._engine.containers.create(
                image or spec["image"],
                **options,
                mounts=[
                    *self._volumes.mounts(rendered, workload, fields, spec, empty_dirs),
                    *mounts,
                ],
                network_mode=f"container:{pause.id}",
            )
            each = Pod(name, container, spec, address)
            cleanup.callback(container.remove, force=True, v=True)
            cleanup.callback(lambda each=each: print(f"---- {name}\n{each.log()[-3000:]}"))
            container.start()
            if spec not in pod["containers"] and "restartPolicy" not in spec:
                assert each.exit_status() == 0, each.log()
        return each

    def delete(self, name):
        self._pods.pop(name, ExitStack()).close()

    def forward(self, address, port, pod):
        """Returns once `address` and `port` lead to an agent's API."""
        self.enter_context(Forwarder(socket.create_server((address, port)), (pod.address, 4980)))

    def run_outside(self, image, command, **options):
        """Runs a container on a host outside Kubernetes, where no pod's name can be looked up."""
        container = self._engine.containers.create(
            image, command, network="host", dns=[self._gateway], **options
        )
        self.callback(container.remove, force=True, v=True)
        self.callback(lambda: print(f"---- outside\n{container.logs().decode()[-3000:]}"))
        container.start()
        return container

    def _start_sandbox(self, rendered, workload, name, cleanup):
        """Starts the container that holds the pod's network. Returns it, and its address."""
        pod = pod_of(workload)["spec"]
        on_host = pod.get("hostNetwork", False)
        pause = self._engine.containers.create(
            self._pause_image,
            entrypoint=["sleep", "3600"],
            network="host" if on_host else self._network.name,
            dns=[self._gateway],
            extra_hosts=self._hosts if pod.get("dnsPolicy") == "ClusterFirstWithHostNet" else {},
        )
        cleanup.callback(pause.remove, force=True, v=True)
        if on_host:
            pause.start()
            return pause, "127.0.0.1"
        address, names = next(self._addresses), _dns_names(rendered, workload, name)
        self._hosts.update(dict.fromkeys(names, address))
        self._network.disconnect(pause)
        self._network.connect(pause, aliases=names, ipv4_address=address)
        pause.start()
        pause.reload()
        api = ("127.0.0.1", self._namespace.port)
        with in_namespace("net", Path(f"/proc/{pause.attrs['State']['Pid']}/ns/net")):
            listener = socket.create_server(api)
        cleanup.enter_context(Forwarder(listener, api))
        return pause, address


class HostedPod(ExitStack):
    """A worker's pod with its network sidecar, in the namespaces of one host of the testbed.

    That host is the node of a hostSocket pod. For a dind pod it is the pod itself, and its Docker
    daemon stands in for the pod's own. `names` stands in for the cluster's DNS.
    """

    def __init__(self, host, folder, namespace, names):
        super().__init__()
        self._host, self._volumes, self._names = host, _Volumes(folder, namespace), names
        host.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/conf/default/route_localnet")

    def start(self, rendered, workload):
        """A new pod, with empty volumes of its own. Returns the sidecar and the agent."""
        pod, host, empty_dirs = pod_of(workload)["spec"], self._host, {}
        fields = {"metadata.name": host.name, "spec.nodeName": host.name}
        fields["status.podIP"] = host.address
        sees_docker = pod.get("hostPID") or pod.get("shareProcessNamespace")
        sidecar, [agent] = pod["initContainers"][0], pod["containers"]
        started = []
        for spec in sidecar, agent:
            mounts = list(self._volumes.mounts(rendered, workload, fields, spec, empty_dirs))
            if spec is agent and workload["kind"] == "StatefulSet":
                mounts.append(Mount("/run/engine/docker.sock", str(host.socket), "bind"))
            options = _options(pod, spec, fields, [host.socket.stat().st_gid])
            if spec["securityContext"].get("privileged"):
                options |= _PART_OF_PRIVILEGED
            container = host.docker.containers.create(
                spec["image"],
                **options,
                mounts=mounts,
                network="host",
                extra_hosts=self._names,
                pid_mode="host" if sees_docker else None,
            )
            started.append(each := Pod(spec["name"], container, spec, host.address))
            self.callback(lambda each=each: print(f"---- {each.name}\n{each.log()[-3000:]}"))
            container.start()
        return started


class _Volumes:
    """One node's volumes. Paths that the kubelet would make are made in the test's folder."""

    def __init__(self, folder, namespace):
        self._folder, self._namespace, self._claims, self._made = folder, namespace, {}, {}

    def mounts(self, rendered, workload, fields, container, empty_dirs):
        """The containers of one pod share `empty_dirs`, which this fills."""
        pod, pod_name = pod_of(workload)["spec"], fields["metadata.name"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        claims = [c["metadata"]["name"] for c in workload["spec"].get("volumeClaimTemplates", ())]
        group = pod.get("securityContext", {}).get("fsGroup", 0)
        for mount in container["volumeMounts"]:
            name = mount["name"]
            if name in claims:
                if (pod_name, name) not in self._claims:
                    self._claims[pod_name, name] = self._new_folder(0o770, group)
                source = self._claims[pod_name, name]
            elif "hostPath" in volumes[name]:
                source = self._on_node(**volumes[name]["hostPath"])
            elif "emptyDir" in volumes[name]:
                source = empty_dirs[name] = empty_dirs.get(name) or self._new_folder(0o777, group)
            else:
                source = self._new_folder(0o755, group)
                for path, content, mode in self._files(rendered, volumes[name], pod, fields):
                    (source / path).write_bytes(content)
                    (source / path).chmod(mode)
                    os.chown(source / path, 0, group)
            yield Mount(mount["mountPath"], str(source), "bind", mount.get("readOnly", False))

    def _files(self, rendered, volume, pod, fields):
        whole = volume.get("projected") or volume.get("secret") or volume["configMap"]
        mode = whole.get("defaultMode", 0o644)
        for source in whole.get("sources", [volume]):
            if wanted := source.get("serviceAccountToken"):
                bound_to = fields["metadata.name"], fields["spec.nodeName"]
                token = self._namespace.token(pod["serviceAccountName"], *bound_to)
                yield wanted["path"], token.encode(), mode
                continue
            kind = "Secret" if "secret" in source else "ConfigMap"
            wanted = source.get("secret") or source["configMap"]
            data = self._entries(rendered, kind, wanted.get("name") or wanted["secretName"])
            for item in wanted.get("items") or [{"key": key, "path": key} for key in data]:
                yield item["path"], data[item["key"]], mode

    def _entries(self, rendered, kind, name):
        if name == "kube-root-ca.crt":  # No controller runs that would publish it.
            return {"ca.crt": self._namespace.ca}
        found = [each for each in rendered.of(kind) if each["metadata"]["name"] == name]
        texts = (found[0] if found else self._namespace.get(kind, name))["data"]
        decode = base64.b64decode if kind == "Secret" else str.encode
        return {key: decode(text) for key, text in texts.items()}

    def _on_node(self, path, type):
        if type.endswith("OrCreate") and path not in self._made:
            self._made[path] = self._new_folder(0o755, 0)
            if type == "FileOrCreate":
                self._made[path] /= "file"
                self._made[path].touch()
        return self._made.get(path, path)

    def _new_folder(self, mode, group):
        folder = self._folder / secrets.token_hex(6)
        folder.mkdir()
        folder.chmod(mode)
        os.chown(folder, 0, group)
        return folder


def _options(pod, spec, fields, groups):
    environment = _environment(spec, fields)
    shared, own = pod.get("securityContext", {}), spec["securityContext"]
    given = [shared.get("fsGroup"), *shared.get("supplementalGroups", ()), *groups]
    return {
        "entrypoint": [_expanded(word, environment) for word in spec.get("command", ())] or None,
        "command": [_expanded(word, environment) for word in spec.get("args", ())],
        "environment": environment,
        "user": f"{own['runAsUser']}:{own['runAsGroup']}",
        "group_add": [str(group) for group in given if group is not None],
        "read_only": own["readOnlyRootFilesystem"],
        "cap_drop": own.get("capabilities", {}).get("drop"),
        "security_opt": [] if own.get("allowPrivilegeEscalation", True) else ["no-new-privileges"],
        "mem_limit": parse_size(spec["resources"]["limits"]["memory"]),
    }


def _environment(container, fields):
    environment = {}
    for entry in container.get("env", ()):
        if "valueFrom" in entry:
            environment[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        else:
            environment[entry["name"]] = _expanded(entry["value"], environment)
    return environment


def _expanded(text, environment):
    """Kubernetes replaces $(NAME), if it knows the name, and $$."""

    def replacement(found):
        return "$" if found[0] == "$$" else environment.get(found[1], found[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, text)


def _dns_names(rendered, workload, pod_name):
    labels, names = pod_of(workload)["metadata"]["labels"], []
    domain = f"{workload['metadata']['namespace']}.svc.cluster.local"
    for service in rendered.of("Service"):
        name, spec = service["metadata"]["name"], service["spec"]
        if spec["selector"].items() <= labels.items():
            names.append(f"{name}.{domain}")
            if spec.get("clusterIP") == "None" and workload["spec"].get("serviceName") == name:
                names.append(f"{pod_name}.{name}.{domain}")
    return names
