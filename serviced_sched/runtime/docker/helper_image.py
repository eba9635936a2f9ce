"""Makes the helpers' image from this host's own files, since no image can be assumed or pulled."""

import io
import math
import tarfile
import threading
import time
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from docker import APIClient
from docker.errors import APIError

from serviced_sched.runtime.docker.container import PREFIX
from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.docker.images import find_image
from serviced_sched.runtime.helper.wire import FOLDER
from serviced_sched.runtime.helper_files import PACKAGE_PARENT, helper_files
from serviced_sched.runtime.interface import RuntimeFailure

REPOSITORY = f"{PREFIX}-helper"
_PACKAGE = f"{PACKAGE_PARENT.rstrip('/')}/serviced_sched/"
_PACKAGE_PARENT_IN_IMAGE = "/helper"
_KEEP_SECONDS = 24 * 3600  # Another agent of this daemon may be about to use a younger image.
_importing = threading.Lock()


class HelperImage(NamedTuple):
    name: str
    environment: dict[str, str]


def ensure_image(api: APIClient) -> HelperImage:
    """Imports the image unless Docker has it, and then removes those of earlier versions."""
    files = helper_files()
    try:
        with _importing:
            versions = tuple((path, Path(path).stat().st_mtime_ns) for path in files.paths)
            tag = _tag_of(versions)
            if not find_image(api, f"{REPOSITORY}:{tag}"):
                _remove_images(api, time.time() - _KEEP_SECONDS)
                api.import_image_from_data(_archive(files.paths), REPOSITORY, tag)
    except (FileNotFoundError, PermissionError) as error:
        raise RuntimeFailure(f"cannot read {error.filename}: {error.strerror}") from error
    environment = files.environment | {"PYTHONPATH": _PACKAGE_PARENT_IN_IMAGE}
    return HelperImage(f"{REPOSITORY}:{tag}", environment)


def remove_unused_images() -> None:
    with Engine().session("remove the helpers' images") as api:
        _remove_images(api, math.inf)


def _remove_images(api: APIClient, made_before: float) -> None:
    for image in api.images(REPOSITORY):
        if image["Created"] < made_before:
            with suppress(APIError):  # A helper is using it.
                api.remove_image(image["Id"])


@lru_cache(maxsize=1)
def _tag_of(versions: tuple[tuple[str, int], ...]) -> str:
    return sha256(_archive(tuple(dict(versions)))).hexdigest()[:16]


def _archive(paths: tuple[str, ...]) -> bytes:
    files = {}
    for path in paths:
        if not path.startswith(_PACKAGE):
            # Python uses a module's bytecode only if the source has kept its time.
            files[path] = Path(path), int(Path(path).stat().st_mtime)
        elif path.endswith(".py"):  # Each installation of one version then makes the same image.
            name = f"{_PACKAGE_PARENT_IN_IMAGE}/serviced_sched/{path.removeprefix(_PACKAGE)}"
            files[name] = Path(path), 0
    folders = {parent for name in (*files, f"{FOLDER}/x") for parent in PurePosixPath(name).parents}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for folder in sorted(folders)[1:]:
            entry = tarfile.TarInfo(str(folder).lstrip("/"))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for name, (source, mtime) in sorted(files.items()):
            content = source.read_bytes()
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.size, entry.mode, entry.mtime = len(content), 0o755, mtime
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
