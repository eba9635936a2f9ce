"""Sends images from the local Docker to a cluster, which then needs no registry."""

from __future__ import annotations

import io
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from serviced_sched.cli.output import print_message
from serviced_sched.cli.project.docker_command import run_checked
from serviced_sched.client import Client
from serviced_sched.model.builds import built_name, built_tag, short_digest
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.units import counted, format_size
from serviced_sched.runtime.docker.image_archive import SavedImage, SavedImages

if TYPE_CHECKING:
    from serviced_sched.model.api import SentImage

_GZIP_START, _ZSTD_START = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
_ANNOUNCED_BYTES = 20 * 1024**2  # A larger layer takes long enough to be mentioned first.


class SentImages(NamedTuple):
    builds: dict[str, str]  # by the name that each image was given under
    rows: list[SentImage]


class _LocalImage(NamedTuple):
    id: str
    layers: tuple[str, ...]
    digest: str  # of its config; empty if only `docker save` can tell


def send_images(client: Client, app: str, images: Sequence[str]) -> SentImages:
    """Sends the layers that the app's part of the cluster lacks, and prints what it sent.

    The result has each image's build, for `Client.apply`.
    """
    if not images:
        return SentImages({}, [])
    if client.find_blobs(app, [])["shares_docker"]:
        return SentImages(tag_local_images(app, images), [])
    local, result = _inspect(images), SentImages({}, [])
    stored: dict[str, int] = {}
    for image in set(local.values()):
        stored |= client.find_blobs(app, [*image.layers, *filter(None, [image.digest])])["stored"]
    incomplete = [e for e in local.values() if not stored.keys() >= {e.digest, *e.layers}]
    with ExitStack() as stack:
        saved = _save(stack, incomplete)
        for name, image in local.items():
            digest = saved[image].digest if image in saved else image.digest
            sent = _send(client, app, name, image, saved[image], stored) if image in saved else {}
            skipped = [stored[layer] for layer in set(image.layers) - sent.keys()]
            stored |= sent
            result.builds[name] = built_name(app, digest)
            result.rows.append(
                {
                    "app": app,
                    "image": name,
                    "digest": digest,
                    "sent_layers": len(sent),
                    "sent_bytes": sum(sent.values()),
                    "skipped_layers": len(skipped),
                    "skipped_bytes": sum(skipped),
                }
            )
            _print_row(result.rows[-1])
    return result


def tag_local_images(app: str, images: Sequence[str]) -> dict[str, str]:
    """Returns each image's build, for a cluster whose hosts use this Docker. Nothing is sent."""
    local, builds = _inspect(images), {}
    with ExitStack() as stack:
        saved = _save(stack, (image for image in local.values() if not image.digest))
        for name, image in local.items():
            builds[name] = built_name(app, image.digest or saved[image].digest)
            run_checked("tag", image.id, built_tag(builds[name]))
    return builds


def _send(
    client: Client,
    app: str,
    name: str,
    image: _LocalImage,
    saved: SavedImage,
    stored: Mapping[str, int],
) -> dict[str, int]:
    """Returns the size of each layer that it has sent."""
    sent = {}
    for digest in dict.fromkeys(layer for layer in image.layers if layer not in stored):
        if not (file := saved.layers.get(digest)):
            raise Blocked(
                f"Docker cannot save layer {short_digest(digest)} of {name}; remove its base "
                "image, pull that again, and build again"
            )
        start = file.read(len(_ZSTD_START))
        if start == _ZSTD_START:
            raise Blocked(
                f"layer {short_digest(digest)} of {name} is compressed with zstd, and only gzip "
                "can be sent; push this image to a registry instead"
            )
        if (size := file.seek(0, io.SEEK_END)) > _ANNOUNCED_BYTES:
            print_message("note", f"{name}: sending a layer of {format_size(size)}")
        is_gzip = start.startswith(_GZIP_START)
        sent[digest] = client.upload_blob(app, digest, file, is_gzip=is_gzip)["size"]
    client.upload_blob(app, saved.digest, io.BytesIO(saved.config))
    return sent


def _print_row(row: SentImage) -> None:
    def amount(layers: int, size: int) -> str:
        return counted(layers, "layer") + (f" ({format_size(size)})" if layers else "")

    sent = amount(row["sent_layers"], row["sent_bytes"])
    skipped = amount(row["skipped_layers"], row["skipped_bytes"])
    print_message("note", f"{row['image']}: sent {sent}, and the cluster already had {skipped}")


def _inspect(images: Sequence[str]) -> dict[str, _LocalImage]:
    if not images:
        return {}
    found = json.loads(run_checked("image", "inspect", "--", *images))
    # In the containerd image store, an id is not the digest of the config.
    is_classic = "io.containerd.snapshotter" not in run_checked(
        "info", "--format", "{{.DriverStatus}}"
    )
    return {
        name: _LocalImage(
            each["Id"], tuple(each["RootFS"].get("Layers") or ()), each["Id"] if is_classic else ""
        )
        for name, each in zip(images, found, strict=True)
    }


def _save(stack: ExitStack, images: Iterable[_LocalImage]) -> dict[_LocalImage, SavedImage]:
    """Saves the images in one archive, so that the layers that they share are written once."""
    if not (unique := set(images)):
        return {}
    folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often kept in memory.
    try:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}; set TMPDIR") from error
    run_checked("save", *sorted(image.id for image in unique), into=file)
    file.seek(0)
    archive, saved = SavedImages(file), {}
    for image in unique:
        if not (found := archive.find(image.id, image.layers)):
            raise Blocked(f"`docker save` left out image {short_digest(image.id)}; build it again")
        saved[image] = found
    return saved
