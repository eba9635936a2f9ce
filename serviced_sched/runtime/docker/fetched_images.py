"""Remembers which images a worker has fetched, since those are the only ones that it may remove.

Docker cannot label an image that it pulls, so the list is a file in the data folder. If that is
lost, every image counts as someone else's.
"""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from docker import APIClient
from msgspec.structs import replace

from serviced_sched.model.value import Value
from serviced_sched.runtime.docker.container import Document
from serviced_sched.runtime.docker.images import find_image, is_same_repository
from serviced_sched.security.private_files import write_private_if_changed

log = logging.getLogger(__name__)

_EDITING = threading.Lock()  # The hosts of `up` share one process, one Docker, and so one list.


class FetchedImage(Value, frozen=True):
    names: frozenset[str] = frozenset()  # the tags and digests that the worker gave it
    uses: frozenset[str] = frozenset()  # what tasks and builds have called it
    used: float = 0.0  # when an instance last needed it
    was_here: bool = False  # someone else brought it, and the worker only tagged it


class FetchedImages:
    def __init__(self, path: Path) -> None:
        self._path = path
        # It marks the tags that keep this worker's images, so that another cluster's stand out.
        self.mark = sha256(os.fsencode(path.absolute())).hexdigest()[:8]

    def read(self) -> dict[str, FetchedImage]:
        """Returns the images by id."""
        with suppress(OSError, msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, FetchedImage])
        return {}

    def mark_of(self, image_id: str) -> str:
        """Returns the mark if this worker has fetched the image, and otherwise ""."""
        image = self.read().get(image_id)
        return self.mark if image and not image.was_here else ""

    @contextmanager
    def fetching(self, api: APIClient, reference: str) -> Iterator[None]:
        """Surrounds a pull or a load, and records what that has added under the reference."""
        before = {each["Id"]: names_of(each) for each in api.images(all=True)}
        yield
        if not (image := find_image(api, reference)):
            return
        added = names_of(image).difference(before.get(image["Id"], ()))
        names = [name for name in added if is_same_repository(name, reference)]
        self.add(image["Id"], names, reference, was_here=image["Id"] in before)

    def add(self, image_id: str, names: Collection[str], use: str, *, was_here: bool) -> None:
        with self._editing() as images:
            known = images.get(image_id) or FetchedImage(was_here=was_here)
            images[image_id] = FetchedImage(
                known.names.union(names),
                known.uses | {use},
                time.time(),
                known.was_here and was_here,
            )

    def note_use(self, uses: Collection[str]) -> None:
        """Notes that an instance needs the image that has these names, of which one is its id."""
        with self._editing() as images:
            for image_id in images.keys() & set(uses):
                known = images[image_id]
                images[image_id] = replace(known, uses=known.uses.union(uses), used=time.time())

    def forget(self, image_ids: Collection[str]) -> None:
        with self._editing() as images:
            for image_id in image_ids:
                images.pop(image_id, None)

    @contextmanager
    def _editing(self) -> Iterator[dict[str, FetchedImage]]:
        with _EDITING:
            images = self.read()
            before = dict(images)
            yield images
            try:
                if images != before:
                    write_private_if_changed(self._path, msgspec.json.encode(images))
            except OSError as error:  # A full disk must not keep an instance from starting.
                log.warning("cannot write %s: %s", self._path, error.strerror)


def names_of(image: Document) -> frozenset[str]:
    """Returns an image's tags and digests, from a listing or an inspection."""
    names = [*(image.get("RepoTags") or ()), *(image.get("RepoDigests") or ())]
    return frozenset(name for name in names if "<none>" not in name and name != image["Id"])
