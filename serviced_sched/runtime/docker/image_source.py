"""What this host's Docker says about image names, for the agent that takes an `apply`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from serviced_sched.model.builds import Names, RegistryAnswer
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.images import local_names, registry_build
from serviced_sched.runtime.interface import LOOKUP_SECONDS, RuntimeFailure

_REGISTRY_CALLS_AT_ONCE = 16
_TOO_SLOW = RegistryAnswer(problem=f"its registry did not answer within {LOOKUP_SECONDS} s")


class DockerImages:
    """The `ImageSource` for this host's Docker. The agent that handles an `apply` asks it."""

    def __init__(self) -> None:
        self._engine = Engine()

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        with self._engine.session("inspect images", LOOKUP_SECONDS) as api:
            return {image: local_names(api, image, image) for image in images}

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        threads = ThreadPoolExecutor(_REGISTRY_CALLS_AT_ONCE, "registry")
        lookups = {image: threads.submit(self._ask_registry, image) for image in images}
        done, _ = wait(lookups.values(), LOOKUP_SECONDS)
        threads.shutdown(wait=False, cancel_futures=True)
        return {image: a.result() if a in done else _TOO_SLOW for image, a in lookups.items()}

    def _ask_registry(self, image: str) -> RegistryAnswer:
        try:
            # This timeout is longer than the deadline, so that a silent registry is not reported as
            # a silent daemon.
            with self._engine.session("ask its registry", LOOKUP_SECONDS + 1) as api:
                return RegistryAnswer(registry_build(api, image))
        except RuntimeFailure as error:
            return RegistryAnswer(problem=str(error))
