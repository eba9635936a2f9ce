"""Operators' commands: what each changes, given the cluster as it is."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy

from msgspec.structs import replace

from serviced_sched.model.access import ADMINISTRATOR, Token
from serviced_sched.model.action import LIFETIME, Proposal, Suggestion
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.job import NO_OPTIONS, Job, JobOptions
from serviced_sched.model.names import split_key
from serviced_sched.model.secret import missing_secret_warnings
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import edits as intents
from serviced_sched.operations import permissions
from serviced_sched.operations import settings as configuring
from serviced_sched.operations.builds.record import unknown_build
from serviced_sched.operations.checks.data_changes import data_warnings
from serviced_sched.operations.checks.spelling import check_spelling
from serviced_sched.operations.commit import Change, Committer
from serviced_sched.operations.edits import Edit, Verb, reapplied
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.overriding import overridden
from serviced_sched.operations.plan import Optimize, changes, optimization_report
from serviced_sched.operations.validation import check_sizes, check_updates, unrunnable
from serviced_sched.operations.warnings import advice, ingress_news
from serviced_sched.planning import versions
from serviced_sched.planning.network.address_checks import check_range
from serviced_sched.planning.network.single_addresses import address_changes
from serviced_sched.planning.queue import submit as submitting
from serviced_sched.planning.replace.rollout import jobs_for
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.event_log import MAX_EVENTS_PER_COMMIT
from serviced_sched.store.interface import Store
from serviced_sched.store.records import CAUTIOUS_SETTINGS
from serviced_sched.store.transactions import Record, key_of

_UPDATING = ("apply", "restart", "rollback")


class Operations:
    def __init__(self, store: Store, cache: StoreCache, clock: Callable[[], float]) -> None:
        self._cache, self.clock = cache, clock
        self._committer = Committer(store, cache, clock)
        self.is_rushed = self._committer.is_rushed
        self.token = ADMINISTRATOR
        self.options = NO_OPTIONS

    @property
    def by(self) -> str:
        return self.token.name

    def acting_for(self, token: Token) -> "Operations":
        """The same, storing only what this token may."""
        other = copy(self)
        other.token = token
        return other

    def queueing(self, options: JobOptions) -> "Operations":
        """The same, with these options for whatever jobs a command makes."""
        other = copy(self)
        other.options = options
        return other

    def now(self) -> tuple[Snapshot, float]:
        """For work that is too slow to do while other commands wait."""
        return self._cache.fresh_snapshot(), self.clock()

    def apply(
        self,
        definitions: Definitions,
        prune: bool = False,
        expect: Mapping[str, str] | None = None,
        optimize: Optimize | None = None,
        suggestions: Sequence[Suggestion] = (),
    ) -> Json:
        if problems := list(unrunnable(definitions.services)):
            raise BadInput(*problems)
        warnings: list[str] = []
        secrets = self._cache.secrets  # as current as the snapshot that `decide` is given

        def decide(snapshot: Snapshot, now: float) -> list[Edit]:
            permissions.check_reach(self.token, snapshot, definitions, prune)
            edits = intents.apply(snapshot, definitions, prune, now)
            for n, edit in enumerate(edits):
                if not edit.before and isinstance(new := edit.after, Service) and self._mends(new):
                    uncounted = new.key in definitions.uncounted
                    edits[n] = Edit(
                        None, reapplied(snapshot, new, self._cache.tasks, uncounted=uncounted)
                    )
            if expect is not None:
                edits = intents.as_planned(edits, expect)
            after = intents.edited(snapshot, edits)
            check_spelling(after, edits)
            check_updates(after, _updated(edits))
            warnings[:] = advice(after, edits)
            warnings.extend(missing_secret_warnings(definitions.services, secrets))
            return edits

        report: Json = {}
        if optimize:  # outside the lock; the planner drops whatever has gone stale meanwhile
            snapshot, now = self.now()
            solved = optimize.run(intents.edited(snapshot, decide(snapshot, now)), now)
            suggestions, report = solved.suggestions, {"optimization": optimization_report(solved)}
        answer = self._change("apply", decide, suggestions)
        return answer | {"warnings": warnings + answer["warnings"]} | report

    def scale(self, name: str, instances: int) -> Json:
        warnings: list[str] = []

        def decide(snapshot: Snapshot, _now: float) -> list[Edit]:
            service = intents.find_service(snapshot, name)
            intents.check_scale(snapshot, service, instances)
            edits = [intents.scale(service, instances)]
            if snapshot.grant(service.app):
                warnings[:] = advice(intents.edited(snapshot, edits), edits)
            return edits

        return self._change("scale", decide) | {"warnings": warnings}

    def command(self, verb: Verb, names: Sequence[str], app: str | None = None) -> Json:
        def decide(snapshot: Snapshot, now: float) -> list[Edit]:
            services = intents.targets(snapshot, verb, names, app)
            edits = [intents.command(verb, service, now) for service in services]
            if verb == "remove":  # something may depend on them
                intents.edited(snapshot, edits)
            elif verb == "restart":
                check_updates(intents.edited(snapshot, edits), _updated(edits))
            elif verb == "start":  # they may have been enlarged, and not have stopped yet
                after = snapshot.fork()
                after.services.update((s.key, replace(s, state="running")) for s in services)
                check_sizes(snapshot, after)
            return edits

        return self._change(verb, decide)

    def rollback(self, name: str, version: int | None = None) -> Json:
        warnings: list[str] = []

        def decide(snapshot: Snapshot, now: float) -> list[Edit]:
            edit = intents.rollback(snapshot, intents.find_service(snapshot, name), version, now)
            after = intents.edited(snapshot, [edit])  # what it depended on may have gone
            warnings[:] = missing_secret_warnings(
                [after.services[edit.subject]], self._cache.secrets
            )
            warnings.extend(unknown_build(after.services[edit.subject]))
            warnings.extend(ingress_news(after, [edit]))
            warnings.extend(data_warnings(after, intents.service_changes([edit])))
            return [edit]

        answer = self._change("rollback", decide)
        return answer | {"warnings": warnings + answer["warnings"]}

    def queued(
        self, snapshot: Snapshot, jobs: Sequence[Job], now: float
    ) -> tuple[list[Job], list[str]]:
        """The jobs as they are to be stored, and a warning if any will have to wait."""
        new = submitting.submitted(snapshot, jobs, now, self.by, self.options)
        waits = submitting.forecast(snapshot, new, now)
        others = f" (and {len(waits) - 1} more will wait)" * (len(waits) > 1)
        return new, [f"job {name} will wait for {why}{others}" for name, why in waits.items()][:1]

    def submit(self, job: Job, report: Json) -> Json:
        """Returns the report, with the job's id."""
        return self.commit(lambda snapshot, now: self.submission(snapshot, job, now, report))

    def submission(
        self, snapshot: Snapshot, job: Job, now: float, report: Json, also: Sequence[Record] = ()
    ) -> Change:
        (new,), warnings = self.queued(snapshot, [job], now)
        if warnings:
            new = replace(new, planned=None)
        answer = report | {"job": new.id, "warnings": report["warnings"] + warnings}
        return Change(answer, [*also, new], [_requested(new, now)])

    def configure(self, texts: Mapping[str, object]) -> Json:
        def decide(snapshot: Snapshot, now: float) -> Change:
            is_unknown = snapshot.settings is CAUTIOUS_SETTINGS
            base = DEFAULT_SETTINGS if is_unknown else snapshot.settings
            settings = configuring.configured(base, texts)
            warnings = []
            if settings.network_range != base.network_range:
                check_range(snapshot, settings.network_range)
                warnings = address_changes(snapshot, settings)
            before, after = configuring.values(snapshot.settings), configuring.values(settings)
            news = [Event(now, "config", f"{k} is {v}") for k, v in after.items() if v != before[k]]
            answer = after | {"warnings": warnings} if warnings else after
            return Change(answer, [settings] if news or self._mends(settings) else [], news)

        return self.commit(decide)

    def commit(self, decide: Callable[[Snapshot, float], Change]) -> Json:
        """`decide` is asked again whenever another command gets in first."""

        def permitted(snapshot: Snapshot, now: float) -> Change:
            # A slow request may outlast its token.
            permissions.check_current(self.token, self._cache.tokens, now)
            change = decide(snapshot, now)
            permissions.check_writes(self.token, snapshot, change.records, change.deletions)
            return change._replace(events=[replace(e, by=self.by) for e in _told(change, now)])

        return self._committer.commit(permitted)

    def _mends(self, record: Record) -> bool:
        """Whether storing it, even unchanged, would replace something unreadable."""
        if not (corrupt := self._cache.corrupt):
            return False
        if isinstance(record, Service) and layout.key(layout.REVISIONS, record.revision) in corrupt:
            return True
        return key_of(record) in corrupt

    def _change(
        self,
        verb: str,
        decide: Callable[[Snapshot, float], list[Edit]],
        suggestions: Sequence[Suggestion] = (),
    ) -> Json:
        def change(snapshot: Snapshot, now: float) -> Change:
            edits = decide(snapshot, now)
            real = [
                edit for edit in edits if edit.outcome != "unchanged" or self._mends(edit.after)
            ]
            records: list[Record] = [edit.after for edit in real]
            records += overridden(snapshot.schedules.values(), verb, edits, now)
            if suggestions:
                records.append(Proposal(tuple(suggestions), now + LIFETIME))
            events = [_event(verb, edit, now) for edit in real]
            updated = (edit.after for edit in edits if isinstance(edit.after, Service))
            wanted = jobs_for(snapshot, updated) if verb in _UPDATING else []
            jobs, warnings = self.queued(snapshot, wanted, now)
            told = {event.service for event in events}
            events += (_requested(job, now) for job in jobs if job.service not in told)
            answer = {"changes": changes(edits), "jobs": [job.id for job in jobs]}
            return Change(answer | {"warnings": warnings}, [*records, *jobs], events)

        return self.commit(change)


