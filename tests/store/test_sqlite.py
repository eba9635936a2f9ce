"""What is particular to the SQLite store: its file, its lock and its disk."""

import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import Record, StoreUnavailable
from serviced_sched.store.sqlite import SCHEMA_VERSION, SqliteDatabase
from tests.store.helpers import create


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def in_another_process(path, code=""):
    opening = (
        "import os, pathlib, resource, signal, sys\n"
        "from serviced_sched.store.interface import *\n"
        "from serviced_sched.store.sqlite import SqliteDatabase\n"
        "store = SqliteDatabase(pathlib.Path(sys.argv[1])).connect()\n"
    )
    command = [sys.executable, "-c", opening + code, path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_crash_keeps_durable_records_and_no_ephemeral_one(path):
    crashed = in_another_process(
        path,
        "store.commit([Put('a/kept', b'1', None), Put('a/live', b'', None, ephemeral=True)])\n"
        "os.kill(os.getpid(), signal.SIGKILL)",
    )
    assert crashed.returncode == -signal.SIGKILL
    with closing(SqliteDatabase(path)) as database:
        assert database.connect().read(["a/kept", "a/live"]) == {"a/kept": Record(b"1", 0)}


def test_a_write_that_the_disk_refuses_changes_nothing_and_the_store_recovers(path):
    result = in_another_process(
        path,
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
        "try:\n"
        "    store.commit([Put('a/live', b'', None, True), Put('a/big', bytes(900_000), None)])\n"
        "except StoreUnavailable:\n"
        "    store.commit([Put('a/small', b'', None)])\n"
        "print(*store.read(['a/live', 'a/big', 'a/small']))",
    )
    assert result.stdout == "a/small\n", result.stderr


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "reopened"])
def test_only_one_process_holds_the_file(path, is_new):
    if not is_new:
        SqliteDatabase(path).close()
    with closing(SqliteDatabase(path)):
        with pytest.raises(BadInput, match="in use by another process"):
            SqliteDatabase(path)
        assert "in use by another process" in in_another_process(path).stderr
    assert in_another_process(path).returncode == 0


def test_the_file_and_its_log_are_private(tmp_path):
    folder = tmp_path / "not" / "yet"
    with closing(SqliteDatabase(folder / "store.db")) as database:
        create(database.connect(), "a/x")
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}
    assert modes == {"store.db": 0o600, "store.db-wal": 0o600}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"PRAGMA user_version = {SCHEMA_VERSION + 1}", "upgrade serviced-sched"),
        ("CREATE TABLE photos (name)", "another program's database"),
    ],
)
def test_a_newer_or_foreign_database_is_refused_untouched(path, statement, message):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    before = path.read_bytes()
    with pytest.raises(BadInput, match=message):
        SqliteDatabase(path)
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_a_database_is_bad_input(path):
    path.write_text("services: []\n" * 20)
    with pytest.raises(BadInput, match="not a database"):
        SqliteDatabase(path)
    with pytest.raises(BadInput, match="cannot create"):
        SqliteDatabase(path / "store.db")


def test_closing_the_database_ends_its_sessions(path):
    database = SqliteDatabase(path)
    store = database.connect()
    create(store, "a/live", ephemeral=True)
    database.close()
    with pytest.raises(StoreUnavailable):
        store.read(["a/live"])
    with pytest.raises(StoreUnavailable):
        database.connect()
    store.close()
