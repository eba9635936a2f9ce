"""Reads a request's body as JSON, within the limits on its size and depth."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import anyio
from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from serviced_sched.formats.input import check_depth, check_text_size
from serviced_sched.formats.native.source import quote
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem

T = TypeVar("T")
_SMALL_BODY = 64 * 1024


class JsonRequest(Request):
    """A request whose body has already been read and parsed."""

    _parsed: object

    @classmethod
    async def read(cls, original: Request, *, may_be_empty: bool = False) -> Request:
        # Every body is JSON, even though `curl -d` sends another content type.
        MutableHeaders(scope=original.scope)["content-type"] = "application/json"
        request = cls(original.scope, original.receive)
        body = await read_limited_body(original, limits.REQUEST_SIZE)
        if may_be_empty and not body:
            body += b"{}"
        request._parsed = await run_inline_if_quick(
            _parse_json, body, is_quick=len(body) < _SMALL_BODY
        )
        return request

    async def body(self) -> bytes:
        """Returns a placeholder. FastAPI only checks that a body exists, and then calls `json`."""
        return b"{}"

    async def json(self) -> Any:
        return self._parsed


async def run_inline_if_quick(work: Callable[..., T], *arguments: Any, is_quick: bool) -> T:
    """Runs slow work in a thread. For quick work, switching threads costs more than it saves."""
    return work(*arguments) if is_quick else await anyio.to_thread.run_sync(work, *arguments)


async def read_limited_body(request: Request, limit: limits.Limit) -> bytearray:
    """Checks the size while reading, because a chunked body has no length and may never end."""
    limit.check(int(request.headers.get("content-length", 0)), "body")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            limit.check(len(body), "body")
    except ClientDisconnect:
        raise BadInput(Problem("was cut short; send it again", "body")) from None
    return body


def _parse_json(body: bytearray) -> object:
    """Parses the body. As in a definition file, 1.10 stays text and a repeated key is an error."""
    try:
        text = body.decode("utf-8-sig")
        check_text_size(text, "body", limits.Allowance())
        parsed = json.loads(
            text,
            parse_float=str,
            parse_constant=_reject_constant,
            object_pairs_hook=_reject_duplicate_keys,
        )
    except (ValueError, RecursionError) as error:
        raise BadInput(Problem(f"is not valid JSON: {error}", "body")) from None
    if not isinstance(parsed, dict):
        raise BadInput(Problem("must be a JSON object", "body"))
    check_depth(parsed, "body")
    return parsed


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{quote(key)} is given twice; keep one")
    return unique
