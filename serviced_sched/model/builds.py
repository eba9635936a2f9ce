"""Builds: references to exactly one image, which cannot move as a tag can.

A build from a registry is written `REPOSITORY@sha256:...`, and any host can pull it. For a
multi-platform image that is the digest of the index. A build that only hosts have is written as
its image id, `sha256:...`. An image that an app has sent to the cluster is written
`serviced-sched.invalid/built/APP@sha256:...`, with the digest of its config.
"""

import re
from hashlib import sha256

from serviced_sched.model.value import Value

# All the references to one image. The first is the one to record.
Names = tuple[str, ...]

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_BUILT = "serviced-sched.invalid/built/"  # no registry can have this name
_PATH_PART = re.compile(r"[a-z0-9]+(?:(?:__?|-+)[a-z0-9]+)*")
_SHORT_LENGTH = 12  # as in `docker images`


class RegistryAnswer(Value, frozen=True):
    """The build that a registry gave for a tag, or why it gave none. Exactly one field is set."""

    build: str = ""
    problem: str = ""


def has_digest(reference: str) -> bool:
    return "@" in reference


def includes_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def repository_of(image: str) -> str:
    name = image.partition("@")[0]
    repository, colon, tag = name.rpartition(":")
    return repository if colon and "/" not in tag else name


def digest_of(build: str) -> str:
    return build.rpartition("@")[2]


def short_digest(build: str) -> str:
    return build.rpartition(":")[2][:_SHORT_LENGTH]


def built_name(app: str, digest: str) -> str:
    """Returns the build of an image that the app has sent to the cluster."""
    # Docker allows fewer names than apps may have. No app's name has a dot.
    path = app if _PATH_PART.fullmatch(app) else f"app.{sha256(app.encode()).hexdigest()[:32]}"
    return f"{_BUILT}{path}@{digest}"


def is_built(reference: str) -> bool:
    """Returns whether this is the build of an image that the cluster keeps, or its tag."""
    return reference.startswith(_BUILT)


def built_tag(build: str) -> str:
    """Returns what Docker calls such a build. Its id would differ between Docker's image stores."""
    return f"{repository_of(build)}:{build.rpartition(':')[2]}"


def is_built_by(app: str, build: str) -> bool:
    digest = digest_of(build)
    is_sha256 = digest.startswith("sha256:") and bool(_DIGEST.fullmatch(digest))
    return is_sha256 and build == built_name(app, digest)


def is_build_of(image: str, build: str) -> bool:
    if is_built(build):  # Only its own app may run that, whatever name another gives its image.
        return False
    digest = digest_of(build)
    return bool(_DIGEST.fullmatch(digest)) and build in (digest, f"{repository_of(image)}@{digest}")
