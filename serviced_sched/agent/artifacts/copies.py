"""Puts artifacts on enough hosts: two before `apply` stores anything, and every scheduler later."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.artifacts.holders import Survey
from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.config import AgentConfig
from serviced_sched.model.artifacts import (
    COPIES,
    Artifact,
    ArtifactRef,
    Blob,
    layers_of,
    read_config,
)
from serviced_sched.model.errors import BadInput, Blocked, Problem, SchedulerError
from serviced_sched.model.events import Event
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list
from serviced_sched.operations.builds.artifacts import (
    SecuredArtifacts,
    Users,
    choose_holders,
    kept_versions,
    live_schedulers,
    needed_images,
    spare_hosts,
    unused_artifacts,
    unwanted_blobs,
    users_of,
)
from serviced_sched.operations.commit import Committer
from serviced_sched.operations.operation import Change
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.store import layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Store

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 60.0  # A disk can lose blobs without any record changing.
_RETRY_SECONDS = 10.0
_MAX_SPARES_TRIED = 4
_MAX_SPARES_SEARCHED = 16
_KINDS_WITH_USES = (records.ARTIFACTS, records.REVISIONS, records.SERVICES, records.HISTORY)


class _Outcome(NamedTuple):
    record: Artifact | None  # None if it has none, and the image's config is on no host
    copies: int = 0  # on the hosts that answer; 0 unless a scheduler is among them
    failures: Sequence[str] = ()  # why further copies could not be made
    has_absent_host: bool = False  # a host that could keep one more copy is away


class Copies:
    def __init__(
        self, config: AgentConfig, store: Store, cache: StoreCache, folder: BlobFolder
    ) -> None:
        self._config, self._store, self._cache, self._folder = config, store, cache, folder
        self._checked: tuple[Hashable, float] = None, -inf  # what was seen, and until when
        self._users: tuple[Hashable, Users] = None, {}
        self._logged: dict[ArtifactRef, str] = {}

    def find(self, app: str, digests: Sequence[str]) -> dict[str, int]:
        """Returns the sizes of those of an app's blobs that need not be sent."""
        work, blobs = self._begin(keep=True), [Blob(app, digest) for digest in digests]
        holders = {host for each in work.known.values() if each.app == app for host in each.hosts}
        work.survey.ask(dict.fromkeys({*work.schedulers, self._config.name, *holders}, blobs))
        return {blob.digest: size for blob in blobs if (size := work.survey.size(blob))}

    def secure(self, services: Sequence[Service]) -> SecuredArtifacts:
        """Puts the services' artifacts on two hosts, or as many as there are.

        Raises BadInput if one has not been sent, and Blocked if a copy cannot be made.
        """
        if not (users := users_of(services)):
            return SecuredArtifacts()
        work, secured, alone = self._begin(keep=True), [], []
        for ref, its_users in users.items():
            outcome, key = work.spread(ref, its_users, everywhere=False), its_users[0].key
            if not outcome.record and self._may_be_in_docker(ref):
                continue
            if not (outcome.record and outcome.copies) and not outcome.failures:
                message = (
                    f"{ref} has not been sent to the cluster, or no live host has all of it; "
                    "apply from the project's folder to send it"
                )
                raise BadInput(Problem(message, key, key))
            if not outcome.record or (outcome.copies < COPIES and outcome.failures):
                raise Blocked(
                    f"{key}: {ref} could not be put on {COPIES} hosts, so nothing was changed: "
                    + "; ".join(outcome.failures)
                )
            if outcome.copies < COPIES and outcome.has_absent_host:
                alone += [service.key for service in its_users]
            secured.append(outcome.record)
        warning = (
            f"the images or files of {format_list(sorted(set(alone)))} are on only one live host; "
            "they will be copied when another returns"
        )
        return SecuredArtifacts(secured, [warning] if alone else [])

    def find_lost(self, services: Sequence[Service]) -> list[ArtifactRef]:
        """Returns those of the services' artifacts that the live hosts do not have in full."""
        if not (users := users_of(services)):
            return []
        work = self._begin(keep=True)
        return [ref for ref in users if not work.is_whole(work.search(ref, users[ref]))]

    def unwanted_blobs(self, host: str, blobs: Sequence[Blob]) -> list[Blob]:
        """Returns those of a host's blobs that it may delete."""
        with self._cache.current() as cache:
            if not (self._knows_all_uses() and host in cache.agents):
                return []
            used = (ref for ref in self._find_users() if not self._may_be_in_docker(ref))
            known = cache.table(records.ARTIFACTS)
            return unwanted_blobs(cache.snapshot, known, used, host, cache.agents, blobs)

    def needed_images(self, images: Mapping[str, Collection[str]]) -> list[str]:
        """Returns the ids of those of a worker's images that it must keep."""
        with self._cache.current() as cache:
            return needed_images(cache.snapshot, images) if self._knows_all_uses() else list(images)

    def _find_users(self) -> Users:
        """Returns the kept versions that refer to each artifact. The cache must be current."""
        snapshot = self._cache.snapshot
        commands = self._cache.versions.get(layout.INTENT_HEAD)
        state = commands, len(snapshot.services), len(snapshot.history)
        if state != self._users[0]:
            self._users = state, users_of(kept_versions(snapshot))
        return self._users[1]

    def _knows_all_uses(self) -> bool:
        """Returns whether an artifact that seems unused is so. The cache must be current."""
        is_damaged = any(records.kind_of(key) in _KINDS_WITH_USES for key in self._cache.corrupt)
        return not (is_damaged or self._cache.snapshot.restored)

    def repair(self, is_leading: Callable[[], bool]) -> None:
        """Makes up missing copies and deletes unused records, if anything may have changed."""
        with self._cache.current(fresh=False) as cache:
            stored = tuple(cache.table(records.ARTIFACTS).values())
            state = stored, stored and frozenset(member.run for member in cache.agents.values())
            if state == self._checked[0] and time.monotonic() < self._checked[1]:
                return
            if not ((users := self._find_users()) or stored):
                self._checked = state, time.monotonic() + _RECHECK_SECONDS
                return
        work, found = self._begin(keep=False), []
        work.ask_about_all()
        refs = dict.fromkeys([*users, *(artifact.ref for artifact in work.known.values())])
        self._logged = {ref: text for ref, text in self._logged.items() if ref in refs}
        for ref in refs:
            if not is_leading():
                return
            try:
                outcome = work.spread(ref, users.get(ref, []), everywhere=True)
            except SchedulerError as error:
                outcome = _Outcome(None, failures=[str(error)])
            if ref in users and (outcome.record or not self._may_be_in_docker(ref)):
                self._log_problem(ref, outcome)
            if outcome.record:
                found.append(outcome.record)
        committer = Committer(self._store, self._cache, time.time)
        committer.commit(lambda snapshot, now: self._record(snapshot, now, work.known, found))
        pause = _RETRY_SECONDS if any(self._logged.values()) else _RECHECK_SECONDS
        self._checked = state, time.monotonic() + pause

    def _record(
        self,
        snapshot: Snapshot,
        now: float,
        seen: Mapping[str, Artifact],
        found: Sequence[Artifact],
    ) -> Change[None]:
        """This is committed like a command, so no `apply` can come to use what it deletes."""
        stored = self._cache.table(records.ARTIFACTS)
        unused = unused_artifacts(snapshot, stored.values()) if self._knows_all_uses() else []
        gone = {each.ref.name for each in unused}
        unreadable = self._cache.unreadable_names(records.ARTIFACTS)
        current = [
            each
            for each in found
            if (name := each.ref.name) not in gone and stored.get(name) == seen.get(name)
            if each != stored.get(name) or name in unreadable
        ]
        events = [
            Event(now, "artifact", f"{each.ref} is on no live host; apply it again", each.app)
            for each in current
            if not each.hosts
        ]
        return Change(None, current, events[:10], [records.ARTIFACTS.key(name) for name in gone])

    def _log_problem(self, ref: ArtifactRef, outcome: _Outcome) -> None:
        problem = "; ".join(outcome.failures)
        if not (problem or outcome.copies):
            problem = "no live host has all of it; apply it again from its source"
        if problem and problem != self._logged.get(ref):
            log.warning("cannot make all copies of %s: %s", ref, problem)
        self._logged[ref] = problem

    def _may_be_in_docker(self, ref: ArtifactRef) -> bool:
        """Under `up` an image is not sent, since the hosts use the Docker that built it."""
        return bool(self._config.machine) and ref.kind == "image"

    def _begin(self, *, keep: bool) -> "_Round":
        config = self._config
        with self._cache.current() as cache:
            snapshot, known = cache.snapshot.fork(), dict(cache.table(records.ARTIFACTS))
            # The hosts of `up` share one folder, so any one of them stands for all.
            agents = {} if config.machine else dict(cache.agents)
            members = {*snapshot.hosts, *cache.table(records.IDENTITIES), *agents}
        verifier = AgentVerifier.of_agent(config, self._store)
        survey = Survey(config.name, self._folder, agents, verifier, keep=keep)
        schedulers = [config.name] if config.machine else live_schedulers(agents)
        schedulers = list(filter(survey.is_live, schedulers))
        return _Round(config, self._folder, snapshot, known, members, schedulers, survey)


