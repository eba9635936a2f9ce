"""`volume export` and `volume import` under `up`, where volumes are folders."""

import gzip
import io
import os
import pty
import shutil
import subprocess
import tarfile

import pytest

from serviced_sched.client import Client
from serviced_sched.model.errors import BadInput, Blocked, Denied, Forbidden, NotFound
from tests.runtime.test_transfers import add_every_kind, small_disk
from tests.runtime.transfer_bench import contents
from tests.support.archives import (
    MIB,
    SlowFile,
    archive_of,
    exported,
    files_in,
    halfway,
    noise,
    put,
)
from tests.support.waiting import until

full = pytest.mark.full
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away, and mount")

DB = {"volumes": ["data:/var/lib/data"]}
OLD = {"a": b"old", "folder/b": b"old"}
LARGE = {"large": noise(12 * MIB)}
WAIT = ("--wait", "--timeout", 90)


@pytest.fixture
def data(live, app):
    """The name of a stopped service's volume, which does not exist yet."""
    live.run("apply", app.file(db=DB), "--no-start")
    return app["data"]


def folder_of(machine, name):
    app, _, volume = name.partition(".")
    [folder] = (machine.folder / "data").glob(f"**/volumes/*/{app}/{volume}")
    return folder


def on_disk(machine, name):
    top = folder_of(machine, name)
    return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}


def rows_of(machine, app):
    return [row for row in machine.client.volumes() if row["app"] == app.name]


def events_of(machine, app):
    events = machine.client.events()["events"]
    return [
        e["message"] for e in events if e["kind"].startswith("volume-") and e["app"] == app.name
    ]


def test_a_volume_is_filled_before_its_first_start_and_exported(live, app, data):
    (live.folder / "in.tgz").write_bytes(gzip.compress(archive_of(OLD)))
    preview = live.run("volume", "import", data, "in.tgz", "--host", "host-3", "--dry-run")
    assert preview.out == f"This would import 2 files (10K) into volume {data} on host-3.\n"
    assert rows_of(live, app) == events_of(live, app) == []

    done = live.run("volume", "import", data, "in.tgz", "--host", "host-3")
    assert done.out == f"Imported 2 files (10K) into volume {data} on host-3.\n"
    assert [(row["host"], row["state"]) for row in rows_of(live, app)] == [("host-3", "unused")]
    answer = live.json("volume", "export", data, "out.tar.gz")
    assert (answer["files"], answer["volume"]["host"]) == (3, "host-3")
    assert files_in(gzip.decompress((live.folder / "out.tar.gz").read_bytes())) == OLD
    assert (live.folder / "out.tar.gz").stat().st_mode & 0o777 == 0o600
    assert events_of(live, app) == [
        "volume data: began",
        "volume data: finished, with 2 files in 10K",
        "volume data: began",
        "volume data: finished, with 3 files in 64K",
    ]


def test_mistakes_are_named_before_anything_changes(live, app, data):
    def error(*arguments, status=2):
        return live.run("volume", *arguments, status=status).err

    (live.folder / "a.tar").write_bytes(archive_of(OLD))
    live.write("dump.sql", "CREATE TABLE " * 100)
    assert "not a tar archive" in error("import", data, "dump.sql")
    assert "the archive is empty" in error("import", data)
    assert "cannot be read: No such file" in error("import", data, "none.tar")
    assert "`apply --no-start`" in error("import", app["other"], "a.tar")
    assert "no host named" in error("import", data, "a.tar", "--host", "nowhere")
    assert "no volume named" in error("export", data, "b.tar")
    assert "is not an archive" in error("export", data, "dump.sql")
    assert "drop -o json" in error("export", data, "-o", "json")
    assert rows_of(live, app) == events_of(live, app) == []
    assert not list(live.folder.glob("*b.tar*"))

    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs, "w") as terminal:
        assert live.run_into(terminal, errors := io.StringIO(), "volume", "export", data) == 2
        assert "cannot go to a terminal" in errors.getvalue()
        assert "cannot go to a terminal" in error("export", data, os.ttyname(theirs))


@full
@as_root
def test_every_kind_of_file_survives_a_round_trip(live, app, tmp_path):
    live.run("apply", app.file(db={"volumes": ["one:/one", "two:/two"]}), "--no-start")
    one, two = app["one"], app["two"]
    put(live.client, one, {".": None})
    add_every_kind(source := folder_of(live, one), 1000)
    put(live.client, two, {"a": {"uid": 70, "gid": 71}})
    assert contents(folder_of(live, two))["."]["owner"] == (70, 71)
    live.run("volume", "export", one, tmp_path / "one.tar")
    live.run("volume", "import", two, tmp_path / "one.tar", "--replace")
    expected = contents(source)
    del expected["socket"]
    for entry in expected.values():
        del entry["attributes"]["trusted.mark"]
    assert contents(folder_of(live, two)) == expected
    assert (folder_of(live, two) / "sparse").stat().st_blocks < 100
    assert (tmp_path / "one.tar").stat().st_size < MIB


