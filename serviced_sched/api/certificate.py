"""The API's certificate, which is renewed by replacing its files."""

import logging
import ssl
from contextlib import suppress

from serviced_sched.model.errors import BadInput
from serviced_sched.model.tls import KeyPair, server_context

log = logging.getLogger(__name__)


def renewing_context(pair: KeyPair) -> ssl.SSLContext:
    """Each handshake gets the latest pair that was good: the two files never change together."""
    seen = _contents(pair)
    first = latest = server_context(pair)

    def choose(connection: ssl.SSLObject, *_: object) -> None:
        nonlocal seen, latest
        if (contents := _contents(pair)) != seen:
            seen = contents
            try:
                latest = server_context(pair)
                log.info("serving the new certificate in %s", pair.certificate)
            except BadInput as error:
                log.error("still serving the old certificate: %s", error)
        connection.context = latest

    first.sni_callback = choose  # called even if no name is sent
    return first


def _contents(pair: KeyPair) -> list[bytes]:
    with suppress(OSError):
        return [path.read_bytes() for path in pair]
    return []
