"""Artifacts: the images and bundles of files that the cluster keeps for its apps.

The store holds only a small record of each. Its content is in blobs, which are files in some hosts'
data folders. Every blob belongs to one app, so knowing a digest gives no other app its content.
"""

import json
import re
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any, Literal, NamedTuple

from serviced_sched.model import limits
from serviced_sched.model.builds import digest_of, is_built, short_digest
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.names import is_name
from serviced_sched.model.task import Task
from serviced_sched.model.value import Value

Kind = Literal["image", "files"]

COPIES = 2  # so that any one host may be lost

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Blob(NamedTuple):
    """A layer, an image's config or a bundle. Blobs are stored and sent compressed with gzip."""

    app: str
    digest: str  # of the uncompressed content, which for a layer is what Docker calls its diff id

    def checked(self) -> "Blob":
        """Raises BadInput unless both parts are safe to use in a path."""
        if not is_name(self.app):
            raise BadInput(Problem("is not the name of an app", "app"))
        if not _DIGEST.fullmatch(self.digest):
            raise BadInput(Problem("must be sha256: and 64 hexadecimal digits", "digest"))
        return self


class ArtifactRef(NamedTuple):
    app: str
    kind: Kind
    digest: str  # of an image's config, or of a bundle

    @property
    def name(self) -> str:
        """The name of its record."""
        return f"{self.app}.{self.kind}-{self.digest.partition(':')[2]}"

    @property
    def blob(self) -> Blob:
        return Blob(self.app, self.digest)

    def __str__(self) -> str:
        noun = "image" if self.kind == "image" else "file bundle"
        return f"{noun} {short_digest(self.digest)} of app {self.app}"


class Artifact(Value, frozen=True):
    app: str
    kind: Kind
    digest: str
    layers: tuple[str, ...] = ()  # the digests of an image's layers, from the bottom up
    size: int = 0  # of all its blobs, as they are stored
    hosts: tuple[str, ...] = ()  # those that had all its blobs when they were last asked

    @property
    def ref(self) -> ArtifactRef:
        return ArtifactRef(self.app, self.kind, self.digest)

    @property
    def blobs(self) -> list[Blob]:
        return [Blob(self.app, digest) for digest in dict.fromkeys((*self.layers, self.digest))]


def artifacts_of(app: str, task: Task) -> Iterator[ArtifactRef]:
    """Yields everything that a host must get from the cluster before it can run the task."""
    if is_built(task.image_build):
        yield ArtifactRef(app, "image", digest_of(task.image_build))
    for files in task.project_files:
        yield ArtifactRef(app, "files", files.digest)


def read_config(file: BufferedIOBase) -> bytes:
    config = file.read(limits.IMAGE_CONFIG_SIZE.most + 1)
    limits.IMAGE_CONFIG_SIZE.check(len(config), "the image's config")
    return config


def layers_of(config: bytes) -> tuple[str, ...]:
    """Returns the digests of the layers that an image's config lists. Raises BadInput."""
    try:
        layers = _member(_member(json.loads(config, object_pairs_hook=tuple), "rootfs"), "diff_ids")
        layers = [] if layers is None else layers
        if not (isinstance(layers, list) and all(map(_DIGEST.fullmatch, layers))):
            raise ValueError("`diff_ids` is not a list of digests")
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"this is not the config of an image: {error}") from None
    limits.IMAGE_LAYERS.check(len(layers), "the image")
    return tuple(layers)


def _member(pairs: object, key: str) -> Any:
    """Returns a member of a JSON object, or None.

    Docker ignores the case of keys, and takes the last of several. So with a second spelling, a
    config could show Docker other layers than the ones that were checked here.
    """
    if not isinstance(pairs, tuple):
        raise ValueError(f"there is no object that holds `{key}`")
    found = [value for name, value in pairs if name.casefold() == key]
    if len(found) > 1:
        raise ValueError(f"`{key}` is given twice")
    return found[0] if found else None
