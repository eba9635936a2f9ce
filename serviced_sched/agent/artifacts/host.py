"""One agent's part in keeping artifacts: it fetches those that it runs, and cleans up."""

import gzip
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from math import inf
from typing import IO, TYPE_CHECKING

from serviced_sched.agent.artifacts.copies import Copies
from serviced_sched.agent.artifacts.schedulers import Schedulers
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import Loop, blob_folder_of
from serviced_sched.model.artifacts import ArtifactRef, Blob, artifacts_of, read_config
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import RuntimeDown, RuntimeFailure
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Store

if TYPE_CHECKING:
    from serviced_sched.runtime.docker.built_images import BuiltImages
    from serviced_sched.runtime.docker.image_cleaner import ImageCleaner

log = logging.getLogger(__name__)

# All in seconds.
_REPAIR_INTERVAL = 2.0
_DISK_INTERVAL = 5.0
_RETRY_INTERVAL = 15.0  # after a failure, or a cleaning that could not free enough
_CLEANING_INTERVAL = 300.0


class HostArtifacts:
    def __init__(
        self,
        config: AgentConfig,
        store: Store,
        cache: StoreCache,
        is_joined: Callable[[], bool],
        is_leading: Callable[[], bool],
        *,
        has_docker: bool,
    ) -> None:
        self._has_docker = has_docker
        self._config, self._is_joined, self._is_leading = config, is_joined, is_leading
        self.folder = blob_folder_of(config)
        self.copies = Copies(config, store, cache, self.folder)
        self._schedulers = Schedulers(config, store, cache)
        # Images take turns, so that layers that two of them share are fetched once.
        self._loading = threading.Lock()
        self._cleaned = self._swept = -inf
        self._loops = [Loop("the cleaning loop", self._clean)]
        if "scheduler" in config.roles:
            self._loops.append(Loop("the copying loop", self._repair))

    def start(self) -> None:
        for loop in self._loops:
            loop.start()

    def stop(self) -> None:
        for loop in self._loops:
            loop.stop(0)

    def fetch(self, app: str, task: Task) -> None:
        """Gets whatever the task needs from the cluster. Raises RuntimeFailure."""
        for ref in artifacts_of(app, task):
            try:
                if ref.kind == "files":
                    self._fetch_files(ref)
                elif self._has_docker:
                    self._load_image(ref, task.image_build)
            except SchedulerError as error:
                raise RuntimeFailure(f"cannot fetch {ref}: {error}") from error

    def _fetch_files(self, ref: ArtifactRef) -> None:
        if not (self.folder.sizes([ref.blob], keep=True)[0] and self.folder.verify(ref.blob)):
            with self.folder.receiving(ref.blob, is_urgent=True) as incoming:
                self._schedulers.download(ref, ref.blob, incoming)
                incoming.store()

    def _load_image(self, ref: ArtifactRef, build: str) -> None:
        if self._images.has(build, adopt=bool(self._config.machine)):
            return
        fetched: list[int] = []
        open_blob = partial(self._open, ref, fetched)
        with self._loading:
            if self._images.has(build):
                return
            with open_blob(ref.digest) as file, gzip.GzipFile(fileobj=file) as content:
                config = read_config(content)
            fetched.clear()
            self._images.load(build, config, open_blob)
        log.info(
            "loaded %s, and fetched %d of its layers, in %d bytes", ref, len(fetched), sum(fetched)
        )

    @contextmanager
    def _open(self, ref: ArtifactRef, fetched: list[int], digest: str) -> Iterator[IO[bytes]]:
        """Provides a blob from this host's folder, or else in a file that lasts for the context."""
        blob = Blob(ref.app, digest)
        if self.folder.verify(blob):
            with self.folder.open_compressed(blob) as file:
                yield file
            return
        with self.folder.receiving(blob, is_urgent=True) as incoming:
            self._schedulers.download(ref, blob, incoming)
            fetched.append(incoming.size)
            yield incoming.verified()

    def _repair(self) -> float:
        if self._is_leading():
            try:
                self.copies.repair(self._is_leading)
            except SchedulerError as error:
                log.warning("cannot check the copies of images and files: %s", error)
                return _RETRY_INTERVAL
        return _REPAIR_INTERVAL

    def _clean(self) -> float:
        if not self._is_joined():
            return _DISK_INTERVAL
        now, config = time.monotonic(), self._config
        # The hosts of `up` share their blobs and their Docker, so only one of them cleans.
        if config.machine and "scheduler" not in config.roles:
            return _CLEANING_INTERVAL
        if now - self._swept > _CLEANING_INTERVAL:
            self._swept = now
            _try("delete unused blobs", self.sweep)
        if self._has_docker and config.fetched_images_file.exists():
            _try("remove unused images", partial(self._clean_images, now))
        return _DISK_INTERVAL

    def sweep(self) -> None:
        """Deletes the blobs that no kept version needs on this host."""
        self.folder.remove_abandoned()
        if old := self.folder.old_blobs():
            self.folder.remove_old(self._schedulers.unwanted_blobs(old))

    def _clean_images(self, now: float) -> None:
        since = now - self._cleaned
        if since > _CLEANING_INTERVAL or (since > _RETRY_INTERVAL and self._cleaner.is_disk_low()):
            self._cleaned = now
            self._cleaner.clean()

    # An agent that runs no container never imports Docker's SDK.

    @cached_property
    def _images(self) -> "BuiltImages":
        from serviced_sched.runtime.docker.built_images import BuiltImages
        from serviced_sched.runtime.docker.fetched_images import FetchedImages

        return BuiltImages(FetchedImages(self._config.fetched_images_file), self.folder)

    @cached_property
    def _cleaner(self) -> "ImageCleaner":
        from serviced_sched.runtime.docker.fetched_images import FetchedImages
        from serviced_sched.runtime.docker.image_cleaner import ImageCleaner

        fetched = FetchedImages(self._config.fetched_images_file)
        return ImageCleaner(fetched, self._schedulers.needed_images)


def _try(action: str, work: Callable[[], None]) -> None:
    try:
        work()
    except RuntimeDown:  # The worker reports this.
        pass
    except (SchedulerError, RuntimeFailure) as error:
        log.warning("cannot %s: %s", action, error)
