"""What an agent takes from its machine, so that a simulation can stand in for all of it."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from serviced_sched.agent.loop import Loop
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.settings import Settings
from serviced_sched.agent.working.load_meter import cpu_seconds
from serviced_sched.model.task import RuntimeName
from serviced_sched.runtime.image_source import ImageSource
from serviced_sched.runtime.interface import NameService, Runtime
from serviced_sched.store.attendance import steady_time


def make_runtime(
    name: RuntimeName, cluster: str, settings: Settings, names: NameService | None = None
) -> Runtime:
    if name == "docker":
        from serviced_sched.runtime.docker.networks import Networks
        from serviced_sched.runtime.docker.runtime import DockerRuntime

        networks = Networks(cluster, settings.machine or settings.name, names)
        return DockerRuntime(cluster, settings.name, settings.publish_address, networks)
    from serviced_sched.runtime.process.runtime import ProcessRuntime

    folder = settings.data_dir / settings.name
    return ProcessRuntime(cluster, settings.name, settings.publish_address, folder)


def make_images() -> ImageSource:
    from serviced_sched.runtime.docker.image_source import DockerImages

    return DockerImages()


@dataclass(frozen=True)
class Surroundings:
    clock: Callable[[], float] = time.time
    steady: Callable[[], float] = steady_time  # for spans that must hold if the clock is set
    loop: Callable[[str, Callable[[], float]], Loop] = Loop
    executor: Callable[[int, str], Executor] = ThreadPoolExecutor  # of so many threads, so named
    runtime: Callable[[RuntimeName, str, Settings, NameService | None], Runtime] = make_runtime
    images: Callable[[], ImageSource] = make_images
    random_hex: Callable[[int], str] = secrets.token_hex  # of so many bytes
    cpu_seconds: Callable[[], tuple[float, float]] = cpu_seconds
    saved_state: Callable[[Path], SavedState] = SavedState


REAL = Surroundings()
