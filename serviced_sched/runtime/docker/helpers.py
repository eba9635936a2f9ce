"""Runs a helper in a container that has one volume or disk, and nothing else."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http import HTTPStatus
from io import BufferedReader
from typing import Any

from docker import APIClient
from docker.errors import APIError, NotFound

from serviced_sched.runtime.common import missing_data
from serviced_sched.runtime.docker.console import FRAME_HEADER, STDERR, UPGRADE, post_stream
from serviced_sched.runtime.docker.container import PREFIX, Document, Owner
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.helper_image import ensure_image
from serviced_sched.runtime.helper.confinement import helper_capabilities
from serviced_sched.runtime.helper.wire import FOLDER
from serviced_sched.runtime.helper_files import COMMAND
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.volume_access import START_SECONDS, HelperAccess, is_ready

# A helper lacks the usual labels of a cluster and a host, so nothing takes it for an instance.
HELPER_LABEL, _OWNER_LABEL = f"{PREFIX}.helper", f"{PREFIX}.helper-of"
_END_SECONDS = 20
_RETRY_SECONDS = 0.05


class HelperContainers:
    """A `place` is the name of a Docker volume, or the path of a disk."""

    def __init__(self, engine: Engine, owner: Owner) -> None:
        self._engine, self._owner = engine, f"{owner.cluster}.{owner.host}"
        self._sweeping, self._has_swept = threading.Lock(), False

    def open(
        self, api: APIClient, place: str, *, writable: bool, create: bool = False
    ) -> HelperAccess:
        """With `create`, Docker creates a disk's folder."""
        self.sweep(api)
        name = f"{PREFIX}-helper.{secrets.token_hex(8)}"
        config = _config(api, name, place, writable=writable, create=create)
        config["Labels"] = {HELPER_LABEL: place, _OWNER_LABEL: self._owner}
        with ExitStack() as cleanup:
            api.create_container_from_config(config, name)  # type: ignore[no-untyped-call, unused-ignore]
            streams = cleanup.enter_context(ExitStack())
            cleanup.callback(self._remove_quietly, name)
            _refuse_stand_in(api, name, place)
            wanted = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1)
            attached = post_stream(
                api, f"/containers/{name}/attach", params=wanted, headers=UPGRADE
            )
            streams.callback(attached.close)
            raw: Any = attached.raw
            connection, output = raw._fp.fp.raw._sock, _AttachedOutput(raw._fp.fp)
            connection.settimeout(START_SECONDS)
            api.start(name)
            if not is_ready(output.read):
                raise RuntimeFailure(f"the helper container did not start: {output.last_error}")
            read: Callable[[int], bytes] = output.read
            if direct := _connect_directly(api, name):
                connection = streams.enter_context(direct)
                read = streams.enter_context(direct.makefile("rb")).read
            return HelperAccess(connection, read, cleanup.pop_all().close)

    def end(self, api: APIClient, place: str) -> None:
        for found in api.containers(all=True, filters={"label": f"{HELPER_LABEL}={place}"}):
            _remove(api, found["Id"])

    def sweep(self, api: APIClient) -> None:
        """Once, removes the helpers that an earlier agent created and never started.

        One that has started exits when it loses its agent, and Docker then removes it.
        """
        filters = {"label": f"{_OWNER_LABEL}={self._owner}", "status": "created"}
        with self._sweeping:
            if not self._has_swept:
                with suppress(APIError):  # `end` removes one that this has missed.
                    for found in api.containers(all=True, filters=filters):
                        api.remove_container(found["Id"])
                self._has_swept = True

    def _remove_quietly(self, name: str) -> None:
        with suppress(RuntimeFailure), self._engine.session("end a helper", _END_SECONDS) as api:
            _remove(api, name)


def _config(api: APIClient, name: str, place: str, *, writable: bool, create: bool) -> Document:
    image = ensure_image(api)
    mount: Document = {"Type": "bind", "Source": place, "Target": FOLDER, "ReadOnly": not writable}
    if not place.startswith("/"):
        # Docker would give an empty volume the owner and mode of the image's folder. It sets the
        # label only on a volume that it creates.
        options = {"NoCopy": True, "Labels": {HELPER_LABEL: name}}
        mount |= {"Type": "volume", "VolumeOptions": options}
    return {
        "Image": image.name,
        "Entrypoint": [*COMMAND, "container", "write" if writable else "read", _socket_of(name)],
        "Env": [f"{key}={value}" for key, value in image.environment.items()],
        "OpenStdin": True,
        "StdinOnce": True,  # The helper's input then ends with the agent.
        "NetworkDisabled": True,
        "HostConfig": {
            **({"Binds": [f"{place}:{FOLDER}"]} if create else {"Mounts": [mount]}),
            "NetworkMode": "none",
            "IpcMode": "private",
            "ReadonlyRootfs": True,
            "CapDrop": ["ALL"],
            "CapAdd": helper_capabilities(writable),
            # Under SELinux, the files may be labelled for one other container.
            "SecurityOpt": ["no-new-privileges", "label=disable"],
            "LogConfig": {"Type": "none"},
            "AutoRemove": True,
            "Init": False,
        },
    }


def _refuse_stand_in(api: APIClient, name: str, place: str) -> None:
    """If the volume has just been removed, Docker has created an empty one for the container."""
    if place.startswith("/"):
        return
    if (api.inspect_volume(place)["Labels"] or {}).get(HELPER_LABEL) == name:
        _remove(api, name)
        api.remove_volume(place)
        raise missing_data(f"Docker volume {place}")


def _socket_of(name: str) -> str:
    return f"/dev/shm/{name}"


def _connect_directly(api: APIClient, name: str) -> socket.socket | None:
    """Returns a connection that does not pass through Docker, if the agent is root on its host."""
    process = api.inspect_container(name)["State"]["Pid"]
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"/proc/{process}/root{_socket_of(name)}")
    except OSError:
        connection.close()
        return None
    return connection


def _remove(api: APIClient, container: str) -> None:
    deadline = time.monotonic() + _END_SECONDS
    while True:
        try:
            api.remove_container(container, force=True)
        except NotFound:
            return
        except APIError as error:
            if error.status_code != HTTPStatus.CONFLICT or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)  # Docker is removing it already.


class _AttachedOutput:
    """Separates a container's standard output from its errors."""

    def __init__(self, source: BufferedReader) -> None:
        self._source, self._left, self._errors = source, 0, b""

    @property
    def last_error(self) -> str:
        last_line = self._errors.decode(errors="replace").strip().rpartition("\n")[2]
        return last_line or "it printed no reason"

    def read(self, size: int) -> bytes:
        parts = []
        while size and self._next_frame() and (part := self._source.read(min(size, self._left))):
            parts.append(part)
            size, self._left = size - len(part), self._left - len(part)
        return b"".join(parts)

    def _next_frame(self) -> bool:
        while not self._left:
            if len(header := self._source.read(FRAME_HEADER.size)) < FRAME_HEADER.size:
                return False
            kind, size = FRAME_HEADER.unpack(header)
            if kind == STDERR:
                self._errors += self._source.read(size)
            else:
                self._left = size
        return True