@full
def test_archives_as_people_make_them_import_alike(live, data, tmp_path):
    (top := tmp_path / "data/folder").mkdir(parents=True)
    for name, content in OLD.items():
        (top.parent / name).write_bytes(content)
    commands = [
        "tar -C data -cf- .",
        "tar -C data -cf- a folder",
        "tar -cf- data",
        "tar -cf- data/*",
        "find data -depth | tar --no-recursion -cf- -T-",
        "tar -C data --format=ustar -cf- .",
        "tar -C data --format=v7 -cf- .",
        "tar -cPf- $PWD/data",
    ]
    programs = filter(shutil.which, ("gzip", "bzip2", "xz", "zstd", "lz4"))
    commands += [f"tar -C data -cf- . | {program}" for program in programs]
    commands += ["bsdtar -C data -czf- ."] if shutil.which("bsdtar") else []
    for command in commands:
        made = subprocess.check_output(command, shell=True, cwd=tmp_path)
        put(live.client, data, {"other": b""}, replace=True)
        live.client.import_volume(data, io.BytesIO(made), replace=True)
        assert on_disk(live, data) == OLD, command

    apple = {"pax_headers": {"LIBARCHIVE.xattr.com.apple.provenance": "AQI"}, "content": b"a"}
    entries = {"._a": b"\0\5\x16\7 and more", "a": apple, "._mine": b"text"}
    assert put(live.client, data, entries, replace=True)["warnings"] == []
    assert on_disk(live, data) == {"a": b"a", "._mine": b"text"}

    for suffix in ("tar.bz2", "tar.xz", *(["tar.zst"] if shutil.which("zstd") else [])):
        live.run("volume", "export", data, file := tmp_path / f"out.{suffix}")
        assert file.stat().st_size < 1000
        assert b"./._mine" in subprocess.check_output(["tar", "-tf", file])


