"""Reads the archives of `docker save`, and writes those of `docker load`.

Every Docker lists its images in `manifest.json`, whichever image store it uses.
"""

import hashlib
import io
import json
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from serviced_sched.model.artifacts import layers_of
from serviced_sched.model.gzip_stream import CHUNK_BYTES

_MANIFEST = "manifest.json"


class SavedImage(NamedTuple):
    digest: str  # of its config; unlike its id, this is the same in both image stores
    config: bytes
    # Each layer's file by its digest. It may be compressed. The containerd image store leaves out
    # a layer that it holds only in unpacked form.
    layers: Mapping[str, IO[bytes]]


class SavedImages:
    """An archive in a seekable file. Its members can be read for as long as that file is open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
        self._names = set(self._archive.getnames())
        entries = self._json(_MANIFEST) if _MANIFEST in self._names else ()
        images = [self._image(each) for each in entries or () if each["Config"] in self._names]
        self._images = {image.digest: image for image in images}

    def find(self, image_id: str, layers: Sequence[str]) -> SavedImage | None:
        """Returns the image that has this id and these layers in the Docker that saved it."""
        if image := self._images.get(image_id):
            return image if layers_of(image.config) == tuple(layers) else None
        # In the containerd image store, an id is the digest of a manifest or of an index of them.
        path = "blobs/" + image_id.replace(":", "/")
        document = self._json(path) if path in self._names else {}
        parts = [document["config"]] if "mediaType" in document.get("config", {}) else []
        found = (self.find(each["digest"], layers) for each in document.get("manifests", parts))
        return next(filter(None, found), None)

    def _image(self, entry: Mapping[str, Any]) -> SavedImage:
        config = self._open(entry["Config"]).read()
        paths = zip(layers_of(config), entry["Layers"] or (), strict=False)
        layers = {digest: self._open(path) for digest, path in paths if path in self._names}
        return SavedImage(f"sha256:{hashlib.sha256(config).hexdigest()}", config, layers)

    def _json(self, path: str) -> Any:
        return json.load(self._open(path))

    def _open(self, path: str) -> IO[bytes]:
        file = self._archive.extractfile(path)  # This follows the links between equal layers.
        assert file, f"{path} is a file in every archive of Docker's"
        return file


def archive_to_load(tag: str, config: bytes, layers: Mapping[str, IO[bytes]]) -> Iterator[bytes]:
    """Yields an archive of one image. It leaves out the layers that have no file in `layers`."""
    paths = [digest.partition(":")[2] for digest in layers_of(config)]
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": paths}]
    files: dict[str, IO[bytes]] = {
        _MANIFEST: io.BytesIO(json.dumps(manifest).encode()),
        "config.json": io.BytesIO(config),
        **{digest.partition(":")[2]: file for digest, file in layers.items()},
    }
    for path, file in files.items():
        entry = tarfile.TarInfo(path)
        entry.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        yield entry.tobuf()
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
