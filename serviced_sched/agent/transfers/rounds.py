"""One round of copying: it lists both sides, carries the changes over, and checks the result."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from serviced_sched.agent.transfers import changes
from serviced_sched.agent.transfers.changes import Changes, Listing
from serviced_sched.agent.transfers.protocol import RSYNC_CLIENT, Run
from serviced_sched.agent.transfers.target_link import TargetLink
from serviced_sched.agent.transfers.threads import both
from serviced_sched.runtime.helper import blocks
from serviced_sched.runtime.helper.wire import CHUNK_BYTES, TOP, pack, unpack
from serviced_sched.runtime.interface import RuntimeFailure, Tool, ToolResult, VolumeAccess

_SOME_FAILED, _SOME_VANISHED = 23, 24  # exit codes of rsync
_LONGEST_REASON = 300


@dataclass
class Memory:
    """What earlier rounds have found out. Each fact names its inodes, so it never goes stale."""

    block_size: int = 0
    matches: changes.Matches = field(default_factory=dict)
    # Of the blocks of the target's large files, by each file's description.
    digests: Mapping[bytes, bytes] = field(default_factory=dict)


@dataclass
class Round:
    source: VolumeAccess
    target: TargetLink
    host: str  # the target's name
    memory: Memory
    is_final: bool
    on_progress: Callable[[int], None]  # is given further bytes that have been dealt with, or 0

    def run(self) -> None:
        # A final round proves nothing to later ones, so it need not wait for the source's disk.
        ours, theirs = self._list_both(sync_source=not self.is_final, sync_target=False)
        memory = self.memory
        memory.block_size = memory.block_size or changes.block_size_for(ours)
        todo = changes.find_changes(ours, theirs, memory.matches)
        cached = {p: d for p in todo.update if (d := memory.digests.get(theirs.descriptions[p]))}
        memory.matches = todo.kept
        memory.digests = {d: memory.digests[d] for d in memory.digests.keys() & todo.kept.values()}
        self.on_progress(todo.kept_bytes)

        if todo.remove:
            self._output_of(self.target.run(Run("remove")), b"".join(map(pack, todo.remove)))
        copying = self._copy(todo.copy)
        updated = self._update(todo, ours, cached)
        ours_now, theirs = self._list_both(sync_source=False, sync_target=True)

        if self.is_final:
            self._verify(todo, updated, ours, ours_now, theirs)
            return
        self._check(todo, copying, ours, ours_now, theirs)
        sent = list(updated)
        if copying.code != _SOME_FAILED:  # Otherwise the next round compares what rsync has sent.
            sent += changes.undisturbed(todo.copy, ours, ours_now)
        memory.matches = todo.kept | changes.new_matches(sent, ours, theirs)
        self._remember_digests(theirs, updated)

    def _list_both(self, *, sync_source: bool, sync_target: bool) -> tuple[Listing, Listing]:
        ours = self.source.run(["list", "sync"] if sync_source else ["list"])
        theirs = self.target.run(Run("sync-and-list" if sync_target else "list"))
        return both(
            lambda: Listing.parse(self._output_of(ours, is_local=True)),
            lambda: Listing.parse(self._output_of(theirs)),
        )

    def _copy(self, paths: list[bytes]) -> ToolResult:
        """Returns the result of rsync, unless that is a failure whatever the source has done."""
        if not paths:
            return ToolResult(0, "")
        server, client = self.target.run(Run("rsync")), self.source.run(RSYNC_CLIENT)
        client.write(pack(b"".join(b"%s%s\0" % (TOP.encode(), path[1:]) for path in paths)))
        ours, theirs = both(
            lambda: _pipe(client, server, self.on_progress),
            lambda: _pipe(server, client, lambda _: None),
        )
        result = ToolResult(ours.code or theirs.code, f"{theirs.errors}\n{ours.errors}")
        if result.code not in ((0,) if self.is_final else (0, _SOME_FAILED, _SOME_VANISHED)):
            raise self._rsync_failure(result)
        return result

    def _update(
        self, todo: Changes, ours: Listing, cached: dict[bytes, bytes]
    ) -> dict[bytes, bytes]:
        """Returns each entry that has been sent whole, with the digests of its blocks."""
        files, others = list(todo.update), set(todo.copy).difference(todo.folders)
        if self.is_final:  # What rsync has just sent is compared too.
            copied = {entry.inode: p for p in others if (entry := ours.entry(p)).is_file}
            files += copied.values()
            others.difference_update(copied.values())
        known = cached | self._digests_of([p for p in files if p not in cached], ours)
        known |= dict.fromkeys(todo.fill, b"")
        requests = [
            *(_request(blocks.CONTENT, path, ours, digests) for path, digests in known.items()),
            *(_request(blocks.EXTENDED, path, ours) for path in others),
            *(_request(blocks.METADATA, path, ours) for path in todo.folders),
        ]
        if not requests:
            return {}
        diff = self.source.run(["diff", str(self.memory.block_size)])
        patch = self.target.run(Run("patch"))
        diff.write(b"".join(requests))
        diff.close_input()
        digests, finished, waiting = defaultdict[bytes, bytearray](bytearray), set(), bytearray()
        for kind, path, *fields in self._records_of(diff, is_local=True):
            if kind == blocks.DIGESTS:
                digests[path] += fields[0]
                blocks_read = len(fields[0]) // blocks.DIGEST_BYTES
                size = min(blocks_read * self.memory.block_size, ours.entry(path).size)
                self.on_progress(size if any(fields[0]) else 0)
                continue
            if kind == blocks.ATTRIBUTES:
                finished.add(path)
            waiting += pack(kind, path, *fields)
            if len(waiting) >= CHUNK_BYTES:
                patch.write(bytes(waiting))
                waiting.clear()
            if patch.result:  # It has failed.
                break
        self._output_of(patch, bytes(waiting))
        whole = self._only_whole(finished.intersection(known), digests, ours)
        return whole | dict.fromkeys(finished.intersection(todo.folders), b"")

    def _digests_of(self, paths: list[bytes], sizes: Listing) -> dict[bytes, bytes]:
        """Returns the digests of the target's files, as if they had the listed sizes."""
        if not paths:
            return {}
        tool = self.target.run(Run("digest", self.memory.block_size))
        requests = (pack(blocks.CONTENT, p, b"", b"%d" % sizes.entry(p).size, b"") for p in paths)
        tool.write(b"".join(requests))
        tool.close_input()
        digests = defaultdict[bytes, bytearray](bytearray)
        for _, path, part in self._records_of(tool):
            digests[path] += part
        return self._only_whole(paths, digests, sizes)

    def _only_whole(
        self, paths: Iterable[bytes], digests: Mapping[bytes, bytearray], sizes: Listing
    ) -> dict[bytes, bytes]:
        """Leaves out each file that went missing while it was read."""
        whole = {}
        for path in paths:
            count = -(-sizes.entry(path).size // self.memory.block_size)
            if len(found := digests.get(path, b"")) == count * blocks.DIGEST_BYTES:
                whole[path] = bytes(found)
        return whole

    def _remember_digests(self, theirs: Listing, updated: Mapping[bytes, bytes]) -> None:
        """Reads the target's new large files now, so that the final round need not."""
        described, known = theirs.descriptions, self.memory.digests
        large = {described[path]: path for path in theirs.large_files()}
        new = {described[path]: found for path, found in updated.items() if path in described}
        digests = {d: found for d in large if (found := new.get(d) or known.get(d))}
        missing = [path for description, path in large.items() if description not in digests]
        for path, found in self._digests_of(missing, theirs).items():
            digests[described[path]] = found
        self.memory.digests = digests

    def _check(
        self, todo: Changes, copying: ToolResult, ours: Listing, ours_now: Listing, theirs: Listing
    ) -> None:
        """Raises RuntimeFailure for any fault that changes on the source do not explain."""
        paths = (*todo.copy, *todo.update, *todo.fill, *todo.folders)
        wrong = changes.undisturbed(changes.unlike(paths, ours, theirs), ours, ours_now)
        if copying.code and (wrong or ours.descriptions == ours_now.descriptions):
            raise self._rsync_failure(copying)
        if wrong:
            raise self._difference(wrong[0])

    def _verify(
        self,
        todo: Changes,
        updated: Mapping[bytes, bytes],
        ours: Listing,
        ours_now: Listing,
        theirs: Listing,
    ) -> None:
        if ours.descriptions != ours_now.descriptions:
            path = max(ours.descriptions.items() ^ ours_now.descriptions.items())[0]
            raise RuntimeFailure(
                f"{_name_of(path)} changed during the final copy; stop whatever still writes there"
            )
        compared = {ours.descriptions[path] for path in updated}
        copied = (path for path in todo.copy if ours.entry(path).is_file)
        due = (*copied, *todo.update, *todo.fill, *todo.folders)
        wrong = [path for path in due if ours.descriptions[path] not in compared]
        if wrong := wrong or changes.differences(ours, theirs, todo.kept):
            raise self._difference(wrong[0])

    def _output_of(self, tool: Tool, given: bytes = b"", *, is_local: bool = False) -> bytes:
        tool.write(given)
        tool.close_input()
        return b"".join(self._chunks_of(tool, is_local))

    def _records_of(self, tool: Tool, *, is_local: bool = False) -> Iterator[list[bytes]]:
        chunks, unread = self._chunks_of(tool, is_local), bytearray()

        def read(size: int) -> bytes:
            while len(unread) < size and (chunk := next(chunks, b"")):
                unread.extend(chunk)
            data = bytes(unread[:size])
            del unread[:size]
            return data

        return filter(None, unpack(read))

    def _chunks_of(self, tool: Tool, is_local: bool) -> Iterator[bytes]:
        while chunk := tool.read():
            self.on_progress(0)
            yield chunk
        if (result := tool.wait()).code:
            action = "read the data" if is_local else f"write the data on host {self.host}"
            raise RuntimeFailure(f"cannot {action}: {_reason_of(result)}")

    def _rsync_failure(self, result: ToolResult) -> RuntimeFailure:
        return RuntimeFailure(f"cannot copy the data to host {self.host}: {_reason_of(result)}")

    def _difference(self, path: bytes) -> RuntimeFailure:
        return RuntimeFailure(
            f"the copy of {_name_of(path)} on host {self.host} differs from the original; check "
            "that the file system there keeps owners, modes, links and times to the nanosecond"
        )


def _pipe(source: Tool, sink: Tool, on_data: Callable[[int], None]) -> ToolResult:
    while data := source.read():
        sink.write(data)
        on_data(len(data))
    sink.close_input()
    return source.wait()


def _request(what: bytes, path: bytes, listing: Listing, digests: bytes = b"") -> bytes:
    entry = listing.entry(path)
    return pack(what, path, entry.inode, b"%d" % entry.size, digests)


def _name_of(path: bytes) -> str:
    return "the top folder" if path == changes.TOP else repr(os.fsdecode(path[2:]))


def _reason_of(result: ToolResult) -> str:
    """Returns the first error, which is the cause of any others, as one printable line."""
    line = result.errors.strip().partition("\n")[0] or f"exit code {result.code}"
    line = "".join(each if each.isprintable() else "?" for each in line)
    return line if len(line) <= _LONGEST_REASON else f"...{line[-_LONGEST_REASON:]}"
