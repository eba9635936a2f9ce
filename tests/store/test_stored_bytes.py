"""Records that users have already stored keep their keys, their bytes and their meaning.

`records.txt` holds a record of every kind, in which every field has a value other than its default.
`fields.txt` holds what such a record cannot show: the order of fields, which is all that names the
members of an array; the defaults, which are never stored; and the allowed choices.

Add to these files when a record gains a field or a choice. Never change what they already hold.
"""

from pathlib import Path

import msgspec
import pytest
from msgspec.inspect import LiteralType, NamedTupleType, StructType, Type, type_info

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.action import Proposal, Waiting
from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.autoscale import AutoscaleStatus
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import Cluster, Member, Orphan, Settings
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.events import EventPage
from serviced_sched.model.host import Cordon, Host, Pool, Size
from serviced_sched.model.host_session import HostSession
from serviced_sched.model.identity import Authority, Directory, HostIdentity, JoinToken
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.report import HostReport
from serviced_sched.model.run import RunStatus
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Datastore, VolumeRequest
from serviced_sched.model.task import Task, revision_of
from serviced_sched.model.use_history import UseHistory
from serviced_sched.store.election import Holder
from serviced_sched.store.layout import FOLDERS, decode, encode
from serviced_sched.store.staging import chunks
from serviced_sched.store.transactions import key_of

DATA = Path(__file__).parents[1] / "data" / "stored"
LINES = (line.split(b" ", 1) for line in (DATA / "records.txt").read_bytes().splitlines())
RECORDS = {key.decode(): data for key, data in LINES}

# These are by folder or by whole key. A command's record also gives its own key.
WRITTEN_BY_COMMANDS = {
    "services": Service,
    "applies": AppHistory,
    "pools": Pool,
    "datastores": Datastore,
    "cordons": Cordon,
    "grants": Grant,
    "filters": Filter,
    "schedules": Schedule,
    "jobs": Job,
    "proposals": Proposal,
    "volume-requests": VolumeRequest,
    "tokens": Token,
    "secrets": SealedSecret,
    "meta/settings": Settings,
    "meta/verdicts": HostRulings,
    "authorities": Authority,
    "identities": HostIdentity,
    "join-tokens": JoinToken,
    "meta/directory": Directory,
    "artifacts": Artifact,
}
KINDS = {
    "revisions": Task,
    **WRITTEN_BY_COMMANDS,
    "history": Service,
    "progress": JobStatus,
    "runs": RunStatus,
    "assignments": HostAssignments,
    "waiting": tuple[Waiting, ...],
    "autoscaling": AutoscaleStatus,
    "backends": tuple[Backend, ...],
    "networks": NetworkRecord,
    "endpoints": ServiceEndpoints,
    "peers": Peer,
    "ingress": Ingress,
    "hosts": Host,
    "status": HostReport,
    "status/orphan": Orphan,
    "agents": Member,
    "sessions": HostSession,
    "events": EventPage,
    "leader/lock": Holder,
    "meta/cluster": Cluster,
    "ensemble/members": Ensemble,
    "use": UseHistory,
    "estimates": Size,
}


def kind_name(key):
    return key if key in KINDS else key.partition("/")[0]


def test_every_kind_of_record_is_pinned():
    assert set(map(kind_name, RECORDS)) == set(KINDS)
    assert set(FOLDERS) - {key.partition("/")[0] for key in RECORDS} == {"staged"}


@pytest.mark.parametrize("key", RECORDS)
def test_a_record_is_written_back_unchanged_under_its_key(key):
    record = decode(RECORDS[key], KINDS[kind_name(key)])
    assert encode(record) == RECORDS[key]
    if kind_name(key) in WRITTEN_BY_COMMANDS:
        assert key_of(record) == key
    if isinstance(record, Task):
        assert f"revisions/{revision_of(record)}" == key


def test_a_staged_change_keeps_its_keys_and_bytes():
    writes = {"services/shop.web": None, "pools/safe": b'{"name":"safe"}'}
    chunk = b'{"pools/safe":{"name":"safe"},"services/shop.web":null}'
    assert chunks(writes, 7) == (
        "staged/f6cb8c42d3920323",
        {"staged/f6cb8c42d3920323.00000.6ad4d88b82523576": chunk},
    )


def test_fields_keep_their_order_defaults_and_choices():
    assert field_lines() == (DATA / "fields.txt").read_text().splitlines()


def field_lines():
    """One line for each struct. It is named by its place, since no class name is stored."""
    lines, seen = [], set()

    def describe(place, info):
        for struct in parts(info, StructType | NamedTupleType):
            if struct.cls not in seen:
                seen.add(struct.cls)
                lines.append(f"{place}: {' '.join(map(field_text, struct.fields))}")
                for field in struct.fields:
                    describe(f"{place}.{field.encode_name}", field.type)

    for name, kind in KINDS.items():
        describe(name, type_info(kind))
    return lines


def field_text(field):
    text = field.encode_name
    if choices := [str(v) for each in parts(field.type, LiteralType) for v in each.values]:
        text += f"({'|'.join(sorted(choices))})"
    if field.required:
        return text
    has_factory = field.default_factory is not msgspec.NODEFAULT
    default = field.default_factory() if has_factory else field.default
    return f"{text}={msgspec.json.encode(default).decode()}"


def parts(info, wanted):
    """Yields the wanted types that are inside unions, tuples and dictionaries."""
    if isinstance(info, wanted):
        yield info
    elif isinstance(info, Type | tuple):
        for member in info if isinstance(info, tuple) else msgspec.structs.astuple(info):
            yield from parts(member, wanted)
