"""Starts and stops a host's network daemon, and sends it requests."""

import fcntl
import os
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from serviced_sched import __version__
from serviced_sched.agent.network.protocol import (
    DaemonFolder,
    Request,
    Status,
    identity_of,
    version_in,
)
from serviced_sched.agent.saved_state import replace_file
from serviced_sched.model.errors import BadInput
from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.dataplane import remove_network
from serviced_sched.runtime.network.tools import why_unsupported
from serviced_sched.runtime.processes import command_lines

_START_TIMEOUT = 60.0
_SIDECAR_TIMEOUT = 10.0
_EXIT_TIMEOUT = 5.0
_MODULE = "serviced_sched.agent.network.daemon"
_POLL_INTERVAL = 0.05
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME")  # the agent's environment may hold secrets


class DaemonManager:
    def __init__(self, folder: DaemonFolder, settings: NetworkSettings) -> None:
        """Creates the host's WireGuard key if it has none. Raises BadInput."""
        self._folder, self._identity = folder, identity_of(settings)
        self._has_sidecar = settings.sidecar
        self._child: subprocess.Popen[bytes] | None = None
        try:
            folder.path.mkdir(mode=0o700, exist_ok=True)
            if not folder.key.exists():
                replace_file(folder.key, b64encode(X25519PrivateKey.generate().private_bytes_raw()))
                folder.key.chmod(0o600)
            key = X25519PrivateKey.from_private_bytes(b64decode(folder.key.read_bytes()))
            wanted = msgspec.json.encode(settings)
            if not (folder.settings.exists() and folder.settings.read_bytes() == wanted):
                replace_file(folder.settings, wanted)
        except OSError as error:
            raise BadInput(f"data-dir: cannot use {folder.path}: {error.strerror}") from error
        except ValueError:
            raise BadInput(f"{folder.key} is damaged; delete it to make a new key") from None
        self.public_key = b64encode(key.public_key().public_bytes_raw()).decode()

    def stop_previous_daemon(self, cluster: str, host: str) -> HostView | None:
        """Stops a daemon that this host ran from another data folder, and returns its view.

        Call it only once the cluster has let this agent have the host's name.
        """
        for process, words in command_lines():
            if words[-2:-1] != [_MODULE] or Path(words[-1]) == self._folder.path:
                continue
            other = DaemonFolder(Path(words[-1]))
            if (view := other.saved_view()).cluster == cluster and view.host == host:
                with suppress(OSError, psutil.Error):
                    other.request(Request("exit"))
                    process.wait(_EXIT_TIMEOUT)
                return view
        return None

    def status(self) -> Status:
        """Returns the daemon's status, and starts it first if needed.

        A daemon of another version, or with other settings, is replaced. Raises RuntimeFailure.
        """
        with suppress(OSError):
            if (status := self._folder.request(Request())).identity == self._identity:
                return status
            if self._has_sidecar and (version := version_in(status.identity)) != __version__:
                raise RuntimeFailure(
                    f"the network daemon is version {version}; "
                    f"restart `serviced-sched network serve` with {__version__}"
                )
            self._folder.request(Request("exit"))
        if self._has_sidecar:
            return self._wait_for_sidecar()
        if reason := why_unsupported():
            raise RuntimeFailure(reason)
        return self._start()

    def request(self, request: Request) -> Status:
        try:
            return self._folder.request(request)
        except OSError as error:
            raise self._failure("does not answer") from error

    def _wait_for_sidecar(self) -> Status:
        deadline = time.monotonic() + _SIDECAR_TIMEOUT
        while time.monotonic() < deadline:
            with suppress(OSError):
                return self._folder.request(Request())
            time.sleep(_POLL_INTERVAL)
        raise self._failure("does not answer")

    def _start(self) -> Status:
        if not self._child or self._child.poll() is not None:
            self._child = self._spawn()
        deadline = time.monotonic() + _START_TIMEOUT
        while self._child.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self._folder.request(Request())
            time.sleep(_POLL_INTERVAL)
        raise self._failure("did not start")

    def _spawn(self) -> "subprocess.Popen[bytes]":
        try:
            with self._folder.log.open("ab") as log:
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", _MODULE, self._folder.path],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env={name: os.environ[name] for name in _INHERITED if name in os.environ},
                    start_new_session=True,
                )
        except OSError as error:
            raise self._failure(f"did not start ({error.strerror})") from error

    def _failure(self, what: str) -> RuntimeFailure:
        advice = f"see {self._folder.log}"
        if self._has_sidecar:
            advice = "run `serviced-sched network serve` as root beside this agent, or see its log"
        return RuntimeFailure(f"the network daemon {what}; {advice}")


def tear_down(folder: DaemonFolder) -> None:
    """Stops the daemon, and removes all that it set up but the key. Raises RuntimeFailure."""
    if not folder.lock.exists():
        return
    folder.settings.unlink(missing_ok=True)  # otherwise a restarted sidecar would set it up again
    with suppress(OSError):
        folder.request(Request("exit"))
    with folder.lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.view.exists():  # without a view, the kernel's state may be another agent's
            remove_network()
            folder.view.unlink()