@full
def test_a_bad_archive_loses_nothing_and_writes_nowhere_else(live, data, tmp_path):
    put(live.client, data, OLD)
    good, link = archive_of({"a": noise(MIB), "z": bytes(4096)}), {"type": tarfile.SYMTYPE}
    packed = gzip.compress(good)
    for content, problem in [
        (good[: MIB + 512], "cut short"),
        (good[: MIB // 2], "cut short"),
        (packed[:-4], "cut short"),
        (packed[:5000] + b"damage" + packed[5006:], "gzip data cannot be read"),
        (archive_of({"a": b"", "../../a": b""}), "leads out"),
        (archive_of({"x": link | {"linkname": "../.."}, "x/a": b""}), "cannot unpack"),
        (archive_of({"x": link | {"linkname": str(tmp_path)}, "x/a": b""}), "cannot unpack"),
        (archive_of({"x": {"type": tarfile.LNKTYPE, "linkname": "/volume/data/a"}}), "cannot unp"),
        (archive_of({"x": None, "x/a": b""}), "--folder x"),
    ]:
        with pytest.raises((BadInput, Blocked), match=problem):
            live.client.import_volume(data, io.BytesIO(content), replace=True)
        until(
            lambda: on_disk(live, data) == OLD and len(list(folder_of(live, data).iterdir())) == 2
        )
    for dry_run in (True, False):
        with pytest.raises(Blocked, match="holds files; add --replace"):
            put(live.client, data, {"new": b""}, dry_run=dry_run)
        with pytest.raises(BadInput, match="the archive holds no files"):
            put(live.client, data, {".": None}, replace=True, dry_run=dry_run)
        assert exported(live.client, data) == OLD
    with pytest.raises(BadInput, match="cut short"):
        live.client.import_volume(data, io.BytesIO(good[:MIB]), replace=True, dry_run=True)

    put(live.client, data, {"first": b"", f"{tmp_path}/a": b"a"}, replace=True)
    assert on_disk(live, data) == {"first": b"", f"{tmp_path}/a"[1:]: b"a"}
    assert list(tmp_path.iterdir()) == []


@full
@as_root
def test_a_full_disk_loses_nothing(live, data):
    [warning] = put(live.client, data, {".": None})["warnings"]
    assert warning == "the archive holds no files for the volume"
    with small_disk(folder := folder_of(live, data)):
        put(live.client, data, OLD)
        with pytest.raises(Blocked, match=r"more than the 1\.[0-9]+M for which host-. has room"):
            put(live.client, data, LARGE, replace=True)
        entries = {f"file-{number}": b"x" for number in range(100)}
        file = SlowFile(bytes(2 * MIB - 512) + archive_of(entries))
        file.seek(2 * MIB - 512)  # It stops after the first header.
        file.read = lambda size, read=file.read: read(min(size, 512))
        with halfway(live.client.import_volume, data, file, replace=True) as importing:
            until((folder / ".serviced-sched-import/new").exists)
            subprocess.run(["dd", "if=/dev/zero", f"of={folder}/filler", "bs=64k"], check=False)
        with pytest.raises(Blocked, match="No space left on device"):
            importing.result()
        (folder / "filler").unlink()
        assert on_disk(live, data) == OLD


@full
def test_a_running_service_is_refused_and_one_that_starts_meanwhile_waits(live, app, data):
    client = live.client

    def start_and_see_it_wait(what):
        live.run("start", app["db"])
        reason = f"waiting for the {what} of volume data to end"
        until(lambda: [row["reason"] for row in app.instances()] == [reason])
        assert app.instances()[0]["state"] != "running"

    with halfway(client.import_volume, data, SlowFile(archive_of(LARGE))) as importing:
        start_and_see_it_wait("import")
        with pytest.raises(Blocked, match="another import of volume data is under way"):
            exported(client, data, live=True)
    assert importing.result()["files"] == 1
    live.run("start", app["db"], *WAIT)
    assert app.instances()[0]["host"] == importing.result()["volume"]["host"]
    with pytest.raises(Blocked, match=f"is in use; run `stop {app['db']} --wait` or `pause"):
        exported(client, data)
    assert exported(client, data, live=True) == LARGE

    live.run("pause", app["db"], *WAIT)
    with pytest.raises(Blocked, match=f"run `stop {app['db']} --wait` first"):
        put(client, data, OLD, replace=True)
    with halfway(client.export_volume, data, file := SlowFile()) as exporting:
        start_and_see_it_wait("export")
    assert exporting.result()["bytes"] == len(file.getvalue())
    assert files_in(file.getvalue()) == LARGE
    live.run("start", app["db"], *WAIT)
    put(client, data, OLD, replace=True, live=True)
    assert on_disk(live, data) == OLD


@full
def test_an_export_of_data_that_changes_fails_and_cannot_be_imported(live, data):
    put(live.client, data, {"a": b"old"} | LARGE)
    with halfway(live.client.export_volume, data, file := SlowFile()) as exporting:
        (folder_of(live, data) / "a").write_bytes(b"new")
    with pytest.raises(Blocked, match="changed during the export"):
        exporting.result()
    with pytest.raises(BadInput, match="cut short"):
        live.client.import_volume(data, io.BytesIO(file.getvalue()), replace=True)


@full
def test_a_move_waits_for_an_import_and_its_old_copy_can_be_exported(live, app, data):
    client = live.client
    put(client, data, OLD, host="host-2")
    live.run("start", app["db"], *WAIT)
    file = SlowFile(archive_of(LARGE))
    with halfway(client.import_volume, data, file, replace=True, live=True) as importing:
        until((folder_of(live, data) / ".serviced-sched-import").exists)
        job = client.reschedule(app["db"], 0, to="host-3")["job"]
        until(lambda: {row["state"] for row in rows_of(live, app)} == {"moving", "receiving"})
        with pytest.raises(Blocked, match="is moving from host-2 to host-3"):
            exported(client, data, live=True)
    importing.result()
    until(lambda: client.job(job)["state"] == "done")
    assert exported(client, data, live=True, host="host-3") == LARGE
    put(client, data, OLD, replace=True, live=True)
    assert exported(client, data, old=True) == LARGE
    with pytest.raises(Blocked, match="host-2 has only an old copy"):
        put(client, data, OLD, host="host-2", replace=True)


@full
def test_a_failed_first_import_starts_no_empty_database(live, app, data):
    with pytest.raises(BadInput, match="cut short"):
        live.client.import_volume(data, io.BytesIO(archive_of(LARGE)[:MIB]))
    live.run("start", app["db"])
    until(lambda: any("did not finish; repeat it" in row["reason"] for row in app.instances()))
    live.run("stop", app["db"], *WAIT)
    put(live.client, data, OLD)
    live.run("start", app["db"], *WAIT)
    assert on_disk(live, data) == OLD


@full
def test_disks_and_volumes_of_single_instances(live, app, tmp_path):
    client, store = live.client, {"name": app.name, "path": str(tmp_path), "size": "1G"}
    client.apply({"datastores": [store]})
    disk = {"source": "disk", "target": "/disk", "size": "2M"}
    cache = {"source": "cache", "target": "/cache", "per_instance": True}
    live.run("apply", app.file(db={"instances": 2, "volumes": [disk, cache]}), "--no-start")
    with pytest.raises(BadInput, match="choose one with --index"):
        put(client, app["disk"], OLD)
    with pytest.raises(Blocked, match="more than the 2M of disk disk"):
        put(client, app["disk"], LARGE, index=1, host="host-2")
    put(client, app["disk"], OLD, index=1)
    live.run("start", app["db"], *WAIT)
    live.run("stop", app["db"], *WAIT)
    assert {row["host"] for row in rows_of(live, app) if row["index"] == 1} == {"host-2"}
    assert [exported(client, app["disk"], index=index) for index in (0, 1)] == [{}, OLD]
    put(client, app["cache"], {"cache": None, "cache/a": b"a"}, index=0)
    assert exported(client, app["cache"], index=0) == {"a": b"a"}
    for name in ("disk", "cache"):
        live.run("volume", "remove", app[name], "--yes")


@full
def test_who_may_and_for_how_long(live, app, data):
    admin = live.client

    def client_of(role, name, *apps):
        return Client(
            live.server, admin.create_token(app[name].replace(".", "-"), role, apps=apps)["token"]
        )

    put(admin, data, LARGE)
    with (
        client_of("viewer", "viewer") as viewer,
        client_of("operator", "stranger", "other") as stranger,
        client_of("operator", "own", app.name) as own,
    ):
        for client, error, problem in [
            (viewer, Forbidden, "needs the role operator"),
            (stranger, NotFound, "no volume named"),
            (own, Forbidden, "is mounted with process"),
        ]:
            for dry_run in (True, False):
                with pytest.raises(error, match=problem):
                    client.export_volume(data, io.BytesIO(), dry_run=dry_run)
                with pytest.raises(error, match=problem):
                    put(client, data, OLD, replace=True, dry_run=dry_run)
        admin.set_grant(app.name, privileges=["process"])
        assert exported(own, data) == LARGE
        file = SlowFile(archive_of({"other": noise(4 * MIB)}))
        with halfway(own.import_volume, data, file, replace=True) as importing:
            admin.revoke_token(f"{app.name}-own")
            assert isinstance(importing.exception(60), Denied)
    assert exported(admin, data) == LARGE
    assert "volume data: was broken off" in events_of(live, app)
    admin.remove_grant(app.name)


@full
def test_a_volume_that_was_deleted_by_hand_is_restored(live, app, data):
    put(live.client, data, OLD)
    live.run("volume", "export", data, "kept.tar")
    kept = (live.folder / "kept.tar").read_bytes()
    shutil.rmtree(folder_of(live, data))
    assert (
        "does not have volume data" in live.run("volume", "export", data, "kept.tar", status=2).err
    )
    assert [path.read_bytes() for path in live.folder.glob("*kept.tar*")] == [kept]
    live.run("volume", "import", data, "kept.tar", "--replace")
    live.run("start", app["db"], *WAIT)
    assert on_disk(live, data) == OLD


@full
def test_a_start_on_another_host_of_a_shared_datastore_fails_the_import(live, app, tmp_path):
    client, store = live.client, {"name": app.name, "path": str(tmp_path), "size": "9T"}
    client.apply({"datastores": [store | {"shared": True}]})
    db = {"volumes": [{"source": "disk", "target": "/disk", "size": "20M"}]}
    live.run("apply", app.file(db=db), "--no-start")
    put(client, app["disk"], OLD, host="host-2")
    [folder] = tmp_path.glob("*/db.0.disk")
    file = SlowFile(archive_of(LARGE))
    with halfway(client.import_volume, app["disk"], file, replace=True) as importing:
        until(lambda: list(folder.glob(".*/new/large")))
        live.run("apply", app.file(db=db | {"host": "host-3"}))
        live.run("start", app["db"], *WAIT)
        assert sorted(path.name for path in folder.iterdir()) == ["a", "folder"]
    assert isinstance(importing.exception(), Blocked)
    live.run("stop", app["db"], *WAIT)
    assert exported(client, app["disk"]) == OLD
    live.run("volume", "remove", app["disk"], "--yes")


@full
def test_a_reader_that_leaves_ends_the_export(live, app, data):
    put(live.client, data, LARGE)
    export = live.spawn("volume", "export", data, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert len(export.stdout.read(MIB)) == MIB
    export.stdout.close()
    assert (export.wait(60), export.stderr.read()) == (141, b"")
    put(live.client, data, OLD, replace=True)
    assert "volume data: failed" in events_of(live, app)
