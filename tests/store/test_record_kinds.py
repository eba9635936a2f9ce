"""One declaration is all that a new kind of record needs. `Licence` exists only in this file."""

import io
from contextlib import closing
from operator import attrgetter
from unittest.mock import patch

import pytest

from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Forbidden
from serviced_sched.model.value import Value
from serviced_sched.operations.permissions import check_writes
from serviced_sched.store import backup, records, transactions
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put, folder_of
from serviced_sched.store.restore import restore
from serviced_sched.store.sqlite import SqliteDatabase
from serviced_sched.store.zookeeper.acl import Identities
from tests.support.simulation import Simulation


class Licence(Value, frozen=True):
    name: str
    users: int = 1
    expires: float = 1e11
    note: str = ""


def check_licence(_name, licence):
    if licence.users > 100:
        raise ValueError("it has too many users")


@pytest.fixture
def declare():
    """Declares the kind for one test, with any changes to its declaration."""

    def declare(**changes):
        options = {
            "writer": "command",
            "consistency": "staged",
            "name_of": attrgetter("name"),
            "check": check_licence,
            "remedy": "run `licence set {name}`",
            "stand_in": lambda name, *_: Licence(name, users=0),
        }
        return records.declare(records.RecordKind("licences", Licence, **options | changes))

    with patch.dict(records.KINDS), patch.dict(records.COMMAND_KINDS):
        yield declare


@pytest.fixture
def licences(declare):
    return declare()


@pytest.fixture
def start_cluster(tmp_path):
    started = []

    def start():
        started.append(sim := Simulation(tmp_path, "a"))
        sim.run()
        return sim

    yield start
    for sim in started:
        sim.database.close()


def new_cache(store):
    return StoreCache(store, lambda: 0.0, lambda: None)


def command(store, *values, deletions=()):
    """Stores the values as an operation does. Returns how many commits that took."""
    with new_cache(store).current() as cache:
        commits = transactions.commits(cache, values, [], deletions)
    for commit in commits:
        store.commit(commit)
    return len(commits)


def read(cache, kind):
    with cache.current():
        return dict(cache.table(kind))


def overwrite(store, key, data):
    record = store.read([key]).get(key)
    store.commit([Put(key, data, record and record.version)])


def test_it_is_stored_cached_and_deleted(licences, store):
    cache = new_cache(store)
    assert read(cache, licences) == {}
    command(store, Licence("cad", 4))
    assert store.read(["licences/cad"])["licences/cad"].data == b'{"name":"cad","users":4}'
    assert read(cache, licences) == {"cad": Licence("cad", 4)}
    command(store, deletions=["licences/cad"])
    assert read(cache, licences) == {}


def test_each_subscriber_is_given_each_change_once(licences, store):
    cache = new_cache(store)
    command(store, Licence("old"), Licence("same"))
    with cache.current():
        first, second = cache.subscribe(), cache.subscribe()
    command(store, Licence("new", 2), deletions=["licences/old"])
    with cache.current():
        assert first.take().of(licences) == {"new": Licence("new", 2), "old": None}
        assert not first.take().kinds
    overwrite(store, "licences/new", b"{")
    with cache.current():
        changes = second.take()
    assert changes.of(licences) == {"new": Licence("new", 2), "old": None}
    assert (changes.unreadable, changes.of(records.POOLS)) == (["licences/new"], {})


def test_a_command_cannot_store_a_value_that_fails_the_check(licences, store):
    with pytest.raises(BadInput, match="licences/cad cannot be stored: it has too many users"):
        command(store, Licence("cad", 101))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"[]", "Expected `object`, got `array`"),
        (b'{"name":"cad","users":101}', "it has too many users"),
        (b'{"name":"cad","users":-1}', "its users is out of range"),
        (b'{"name":"other"}', "its content does not match its name"),
    ],
)
def test_an_unreadable_record_is_reported_and_has_a_safe_value(licences, store, data, problem):
    command(store, Licence("cad", 4))
    knew_it, never_knew_it = new_cache(store), new_cache(store)
    read(knew_it, licences)
    overwrite(store, "licences/cad", data)
    assert read(knew_it, licences) == {"cad": Licence("cad", 4)}
    assert read(never_knew_it, licences) == {"cad": Licence("cad", 0)}
    report = {"licences/cad": f"{problem}; run `licence set cad`"}
    assert knew_it.corrupt == never_knew_it.corrupt == report


