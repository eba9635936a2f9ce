"""Fetches a cluster's CA before anything is trusted, and identifies it by its fingerprint."""

import re
from collections.abc import Collection, Sequence

import httpx

from serviced_sched.client.connection import NO_PROXY, Connection
from serviced_sched.client.destination import Destination, read_directory
from serviced_sched.client.failover import choose_server, combine_failures
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.identity import DIRECTORY_ROUTE, SCHEDULER_NAME
from serviced_sched.model.limits import SMALL_FILE_SIZE

_TIMEOUT = 5.0
_FINGERPRINT = re.compile(r"(?:sha256:)?([0-9a-f]{64})")


def split_certificates(pem: bytes) -> dict[str, str]:
    """Returns each certificate by its fingerprint, the SHA-256 of its public key.

    Anything else, such as a private key, is left out. Raises ValueError if there is none.
    """
    from cryptography import x509

    from serviced_sched.security.certificates import key_id, to_pem

    found = x509.load_pem_x509_certificates(pem)
    return {f"sha256:{key_id(each.public_key())}": to_pem(each) for each in found}


def parse_fingerprints(text: str) -> list[str]:
    """Parses a list with commas. A cluster has several CAs while it rotates them."""
    found = [_FINGERPRINT.fullmatch(part.strip().lower()) for part in text.split(",")]
    if not all(found):
        raise BadInput(
            "--ca-fingerprint: write it as sha256: and all 64 digits, as `token create` and "
            "`context list` print it"
        )
    return [f"sha256:{each[1]}" for each in found if each]


def fetch_ca(servers: Sequence[str], pins: Collection[str] | None) -> tuple[str, str]:
    """Returns the fingerprint and the certificate of a CA that has signed one of these schedulers.

    Without `pins`, anyone may have made that CA, so the user must still confirm it.
    """
    found = {}

    def ask(server: str, timeout: float) -> bool:
        offered = _fetch_unverified(server, timeout)
        error = Unreachable(
            f"{server} does not have the CA with that fingerprint, so no token was sent; it is in "
            "another cluster, or the CA has been rotated since"
        )
        for fingerprint, pem in offered.items():
            if pins is None or fingerprint in pins:
                try:
                    with Connection(Destination((server,), ca=pem), timeout=timeout) as connection:
                        connection.directory()
                except Unreachable as refusal:
                    error = refusal
                else:
                    found[server] = fingerprint, pem
                    return True
        raise error

    choice = choose_server(servers, ask, _TIMEOUT)
    if not choice.server:
        raise combine_failures(servers, choice.failures)
    return found[choice.server]


def _fetch_unverified(server: str, timeout: float) -> dict[str, str]:
    data, options = b"", {"sni_hostname": SCHEDULER_NAME}
    try:
        with (
            httpx.Client(verify=False, timeout=timeout, mounts=NO_PROXY) as http,
            http.stream(
                "GET",
                server + DIRECTORY_ROUTE,
                headers={"Accept-Encoding": "identity"},
                extensions=options,
            ) as response,
        ):
            for chunk in response.iter_raw():
                if len(data := data + chunk) > SMALL_FILE_SIZE.most:
                    break
        return split_certificates(read_directory(data)[0].encode())
    except httpx.HTTPError as error:
        raise Unreachable(f"no agent answers over TLS at {server} ({error})") from error
    except (Unreachable, ValueError):
        raise Unreachable(
            f"{server} is not a scheduler that `bootstrap` or `join` set up, so it has no CA to "
            "fetch; give its CA with --ca-file"
        ) from None
