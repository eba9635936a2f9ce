"""Does an agent answer, and is the token the right one and kept private?"""

import shlex
import stat
from collections.abc import Iterator
from hashlib import sha256

from serviced_sched.cli.commands.doctor.facts import AgentAnswer, StoreAnswer
from serviced_sched.cli.commands.doctor.findings import (
    RESTART,
    SEE_LOG,
    Finding,
    failed,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.commands.doctor.subject import Subject, TokenFile
from serviced_sched.model.access import ADMIN

_GIVE_TOKEN = "set SERVICED_SCHED_TOKEN or `token-file` to the token that the schedulers have"


def check_agent(subject: Subject, answer: AgentAnswer | None, store: StoreAnswer | None) -> Finding:
    if answer is None:
        return skipped("agent", "its port is picked at each start; name it with --server")
    server = subject.server
    match answer.state:
        case "absent" if subject.server_is_own:
            return _not_running(subject, store)
        case "absent":
            fix = (
                "start the agent, or name another with --server; by default it is on loopback only"
            )
            return failed("agent", f"no agent answers at {server} ({answer.detail})", fix)
        case "silent":
            fix = (
                f"check any firewall, and see {SEE_LOG} there; for a large cluster, raise --timeout"
            )
            return failed("agent", f"{server} does not answer in time", fix)
        case "stranger":
            fix = "check the address and its scheme, or give `listen` a port that is free"
            return failed("agent", f"what answers at {server} is not an agent", fix)
        case "tls":
            return failed("agent", answer.detail, answer.fix)
        case "storeless":
            fix = f"run `serviced-sched doctor` on that agent's host, and see {SEE_LOG} there"
            return failed("agent", f"{server} answers, but cannot serve: {answer.detail}", fix)
    return _in_this_cluster(subject, answer, store)


def _not_running(subject: Subject, store: StoreAnswer | None) -> Finding:
    message = f"none runs on this host, at {subject.server}"
    agents = store.facts.agents if store and store.facts else []
    for agent in agents:
        if subject.host and agent.name == subject.host.settings.name:
            return warning(
                "agent",
                f"{message}, yet the name {agent.name} is in use, at {agent.url}",
                f"if that is another host, choose another `name`; otherwise run {RESTART}",
            )
    return warning("agent", message, f"run `systemctl enable --now serviced-sched`; see {SEE_LOG}")


def _in_this_cluster(subject: Subject, answer: AgentAnswer, store: StoreAnswer | None) -> Finding:
    if subject.host and store and not store.problem:
        name, stored = subject.host.settings.name, store.facts
        if answer.facts and answer.facts.cluster != (stored.cluster if stored else None):
            return failed(
                "agent",
                f"{subject.server} is in another cluster than these settings lead to: "
                + answer.facts.store,
                f"check `zookeeper` and `root`; if they were changed on purpose, run {RESTART}",
            )
        if subject.server_is_own and not (stored and any(a.name == name for a in stored.agents)):
            return failed(
                "agent",
                f"{subject.server} answers, but the cluster has no agent named {name}",
                f"see {SEE_LOG}; if the settings have changed since it started, run {RESTART}",
            )
    return ok("agent", f"{subject.server} answers")


def check_token(subject: Subject, answer: AgentAnswer | None, store: StoreAnswer | None) -> Finding:
    state = answer.state if answer else None
    is_scheduler = subject.host is not None and "scheduler" in subject.host.settings.roles
    if subject.token_file and subject.token_file.problem:
        return skipped("token", "its file could not be read")
    if not subject.token:
        if is_scheduler:
            fix = f"{_GIVE_TOKEN} (`openssl rand -hex 24` makes the first), or set `role: worker`"
            return failed("token", "this host is a scheduler, and has no token", fix)
        if subject.host:
            return skipped("token", "a worker needs none")
        return failed("token", "none was given", _GIVE_TOKEN)
    if state == "denied":
        return failed("token", f"{subject.server} refuses it", _GIVE_TOKEN)
    if answer and answer.token_name not in ("", ADMIN):
        if is_scheduler:
            return failed(
                "token", f"it is token {answer.token_name}, not the cluster's", _GIVE_TOKEN
            )
        return ok("token", f"{subject.server} accepts it, as token {answer.token_name}")
    # A scheduler accepts its own token whatever the others have, so only the store can tell.
    if store and store.token:
        if sha256(subject.token.encode()).hexdigest() == store.token.sha256:
            return ok("token", "it is the cluster's")
        fix = f"{_GIVE_TOKEN}; to change the cluster's, restart every scheduler with the new one"
        return failed("token", "it is not the cluster's", fix)
    if state == "answered":
        return ok("token", f"{subject.server} accepts it")
    return skipped("token", "there is no agent or cluster to try it on")


def check_token_files(subject: Subject) -> Iterator[Finding]:
    metrics = subject.host.metrics_token_file if subject.host else None
    if not subject.token_file:
        yield skipped("token-file", "none is named")
    yield from (_token_file(file) for file in (subject.token_file, metrics) if file)


def _token_file(file: TokenFile) -> Finding:
    path = shlex.quote(str(file.path))
    if file.denied:
        fix = f"run doctor as the agent's user (with sudo), and let that user read {path}"
        return failed("token-file", file.problem, fix)
    if file.problem:
        fix = (
            f"copy it from a scheduler, or make the first with `(umask 077; openssl rand -hex 24 > "
            f"{path})`; a worker can leave the setting out"
        )
        return failed("token-file", file.problem, fix)
    found = f"{file.path} has mode {stat.S_IMODE(file.mode):04o}"
    if file.mode & (stat.S_IROTH | stat.S_IWOTH):
        return warning("token-file", f"{found}, which is open to every user", f"chmod 600 {path}")
    return ok("token-file", found)
