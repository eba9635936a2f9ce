"""Checks a host that has joined: its membership, its certificate, the schedulers and the clock."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Literal, NamedTuple

import httpx

from serviced_sched.agent.identity import schedulers
from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.doctor.findings import (
    SEE_LOG,
    Finding,
    failed,
    format_names,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.doctor.probes import LocalHost, StoreAnswer, local_agent_url
from serviced_sched.cli.doctor.security_checks import format_time
from serviced_sched.model.errors import Denied, Forbidden, SchedulerError
from serviced_sched.model.identity import SCHEDULER_NAME, HostIdentity, tls_name, way_back
from serviced_sched.model.joining import RENEWAL_ROUTE, Renewal, RenewalRequest
from serviced_sched.security.certificates import CLOCK_SKEW, Holder, cas_by_id
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.tls import named_context, tls_error_behind
from serviced_sched.store.records import AUTHORITIES, IDENTITIES

_MAX_GOOD_SKEW = 10.0  # The Date header is exact only to a second or two.
_START_AGENT = f"run `systemctl enable --now serviced-sched`; see {SEE_LOG}"


class SchedulerAnswer(NamedTuple):
    """What one scheduler told this host. Only a worker asks whether it is a member."""

    url: str
    state: Literal["absent", "answers", "not ready", "admits", "refuses", "old ca"]
    detail: str = ""
    skew: float | None = None  # how far this host's clock is ahead of that scheduler's


class JoinedHostProbe:
    """Starts its calls at once, so that they run beside the other probes."""

    def __init__(self, host: LocalHost, folder: IdentityFolder, timeout: float) -> None:
        self._host, self._name, self._enrolment = host, host.settings.name, folder.enrolment()
        self._holder, self.is_worker = folder.holder(), self._enrolment.role == "worker"
        self._calls = {
            url: BackgroundCall(partial(ask_scheduler, url, folder, timeout), timeout)
            for url in self._enrolment.schedulers
            # The `agent` check covers this scheduler, which may not reach its public addresses.
            if url not in self._enrolment.urls
        }
        self._url = local_agent_url(host) if self.is_worker else None
        self._readiness = BackgroundCall(partial(self._ask_own_agent, folder, timeout), timeout)

    @property
    def knows_it_was_removed(self) -> bool:
        member = self._host.member
        return self._enrolment.is_removed or bool(member and member.ending)

    def findings(self, store: StoreAnswer | None) -> Iterator[Finding]:
        answers = [
            call.result(if_late=SchedulerAnswer(url, "absent", "does not answer in time"))
            for url, call in self._calls.items()
        ]
        cache = store.cache if store else None
        now = time.time()
        if self.is_worker:
            yield check_worker_identity(self._name, answers)
        else:
            yield self.check_scheduler_identity(store)
        yield check_own_certificate(self._holder, self.is_worker, now)
        if cache:
            yield from check_other_certificates(cache.table(IDENTITIES), now)
        yield from check_schedulers(answers, self._name, self.is_worker)
        yield check_clock(answers)

    def check_own_agent(self) -> Finding:
        if not self._url:
            return skipped("agent", "its port is picked at each start")
        match self._readiness.result(if_late="does not answer in time"):
            case None:
                return warning("agent", f"none runs on this host, at {self._url}", _START_AGENT)
            case "":
                return ok("agent", f"{self._url} answers, and is ready")
            case problem:
                fix = f"fix the other failures first, and see {SEE_LOG}"
                return failed("agent", f"{self._url} {problem}", fix)

    def _ask_own_agent(self, folder: IdentityFolder, timeout: float) -> str | None:
        """Returns what is wrong with a worker's agent, or None if it does not run."""
        if not self._url:
            return None
        context = named_context(tls_name(self._name), folder.cas())
        try:
            ready = httpx.get(
                f"{self._url}/readyz", verify=context, timeout=timeout, trust_env=False
            )
        except httpx.HTTPError as error:
            if tls_error_behind(error):
                return "does not have a valid certificate of this host"
            return None if isinstance(error, httpx.ConnectError) else f"does not answer ({error})"
        return "" if ready.is_success else "answers, but is not ready"

    def check_scheduler_identity(self, store: StoreAnswer | None) -> Finding:
        cache = store.cache if store else None
        authority = cache.table(AUTHORITIES).get("hosts") if cache else None
        if self.knows_it_was_removed or (authority and self._holder.identity in authority.removed):
            fix = (
                "run `serviced-sched leave`, or `join` with a token from "
                f"`join-token --role scheduler --host {self._name}`"
            )
            return failed("identity", f"{self._name} has been removed from its cluster", fix)
        if not cache:
            return skipped("identity", "the store could not be read")
        if not authority:
            fix = "if the store has lost its data, run `serviced-sched restore FILE`"
            return failed("identity", "the store holds no readable CA", fix)
        return ok("identity", f"{self._name} is a scheduler of its cluster")


def probe_if_joined(host: LocalHost | None, timeout: float) -> JoinedHostProbe | None:
    if host and host.settings.identity:
        return JoinedHostProbe(host, host.settings.identity, timeout)
    return None


