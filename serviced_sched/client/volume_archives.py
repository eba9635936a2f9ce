"""The client's end of a session that exports or imports a volume."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, NoReturn, cast

from serviced_sched.client.compression import read_uncompressed
from serviced_sched.client.connection import Connection
from serviced_sched.client.debug import expect, open_link, run_in_own_loop, write_all
from serviced_sched.client.debug_link import Link, first_of, for_ever, in_thread
from serviced_sched.model import api, debug
from serviced_sched.model.errors import Unreachable
from serviced_sched.model.tar_stream import BLOCK, TarScanner

Progress = Callable[[int], object]  # is given the bytes of the plain archive so far


def export_volume(
    connection: Connection, request: debug.Export, file: IO[bytes], on_progress: Progress
) -> api.VolumeArchive:
    written = 0

    async def write(data: bytes, _: bool) -> None:
        nonlocal written
        await in_thread(write_all, file, data)
        on_progress(written := written + len(data))

    async def receive(link: Link) -> debug.Archived:
        async def fail_with_output() -> NoReturn:
            await asyncio.shield(output)
            await for_ever()

        output = asyncio.create_task(link.open_command_stream(has_terminal=False).pass_on(write))
        try:
            result = await first_of(expect(link, debug.Archived), fail_with_output())
            await output
        finally:
            output.cancel()
        if written != result.size:
            raise Unreachable(f"only {written} of the archive's {result.size} bytes arrived")
        return result

    async def run() -> api.VolumeArchive:
        async with open_link(connection, request) as link:
            opened = await first_of(expect(link, debug.Opened), link.keep_alive())
            if request.dry_run:
                return _answer(opened, None)
            return _answer(opened, await first_of(receive(link), link.keep_alive()))

    return run_in_own_loop(run())


def import_volume(
    connection: Connection, request: debug.Import, file: IO[bytes], on_progress: Progress
) -> api.VolumeArchive:
    """A dry run reads and checks the whole archive, and sends none of it."""

    async def send(link: Link) -> NoReturn:
        stream, sent = link.open_command_stream(has_terminal=False), 0
        while data := await in_thread(next, chunks, b""):
            await stream.write(data)
            on_progress(sent := sent + len(data))
        await stream.end()
        await for_ever()

    async def run() -> tuple[debug.Opened, debug.Archived | None]:
        async with open_link(connection, request) as link:
            opened = await first_of(expect(link, debug.Opened), link.keep_alive())
            if request.dry_run:
                return opened, None
            ending = expect(link, debug.Archived)
            return opened, await first_of(ending, send(link), link.keep_alive())

    with read_uncompressed(file) as plain:
        # A file of the wrong kind is refused before the cluster creates or locks anything.
        chunks = chain([_read_start(plain)], plain)
        opened, result = run_in_own_loop(run())
        answer = _answer(opened, result or _scan(chunks, request, opened, on_progress))
    if not answer["files"]:
        answer["warnings"].append("the archive holds no files for the volume")
    return answer


def _read_start(chunks: Iterator[bytes]) -> bytes:
    start, scanner = b"", TarScanner()
    while len(start) < BLOCK and (data := next(chunks, b"")):
        start += data
    scanner.feed(start)
    if len(start) < BLOCK:
        scanner.finish(())
    return start


def _scan(
    chunks: Iterator[bytes], request: debug.Import, opened: debug.Opened, on_progress: Progress
) -> debug.Archived:
    scanner = TarScanner(request.folder)
    for data in chunks:
        scanner.feed(data)
        on_progress(scanner.size)
    contents = scanner.finish(opened.paths, replaces_files=bool(opened.size and opened.size.files))
    return debug.Archived(scanner.size, contents.files, (), contents.name)


def _answer(opened: debug.Opened, result: debug.Archived | None) -> api.VolumeArchive:
    size = result or opened.size
    return {
        "volume": cast(api.VolumeRow, opened.volume),
        "bytes": size.size if size else None,
        "files": size.files if size else None,
        "folder": (result and result.folder) or None,
        "warnings": list(result.warnings) if result else [],
    }
