"""Limits what a token sees to its own apps.

An operation decides on the whole cluster. So the names in a request are resolved among the token's
apps before it runs, and its answer is filtered afterwards, by the markers in `model/api.py`.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from msgspec.structs import replace
from typing_extensions import get_type_hints, is_typeddict

from serviced_sched.model.access import EVERY_APP, Token
from serviced_sched.model.api import Marker, ServiceKey
from serviced_sched.model.errors import (
    BadInput,
    Blocked,
    Forbidden,
    NotFound,
    Problem,
    SchedulerError,
)
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.query import Page, Selection
from serviced_sched.operations.operation import ClusterView
from serviced_sched.operations.permissions import check_app, describe_app_limit
from serviced_sched.operations.service_lookup import find_app, find_services

T = TypeVar("T")
_Filter = Callable[["AppFilter", Any], Any]

_SERVICE_IN_PROSE = re.compile(
    r"(?P<hint>; did you mean )?(?P<key>[\w-]{1,63}\.[\w-]+)(?(hint)\?|(?:/[0-9]+)?)"
)
_HIDDEN_SERVICE = "another app's service"
_HIDDEN_APP = "another app"


def resolve_names(cluster: ClusterView, names: Sequence[str], app: str | None = None) -> list[str]:
    """Looks the names up among the token's apps.

    Returns names that mean the same services when they are looked up in the whole cluster.
    """
    token = cluster.token
    if not token.apps or not (names or app is not None):
        return list(names)
    services = cluster.snapshot.services
    visible = Snapshot(services={key: s for key, s in services.items() if token.covers(s.app)})
    if app is not None:
        check_app(token, app)
        if not names:
            find_app(visible, app)
    keys, found = [], find_services(visible, names, app)
    for name in names:
        # A run's name has a dot too, and is not the key of another app's service.
        if "." in name and not any(each.name == name for each in visible.services.values()):
            check_app(token, split_key(name)[0])
        try:
            keys.append(next(found).key)
        except NotFound as error:
            if "." in name or app is not None:
                raise
            # Another app may have a service of this name, and the token must not learn that.
            raise Forbidden(f"{describe_app_limit(token)}, where there is {error}") from None
    return keys


def resolve_name(cluster: ClusterView, name: str) -> str:
    return resolve_names(cluster, [name])[0]


def restrict_selection(cluster: ClusterView, selection: Selection) -> Selection:
    """Limits a selection to the token's apps.

    This happens before the listing is split into pages, so that no cursor names another app.
    """
    names = resolve_names(cluster, list(selection.names), selection.app)
    return selection._replace(names=names, within=cluster.token.apps)


def check_instance_visible(cluster: ClusterView, instance_id: str) -> None:
    """Gives a limited token the same refusal for another app's instance as for an unknown one."""
    if cluster.token.apps:
        with cluster.cache.current() as store_cache:
            document = store_cache.snapshot.host_assignments.get(instance_id.rpartition("-")[0])
        assignments = document.assignments if document else ()
        apps = (split_key(each.service)[0] for each in assignments if each.id == instance_id)
        check_app(cluster.token, next(apps, None))


class AppFilter:
    """Hides other apps from one token.

    It drops the rows whose `app` is not the token's, and replaces other apps' services in the
    fields that are marked as prose. Other strings, such as hosts' names, stay as they are.
    """

    def __init__(self, token: Token, snapshot: Snapshot) -> None:
        self._token = token
        keys = {*snapshot.services, *(job.service for job in snapshot.jobs.values())}
        self._hidden = {key for key in keys if not self.shows_service(key)}

    def filter_answer(self, response_type: Any, answer: T) -> T:
        filtered: T = filter_for(response_type)(self, answer)
        return filtered

    def filter_error(self, error: BadInput | Blocked) -> SchedulerError:
        if isinstance(error, Blocked):
            return Blocked(self.redact_prose(str(error)))
        return type(error)(*map(self._filter_problem, error.problems))

    def shows_app(self, app: str | None) -> bool:
        return app == EVERY_APP or self._token.covers(app)

    def shows_service(self, key: str) -> bool:
        return self._token.covers(split_key(key)[0])

    def redact_app(self, app: str) -> str:
        return app if self.shows_app(app) else _HIDDEN_APP

    def redact_service(self, key: str) -> str:
        return key if not key or self.shows_service(key) else _HIDDEN_SERVICE

    def redact_prose(self, text: str) -> str:
        return _SERVICE_IN_PROSE.sub(self._redact_match, text) if "." in text else text

    def _redact_match(self, found: re.Match[str]) -> str:
        if found["key"] not in self._hidden:
            return found[0]
        return "" if found["hint"] else _HIDDEN_SERVICE

    def _filter_problem(self, problem: Problem) -> Problem:
        message, service = self.redact_prose(problem.message), self.redact_service(problem.service)
        return replace(problem, message=message, service=service)


