"""Each service's copies. A snapshot holds them by host, and a listing asks by service."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain

from serviced_sched.model.assignment import Assignments, Copy


def copy_order(copy: Copy) -> tuple[int, int, str, int]:
    return copy.index, copy.since, copy.host, copy.serial


class Holdings:
    """One service's. It never changes, so what is worked out from it is kept."""

    def __init__(self, by_host: Mapping[str, tuple[Copy, ...]]) -> None:
        self.by_host = by_host  # with the hosts that only have its data

    @cached_property
    def copies(self) -> list[Copy]:
        return sorted(chain.from_iterable(self.by_host.values()), key=copy_order)

    @cached_property
    def occupied(self) -> int:
        """How many slots have a copy that runs, or is to."""
        copies = chain.from_iterable(self.by_host.values())
        return len({copy.index for copy in copies if copy.is_active or copy.is_successor})


_NOTHING = Holdings({})


class Roster:
    """Immutable, so requests share one without a lock."""

    def __init__(self) -> None:
        self.services: dict[str, Holdings] = {}  # also those that have no definition
        self._documents: dict[str, Assignments] = {}

    def of(self, service: str) -> Holdings:
        return self.services.get(service, _NOTHING)

    def revised(self, documents: Mapping[str, Assignments]) -> "Roster":
        """Only the documents that have been replaced are read."""
        known = self._documents
        hosts = [host for host, document in documents.items() if known.get(host) is not document]
        hosts += known.keys() - documents.keys()
        if not hosts:
            return self
        edited: dict[str, dict[str, tuple[Copy, ...]]] = {}
        for host in hosts:
            before, after = _by_service(known.get(host)), _by_service(documents.get(host))
            for key in before.keys() | after.keys():
                if before.get(key) == after.get(key):
                    continue
                if key not in edited:
                    edited[key] = dict(self.of(key).by_host)
                if key in after:
                    edited[key][host] = tuple(after[key])
                else:
                    del edited[key][host]
        roster = Roster()
        roster._documents, roster.services = dict(documents), dict(self.services)
        for key, by_host in edited.items():
            if by_host:
                roster.services[key] = Holdings(by_host)
            else:
                del roster.services[key]
        return roster


def _by_service(document: Assignments | None) -> dict[str, list[Copy]]:
    found: dict[str, list[Copy]] = defaultdict(list)
    if document:
        for copy in document.copies:
            found[copy.service].append(copy)
        users = (user for record in document.volumes for user in record.users)
        owners = (record.disk.service for record in document.volumes if record.datastore)
        old = (*(key for key, _ in document.homes), *(disk.service for disk in document.disks))
        for key in (*(key for key, _ in users), *owners, *old):
            found.setdefault(key, [])
    return found
