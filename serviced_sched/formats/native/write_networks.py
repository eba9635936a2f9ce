"""Networks as the keys of a document."""

from collections.abc import Iterable, Iterator, Mapping

from serviced_sched.formats.naming import distinct_names
from serviced_sched.formats.native.write_keys import Keys
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse
from serviced_sched.model.service import Service


def declarations(services: Iterable[Service]) -> dict[str, Keys]:
    """The top-level `networks`: each that means the same to all the services that name it.

    `default` is left out, since it would also apply to the services that name no network.
    """
    found: dict[str, Keys] = {}
    left_out = {DEFAULT_NETWORK}
    for service in services:
        for key, use in _keyed(service.task.networks):
            keys = _declaration(key, use)
            if use.owner or found.setdefault(key, keys) != keys:
                left_out.add(key)
    return {key: found[key] for key in sorted(found.keys() - left_out)}


def memberships(uses: tuple[NetworkUse, ...], declared: Mapping[str, Keys]) -> Keys | list[str]:
    """A service's `networks`. It declares in place those that the top level does not."""
    written: Keys = {}
    for key, use in _keyed(uses):
        keys = {} if key in declared else _declaration(key, use) or {"internal": False}
        written[key] = keys | ({"aliases": list(use.aliases)} if use.aliases else {})
    return written if any(written.values()) else list(written)


def _keyed(uses: tuple[NetworkUse, ...]) -> Iterator[tuple[str, NetworkUse]]:
    """An app's own network keeps its name as its key, even beside a shared one of that name."""
    ordered = sorted(uses, key=lambda use: bool(use.shared_name))
    keys = distinct_names([use.shared_name or use.name for use in ordered], dots=True)
    return zip(keys, ordered, strict=True)


def _declaration(key: str, use: NetworkUse) -> Keys:
    is_named_by_key = use.external and use.shared_name == key and not use.owner
    keys = {
        "name": "" if is_named_by_key else use.shared_name,
        "external": use.external,
        "internal": use.internal,
        "owner": use.owner,
    }
    return {name: value for name, value in keys.items() if value}
