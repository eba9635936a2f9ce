"""Calls the schedulers' routes for joining and renewing, trying one scheduler after another."""

import ssl
from collections.abc import Callable, Iterable
from typing import TypeVar

import httpx
import msgspec

from serviced_sched.model.errors import HTTP_STATUS, Unreachable
from serviced_sched.model.identity import DIRECTORY_ROUTE, SCHEDULER_NAME
from serviced_sched.security.tls import tls_error_behind

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(20.0, connect=3.0)
_MAX_ANSWER_BYTES = 256 * 1024
_ERROR_OF_STATUS = {status: kind for kind, status in HTTP_STATUS.items() if status != 404}


class _ErrorBody(msgspec.Struct):
    error: str


class _PublicDirectory(msgspec.Struct):
    cas: str


def ask_any(urls: Iterable[str], ask: Callable[[str], T]) -> T:
    """Returns the first answer. Any error but Unreachable counts as one, and is raised."""
    failures = []
    for url in urls:
        try:
            return ask(url)
        except Unreachable as error:
            failures.append(f"{url} {error}")
    raise Unreachable("\n".join(failures) or "no scheduler is known")


def fetch_cas(url: str, context: ssl.SSLContext | None) -> str:
    """Returns the CAs that a scheduler names. Without a context, anyone may have answered."""
    return call(url + DIRECTORY_ROUTE, context, None, _PublicDirectory).cas


def call(url: str, context: ssl.SSLContext | None, body: object, kind: type[T]) -> T:
    """Raises the scheduler's own error, or Unreachable with words to follow its address."""
    method, content = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
    try:
        with (
            httpx.Client(verify=context or False, timeout=_TIMEOUT, trust_env=False) as http,
            http.stream(
                method, url, content=content, extensions={"sni_hostname": SCHEDULER_NAME}
            ) as response,
        ):
            data = _read_limited(response)
        if response.is_success:
            return msgspec.json.decode(data, type=kind)
        message = msgspec.json.decode(data, type=_ErrorBody).error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if refusal := tls_error_behind(error):
            reason = getattr(refusal, "verify_message", refusal.reason)
            raise Unreachable(f"failed the TLS handshake ({reason})") from error
        raise Unreachable(f"does not answer ({error})") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unreachable("does not answer like a scheduler") from error
    error_type = _ERROR_OF_STATUS.get(response.status_code, Unreachable) if context else Unreachable
    raise error_type(f"answered: {message}" if error_type is Unreachable else message)


def _read_limited(response: httpx.Response) -> bytes:
    data = b""
    for chunk in response.iter_raw():
        if len(data := data + chunk) > _MAX_ANSWER_BYTES:
            raise Unreachable("does not answer like a scheduler")
    return data
