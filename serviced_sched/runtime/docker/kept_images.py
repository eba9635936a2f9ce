"""Tags the images that a rollback may need, so that they stay on the host.

An image whose tag has moved is dangling, and `docker image prune` would delete it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from docker import APIClient
from docker.errors import APIError

from serviced_sched.model.builds import repository_of, short_digest
from serviced_sched.model.service import KEPT_VERSIONS

KEPT_REPOSITORY = "serviced-sched.invalid/kept"  # no registry can have this name
KEPT_BUILDS = KEPT_VERSIONS + 1  # of each repository


class _KeptTag(NamedTuple):
    number: int  # higher for a build that was used more recently
    digest: str
    tag: str


def keep_build(
    api: APIClient, image: str, build: str, mark_of: Callable[[str], str] = lambda _: ""
) -> None:
    """Tags this build of `image`, and untags the builds that were used longest ago.

    `mark_of` is given the image's id. Builds that have a mark are tagged and counted on their own.
    """
    group = sha256(repository_of(image).encode()).hexdigest()[:12]
    # A failure here must not fail a start. Docker also refuses to delete an image that is in use.
    with suppress(APIError):
        image_id = api.inspect_image(build)["Id"]  # type: ignore[no-untyped-call, unused-ignore]
        if mark := mark_of(image_id):
            group = f"{mark}.{group}"
        digest, earlier = short_digest(image_id), _list_tags(api, group)
        if earlier and earlier[-1].digest == digest:
            return
        # The tag records the order, as containerd's image store keeps no date of a repeated
        # tagging.
        number = earlier[-1].number + 1 if earlier else 1
        api.tag(image_id, KEPT_REPOSITORY, f"{group}-{number}-{digest}")
        others = [each for each in earlier if each.digest != digest]
        staying = others[max(0, len(others) + 1 - KEPT_BUILDS) :]
        for each in earlier:
            if each not in staying:
                with suppress(APIError):
                    api.remove_image(each.tag)


def is_kept_by(name: str, mark: str) -> bool:
    """Returns whether this is a tag that has the mark, or a digest that such a tag brings."""
    return name.startswith((f"{KEPT_REPOSITORY}:{mark}.", f"{KEPT_REPOSITORY}@"))


def _list_tags(api: APIClient, group: str) -> list[_KeptTag]:
    """Returns one repository's tags, starting with the one that was used longest ago."""
    prefix = f"{KEPT_REPOSITORY}:{group}-"
    listed = api.images(filters={"reference": f"{prefix}*"})
    tags = (tag for each in listed for tag in each["RepoTags"] or ())
    matches = (re.fullmatch(rf"{re.escape(prefix)}([0-9]+)-(\w+)", tag) for tag in tags)
    return sorted(_KeptTag(int(match[1]), match[2], match[0]) for match in matches if match)
