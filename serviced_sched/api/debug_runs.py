"""The scheduler's part of `run`. It starts a one-off run, keeps it alive, and removes it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from serviced_sched.client.debug_link import Link, first_of, in_thread
from serviced_sched.model import debug
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Unreachable
from serviced_sched.model.run import LEASE
from serviced_sched.model.units import format_duration
from serviced_sched.operations.debug import Entry, OneOff, end_attached, start_attached
from serviced_sched.operations.runner import Operations
from serviced_sched.operations.runs import ChangeRunRequest, RunRequest, renew_run, show_run

log = logging.getLogger(__name__)

_RENEWAL_INTERVAL = LEASE / 6
_FIRST_POLL, _LAST_POLL = 0.1, 1.0
_QUIET_WAIT = 3.0  # A reason for waiting is not worth a note before this.
_RESULT_WAIT = 5.0


class AttachedRun:
    def __init__(self, operations: Operations, token: Token, link: Link, entry: Entry) -> None:
        self._operations, self._token, self._link, self._entry = operations, token, link, entry
        self._has_started = False

    async def serve(
        self, timeout: float, attach: Callable[[Entry], Coroutine[Any, Any, debug.Exited]]
    ) -> debug.Exited:
        """Calls `attach` once the container has started, and returns its result."""
        start = partial(self._operations.run_unfiltered, start_attached, self._entry, self._token)
        # A run that was stored must be removed, even if the session ends meanwhile.
        starting = asyncio.create_task(in_thread(start))
        try:
            one_off = await asyncio.shield(starting)
            if one_off.place:
                await self._link.send(one_off.place)
                return debug.Exited(0)

            async def wait_and_attach() -> debug.Exited:
                waiting = self._wait_until_started(one_off.run_id, timeout)
                await first_of(waiting, self._link.keep_alive(), self._notice_hang_up())
                self._has_started = True
                return await attach(replace(self._entry, run_id=one_off.run_id))

            return await first_of(wait_and_attach(), self._keep_renewing(one_off.run_id))
        finally:
            starting.add_done_callback(self._remove_later)

    async def _wait_until_started(self, run_id: str, timeout: float) -> None:
        began, told = time.monotonic(), ""
        while True:
            run = await in_thread(self._operations.run, show_run, RunRequest(run_id), self._token)
            if run["started"]:
                return
            reason, waited = run["reason"], time.monotonic() - began
            if run["ended"]:
                raise Blocked(f"{run_id} did not start: {reason or run['state']}")
            if waited > timeout:
                why = f": {reason}" if reason else ""
                raise Blocked(f"{run_id} did not start within {format_duration(timeout)}{why}")
            if reason and reason != told and waited > _QUIET_WAIT:
                await self._link.send(debug.Waiting(told := reason))
            await asyncio.sleep(min(_FIRST_POLL + waited / 20, _LAST_POLL))

    async def _notice_hang_up(self) -> NoReturn:
        await self._link.receive()
        raise BadInput("the session takes no message before it has started")

    async def _keep_renewing(self, run_id: str) -> NoReturn:
        while True:
            await asyncio.sleep(_RENEWAL_INTERVAL)
            with suppress(Unreachable):  # The lease outlasts several attempts.
                request = ChangeRunRequest(run_id)
                await in_thread(self._operations.run, renew_run, request, self._token)

    def _remove_later(self, starting: asyncio.Task[OneOff]) -> None:
        if not (starting.cancelled() or starting.exception() or self._entry.dry_run):
            run_id = starting.result().run_id
            threading.Thread(target=self._remove, args=(run_id,), daemon=True).start()

    def _remove(self, run_id: str) -> None:
        """Lets the leader hear how the container ended first, or it would record a cancellation."""
        deadline = time.monotonic() + _RESULT_WAIT * self._has_started
        try:
            while time.monotonic() < deadline:
                if self._operations.run(show_run, RunRequest(run_id))["ended"]:
                    break
                time.sleep(_FIRST_POLL)
            self._operations.run(end_attached, replace(self._entry, run_id=run_id))
        except SchedulerError as error:
            log.warning("%s stays until its lease ends: %s", run_id, error)
