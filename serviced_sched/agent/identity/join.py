"""Gets a host its identity from the schedulers, with a join token."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import datetime

from serviced_sched.agent.identity import schedulers
from serviced_sched.agent.saved_state import SavedState
from serviced_sched.agent.system import installation_of
from serviced_sched.model.errors import BadInput, Denied, SchedulerError, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.model.joining import JOIN_ROUTE, JoinAnswer, JoinRequest, Proof
from serviced_sched.security import certificates
from serviced_sched.security.identity_folder import Enrolment, IdentityFolder
from serviced_sched.security.join_token import Invitation, parse_join_token, pin_of
from serviced_sched.security.private_files import write_private
from serviced_sched.security.tls import named_context


def join_cluster(
    token_text: str,
    folder: IdentityFolder,
    name: str,
    addresses: Sequence[str],
    urls: Sequence[str],
    pool: str = "",
    *,
    before_finish: Callable[[JoinAnswer], object] | None = None,
) -> JoinAnswer:
    """Joins, and writes the folder. It can be repeated, and the host's agent may be running.

    Without a pool, the host gets that of the token, or else the one that it was in. The host counts
    as joined only after `before_finish` has returned.
    """
    token = parse_join_token(token_text)
    if time.time() >= token.expires:
        raise Denied(
            f"the join token expired at {datetime.fromtimestamp(token.expires):%Y-%m-%d %H:%M:%S}, "
            "by this host's clock; run `serviced-sched join-token` on a scheduler to make another"
        )
    with folder.lock():
        is_first_attempt = not any(folder.path.iterdir())
        key = _pending_key(folder)
        signing_request = certificates.signing_request(key)
        request = JoinRequest(
            token.id,
            token.secret,
            name,
            signing_request,
            tuple(addresses),
            tuple(urls),
            pool,
            installation_of(folder.path.parent, name),
            _former_cluster(folder, name),
            _prove_former_identity(folder, token.id + signing_request),
        )
        try:
            answer = schedulers.ask_any(token.schedulers, lambda url: _ask(url, token, request))
        except Unreachable as error:
            raise Unreachable(
                f"no scheduler let this host join:\n{error}\nCheck that this host can reach one of "
                "these addresses, or make a new token with `serviced-sched join-token`"
            ) from error
        except SchedulerError:
            if is_first_attempt:  # The cluster has refused this key, and knows no earlier one.
                shutil.rmtree(folder.path)
            raise
        _save_keys(folder, key, answer)
        if before_finish:
            before_finish(answer)
        folder.save_enrolment(
            Enrolment(
                answer.role,
                answer.directory.schedulers,
                answer.directory.callers,
                manages_zookeeper=bool(answer.zookeeper and answer.zookeeper.authority),
                pool=answer.pool,
                addresses=request.addresses,
                urls=request.urls if answer.role == "scheduler" else (),
            )
        )
        folder.pending_key_file.unlink()
    return answer


def _ask(url: str, token: Invitation, request: JoinRequest) -> JoinAnswer:
    """Sends the secret only to a scheduler whose certificate is from a CA that the token pins."""
    offered = certificates.cas_by_id(schedulers.fetch_cas(url, None))
    pinned = "".join(pem for ca_id, pem in offered.items() if pin_of(ca_id) in token.pins)
    if not pinned:
        raise Unreachable(
            "does not have the CA that the token pins, so the token was not sent; "
            "it is in another cluster, or the CA has been rotated"
        )
    context = named_context(SCHEDULER_NAME, pinned)
    return schedulers.call(url + JOIN_ROUTE, context, request, JoinAnswer)


def _pending_key(folder: IdentityFolder) -> str:
    """Returns the new key. It is saved first, to identify this host if the answer is lost."""
    with suppress(OSError, ValueError):
        certificates.signing_request(key := folder.pending_key_file.read_text())
        return key
    write_private(folder.pending_key_file, key := certificates.new_private_key())
    return key


def _prove_former_identity(folder: IdentityFolder, text: str) -> Proof | None:
    with suppress(OSError, ValueError):
        return certificates.make_proof(folder.host_file.read_text(), text)
    return None


def _former_cluster(folder: IdentityFolder, name: str) -> str:
    """Returns the cluster whose identity this join would overwrite, if any."""
    with suppress(BadInput), closing(SavedState(folder.path.parent / f"{name}.state")) as saved:
        return saved.state.cluster if folder.has_joined else ""
    return ""


def _save_keys(folder: IdentityFolder, key: str, answer: JoinAnswer) -> None:
    folder.save_cas(answer.directory.cas)
    folder.save_certificate(key, answer.certificate)
    if answer.role == "scheduler":
        write_private(folder.secret_key_file, "".join(f"{each}\n" for each in answer.secret_keys))
        write_private(folder.token_file, f"{answer.token}\n")
    else:  # It may have been a scheduler.
        folder.secret_key_file.unlink(missing_ok=True)
        folder.token_file.unlink(missing_ok=True)
