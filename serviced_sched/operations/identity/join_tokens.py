"""The operations that create, list and revoke join tokens."""

import secrets

from serviced_sched.model import api
from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import BadInput, NotFound, Problem, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.identity import JoinToken
from serviced_sched.model.names import check_host_name, check_name
from serviced_sched.model.units import MAX_SECONDS
from serviced_sched.operations.identity.authorities import (
    directory_of,
    hosts_authority,
)
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.tokens import parse_expiry
from serviced_sched.security import join_token
from serviced_sched.security.tokens import digest
from serviced_sched.store.records import JOIN_TOKENS

DEFAULT_LIFE = "24h"


class CreateJoinTokenRequest(CommandRequest, frozen=True):
    role: Role = "worker"
    expires: str | None = None  # a duration or a time
    host: str | None = None
    pool: str | None = None


class RevokeJoinTokenRequest(CommandRequest, frozen=True):
    id: str


@query("admin")
def list_join_tokens(cluster: ClusterView, _request: None) -> list[api.JoinTokenRow]:
    with cluster.cache.current() as cache:
        tokens = sorted(cache.table(JOIN_TOKENS).values(), key=lambda token: token.created)
    return [_row(token) for token in tokens if cluster.now < token.expires]


@command("admin")
def create_join_token(
    cluster: ClusterView, request: CreateJoinTokenRequest
) -> Change[api.CreatedJoinToken]:
    now, cache = cluster.now, cluster.cache
    host = "" if request.host is None else parsed_field("host", check_host_name, request.host)
    pool = "" if request.pool is None else parsed_field("pool", check_name, request.pool)
    expires = parse_expiry(DEFAULT_LIFE if request.expires is None else request.expires, now)
    if expires > now + MAX_SECONDS:
        raise BadInput(Problem("is more than a year away; give an earlier time", "expires"))
    pins = tuple(map(join_token.pin_of, hosts_authority(cache).ids))
    token_id = secrets.token_hex(join_token.ID_BYTES)
    secret = secrets.token_hex(join_token.SECRET_BYTES)
    token = JoinToken(token_id, digest(secret), request.role, now, expires, host, pool)
    urls, is_managed = directory_of(cache).schedulers, cluster.agent.manages_zookeeper
    text = join_token.format_join_token(
        join_token.Invitation(token_id, secret, token.role, expires, pins, urls, is_managed)
    )
    limits = f"{f' named {host}' if host else ''}{f' in pool {pool}' if pool else ''}"
    event = Event(now, "join-token", f"{token_id} created, for a {token.role}{limits}")
    return Change({**_row(token), "token": "" if request.dry_run else text}, [token], [event])


@command("admin")
def revoke_join_token(
    cluster: ClusterView, request: RevokeJoinTokenRequest
) -> Change[api.JoinTokenRow]:
    """Hosts that have already joined with the token stay."""
    if not (token := cluster.cache.table(JOIN_TOKENS).get(request.id)):
        raise NotFound("no join token has this id; `join-token list` lists them")
    event = Event(cluster.now, "join-token", f"{token.id} revoked")
    return Change(_row(token), [], [event], [JOIN_TOKENS.key(token.id)])


def _row(token: JoinToken) -> api.JoinTokenRow:
    return {
        "id": token.id,
        "role": token.role,
        "host": token.host or None,
        "pool": token.pool or None,
        "created": token.created,
        "expires": token.expires,
    }
