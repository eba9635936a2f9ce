"""Removes the images that a worker has fetched and no longer needs, when Docker's disk runs low."""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from docker import APIClient
from docker.errors import APIError, NotFound

from serviced_sched.model.builds import has_digest, is_built, short_digest
from serviced_sched.runtime.docker.engine import Engine, error_text
from serviced_sched.runtime.docker.fetched_images import FetchedImage, FetchedImages, names_of
from serviced_sched.runtime.docker.images import add_tag, find_image, images_folder
from serviced_sched.runtime.docker.kept_images import is_kept_by

log = logging.getLogger(__name__)

# Removal starts below the first share of free space, and stops at the second. The kubelet has the
# same defaults.
LOW_SHARE, ENOUGH_SHARE = 0.15, 0.2

_REMOVAL_TIMEOUT = 600

# Given what each image has been called, by id, it returns the ids that a kept version runs.
FindNeeded = Callable[[Mapping[str, Collection[str]]], Collection[str]]


class LocalImage(NamedTuple):
    names: frozenset[str]  # its tags and digests
    has_container: bool = False  # of anyone's, even a stopped one


class Unneeded(NamedTuple):
    removable: list[str]  # ids, starting with the image that was used longest ago
    borrowed: list[str]  # ids of someone else's images, from which only the cluster's tag may go


def choose_unneeded(
    fetched: Mapping[str, FetchedImage],
    local: Mapping[str, LocalImage],
    needed: Collection[str],
    mark: str,
) -> Unneeded:
    """Chooses among the images that the worker has fetched. `mark` is on its own kept tags."""
    unneeded = Unneeded([], [])
    for image_id in sorted(fetched.keys() & local.keys(), key=lambda i: (fetched[i].used, i)):
        record, image = fetched[image_id], local[image_id]
        if image_id in needed or image.has_container:
            continue
        foreign = {name for name in image.names if not is_kept_by(name, mark)}
        if not (record.was_here or foreign - record.names):
            unneeded.removable.append(image_id)
        elif any(map(is_built, record.names & image.names)):
            unneeded.borrowed.append(image_id)
    return unneeded


class ImageCleaner:
    def __init__(self, fetched: FetchedImages, find_needed: FindNeeded) -> None:
        self._engine, self._fetched, self._find_needed = Engine(), fetched, find_needed
        self._folder, self._has_warned = "", False

    def is_disk_low(self) -> bool:
        return bool(self._fetched.read()) and self._free_share() < LOW_SHARE

    def clean(self) -> None:
        """Gives borrowed images back, and removes others if the disk is low.

        Raises RuntimeFailure, or whatever `find_needed` raises. Nothing is then removed.
        """
        if not (fetched := self._fetched.read()):
            return
        self._folder = ""  # Docker may have been set up anew.
        with self._engine.session("remove unused images", _REMOVAL_TIMEOUT) as api:
            in_use = {each["ImageID"] for each in api.containers(all=True)}
            images = {each["Id"]: each for each in api.images(all=True)}
            # In the containerd image store, a listing does not have all of an image's digests.
            images |= {i: find_image(api, i) or images[i] for i in fetched.keys() & images.keys()}
            local = {i: LocalImage(names_of(each), i in in_use) for i, each in images.items()}
            # If one of them returns, someone else has brought it.
            self._fetched.forget(fetched.keys() - local.keys())
            is_low = self._free_share() < LOW_SHARE
            removable, borrowed = choose_unneeded(fetched, local, (), self._fetched.mark)
            if not (unused := [*borrowed, *(removable if is_low else ())]):
                return
            needed = self._find_needed({each: fetched[each].uses for each in unused})
            removable, borrowed = choose_unneeded(fetched, local, needed, self._fetched.mark)
            for image_id in borrowed:
                self._give_back(api, image_id, fetched[image_id], local)
            # Images share layers, so only a new measurement shows what a removal has freed.
            while is_low and removable and self._free_share() < ENOUGH_SHARE:
                image_id = removable.pop(0)
                self._remove(api, image_id, local[image_id].names)

    def _remove(self, api: APIClient, image_id: str, names: Collection[str]) -> None:
        """Removes name after name. Without force, Docker spares an image that has gained a user."""
        try:
            for name in sorted(names, key=has_digest) or [image_id]:
                with suppress(NotFound):  # A digest goes with the last tag of its repository.
                    api.remove_image(name, noprune=True)
        except APIError as error:
            log.warning("cannot remove image %s: %s", short_digest(image_id), error_text(error))
        else:
            log.info("removed image %s, as Docker's disk is low", short_digest(image_id))
            self._fetched.forget([image_id])

    def _give_back(
        self, api: APIClient, image_id: str, record: FetchedImage, local: Mapping[str, LocalImage]
    ) -> None:
        """Takes the cluster's tags off an image, so that its owner can prune it.

        Removing an image's last tag would delete it. So each tag first moves to an image that has
        another.
        """
        tags = {name for name in record.names if is_built(name) and not has_digest(name)}
        tagged = (i for i, each in local.items() if not all(map(has_digest, each.names - tags)))
        with suppress(APIError, StopIteration):
            carrier = next(tagged)
            for tag in tags & local[image_id].names:
                add_tag(api, carrier, tag)
                api.remove_image(tag)

    def _free_share(self) -> float:
        """Returns 1 if this process cannot see Docker's folder, as with Docker Desktop."""
        if not self._folder:
            with self._engine.session("find Docker's folder") as api:
                self._folder = images_folder(api.info())
        try:
            disk = shutil.disk_usage(self._folder)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "cannot measure Docker's disk at %s (%s), so no image is removed when it runs "
                    "low; if this agent is in a container, mount that folder there read-only",
                    self._folder,
                    error.strerror,
                )
            return 1.0
        return disk.free / (disk.used + disk.free) if disk.used else 1.0
