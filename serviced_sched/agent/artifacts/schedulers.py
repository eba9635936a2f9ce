"""Lets a worker ask any scheduler for blobs, and what it may delete."""

import random
import ssl
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import httpx

from serviced_sched import __version__
from serviced_sched.agent.artifacts.holders import STALL_SECONDS, VERIFY_SECONDS
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.model.artifacts import Artifact, ArtifactRef, Blob
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Blocked, SchedulerError, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.operations.builds.artifacts import live_schedulers
from serviced_sched.runtime.blob_folder import DamagedBlob, IncomingBlob
from serviced_sched.security.tls import named_context
from serviced_sched.store import election, layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Store

T = TypeVar("T")

ROUTE = "/internal/artifacts"

_ASK_SECONDS = 20.0


class _AnySchedulerVerifier(AgentVerifier):
    """A joined worker knows the schedulers' addresses, but not their names."""

    def context(self, host: str, member: Member) -> ssl.SSLContext:
        return named_context(SCHEDULER_NAME, self.cluster_cas(), self.own)


class Schedulers:
    def __init__(self, config: AgentConfig, store: Store, cache: StoreCache) -> None:
        self._config, self._store, self._cache = config, store, cache
        self._query = {"host": config.name}
        self._failed: set[str] = set()  # the URLs that failed last time, and are now tried last

    def download(self, ref: ArtifactRef, blob: Blob, incoming: IncomingBlob) -> None:
        """Fills `incoming` with a verified blob of an artifact that this host is assigned."""
        path = f"{ROUTE}/{ref.name}/{blob.digest}"

        def download_from(scheduler: RemoteAgent) -> None:
            incoming.restart()
            try:
                with scheduler.stream(path, timeout=STALL_SECONDS, query=self._query) as chunks:
                    for chunk in chunks:
                        incoming.write(chunk)
                incoming.verified()
            except DamagedBlob:  # The scheduler then deletes its copy, and the leader replaces it.
                with suppress(SchedulerError):
                    self._post(scheduler, f"{path}/verify", {}, bool, VERIFY_SECONDS)
                raise

        self._ask_any(download_from, ref)

    def unwanted_blobs(self, blobs: Sequence[Blob]) -> list[Blob]:
        path = f"{ROUTE}/unwanted-blobs"
        return self._ask_any(lambda each: self._post(each, path, blobs, list[Blob]))

    def needed_images(self, images: Mapping[str, Collection[str]]) -> list[str]:
        path = f"{ROUTE}/needed-images"
        return self._ask_any(lambda each: self._post(each, path, images, list[str]))

    def _post(
        self, to: RemoteAgent, path: str, body: object, kind: type[T], seconds: float = _ASK_SECONDS
    ) -> T:
        return to.call(path, kind, timeout=seconds, body=body, query=self._query)

    def _ask_any(self, ask: Callable[[RemoteAgent], T], ref: ArtifactRef | None = None) -> T:
        schedulers, failures = self._find(ref), []
        random.shuffle(schedulers)  # A rollout then draws on every scheduler's disk and network.
        for scheduler in sorted(schedulers, key=lambda each: each.member.url in self._failed):
            self._failed.discard(scheduler.member.url)
            try:
                return ask(scheduler)
            except Blocked:  # This host's own disk is full.
                raise
            except SchedulerError as error:
                self._failed.add(scheduler.member.url)
                failures.append(str(error))
        raise Unreachable("; ".join(sorted(set(failures))) or "no scheduler is running")

    def _find(self, ref: ArtifactRef | None) -> list[RemoteAgent]:
        config = self._config
        verifier = AgentVerifier.of_agent(config, self._store)
        if "scheduler" in config.roles:
            with self._cache.current(fresh=False) as cache:
                members = dict(cache.agents)
        elif config.identity:
            verifier = _AnySchedulerVerifier(*verifier)
            return [
                RemoteAgent(httpx.URL(url).host, _joined_scheduler(url), verifier)
                for url in config.identity.enrolment().schedulers
            ]
        else:
            members = self._read_members(ref)
        return [RemoteAgent(name, members[name], verifier) for name in live_schedulers(members)]

    def _read_members(self, ref: ArtifactRef | None) -> dict[str, Member]:
        """Reads only the leader and the artifact's holders, so a worker needs no store cache."""
        store, names, members = self._store, set(), {}
        with suppress(layout.CorruptRecord, KeyError):
            names.add(election.holder(store.read([election.LOCK])[election.LOCK]).name)
        with suppress(layout.CorruptRecord):
            for record in store.read([records.ARTIFACTS.key(ref.name)] if ref else []).values():
                names.update(layout.decode(record.data, Artifact).hosts)
        for key, record in store.read(map(records.AGENTS.key, names)).items():
            with suppress(layout.CorruptRecord):
                members[key.partition("/")[2]] = layout.decode(record.data, Member)
        return members


def _joined_scheduler(url: str) -> Member:
    """It needs no real secret, since a joined worker is known by its certificate."""
    return Member("", "", ("scheduler",), url, "none", __version__, 0.0, has_identity=True)
