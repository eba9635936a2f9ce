"""Runs operations on a live cluster.

It checks the token's permissions, has each change committed, and filters the answer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from serviced_sched.model.access import ADMINISTRATOR, Token
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.events import Event
from serviced_sched.model.names import split_key
from serviced_sched.model.quoted_output import hide_quotes, hide_quotes_in_error
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import permissions
from serviced_sched.operations.commit import Committer
from serviced_sched.operations.operation import (
    AgentContext,
    Answer,
    Change,
    ClusterView,
    LiveView,
    Operation,
    Query,
    Request,
    is_dry_run,
    run_without_storing,
)
from serviced_sched.operations.visibility import AppFilter
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.event_log import MAX_EVENTS_PER_COMMIT
from serviced_sched.store.interface import Store
from serviced_sched.store.transactions import key_of


class Operations:
    """Runs operations on the cluster that a store holds."""

    def __init__(
        self,
        store: Store,
        cache: StoreCache,
        clock: Callable[[], float],
        agent: AgentContext | None = None,
    ) -> None:
        self._cache, self._clock, self._agent = cache, clock, agent or AgentContext()
        self._committer = Committer(store, cache, clock)
        self.is_rushed = self._committer.is_rushed

    def run(
        self, operation: Operation[Request, Answer], request: Request, token: Token = ADMINISTRATOR
    ) -> Answer:
        """Runs the operation. The answer leaves out what the token may not see."""
        answer = self.run_unfiltered(operation, request, token)
        if token.apps:
            answer = self.app_filter(token).filter_answer(operation.response_type, answer)
        return answer if token.sees_values else hide_quotes(answer)

    def run_unfiltered(
        self, operation: Operation[Request, Answer], request: Request, token: Token
    ) -> Answer:
        """Runs an operation whose answer stays in the agent. Only its errors are filtered."""
        try:
            return self._answer(operation, request, token)
        except (BadInput, Blocked) as error:
            shown = error if token.sees_values else hide_quotes_in_error(error)
            raise self.app_filter(token).filter_error(shown) if token.apps else shown from None

    def view(self, token: Token = ADMINISTRATOR) -> ClusterView:
        return LiveView(self._cache, self._clock, token, self._agent)

    def app_filter(self, token: Token) -> AppFilter:
        with self._cache.current(fresh=False) as cache:
            return AppFilter(token, cache.snapshot)

    def _answer(
        self, operation: Operation[Request, Answer], request: Request, token: Token
    ) -> Answer:
        if isinstance(operation, Query) or (is_dry_run(request) and operation.previews_itself):
            return self._retry(lambda: run_without_storing(operation, self.view(token), request))
        if is_dry_run(request):
            decide = self._checked(partial(operation, request=request), token)
            return self._retry(lambda: self._committer.rehearse(decide).answer)
        if operation.is_slow:
            change = self._retry(lambda: operation(self.view(token), request))
        else:
            change = self._commit(partial(operation, request=request), token)
        while change.next_step:
            change = self._commit(change.next_step, token)
        return change.answer

    def _commit(
        self, decide: Callable[[ClusterView], Change[Answer]], token: Token
    ) -> Change[Answer]:
        # A commit whose outcome is unknown raises another error, and is not repeated.
        return self._retry(lambda: self._committer.commit(self._checked(decide, token)))

    def _checked(
        self, decide: Callable[[ClusterView], Change[Answer]], token: Token
    ) -> Callable[[Snapshot, float], Change[Answer]]:
        def decide_and_check(snapshot: Snapshot, now: float) -> Change[Answer]:
            # The token may have expired or been revoked while a slow request ran.
            permissions.check_still_valid(token, self._cache.tokens, now)
            change = decide(ClusterView(snapshot, now, token, self._agent, self._cache))
            permissions.check_writes(token, snapshot, change.records, change.deletions)
            change.events = [replace(e, by=token.name) for e in _events_to_log(change, now)]
            return change

        return decide_and_check

    def _retry(self, attempt: Callable[[], Answer]) -> Answer:
        return cast(Answer, self._agent.retry(attempt))


def _events_to_log(change: Change[Any], now: float) -> Sequence[Event]:
    """Returns the events to log for a change, so that each can be given the token's name.

    Every stored change gets at least one event, and no more than the log keeps for one commit.
    """
    if change.is_logged and not change.events:
        keys = [*map(key_of, change.records), *change.deletions]
        return [Event(now, "changed", key) for key in keys[:MAX_EVENTS_PER_COMMIT]]
    if len(change.events) <= MAX_EVENTS_PER_COMMIT:
        return change.events
    shown = change.events[: MAX_EVENTS_PER_COMMIT - 1]
    rest = change.events[MAX_EVENTS_PER_COMMIT - 1 :]
    apps = {split_key(event.service)[0] for event in rest}
    app = min(apps) if len(apps) == 1 else ""
    return [*shown, Event(now, "more", f"and {len(rest)} more", app)]
