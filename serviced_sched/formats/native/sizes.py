"""How large a native document may be, and each record that it stands for."""

from collections.abc import Iterable, Iterator

from serviced_sched.formats.bounds import level_sizes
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


def check_shape(source: Source) -> None:
    """Before its entries are read, which is what takes the time and the memory."""
    if not isinstance(source.tree, dict):
        return
    limits.ENTRY_VALUES.check(len(source.tree), source.title)
    entries = 0
    for key in filter(source.tree.__contains__, Document.model_fields):
        section = source.tree[key]
        if not isinstance(section, list):
            _check_entry(section, (key,), source)
            continue
        if (limit := _SECTION_LIMITS.get(key)) and len(section) > limit.most:
            raise source.refusal([((key,), limit.refusal)])
        entries += len(section)
        limits.ENTRIES.check(entries, source.title)
        for n, entry in enumerate(section):
            _check_entry(entry, (key, n), source)
    limits.ENTRIES.check(count_entries(Document, source.tree), source.title)


def _check_entry(entry: object, path: KeyPath, source: Source) -> None:
    if sum(level_sizes(entry)) > limits.ENTRY_VALUES.most:
        raise source.refusal([(path, limits.ENTRY_VALUES.refusal)])


def oversized(document: Document, definitions: Definitions) -> Iterator[Fault]:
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
        "hosts": (entry.host(document.time) for entry in document.hosts),
    }
    for section, members in records.items():
        for n, record in enumerate(members):
            if limits.record_size(record) > limits.RECORD_SIZE.most:
                yield (section, n), limits.RECORD_SIZE.refusal