@cache
def filter_for(kind: Any) -> _Filter:
    """Returns the function that filters a value of this type.

    Raises TypeError for a type that could hold anything, since that cannot be shown safely.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _FILTER_BY_MARKER[arguments[1]]
    if origin is Literal or kind in (str, int, float, bool, NoneType):
        return _keep
    if origin is list:
        return _list_filter(arguments[0])
    if origin is dict:
        return _dict_filter(*arguments)
    if origin in (Union, UnionType):
        return _union_filter(arguments)
    if is_typeddict(kind):
        fields = {name: filter_for(field) for name, field in _field_types(kind).items()}
        # A field that the type does not declare is left out.
        return lambda apps, row: {k: fields[k](apps, v) for k, v in row.items() if k in fields}
    raise TypeError(f"other apps cannot be hidden in a value of type {kind}")


_FILTER_BY_MARKER: dict[Marker, _Filter] = {
    Marker.PROSE: AppFilter.redact_prose,
    Marker.APP_NAME: AppFilter.redact_app,
    Marker.SERVICE_KEY: AppFilter.redact_service,
}


def _keep(_apps: AppFilter, value: T) -> T:
    return value


def _list_filter(item_type: Any) -> _Filter:
    filter_item = filter_for(item_type)

    def filter_list(apps: AppFilter, items: list[Any]) -> list[Any]:
        kept = [
            filter_item(apps, item)
            for item in items
            if not isinstance(item, dict) or apps.shows_app(item.get("app", EVERY_APP))
        ]
        return Page(kept, items.cursor) if isinstance(items, Page) else kept

    return filter_list


def _dict_filter(key_type: Any, value_type: Any) -> _Filter:
    filter_value, is_by_service = filter_for(value_type), key_type == ServiceKey
    if not is_by_service and filter_for(key_type) is not _keep:
        raise TypeError(f"other apps cannot be hidden in keys of type {key_type}")
    return lambda apps, values: {
        key: filter_value(apps, value)
        for key, value in values.items()
        if not is_by_service or apps.shows_service(key)
    }


def _union_filter(members: tuple[Any, ...]) -> _Filter:
    kinds = [member for member in members if member is not NoneType]
    filters = [filter_for(kind) for kind in kinds]
    if all(each is _keep for each in filters):
        return _keep
    if len(kinds) == 1:
        return lambda apps, value: None if value is None else filters[0](apps, value)
    if not all(map(is_typeddict, kinds)):
        raise TypeError(f"the members of the union of {members} cannot be told apart")

    def filter_member(apps: AppFilter, row: dict[str, Any] | None) -> Any:
        if row is None:
            return None
        [member_filter] = (
            each for kind, each in zip(kinds, filters, strict=True) if _is_of_type(row, kind)
        )
        return member_filter(apps, row)

    return filter_member


def _is_of_type(row: dict[str, Any], kind: Any) -> bool:
    """Tells the members of a union apart, by their keys and by their fields of literal type."""
    fields = _field_types(kind)
    return kind.__required_keys__ <= row.keys() <= fields.keys() and all(
        value in get_args(fields[name])
        for name, value in row.items()
        if get_origin(fields[name]) is Literal
    )


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    """Returns the type of each field, with its marker but without `NotRequired`."""
    hints = get_type_hints(kind, include_extras=True)
    optional = kind.__optional_keys__
    return {name: get_args(hint)[0] if name in optional else hint for name, hint in hints.items()}