class _Round(NamedTuple):
    """One look at the cluster, and the copies that follow from it."""

    config: AgentConfig
    folder: BlobFolder
    snapshot: Snapshot
    known: Mapping[str, Artifact]  # the stored records, by name
    members: Collection[str]  # the hosts that are live or may return
    schedulers: Sequence[str]  # the live ones
    survey: Survey

    def ask_about_all(self) -> None:
        """Asks each host once, which saves a call for each artifact."""
        questions: dict[str, set[Blob]] = defaultdict(set)
        for artifact in self.known.values():
            for host in (*self.schedulers, *artifact.hosts):
                questions[host].update(artifact.blobs)
        self.survey.ask(questions)

    def search(self, ref: ArtifactRef, users: Sequence[Service]) -> Artifact | None:
        """Asks every host that may have the artifact. Returns None if its blobs are unknown."""
        known = self.known.get(ref.name)
        hosts = [self.config.name, *self.schedulers, *(known.hosts if known else ())]
        if self.is_whole(artifact := self._locate(ref, hosts)):
            return artifact
        # After a restore, the records may not name the worker that has the copy.
        hosts += list(filter(self.survey.is_live, self._spares(users)))[:_MAX_SPARES_SEARCHED]
        return self._locate(ref, hosts)

    def is_whole(self, artifact: Artifact | None) -> bool:
        """Returns whether each of its blobs has been found on some host."""
        return artifact is not None and all(map(self.survey.sources, artifact.blobs))

    def spread(self, ref: ArtifactRef, users: Sequence[Service], *, everywhere: bool) -> _Outcome:
        """Copies an artifact until two hosts have it, or with `everywhere`, every scheduler too."""
        if not (artifact := self.search(ref, users)):
            return _Outcome(None)
        survey, earlier = self.survey, artifact.hosts
        failures = [] if self.schedulers else ["no scheduler is running"]
        schedulers = sorted(self.schedulers, key=lambda host: host != self.config.name)
        complete = self._fill(artifact, schedulers, inf if everywhere else COPIES, failures)
        absent: list[str] = []
        is_served = bool(complete)  # Workers fetch only from schedulers.
        if is_served and len(complete) < COPIES:
            spares = [host for host in self._spares(users) if host not in self.schedulers]
            spares.sort(key=lambda host: host not in earlier)
            absent = [host for host in spares if not survey.is_live(host)]
            live = list(filter(survey.is_live, spares))[:_MAX_SPARES_TRIED]
            complete += self._fill(artifact, live, COPIES - len(complete), failures)
        # A worker that may no longer run it keeps its copy until enough others have one.
        complete += [h for h in earlier if h not in complete and survey.has(h, artifact.blobs)]
        silent = [
            host for host in earlier if host in self.members and not survey.has_answered(host)
        ]
        record = replace(
            artifact,
            size=artifact.size or sum(map(survey.size, artifact.blobs)),
            hosts=choose_holders(self.schedulers, complete, silent),
        )
        return _Outcome(record, len(complete) if is_served else 0, failures, bool(absent))

    def _spares(self, users: Sequence[Service]) -> list[str]:
        return spare_hosts(self.snapshot, users) if users and not self.config.machine else []

    def _locate(self, ref: ArtifactRef, hosts: Sequence[str]) -> Artifact | None:
        """Asks the hosts about the artifact's blobs. Returns None if it cannot list them."""
        if not (artifact := self.known.get(ref.name)):
            self.survey.ask(dict.fromkeys(hosts, (ref.blob,)))
            if not self.survey.sources(ref.blob):
                return None
            artifact = Artifact(*ref, self._read_layers(ref) if ref.kind == "image" else ())
        self.survey.ask(dict.fromkeys(hosts, artifact.blobs))
        return artifact

    def _read_layers(self, ref: ArtifactRef) -> tuple[str, ...]:
        own = self.config.name
        if not (self.survey.has(own, [ref.blob]) and self.survey.verify(own, ref.blob)):
            self.survey.copy(ref.blob, own)
        with self.folder.open(ref.blob) as file:
            return layers_of(read_config(file))

    def _fill(
        self, artifact: Artifact, hosts: Sequence[str], wanted: float, failures: list[str]
    ) -> list[str]:
        """Completes the hosts' copies until `wanted` are whole, and returns the whole ones."""
        survey, blobs = self.survey, artifact.blobs
        survey.ask(dict.fromkeys(hosts, blobs))
        complete = [host for host in hosts if survey.has(host, blobs)]
        for host in hosts:
            if host in complete or len(complete) >= wanted or not self.is_whole(artifact):
                continue
            if host in survey.failures:
                failures.append(survey.failures[host])
                continue
            try:
                for blob in blobs:
                    if not survey.has(host, [blob]):
                        survey.copy(blob, host)
            except SchedulerError as error:
                failures.append(f"{host}: {error}")
            else:
                complete.append(host)
        return complete
