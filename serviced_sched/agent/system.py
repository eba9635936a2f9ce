"""Everything that an agent takes from its machine: clocks, threads, runtimes and its data folder.

The agent reaches most of these through a `System`, so that a simulation can replace them.
"""

import fcntl
import logging
import secrets
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.transfers.interface import LocalVolume, Sender
from serviced_sched.agent.worker.load import cpu_seconds
from serviced_sched.model.errors import BadInput
from serviced_sched.model.task import RuntimeName
from serviced_sched.runtime.blob_folder import UP_FOLDER, BlobFolder
from serviced_sched.runtime.interface import ImageSource, NameService, Runtime
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.liveness import steady_time

log = logging.getLogger(__name__)

_PAUSE_AFTER_ERROR = 1.0
_STALLED_AFTER = 120.0


class Loop:
    """Repeats a step on its own thread. The step returns how long to sleep, unless woken sooner."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._step = step
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._last_step = time.monotonic()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout: float | None = None) -> None:
        self._stopping.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._last_step < _STALLED_AFTER

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            self._last_step = time.monotonic()
            try:
                sleep = self._step()
            except StoreUnavailable:  # The store logs this, and wakes the loop when it is back.
                sleep = _PAUSE_AFTER_ERROR
            except Exception:
                log.exception("%s failed, and will try again", self._thread.name)
                self._stopping.wait(_PAUSE_AFTER_ERROR)
                continue
            if not self._stopping.is_set():
                self._woken.wait(sleep)


def blob_folder_of(config: AgentConfig) -> BlobFolder:
    return BlobFolder.of_agent(config.data_dir, UP_FOLDER if config.machine else config.name)


def make_runtime(
    name: RuntimeName, cluster: str, config: AgentConfig, names: NameService | None = None
) -> Runtime:
    if name == "docker":
        from serviced_sched.runtime.docker.fetched_images import FetchedImages
        from serviced_sched.runtime.docker.local_bridges import LocalBridges
        from serviced_sched.runtime.docker.runtime import DockerRuntime

        networks = LocalBridges(cluster, config.machine or config.name, names)
        return DockerRuntime(
            cluster,
            config.name,
            config.publish_address,
            networks,
            fetched=FetchedImages(config.fetched_images_file),
            blobs=blob_folder_of(config),
        )
    from serviced_sched.runtime.process.runtime import ProcessRuntime

    folder = config.data_dir / config.name
    return ProcessRuntime(cluster, config.name, config.publish_address, folder)


def make_images() -> ImageSource:
    from serviced_sched.runtime.docker.images import DockerImages

    return DockerImages()


def make_sender(volume: LocalVolume, verifier: AgentVerifier) -> Sender:
    from serviced_sched.agent.transfers.sender import VolumeSender

    return VolumeSender(volume, verifier)


@dataclass(frozen=True)
class System:
    """The parts of the machine that a simulation replaces. The defaults are the real ones."""

    clock: Callable[[], float] = time.time
    steady: Callable[[], float] = steady_time  # for durations; nobody can set this clock
    loop: Callable[[str, Callable[[], float]], Loop] = Loop
    executor: Callable[[int, str], Executor] = ThreadPoolExecutor  # given a size and a name
    runtime: Callable[[RuntimeName, str, AgentConfig, NameService | None], Runtime] = make_runtime
    images: Callable[[], ImageSource] = make_images
    sender: Callable[[LocalVolume, AgentVerifier], Sender] = make_sender
    random_hex: Callable[[int], str] = secrets.token_hex  # given a number of bytes
    cpu_seconds: Callable[[], tuple[float, float]] = cpu_seconds
    saved_state: Callable[[Path], SavedState] = SavedState


REAL_SYSTEM = System()


class DataDirInUse(BadInput):
    """Another process holds the data folder."""


class DataDir:
    """Locks an agent's data folder, so that only one process uses it under that name."""

    def __init__(self, path: Path, name: str) -> None:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = (path / f"{name}.lock").open("a+", encoding="utf-8")
        except OSError as error:
            raise BadInput(f"data-dir: cannot use {path}: {error.strerror}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise DataDirInUse(
                f"an agent named {name} is already running from {path}; choose another --name"
            ) from None
        self._file.seek(0)
        if not (random_id := self._file.read()):
            self._file.write(random_id := secrets.token_hex(8))
            self._file.flush()
        # This process holds the lock, so any other `Member` with this id is from a run that has
        # died. The hardware address tells apart machines that were cloned from one disk.
        self.installation = _installation(random_id)

    def close(self) -> None:
        self._file.close()


def installation_of(path: Path, name: str) -> str:
    """Returns the `installation` of the agent that uses a data folder, or "" if none ever did."""
    try:
        return _installation((path / f"{name}.lock").read_text("utf-8"))
    except OSError:
        return ""


def _installation(random_id: str) -> str:
    return f"{random_id}-{uuid.getnode():x}"
