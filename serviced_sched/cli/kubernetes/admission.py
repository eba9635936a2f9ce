"""Lets the chart's workers join with no shared secret.

A worker's pod presents the token that Kubernetes gave it. It gets a join token for the one name
that follows from that pod, so it can regain its own name and can take no other.
"""

import logging
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from serviced_sched.cli.kubernetes.api import Kubernetes
from serviced_sched.client.config import read_text, read_token
from serviced_sched.model.errors import HTTP_STATUS, Denied, Forbidden, SchedulerError, Unreachable
from serviced_sched.model.names import MAX_NAME_LENGTH
from serviced_sched.security.tls import named_context

log = logging.getLogger(__name__)

_PATH = "/join-token"
_TIMEOUT = 30.0


def host_name(user: Mapping[str, Any], account: str, named_for: Literal["pod", "node"]) -> str:
    """Returns the name under which a Kubernetes user may join, or raises Forbidden."""
    if user["username"] != account:
        raise Forbidden(f"{user['username']} is not the workers' account, which is {account}")
    names: list[str] = user.get("extra", {}).get(f"authentication.kubernetes.io/{named_for}-name")
    if not names:
        raise Forbidden(f"the token names no {named_for}; send one that was made for a pod")
    [name] = names
    # The chart's hostSocket pods shorten their node's name in the same way.
    is_long = len(name) > MAX_NAME_LENGTH
    return f"{name[:54]}-{sha256(name.encode()).hexdigest()[:8]}" if is_long else name


def make_app(
    kubernetes: Kubernetes,
    account: str,
    named_for: Literal["pod", "node"],
    create_join_token: Callable[[str], str],
) -> Starlette:
    def admit(request: Request) -> PlainTextResponse:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ").strip()
        try:
            if not (token and token.isascii()):
                raise Denied("send the pod's service account token")
            name = host_name(kubernetes.owner_of(token), account, named_for)
            join_token = create_join_token(name)
        except SchedulerError as error:
            log.warning("made no join token: %s", error)
            status = next(code for kind, code in HTTP_STATUS.items() if isinstance(error, kind))
            return PlainTextResponse(str(error), status)
        log.info("made a join token for %s", name)
        return PlainTextResponse(join_token)

    return Starlette(routes=[Route(_PATH, admit, methods=["POST"])])


def ask_for_join_token(url: str, certified_name: str, ca_file: Path, account: Path) -> str:
    """Raises Unreachable if there is none to be had now."""
    try:
        response = httpx.post(
            url + _PATH,
            headers={"Authorization": f"Bearer {read_token(account / 'token')}"},
            verify=named_context(certified_name, read_text(ca_file)),
            timeout=_TIMEOUT,
            trust_env=False,
        )
    except httpx.TransportError as error:
        raise Unreachable(f"no scheduler answers at {url}: {error}") from None
    if not response.is_success:
        raise Unreachable(f"{url} gave no join token: {response.text}")
    return response.text
