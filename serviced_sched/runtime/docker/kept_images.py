"""Tags that keep rollback targets on the host.

An image whose tag has moved is dangling, and `docker image prune` would delete it.
"""

from contextlib import suppress
from datetime import datetime
from hashlib import sha256

from docker import APIClient
from docker.errors import APIError

from serviced_sched.model.builds import repository_of, short_digest
from serviced_sched.model.service import KEPT_VERSIONS

KEPT_REPOSITORY = "serviced-sched.invalid/kept"  # no registry can have this name
KEPT_BUILDS = KEPT_VERSIONS + 1  # of each repository


def keep(api: APIClient, image: str, build: str) -> None:
    """Tag this build of `image`, and untag the builds that were used longest ago."""
    group = sha256(repository_of(image).encode()).hexdigest()[:12]
    # A failure here must not fail a start. Docker also refuses to delete an image that is in use.
    with suppress(APIError):
        image_id = api.inspect_image(build)["Id"]  # type: ignore[no-untyped-call, unused-ignore]
        api.tag(image_id, KEPT_REPOSITORY, f"{group}-{short_digest(image_id)}")
        prefix = f"{KEPT_REPOSITORY}:{group}-"
        listed = api.images(filters={"reference": f"{prefix}*"})
        tags = [tag for each in listed for tag in each["RepoTags"] or () if tag.startswith(prefix)]
        if len(tags) > KEPT_BUILDS:
            for tag in sorted(tags, key=lambda tag: _last_tagged(api, tag))[:-KEPT_BUILDS]:
                with suppress(APIError):
                    api.remove_image(tag)


def _last_tagged(api: APIClient, tag: str) -> datetime:
    found = api.inspect_image(tag)  # type: ignore[no-untyped-call, unused-ignore]
    return datetime.fromisoformat(found["Metadata"]["LastTagTime"])
