"""Reaches the blobs on other hosts, for the agent that makes and checks the copies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from msgspec import Struct

from serviced_sched.agent.calls import AgentVerifier, RemoteAgent, ask_all
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.builds import short_digest
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError
from serviced_sched.runtime.blob_folder import BlobFolder

ROUTE = "/internal/blobs"
STALL_SECONDS = 60.0  # the longest silence within a transfer
VERIFY_SECONDS = 600.0

_ASK_SECONDS = 15.0


class SizesRequest(Struct):
    blobs: list[Blob]
    keep: bool = False


class RemoteBlobs(NamedTuple):
    """Another agent's `BlobFolder`."""

    agent: RemoteAgent

    def sizes(self, blobs: Sequence[Blob], *, keep: bool = False) -> list[int]:
        body = SizesRequest(list(blobs), keep)
        return self.agent.call(f"{ROUTE}/sizes", list[int], timeout=_ASK_SECONDS, body=body)

    def read(self, blob: Blob) -> AbstractContextManager[Iterator[bytes]]:
        return self.agent.stream(_path(blob), timeout=STALL_SECONDS)

    def write(self, blob: Blob, chunks: Iterable[bytes]) -> int:
        with self.agent.stream(_path(blob), timeout=STALL_SECONDS, content=chunks) as answer:
            return int(b"".join(answer))

    def verify(self, blob: Blob) -> bool:
        return self.agent.call(f"{_path(blob)}/verify", bool, timeout=VERIFY_SECONDS, body={})


class Survey:
    """What some hosts hold, as far as they have been asked. It serves one request or one round."""

    def __init__(
        self,
        own_name: str,
        own: BlobFolder,
        agents: Mapping[str, Member],
        verifier: AgentVerifier,
        *,
        keep: bool,
    ) -> None:
        """With `keep`, no host deletes a blob within an hour of being asked about it."""
        self._own_name, self._own, self._keep = own_name, own, keep
        self._agents, self._verifier = agents, verifier
        self._sizes: dict[str, dict[Blob, int]] = {own_name: {}}  # 0 for a missing blob
        self.failures: dict[str, str] = {}  # why a live host did not answer

    def is_live(self, host: str) -> bool:
        return host == self._own_name or (host in self._agents and bool(self._agents[host].url))

    def has_answered(self, host: str) -> bool:
        return host in self._sizes and host not in self.failures

    def ask(self, questions: Mapping[str, Iterable[Blob]]) -> None:
        """Asks each host about its blobs, in parallel. No host is asked the same thing twice."""
        new = {
            host: unknown
            for host, blobs in questions.items()
            if self.is_live(host) and host not in self.failures
            if (unknown := [blob for blob in blobs if blob not in self._sizes.get(host, ())])
        }
        answers, failures = ask_all(
            (self._remote(host) for host in new if host != self._own_name),
            lambda agent: RemoteBlobs(agent).sizes(new[agent.host], keep=self._keep),
            _ASK_SECONDS + 1,
        )
        if own := new.get(self._own_name):
            answers[self._own_name] = self._own.sizes(own, keep=self._keep)
        self.failures |= failures
        for host, sizes in answers.items():
            self._sizes.setdefault(host, {}).update(zip(new[host], sizes, strict=False))

    def sources(self, blob: Blob) -> list[str]:
        """Returns the hosts that have the blob, starting with this one."""
        return [host for host in self._sizes if self.has(host, [blob])]

    def has(self, host: str, blobs: Iterable[Blob]) -> bool:
        return self.has_answered(host) and all(map(self._sizes[host].get, blobs))

    def size(self, blob: Blob) -> int:
        return next((self._sizes[host][blob] for host in self.sources(blob)), 0)

    def copy(self, blob: Blob, target: str) -> None:
        """Streams a blob from any host that has it. The target checks it against its digest."""
        problem: SchedulerError = Blocked(f"no host has blob {short_digest(blob.digest)}")
        for source in self.sources(blob):
            try:
                with self._folder(source).read(blob) as chunks:
                    size = self._folder(target).write(blob, chunks)
            except SchedulerError as error:
                problem = error
                if isinstance(error, BadInput):
                    self.verify(source, blob)
            else:
                self._sizes.setdefault(target, {})[blob] = size
                return
        raise problem

    def verify(self, host: str, blob: Blob) -> bool:
        """Has the host check its copy, which it deletes if it is damaged."""
        with suppress(SchedulerError):
            if self._folder(host).verify(blob):
                return True
            self._sizes[host][blob] = 0
        return False

    def _folder(self, host: str) -> BlobFolder | RemoteBlobs:
        return self._own if host == self._own_name else RemoteBlobs(self._remote(host))

    def _remote(self, host: str) -> RemoteAgent:
        return RemoteAgent(host, self._agents[host], self._verifier)


def _path(blob: Blob) -> str:
    return f"{ROUTE}/{blob.app}/{blob.digest}"
