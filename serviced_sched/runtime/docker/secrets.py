"""Reading back the secrets that a container was given."""

import io
import tarfile
from contextlib import closing, suppress

from docker import APIClient
from docker.errors import NotFound

from serviced_sched.model.secret import MAX_SECRET_BYTES
from serviced_sched.runtime.docker.container import Document, secret_uses


def given_secrets(api: APIClient, container: Document) -> list[bytes]:
    variables = dict(entry.partition("=")[::2] for entry in container["Config"]["Env"] or ())
    values = [
        _file(api, container["Id"], use.target)
        if use.target
        else variables.get(use.environment, "").encode()
        for use in secret_uses(container)
    ]
    return [value for value in values if value]


def _file(api: APIClient, container: str, path: str) -> bytes:
    """Empty if the container has deleted it, or put something else there."""
    with suppress(NotFound):
        chunks, _ = api.get_archive(container, path, MAX_SECRET_BYTES)
        archive = b""
        with closing(chunks):  # type: ignore[type-var, unused-ignore]
            for chunk in chunks:
                archive += chunk
                if len(archive) > 2 * MAX_SECRET_BYTES:
                    return b""
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            entry = files.next()
            if entry and entry.isfile() and (content := files.extractfile(entry)):
                return content.read()
    return b""
