"""What Docker itself says of a cluster's containers, whatever the agents report."""

import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import NamedTuple

import httpx
from docker.errors import NotFound

_LABEL = "serviced-sched."


class Container(NamedTuple):
    """Two are equal only if they are the same run of the same container."""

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
        self._api, self._cluster_ids = docker_client.api, cluster_ids

    def containers(self, app=None, service=None, host=None):
        found = []
        for cluster in self._cluster_ids:
            labels = _filters(cluster=cluster, app=app, service=service, host=host)
            for listed in self._api.containers(all=True, filters={"label": labels}):
                with suppress(NotFound):
                    found.append(_container(self._api.inspect_container(listed["Id"])))
        return sorted(found)

    def running(self, app=None, service=None, host=None):
        return [each for each in self.containers(app, service, host) if each.state == "running"]

    def execute(self, container, script):
        """The output of a line of shell, which must succeed."""
        run = self._api.exec_create(container.id, ["sh", "-c", script])
        output = self._api.exec_start(run).decode()
        assert self._api.exec_inspect(run)["ExitCode"] == 0, output
        return output

    def output(self, container):
        return self._api.logs(container.id).decode()

    def kill(self, container):
        self._api.kill(container.id)

    @contextmanager
    def events(self, app):
        """A list that grows with each start and end of the app's containers."""
        filters = {"label": _filters(app=app), "event": ["start", "die"]}
        stream = self._api.events(since=f"{time.time():.9f}", filters=filters, decode=True)
        seen = []

        def collect():
            for event in stream:
                labels, when = event["Actor"]["Attributes"], event["timeNano"] / 1e9
                container, host = event["Actor"]["ID"], labels[f"{_LABEL}host"]
                seen.append(Event(event["Action"], *_slot(labels), container, when, host))

        reader = threading.Thread(target=collect, daemon=True)
        reader.start()
        try:
            yield seen
        finally:
            stream.close()
            reader.join()


def page_at(address, port, path="/"):
    """None while nothing answers."""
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
