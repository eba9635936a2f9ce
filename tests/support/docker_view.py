"""What Docker itself says of a cluster's containers, whatever the agents report."""

import bisect
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import product
from typing import NamedTuple

import httpx
from docker.errors import NotFound

_LABEL = "serviced-sched."


class Container(NamedTuple):
    """One run of a container. Two are equal only if they are the same run."""

    service: str
    index: int
    host: str
    id: str
    state: str
    started_at: float
    ports: tuple[tuple[str, int], ...]  # as published


class Event(NamedTuple):
    action: str  # start or die
    service: str
    index: int
    id: str
    time: float
    host: str


class DockerView:
    def __init__(self, docker_client, cluster_ids):
        self._client, self._cluster_ids = docker_client, cluster_ids
        self._followers = []  # for each open `events`, a function that adds a daemon to it

    def containers(self, app=None, service=None, host=None):
        found = []
        for api, cluster in product(self._apis(), self._cluster_ids):
            labels = _filters(cluster=cluster, app=app, service=service, host=host)
            for listed in api.containers(all=True, filters={"label": labels}):
                with suppress(NotFound):
                    found.append(_container(api.inspect_container(listed["Id"])))
        return sorted(found)

    def running(self, app=None, service=None, host=None):
        return [each for each in self.containers(app, service, host) if each.state == "running"]

    def execute(self, container, script):
        """Runs a shell script in the container, which must succeed, and returns its output."""
        api = self._api_of(container)
        run = api.exec_create(container.id, ["sh", "-c", script])
        output = api.exec_start(run).decode()
        assert api.exec_inspect(run)["ExitCode"] == 0, output
        return output

    def output(self, container):
        return self._api_of(container).logs(container.id).decode()

    def kill(self, container):
        self._api_of(container).kill(container.id)

    @contextmanager
    def events(self, app):
        """Yields a list that gains an event at each start and end of the app's containers."""
        filters = {"label": _filters(app=app), "event": ["start", "die"]}
        since, seen, lock = f"{time.time():.9f}", [], threading.Lock()

        def collect(stream):
            for event in stream:
                labels, when = event["Actor"]["Attributes"], event["timeNano"] / 1e9
                container, host = event["Actor"]["ID"], labels[f"{_LABEL}host"]
                entry = Event(event["Action"], *_slot(labels), container, when, host)
                with lock:
                    bisect.insort(seen, entry, key=lambda each: each.time)

        def follow(api):
            stream = api.events(since=since, filters=filters, decode=True)
            reader = threading.Thread(target=collect, args=[stream], daemon=True)
            reader.start()
            readers.callback(reader.join)
            readers.callback(stream.close)

        with ExitStack() as readers:
            for api in self._apis():
                follow(api)
            self._followers.append(follow)
            readers.callback(self._followers.remove, follow)
            yield seen

    def _apis(self):
        return [self._client.api]

    def _api_of(self, container):
        return self._client.api


class HostsView(DockerView):
    """A DockerView of several hosts, each with its own daemon. It skips daemons that are down."""

    def __init__(self, hosts_by_name, cluster_ids):
        super().__init__(None, cluster_ids)
        self._hosts = hosts_by_name

    def follow(self, host):
        """Add a daemon that has just started to the `events` that are open."""
        for follow in self._followers:
            follow(host.docker.api)

    def _apis(self):
        return [host.docker.api for host in self._hosts.values() if host.runs_docker]

    def _api_of(self, container):
        return self._hosts[container.host].docker.api


def page_at(address, port, path="/"):
    """Returns the text of the page, or None if nothing answers."""
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}:{port}{path}", trust_env=False, verify=False).text
    return None


def _filters(**labels):
    return [f"{_LABEL}{name}={value}" for name, value in labels.items() if value]


def _slot(labels):
    return labels[f"{_LABEL}service"], int(labels[f"{_LABEL}index"])


def _container(document):
    labels, state = document["Config"]["Labels"], document["State"]
    bindings = (document["NetworkSettings"]["Ports"] or {}).values()
    return Container(
        *_slot(labels),
        labels[f"{_LABEL}host"],
        document["Id"],
        state["Status"],
        datetime.fromisoformat(state["StartedAt"]).timestamp(),
        tuple((b["HostIp"], int(b["HostPort"])) for each in bindings for b in each or ()),
    )
