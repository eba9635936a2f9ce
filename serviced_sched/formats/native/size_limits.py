"""Checks the size of a native document, and of each record that it would store."""

from collections.abc import Iterable, Iterator

from serviced_sched.formats.input import count_values_by_depth
from serviced_sched.formats.native.entry import count_entries
from serviced_sched.formats.native.mounts import MAX_TASK_BYTES
from serviced_sched.formats.native.schema import Document
from serviced_sched.formats.native.source import Fault, KeyPath, Source
from serviced_sched.model import limits
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.units import format_size
from serviced_sched.model.value import Value

_SECTION_LIMITS = {
    "hosts": limits.HOSTS,
    "services": limits.SERVICES,
    "pools": limits.POOLS,
    "datastores": limits.DATASTORES,
}


def check_document_size(source: Source) -> None:
    """Checks the size before the entries are validated, which takes most of the time and memory."""
    if not isinstance(source.tree, dict):
        return
    limits.ENTRY_VALUES.check(len(source.tree), source.title)
    entries = 0
    for key in filter(source.tree.__contains__, Document.model_fields):
        section = source.tree[key]
        if not isinstance(section, list):
            _check_entry_size(section, (key,), source)
            continue
        if (limit := _SECTION_LIMITS.get(key)) and len(section) > limit.most:
            raise source.error([((key,), limit.refusal)])
        entries += len(section)
        limits.ENTRIES.check(entries, source.title)
        for n, entry in enumerate(section):
            _check_entry_size(entry, (key, n), source)
    limits.ENTRIES.check(count_entries(Document, source.tree), source.title)


def _check_entry_size(entry: object, path: KeyPath, source: Source) -> None:
    if sum(count_values_by_depth(entry)) > limits.ENTRY_VALUES.most:
        raise source.error([(path, limits.ENTRY_VALUES.refusal)])


def find_oversized_records(document: Document, definitions: Definitions) -> Iterator[Fault]:
    for n, service in enumerate(definitions.services):
        if (size := limits.record_size(service.task)) > MAX_TASK_BYTES:
            message = (
                f"its configs, environment and other container keys take {format_size(size)}, "
                f"over the limit of {format_size(MAX_TASK_BYTES)}; mount large files instead"
            )
            yield ("services", n), message
    records: dict[str, Iterable[Value]] = {
        "services": definitions.services,
        "pools": definitions.pools,
        "datastores": definitions.datastores,
        "hosts": (entry.to_host(document.time) for entry in document.hosts),
    }
    for section, members in records.items():
        for n, record in enumerate(members):
            if limits.record_size(record) > limits.RECORD_SIZE.most:
                yield (section, n), limits.RECORD_SIZE.refusal
