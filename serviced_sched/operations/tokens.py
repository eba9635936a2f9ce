"""The operations that list, create and revoke tokens."""

from collections.abc import Sequence
from datetime import UTC, datetime

from serviced_sched.model import api
from serviced_sched.model.access import ADMIN, Token, TokenRole
from serviced_sched.model.errors import BadInput, NotFound, Problem, did_you_mean, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.names import check_name
from serviced_sched.model.units import parse_duration
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.security.tokens import digest, new_secret
from serviced_sched.store import layout

_MAX_EXPIRY_YEAR = 9000  # early enough that an expiry can be shown in any time zone


class CreateTokenRequest(CommandRequest, frozen=True):
    name: str
    role: TokenRole
    apps: Sequence[str] = ()
    expires: str | None = None  # a duration or a time


class RevokeTokenRequest(CommandRequest, frozen=True):
    name: str


@query("viewer", per_app=True)
def whoami(cluster: ClusterView, _request: None) -> api.TokenRow:
    return _token_row(cluster.token, cluster.now)


@query("admin")
def list_tokens(cluster: ClusterView, _request: None) -> list[api.TokenRow]:
    with cluster.cache.current() as cache:
        tokens = sorted(cache.tokens.values(), key=lambda token: token.name)
    return [_token_row(token, cluster.now) for token in tokens]


@command("admin")
def create_token(cluster: ClusterView, request: CreateTokenRequest) -> Change[api.CreatedToken]:
    name, role, now = request.name, request.role, cluster.now
    _check_not_admin_token(parsed_field("name", check_name, name))
    apps = tuple(sorted({parsed_field("apps", check_name, app) for app in request.apps}))
    if apps and role == "admin":
        raise BadInput("an admin cannot be limited to apps; make it an operator, or name none")
    if layout.key(layout.TOKENS, name) in cluster.cache.versions:
        raise BadInput(f"there is a token named {name}; revoke it first, or use another name")
    end = None if request.expires is None else parse_expiry(request.expires, now)
    secret = new_secret(name)
    token = Token(digest(secret), name, role, apps, now, end)
    limit = f" of {', '.join(apps)}" if apps else ""
    event = Event(now, "token", f"{name} created: {role}{limit}")
    return Change(
        {**_token_row(token, now), "token": "" if request.dry_run else secret}, [token], [event]
    )


@command("admin")
def revoke_token(cluster: ClusterView, request: RevokeTokenRequest) -> Change[api.RevokedToken]:
    name = request.name
    _check_not_admin_token(name)
    key = layout.key(layout.TOKENS, name)
    if key not in cluster.cache.versions:  # `versions` also has unreadable tokens
        hint = did_you_mean(name, cluster.cache.tokens) or "; `token list` lists them"
        raise NotFound(f"no token named {name!r}{hint}")
    warnings = [
        f"schedule {each.name} uses this token, and will fail until it is added again"
        for each in cluster.snapshot.schedules.values()
        if each.by == name and not (each.at is not None and each.outcome)
    ]
    event = Event(cluster.now, "token", f"{name} revoked")
    return Change({"name": name, "warnings": warnings}, [], [event], [key])


def _token_row(token: Token, now: float) -> api.TokenRow:
    return {
        "name": token.name,
        "role": token.role,
        "apps": list(token.apps),
        "created": token.created or None,
        "expires": token.expires,
        "expired": token.has_expired(now),
    }


def _check_not_admin_token(name: str) -> None:
    if name == ADMIN:
        raise BadInput(
            f"{ADMIN} is the token that the schedulers are started with; "
            "to change it, restart them with another"
        )


def parse_expiry(text: str, now: float) -> float:
    try:
        end = now + parse_duration(text)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text.strip())
        except ValueError:
            why = "is neither a duration of up to a year, like 30d, nor a time, like 2031-01-31"
            raise BadInput(Problem(f"{text!r} {why}", "expires")) from None
        if moment.year > _MAX_EXPIRY_YEAR:
            raise BadInput(
                Problem(f"{text!r} is too far in the future; leave it out", "expires")
            ) from None
        end = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if end <= now:
        raise BadInput(Problem(f"{text!r} is not in the future; give a later time", "expires"))
    return end