def test_a_change_that_is_too_large_for_one_commit_is_staged(licences, store):
    values = [Licence(f"n{number}", note="x" * 100_000) for number in range(15)]
    assert command(store, *values) > 1
    assert not store.read(["licences/n0"])
    assert read(new_cache(store), licences) == {each.name: each for each in values}


def test_it_is_backed_up_and_restored(licences, start_cluster, tmp_path):
    sim = start_cluster()
    command(sim.store, Licence("cad", 4))
    file = backup.encode(backup.Copier(sim.store).take())
    with closing(SqliteDatabase(tmp_path / "other.db")) as database:
        other = database.connect()
        command(other, Licence("surplus"))
        restore(other, backup.decode(io.BytesIO(file), "file"), replace=False)
        assert read(new_cache(other), licences) == {"cad": Licence("cad", 4)}


@pytest.mark.parametrize(("rule", "users"), [(None, 4), (lambda _: "current", 2)])
def test_a_rollback_follows_its_rule(declare, start_cluster, rule, users):
    licences, sim = declare(on_rollback=rule), start_cluster()
    command(sim.store, Licence("cad", 4))
    taken = backup.Copier(sim.store).take()
    command(sim.store, Licence("cad", 2))
    restore(sim.store, taken, replace=True)
    assert read(new_cache(sim.store), licences) == {"cad": Licence("cad", users)}


def test_a_transient_kind_is_not_backed_up(declare, start_cluster):
    declare(transient=True, consistency="loose")
    sim = start_cluster()
    command(sim.store, Licence("cad"))
    assert "licences" not in map(folder_of, backup.Copier(sim.store).take().records)


def test_the_leader_sweeps_expired_and_disposable_records(declare, start_cluster):
    licences = declare(disposable=True, is_expired=lambda licence, now: now > licence.expires)
    sim = start_cluster()
    command(sim.store, Licence("kept"), Licence("expired", expires=sim.now))
    overwrite(sim.store, "licences/unreadable", b"{")
    sim.run(310, tick=155)
    assert (read(sim.cache, licences), sim.cache.corrupt) == ({"kept": Licence("kept")}, {})


def test_the_leader_repairs_it(declare, start_cluster):
    licences, sim = declare(repair=lambda name, _: Licence(name, 7)), start_cluster()
    overwrite(sim.store, "licences/cad", b"{")
    sim.run()
    assert (read(sim.cache, licences), sim.cache.corrupt) == ({"cad": Licence("cad", 7)}, {})


@pytest.mark.parametrize(("writer", "like"), [("command", "pools"), ("worker", "hosts")])
def test_its_acl_follows_its_writer(declare, writer, like):
    declare(writer=writer)
    acl = Identities("scheduler:x", "worker:y").acl
    assert acl("pools") != acl("hosts")
    assert (acl("licences"), acl("licences/cad")) == (acl(like), acl(f"{like}/name"))


def test_only_an_administrator_may_write_it(licences, store):
    snapshot = new_cache(store).fresh_snapshot()
    operator, admin = (Token("", name="ci", role=role) for role in ("operator", "admin"))
    for values, deletions in (([Licence("cad")], []), ([], ["licences/cad"])):
        check_writes(admin, snapshot, values, deletions)
        with pytest.raises(Forbidden, match="licences/cad needs the role admin"):
            check_writes(operator, snapshot, values, deletions)


def test_a_declaration_that_would_be_ambiguous_is_refused(declare):
    with pytest.raises(ValueError, match="needs `name_of`"):
        declare(name_of=None)
    kind = declare()
    with pytest.raises(ValueError, match="declared twice"):
        declare()
    with pytest.raises(ValueError, match="somewhere else"):
        records.declare(
            records.RecordKind(
                "others", Licence, writer="command", consistency="atomic", name_of=kind.name_of
            )
        )
