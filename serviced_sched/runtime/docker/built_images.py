"""Loads the images that the cluster keeps, using the layers that this host's Docker already has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import takewhile
from tarfile import TarError
from typing import IO, NamedTuple

from docker import APIClient
from docker.errors import APIError, NotFound

from serviced_sched.model.artifacts import layers_of
from serviced_sched.model.builds import built_tag, digest_of, short_digest
from serviced_sched.model.errors import Blocked
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.runtime.docker.engine import Engine, failure
from serviced_sched.runtime.docker.fetched_images import FetchedImages
from serviced_sched.runtime.docker.image_archive import SavedImages, archive_to_load
from serviced_sched.runtime.docker.images import add_tag, find_image, uses_containerd_store

_LOAD_TIMEOUT = 600

# Provides the verified gzip file of the layer that has this digest.
OpenLayer = Callable[[str], AbstractContextManager[IO[bytes]]]


class _Base(NamedTuple):
    """The local image that has the most of another image's bottom layers."""

    id: str = ""
    layers: Sequence[str] = ()  # all of its own
    shared: int = 0


class BuiltImages:
    def __init__(self, fetched: FetchedImages, scratch: BlobFolder) -> None:
        self._engine, self._fetched, self._scratch = Engine(), fetched, scratch

    def has(self, build: str, *, adopt: bool = False) -> bool:
        """With `adopt`, its tag counts as this worker's, although the command line made it."""
        tag = built_tag(build)
        with self._engine.session("inspect the image") as api:
            image = find_image(api, tag)
        if image and adopt:
            self._fetched.add(image["Id"], [tag], tag, was_here=True)
        return image is not None

    def load(self, build: str, config: bytes, open_layer: OpenLayer) -> None:
        """Gives Docker the image under its build's tag. It opens only the missing layers."""
        action, tag = f"load build {short_digest(build)}", built_tag(build)
        with self._engine.session(action, _LOAD_TIMEOUT) as api, ExitStack() as stack:
            stack.enter_context(self._fetched.fetching(api, tag))
            is_containerd = uses_containerd_store(api.info())
            if not is_containerd and find_image(api, digest_of(build)):
                add_tag(api, digest_of(build), tag)
                return
            layers = layers_of(config)
            base, files = _find_base(api, layers), {}
            needed = layers[base.shared :]
            if is_containerd and base.shared:
                # That store needs every layer in the archive, so it is given back its own.
                saved = stack.enter_context(self._saved_layers(api, base))
                files, needed = {each: saved[each] for each in layers if each in saved}, layers
            for digest in needed:
                if digest not in files:
                    files[digest] = stack.enter_context(open_layer(digest))
            for event in api.load_image(archive_to_load(tag, config, files)):  # type: ignore[no-untyped-call, unused-ignore]
                if problem := event.get("error"):
                    raise failure(action, problem)

    @contextmanager
    def _saved_layers(self, api: APIClient, base: _Base) -> Iterator[Mapping[str, IO[bytes]]]:
        with ExitStack() as stack:
            image = None
            # Its layers are then fetched like any others.
            with suppress(APIError, Blocked, TarError):
                file = stack.enter_context(self._scratch.spool(api.get_image(base.id)))
                image = SavedImages(file).find(base.id, base.layers)
            yield image.layers if image else {}


def _find_base(api: APIClient, layers: Sequence[str]) -> _Base:
    best = _Base()
    for image_id in api.images(quiet=True):
        with suppress(NotFound):  # removed since the listing
            own = api.inspect_image(image_id)["RootFS"].get("Layers") or []  # type: ignore[no-untyped-call, unused-ignore]
            shared = len(list(takewhile(bool, map(str.__eq__, own, layers))))
            # Of two equal bases, the smaller one is quicker to save.
            if shared and (shared, -len(own)) > (best.shared, -len(best.layers)):
                best = _Base(image_id, own, shared)
    return best
