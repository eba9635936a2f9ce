"""Builds: references to exactly one image, which cannot move as a tag can.

A build from a registry is written `REPOSITORY@sha256:...`, and any host can pull it. For a
multi-platform image that is the digest of the index. A build that only hosts have is written as
its image id, `sha256:...`.
"""

import re

from serviced_sched.model.value import Value

# All the references to one image. The first is the one to record.
Names = tuple[str, ...]

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_SHORT_LENGTH = 12  # as in `docker images`


class RegistryAnswer(Value, frozen=True):
    """The build that a registry gave for a tag, or why it gave none. Exactly one field is set."""

    build: str = ""
    problem: str = ""


def has_digest(reference: str) -> bool:
    return "@" in reference


def repository_of(image: str) -> str:
    name = image.partition("@")[0]
    repository, colon, tag = name.rpartition(":")
    return repository if colon and "/" not in tag else name


def digest_of(build: str) -> str:
    return build.rpartition("@")[2]


def short_digest(build: str) -> str:
    return build.rpartition(":")[2][:_SHORT_LENGTH]


def is_build_of(image: str, build: str) -> bool:
    digest = digest_of(build)
    return bool(_DIGEST.fullmatch(digest)) and build in (digest, f"{repository_of(image)}@{digest}")