def _told(change: Change, now: float) -> Sequence[Event]:
    """At least one event, and no more than the journal keeps, so that each can name its token."""
    if not change.events:
        keys = [*map(key_of, change.records), *change.deletions]
        return [Event(now, "changed", key) for key in keys[:MAX_EVENTS_PER_COMMIT]]
    if len(change.events) <= MAX_EVENTS_PER_COMMIT:
        return change.events
    shown, rest = (
        change.events[: MAX_EVENTS_PER_COMMIT - 1],
        change.events[MAX_EVENTS_PER_COMMIT - 1 :],
    )
    apps = {split_key(event.service)[0] for event in rest}
    app = min(apps) if len(apps) == 1 else ""
    return [*shown, Event(now, "more", f"and {len(rest)} more", app)]


def _requested(job: Job, now: float) -> Event:
    return Event(now, job.kind, f"requested, as job {job.id}", job.service, host=job.host)


def _updated(edits: Sequence[Edit]) -> list[Service]:
    pairs = ((edit.before, edit.after) for edit in edits)
    return [
        new
        for old, new in pairs
        if isinstance(old, Service) and isinstance(new, Service)
        if (old.revision, old.restarts) != (new.revision, new.restarts)
    ]


def _event(verb: str, edit: Edit, now: float) -> Event:
    fields = f": {', '.join(edit.changed_fields)}" if edit.changed_fields else ""
    if not isinstance(edit.after, Service):
        return Event(now, verb, f"{edit.subject} {edit.outcome}{fields}")
    message = {"apply": f"{edit.outcome}{fields}", "scale": f"to {edit.after.instances}"}
    message["rollback"] = versions.describe(edit.after)
    return Event(now, verb, message.get(verb, "requested"), edit.after.key)
