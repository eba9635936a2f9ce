"""Reads a container's output, with the time at which Docker received each part."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus

from docker import APIClient
from docker.errors import APIError
from docker.types import CancellableStream

from serviced_sched.model.logs import STAMP, STAMP_BYTES, parse_stamp
from serviced_sched.runtime.common import HEARTBEAT_SECONDS
from serviced_sched.runtime.docker.container import Document, is_attached
from serviced_sched.runtime.docker.exec import with_heartbeat
from serviced_sched.runtime.interface import RuntimeFailure, TimedOutput

_CHUNK_BYTES = 65536
_FRAME_HEADER_BYTES = 8
_MAX_MESSAGE_BYTES = 16384  # Docker stores a longer line as several messages.


def read_log(
    api: APIClient, container: Document, tail: int | None, follow: bool
) -> Generator[bytes, None, None]:
    if is_attached(container):
        return
    with _explaining_driver(container):
        stream = api.logs(
            container["Id"], stream=True, follow=follow, tail="all" if tail is None else tail
        )
        with closing(with_heartbeat(stream, HEARTBEAT_SECONDS)) as chunks:
            yield from (chunk for chunk in chunks if chunk or follow)


def read_timed_log(
    api: APIClient, container: Document, tail: int | None, follow: bool, since: float | None
) -> Generator[list[TimedOutput], None, None]:
    """The SDK is not used, since it reads a terminal's output one byte at a time."""
    if is_attached(container):
        return
    query = {"stdout": 1, "stderr": 1, "timestamps": 1, "follow": int(follow), "tail": tail}
    with _explaining_driver(container):
        response = api.get(
            f"{api.base_url}/v{api.api_version}/containers/{container['Id']}/logs",
            params=query | {"since": since and int(since)},
            stream=True,
            timeout=(api.timeout, None if follow else api.timeout),
        )
        if not response.ok:
            raise APIError("", response, response.json().get("message"))
    if follow:
        stream = CancellableStream(response.iter_content(_CHUNK_BYTES), response)
        chunks = with_heartbeat(stream, HEARTBEAT_SECONDS)
    else:  # Docker sends each line by itself, and this joins them.
        chunks = (chunk for chunk in iter(partial(response.raw.read, _CHUNK_BYTES), b""))
    split = _split_terminal_output if container["Config"]["Tty"] else _split_frames
    pending = b""
    with response, closing(chunks):
        for chunk in chunks:
            messages, pending = split(pending + chunk)
            yield list(map(_parse_message, messages))
    if container["Config"]["Tty"] and STAMP.match(pending):  # The last line has no end.
        yield [_parse_message(pending)]


def _split_frames(data: bytes) -> tuple[list[bytes], bytes]:
    """Returns the whole messages, and the rest. Each has a header that ends with its length."""
    messages: list[bytes] = []
    position = 0
    while (start := position + _FRAME_HEADER_BYTES) <= len(data):
        end = start + int.from_bytes(data[start - 4 : start])
        if end > len(data):
            break
        messages.append(data[start:end])
        position = end
    return messages, data[position:]


def _split_terminal_output(data: bytes) -> tuple[list[bytes], bytes]:
    """Like `_split_frames`. With no headers, a message ends with its line or at its full length."""
    messages: list[bytes] = []
    position = 0
    while True:
        end = data.find(b"\n", position) + 1
        full = position + STAMP_BYTES + _MAX_MESSAGE_BYTES
        # Docker's JSON log turns a bad byte into three, so a full message may be longer.
        if following := STAMP.search(data, full, end or len(data)):
            end = following.start()
        if not end:
            return messages, data[position:]
        messages.append(data[position:end])
        position = end


def _parse_message(message: bytes) -> TimedOutput:
    if not STAMP.match(message):  # This is how Docker reports an error within the stream.
        raise RuntimeFailure(f"cannot read the container's log: {message[:200]!r}")
    return TimedOutput(parse_stamp(message), message[STAMP_BYTES:])


@contextmanager
def _explaining_driver(container: Document) -> Iterator[None]:
    try:
        yield
    except APIError as error:
        if error.status_code != HTTPStatus.NOT_IMPLEMENTED:
            raise
        driver = container["HostConfig"]["LogConfig"]["Type"]
        raise RuntimeFailure(
            f"its log driver is {driver}, which keeps no output that Docker can read; "
            "to see the output here, remove the service's `logging`"
        ) from error
