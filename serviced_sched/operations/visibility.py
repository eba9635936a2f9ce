"""What a token that is limited to some apps sees.

Decisions need the whole cluster, so names are resolved before them, and answers screened after.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.access import EVERY_APP, Token
from serviced_sched.model.errors import BadInput, Blocked, Forbidden, NotFound, SchedulerError
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.edits import find_app, find_service
from serviced_sched.operations.permissions import check_app, limit_of
from serviced_sched.store.cache import StoreCache

_KEY = re.compile(r"(?P<hint>; did you mean )?(?P<key>[\w-]{1,63}\.[\w-]+)(?(hint)\?|(?:/[0-9]+)?)")
_UNNAMED = "another app's service"


def own_names(
    token: Token, cache: StoreCache, names: Sequence[str], app: str | None = None
) -> list[str]:
    """Names that mean the same in the whole cluster as these do among the token's apps."""
    if not token.apps or not (names or app is not None):
        return list(names)
    services = cache.fresh_snapshot().services
    own = Snapshot(services={key: s for key, s in services.items() if token.covers(s.app)})
    if app is not None:
        check_app(token, app)
        if not names:
            find_app(own, app)
    return [_own_key(token, own, name, app) for name in names]


def _own_key(token: Token, own: Snapshot, name: str, app: str | None) -> str:
    if "." in name:
        check_app(token, split_key(name)[0])
    try:
        return find_service(own, name, app).key
    except NotFound as error:
        if "." in name or app is not None:
            raise
        # It may be another app's, which the token is not to learn.
        raise Forbidden(f"{limit_of(token)}, where there is {error}") from None


class AppFilter:
    """Drops the rows whose `app` is not the token's, and other apps' services from sentences."""

    def __init__(self, token: Token, snapshot: Snapshot) -> None:
        self._token = token
        keys = {*snapshot.services, *(job.service for job in snapshot.jobs.values())}
        self._hidden = {key for key in keys if not token.covers(split_key(key)[0])}

    def answer(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.answer(item) for item in value if self._shows(item)]
        if isinstance(value, dict):
            return {key: v if key == "image" else self.answer(v) for key, v in value.items()}
        return value

    def refusal(self, error: BadInput | Blocked) -> SchedulerError:
        if isinstance(error, Blocked):
            return Blocked(self._text(str(error)))
        return type(error)(*(replace(p, message=self._text(p.message)) for p in error.problems))

    def _shows(self, row: object) -> bool:
        app = row.get("app", EVERY_APP) if isinstance(row, dict) else EVERY_APP
        return app == EVERY_APP or self._token.covers(app)

    def _text(self, text: str) -> str:
        def screened(found: re.Match[str]) -> str:
            if found["key"] not in self._hidden:
                return found[0]
            return "" if found["hint"] else _UNNAMED

        return _KEY.sub(screened, text) if "." in text else text