def ask_scheduler(url: str, folder: IdentityFolder, timeout: float) -> SchedulerAnswer:
    skew = _measure_skew(url, timeout)
    holder, trusted = folder.holder(), folder.cas()
    try:
        current = schedulers.fetch_cas(url, named_context(SCHEDULER_NAME, trusted))
    except SchedulerError as error:
        return SchedulerAnswer(url, "absent", str(error), skew)
    if folder.enrolment().role != "worker" or time.time() > holder.expires:
        return SchedulerAnswer(url, "answers", skew=skew)
    if holder.issuer not in cas_by_id(current):
        return SchedulerAnswer(url, "old ca", skew=skew)
    # This asks for no certificate. A session at the gateway would take the place of the agent's.
    request = RenewalRequest(tuple(cas_by_id(trusted)), "")
    try:
        schedulers.call(url + RENEWAL_ROUTE, folder.scheduler_context(), request, Renewal)
    except (Denied, Forbidden):
        return SchedulerAnswer(url, "refuses", skew=skew)
    except SchedulerError as error:
        return SchedulerAnswer(url, "not ready", str(error), skew)
    return SchedulerAnswer(url, "admits", skew=skew)


def _measure_skew(url: str, timeout: float) -> float | None:
    """Verifies nothing, since a clock that is far off fails the verification."""
    with suppress(httpx.HTTPError, KeyError, ValueError):
        answer = httpx.get(f"{url}/healthz", verify=False, timeout=timeout, trust_env=False)
        return time.time() - parsedate_to_datetime(answer.headers["date"]).timestamp()
    return None


def check_worker_identity(name: str, answers: Sequence[SchedulerAnswer]) -> Finding:
    states = {each.state for each in answers}
    if "admits" in states:
        return ok("identity", f"{name} is a worker of its cluster")
    if "refuses" in states:
        message = f"{name} was removed or replaced, or is newer than a restored backup"
        return failed("identity", message, way_back(name))
    if "old ca" in states:
        return failed("identity", f"the CA was replaced while {name} was away", way_back(name))
    return skipped("identity", "no scheduler could be asked")


def check_own_certificate(holder: Holder, is_worker: bool, now: float) -> Finding:
    check, when = "host-certificate", format_time(datetime.fromtimestamp(holder.expires, UTC))
    if now > holder.expires:
        fix = way_back(holder.name) if is_worker else "start the agent, which then renews it"
        return failed(check, f"it expired on {when}", fix)
    if now < holder.issued - CLOCK_SKEW:
        return failed(check, "it is not valid yet", "correct this host's clock")
    if now > (holder.issued + holder.expires) / 2:  # It is renewed after a third of its life.
        fix = f"the agent renews it once it reaches the cluster; see {SEE_LOG}"
        return warning(check, f"its renewal is overdue, and it expires on {when}", fix)
    return ok(check, f"it is valid until {when}, and renews itself")


def check_other_certificates(
    identities: Mapping[str, HostIdentity], now: float
) -> Iterator[Finding]:
    """A scheduler renews its own certificate even after it has expired, and a worker cannot."""
    workers = (each for each in identities.values() if each.role == "worker")
    if expired := [each.name for each in workers if now > each.expires]:
        fix = "on each, `join` with a token from `join-token --host NAME`; or `remove-host` it"
        yield warning("host-certificate", f"expired on {format_names(expired)}", fix)


def check_schedulers(
    answers: Sequence[SchedulerAnswer], name: str, is_worker: bool
) -> Iterator[Finding]:
    if not answers:
        yield skipped("schedulers", "there is no other")
        return
    problems = [each for each in answers if each.state in ("absent", "not ready")]
    is_cut_off = is_worker and len(problems) == len(answers)
    for url, state, detail, _ in problems:
        if state == "not ready":
            fix = "run `serviced-sched doctor` there; without a quorum, it points to `recover`"
        else:
            fix = "start the agent there, and check any firewall"
            fix += f". If the schedulers have moved: {way_back(name)}" if is_cut_off else ""
        yield (failed if is_cut_off else warning)("schedulers", f"{url} {detail}", fix)
    if working := [each.url for each in answers if each not in problems]:
        yield ok("schedulers", f"these answer: {format_names(working)}")


def check_clock(answers: Sequence[SchedulerAnswer]) -> Finding:
    skews = {each.url: each.skew for each in answers if each.skew is not None}
    if not skews:
        return skipped("clock", "no other scheduler told its time")
    url, skew = max(skews.items(), key=lambda each: abs(each[1]))
    if abs(skew) <= _MAX_GOOD_SKEW:
        return ok("clock", f"it is within {_MAX_GOOD_SKEW:g} s of the schedulers'")
    message = f"it is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} that of {url}"
    fix = "synchronise the clocks of both hosts, as with `timedatectl set-ntp true`"
    if abs(skew) < CLOCK_SKEW:
        return warning("clock", message, fix)
    return failed("clock", f"{message}, so new certificates are refused", fix)
