"""What the scanner of tar archives accepts, refuses, and takes for the volume."""

import random
import subprocess
import tarfile

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.model.tar_stream import TarScanner
from tests.support.archives import archive_of

LONG = "folder/" + "long-name/" * 30 + "file"


def scan(data, folder=None, paths=("/var/lib/data/",), chunk=10_000):
    scanner = TarScanner(folder)
    for start in range(0, len(data), chunk):
        scanner.feed(data[start : start + chunk])
    return scanner, scanner.finish(paths)


@pytest.mark.parametrize("chunk", [1, 511, 10**6])
@pytest.mark.parametrize("format", ["gnu", "oldgnu", "posix"])
def test_it_follows_long_names_links_and_sparse_files(tmp_path, format, chunk):
    (tmp_path / LONG).parent.mkdir(parents=True)
    (tmp_path / LONG).write_bytes(bytes(1024))
    (tmp_path / "twin").hardlink_to(tmp_path / LONG)
    with (tmp_path / "sparse").open("wb") as file:
        for number in range(6):  # GNU's own header has room for four parts.
            file.seek(number * 1024**2)
            file.write(b"part")
    data = subprocess.check_output(["tar", "-C", tmp_path, "-Scf-", f"--format={format}", "."])
    scanner, contents = scan(data, chunk=chunk)
    assert (scanner.files, scanner.size) == (35, len(data))
    assert scanner.disk_size < 100_000
    assert contents == (b".", True, 34)


def test_an_archive_is_refused_wherever_it_is_cut():
    data = archive_of({"a": b"a", "zeros": bytes(2048), LONG: b"b"})
    end = len(data.rstrip(b"\0")) + 511 + 1024
    for size in range(512, end, 256):
        with pytest.raises(BadInput, match="cut short"):
            scan(data[:size])
    assert scan(data[:end])[0].files == 3


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"hello\n", "not a tar archive"),
        (b"CREATE TABLE" * 100, "not a tar archive"),
        (bytes(10240), "not a tar archive that holds files"),
        (archive_of({"a": b""}) * 2, "goes on after its end"),
        (archive_of({"a": b"", "b": b""}).replace(b"b\0", b"c\0"), "damaged, in or after a"),
        (archive_of({"a": b""})[:512] + bytes(512) + archive_of({"b": b""}), "damaged"),
        (archive_of({"a/../../b": b""}), "a/../../b, which leads out"),
        (archive_of({LONG + "/..": None}, tarfile.GNU_FORMAT), "leads out"),
        (archive_of({"a": {"type": tarfile.LNKTYPE, "linkname": "../b"}}), "leads out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_archive_is_named(data, problem):
    with pytest.raises(BadInput, match=problem):
        scan(data)


def test_damage_to_an_extended_header_raises_nothing_else():
    data, chance, refused = archive_of({"a": b"", LONG: b"b"}), random.Random(1), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[chance.randrange(1020, 1036)] = chance.choice(b"0189 -=\0\xff")
        try:
            scan(bytes(damaged))
        except BadInput:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("names", "folder", "expected"),
    [
        (["./", "./data/", "./data/a"], None, (b".", True, 2)),
        (["./data/a", "./data/", "./"], None, (b".", True, 2)),
        (["data/", "data/a", "b"], None, (b".", False, 3)),
        (["data/a", "database/a"], None, (b".", False, 2)),
        (["data/a"], None, (b"data", False, 1)),
        (["data/base/", "data/base/1", "data/a"], None, (b"data", False, 3)),
        (["data/base/1", "data/base/", "data/"], None, (b"data", True, 2)),
        (["data/", "data/a"], None, (b"data", True, 1)),
        (["._data", "data/", "data/a"], None, (b"data", True, 1)),
        (["._mine"], None, (b".", False, 1)),
        (["/var/lib/data/", "/var/lib/data/a"], None, (b"var/lib/data", True, 1)),
        (["volumes/x/_data/", "volumes/x/_data/a"], None, (b"volumes/x/_data", True, 1)),
        (["data/", "data/a"], ".", (b".", False, 2)),
        (["x/", "x/y/", "x/y/a", "z"], "/x/y/", (b"x/y", True, 1)),
        (["x/y/a"], "x", (b"x", False, 1)),
    ],
)
def test_the_folder_that_becomes_the_volume(names, folder, expected):
    entries = {name: None if name.endswith("/") else b"" for name in names}
    assert scan(archive_of(entries), folder)[1] == expected


@pytest.mark.parametrize(
    ("entries", "folder"),
    [({".": None}, None), ({"data": None}, None), ({"x": None, "a": b""}, "x")],
)
def test_an_empty_folder_replaces_no_files(entries, folder):
    scanner, contents = scan(archive_of(entries), folder)
    assert contents.files == 0
    with pytest.raises(BadInput, match="holds no files, so the volume keeps its own"):
        scanner.finish(["/data"], replaces_files=True)


@pytest.mark.parametrize("first", ["backup", "backup/first"])
def test_a_folder_of_another_name_is_not_guessed(first):
    data = archive_of({first: None, "backup/a": b""})
    with pytest.raises(BadInput, match="add `--folder backup`"):
        scan(data)
    with pytest.raises(BadInput, match="has no folder backup/a"):
        scan(data, "backup/a")
