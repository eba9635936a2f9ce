"""The loop that keeps a joined host's certificate, CAs and list of schedulers up to date."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from math import inf

from msgspec.structs import replace

from serviced_sched.agent.identity import schedulers
from serviced_sched.agent.identity.enrol import SelfEnrolment
from serviced_sched.agent.membership import Refused
from serviced_sched.model.errors import Denied, SchedulerError, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME, Directory, renewal_time, way_back
from serviced_sched.model.joining import RENEWAL_ROUTE, Renewal, RenewalRequest
from serviced_sched.security import certificates
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.tls import named_context
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Feed, Record, Store, StoreUnavailable

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 0.25, 30.0
_LONGEST_SLEEP = 60.0  # The clock may be set, or the machine suspended.


class Renewer(ABC):
    """Refreshes at the start, when a record that it follows changes, and when a renewal is due."""

    def __init__(self, feed: Feed, clock: Callable[[], float]) -> None:
        self.has_tried = False  # whether it has refreshed, or has failed to, and was not refused
        self._feed, self._clock = feed, clock
        self._seen: dict[str, Record | None] = {}
        self._due, self._spread = -inf, 0.0
        self._retry, self._problem = _FIRST_RETRY, ""

    @abstractmethod
    def refresh(self) -> float:
        """Brings the folder and the host's record up to date. Returns when to do so again."""

    def step(self) -> float:
        """Returns how long to sleep. Raises Refused if the agent must exit."""
        if self._has_news():
            self._due = min(self._due, self._clock() + random.random() * self._spread)
        if self._clock() >= self._due:
            try:
                due = self.refresh()
                self._retry, self._problem = _FIRST_RETRY, ""
            except Refused:
                raise
            except (SchedulerError, OSError) as error:
                self._log_once(error)
                due = self._clock() + self._retry
                self._retry = min(2 * self._retry, _LONGEST_RETRY)
            self._due, self.has_tried = due, True
        return min(max(self._due - self._clock(), _FIRST_RETRY), _LONGEST_SLEEP)

    def last_seen_directory(self) -> Directory | None:
        """Returns the directory without reading the store. Any thread may call it."""
        record = self._seen.get(records.DIRECTORY.path)
        with suppress(layout.CorruptRecord):
            return layout.decode(record.data, Directory) if record else None
        return None

    def _has_news(self) -> bool:
        try:
            polled = self._feed.poll()
        except Unreachable:  # A worker can still renew through any scheduler that answers.
            return False
        is_new = any(self._seen.get(key) != record for key, record in polled.items())
        self._seen |= polled
        return is_new

    def _log_once(self, error: Exception) -> None:
        if str(error) != self._problem and not isinstance(error, StoreUnavailable):
            level = logging.WARNING if isinstance(error, Unreachable) else logging.ERROR
            log.log(level, "cannot keep this host's certificate up to date: %s", error)
        self._problem = str(error)


class SchedulerRenewer(Renewer):
    def __init__(
        self,
        store: Store,
        enrolment: SelfEnrolment,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        folders = [
            kind.folder for kind in (records.AUTHORITIES, records.IDENTITIES, records.TOKENS)
        ]
        keys = [layout.SETTINGS, records.DIRECTORY.path]
        super().__init__(store.feed(wake, folders=folders, keys=keys), clock)
        self._enrolment = enrolment

    def refresh(self) -> float:
        return self._enrolment.refresh()


class WorkerRenewer(Renewer):
    """The records that it follows may lag, so they only tell it when to ask a scheduler."""

    def __init__(
        self,
        store: Store,
        folder: IdentityFolder,
        name: str,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        keys = [records.DIRECTORY.path, records.IDENTITIES.key(name)]
        super().__init__(store.feed(wake, keys=keys), clock)
        self._folder, self._name = folder, name
        self._last_url = ""  # It asks this one first, so that a dead scheduler delays it only once.

    def refresh(self) -> float:
        folder = self._folder
        with folder.lock():
            holder, trusted = folder.holder(), folder.cas()
            if self._clock() > holder.expires:
                raise Denied(
                    f"it expired at {datetime.fromtimestamp(holder.expires):%Y-%m-%d %H:%M:%S}, by "
                    f"this host's clock. Its containers keep running. {way_back(self._name)}"
                )
            directory = self._exchange().directory
            due = renewal_time(holder.issued, holder.expires, directory.certificate_life)
            is_renewing = holder.issuer != directory.signing or self._clock() >= due
            if is_renewing:
                key = certificates.new_private_key()
                folder.save_certificate(key, self._exchange(key).certificate)
                holder = folder.holder()
                log.debug("renewed this host's certificate")
            if is_renewing or folder.cas() != trusted:
                self._exchange()  # This tells the schedulers what it now uses.
        life = directory.certificate_life
        # With a clock that is far ahead, even a new certificate would seem to be due.
        earliest = self._clock() + life / 10 if is_renewing else -inf
        return max(renewal_time(holder.issued, holder.expires, life), earliest)

    def _exchange(self, new_key: str = "") -> Renewal:
        """Says what this host is using, and saves the directory that it gets in return."""
        folder = self._folder
        enrolment, context = folder.enrolment(), folder.scheduler_context()
        request = RenewalRequest(
            tuple(certificates.cas_by_id(folder.cas())),
            certificates.signing_request(new_key) if new_key else "",
        )

        def ask(url: str) -> Renewal:
            renewal = schedulers.call(url + RENEWAL_ROUTE, context, request, Renewal)
            self._last_url = url
            return renewal

        urls = random.sample(enrolment.schedulers, len(enrolment.schedulers))
        try:
            renewal = schedulers.ask_any(sorted(urls, key=self._last_url.__ne__), ask)
        except Unreachable as error:
            self._check_ca_is_current(urls)
            raise Unreachable("; ".join(sorted(str(error).splitlines()))) from error
        self._spread = renewal.spread
        folder.save_cas(renewal.directory.cas)
        urls_now = renewal.directory.schedulers or enrolment.schedulers
        folder.save_enrolment(
            replace(enrolment, schedulers=urls_now, callers=renewal.directory.callers)
        )
        return renewal

    def _check_ca_is_current(self, urls: list[str]) -> None:
        """A scheduler hangs up on a certificate from an old CA, so this asks without one."""
        context = named_context(SCHEDULER_NAME, self._folder.cas())
        with suppress(Unreachable):
            cas = schedulers.ask_any(urls, lambda url: schedulers.fetch_cas(url, context))
            if self._folder.holder().issuer not in certificates.cas_by_id(cas):
                raise Denied(
                    "the cluster's CA was rotated while this host was away. "
                    f"Its containers keep running. {way_back(self._name)}"
                )
