"""A real sender copies a volume to a real target, through the helpers of either runtime."""

import mmap
import os
import random
import shutil
import signal
import socket
import ssl
import stat
import struct
import subprocess
import threading
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from serviced_sched.agent.transfers import protocol, rounds, sender, target_link
from serviced_sched.agent.transfers.interface import Incoming
from serviced_sched.agent.transfers.threads import start_thread
from serviced_sched.api.peers import Peer
from serviced_sched.api.routes import transfers
from serviced_sched.model.errors import Denied
from serviced_sched.model.identity import HostIdentity
from serviced_sched.runtime.docker import helpers
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.processes import command_lines
from serviced_sched.security import certificates
from serviced_sched.security.keyring import Keyring
from tests.runtime.transfer_bench import contents, moving
from tests.support.waiting import until

MIB = 1024**2
ODD_NAMES = [
    b"-rf",
    b"#x",
    b";x",
    b" a b ",
    b"line\nbreak",
    b"\xff\xfe",
    b"*[a]?",
    b"\\#012",
    b"a:b",
]
full = pytest.mark.full


@pytest.fixture
def move(as_process, tmp_path):
    with moving(as_process, tmp_path) as move:
        yield move


@pytest.fixture(params=["as_process", "in_docker", "through_docker"])
def any_move(request, tmp_path, monkeypatch):
    if request.param == "through_docker":  # as an agent that is not root, or is in a container
        monkeypatch.setattr(helpers, "_connect_directly", lambda api, name: None)
    with moving(request.getfixturevalue(request.param.replace("through", "in")), tmp_path) as move:
        yield move


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def acl(user):
    entries = [(1, 6, -1), (2, 4, user), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def overwrite(path, data, offset=0):
    """Changes a file, but neither its size nor its mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_every_kind(top, user):
    top.mkdir(exist_ok=True)
    for name in ODD_NAMES:
        (top / os.fsdecode(name)).write_bytes(name)
    (top / "empty").touch()
    (top / "closed/inner").mkdir(parents=True)
    (top / "closed/inner/file").write_text("inner")
    (top / "program").write_bytes(noise(100_000))
    (top / "closed/twin").hardlink_to(top / "program")
    (top / "outside").symlink_to("/etc/passwd")
    (top / "dangling").symlink_to("../../nothing")
    for name, kind in {"fifo": stat.S_IFIFO, "socket": stat.S_IFSOCK}.items():
        os.mknod(top / name, kind | 0o640)
    os.mknod(top / "null", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    with (top / "sparse").open("wb") as file:
        file.truncate(20 * MIB)
        file.seek(9 * MIB + 5)
        file.write(b"middle")
    for number, path in enumerate([top, *top.rglob("*")]):
        os.lchown(path, user + number, 70_000 + number)
        os.setxattr(path, "trusted.mark", b"%d" % user, follow_symlinks=False)
        os.utime(path, ns=(0, 1_500_000_000_123_456_789 + number), follow_symlinks=False)
    (top / "program").chmod(0o6755)
    os.setxattr(top / "program", "security.capability", struct.pack("<5I", 2 << 24, 1024, 0, 0, 0))
    os.setxattr(top / "empty", "user.note", b"\0binary\xff")
    os.setxattr(top / "empty", "system.posix_acl_access", acl(user))
    os.setxattr(top / "closed", "system.posix_acl_default", acl(user))
    (top / "closed/inner").chmod(0)
    top.chmod(0o2750)


def test_a_volume_is_copied_and_then_brought_up_to_date(move):
    (move.here / "kept").write_text("kept")
    (move.here / "deleted").write_text("deleted")
    move.send()
    assert contents(move.there) == contents(move.here)
    (move.here / "deleted").unlink()
    overwrite(move.here / "kept", b"KEPT")
    move.finish()


@full
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make such files")
def test_every_kind_of_file_survives_in_each_kind_of_round(any_move):
    move = any_move
    add_every_kind(move.here, 1000)
    move.settle()
    assert move.send() < MIB
    assert contents(move.there) == contents(move.here)
    assert (move.there / "sparse").stat().st_blocks < 100

    add_every_kind(move.here / "closed/later", 2000)
    os.removexattr(move.here / "empty", "system.posix_acl_access")
    os.removexattr(move.here / "closed/later", "system.posix_acl_access")
    os.removexattr(move.here, "trusted.mark")
    os.setxattr(move.here / "fifo", "trusted.mark", b"new")
    overwrite(move.here / "program", b"patched")
    os.chown(move.here / "sparse", 5, 5)
    move.finish()

    move.restart_source()
    move.finish()


@full
def test_a_final_round_finds_changes_that_leave_size_and_mtime_alone(move):
    here = move.here
    for seed, name in enumerate(("restored", "mapped", "blue/file", "green/file", "untouched")):
        (here / name).parent.mkdir(exist_ok=True)
        (here / name).write_bytes(noise(2 * MIB, seed))
        os.utime(here / name, ns=(0, 10**18))
    with (here / "mapped").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:5] = b"first"  # A further write to this dirty page would leave no trace.
        move.settle()
        move.send()
        mapping[:5] = b"later"
    overwrite(here / "restored", b"changed", MIB)
    assert move.finish() < 100_000

    (here / "blue").rename(here / "old")
    (here / "green").rename(here / "blue")
    (here / "old").rename(here / "green")
    move.finish()

    overwrite(move.there / "untouched", b"damaged on the target")
    assert move.finish() < 100_000


@full
def test_a_round_reads_only_what_may_have_changed(move, monkeypatch):
    for number in range(20):
        (move.here / f"{number}").write_bytes(noise(MIB, number))
    move.settle()
    move.send()
    assert move.progress == sorted(move.progress)
    assert move.progress[-1] == pytest.approx(20 * MIB, rel=0.01)

    asked, request, run, tools = [], rounds._request, target_link.TargetLink.run, []
    monkeypatch.setattr(rounds, "_request", lambda *a: asked.append(a[1]) or request(*a))
    monkeypatch.setattr(
        target_link.TargetLink, "run", lambda link, r: tools.append(r.tool) or run(link, r)
    )
    overwrite(move.here / "3", b"new", 5000)
    assert move.finish() < 20_000
    assert asked == [b"./3"]
    assert tools == ["list", "patch", "sync-and-list"]


@full
def test_folders_that_are_swapped_and_swapped_back_during_a_round(move, monkeypatch):
    for name in ("blue", "green"):
        (move.here / name).mkdir()
        (move.here / name / "file").write_text(name[:4])
        os.utime(move.here / name / "file", ns=(0, 10**18))

    def swap():
        for old, new in (("blue", "old"), ("green", "blue"), ("old", "green")):
            (move.here / old).rename(move.here / new)

    def copy_while_swapped(self, paths, copy=rounds.Round._copy):
        swap()
        result = copy(self, paths)
        swap()
        return result

    move.settle()
    with monkeypatch.context() as patch:
        patch.setattr(rounds.Round, "_copy", copy_while_swapped)
        move.send()
    assert (move.there / "blue/file").read_text() == "gree"
    move.finish()


def change_at_random(top, chance):
    def any_path():
        return top.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))

    path, other, size = any_path(), any_path(), chance.choice([0, 10, 20_000, MIB + 1, 5 * MIB])
    if any(each.is_symlink() for each in (path, *path.parents, *other.parents)):
        actions = [path.unlink]
    else:
        actions = [
            lambda: path.mkdir(parents=True),
            lambda: path.write_bytes(chance.randbytes(size)),
            lambda: path.write_bytes(chance.randbytes(size)),
            lambda: overwrite(path, chance.choice([b"x", bytes(40_000)]), size // 2),
            lambda: os.truncate(path, size),
            lambda: path.hardlink_to(other.resolve()),
            lambda: path.symlink_to(other.name),
            lambda: path.rename(other),
            lambda: path.chmod(chance.choice([0o700, 0o755])),
            lambda: shutil.rmtree(path),
            path.unlink,
        ]
    with suppress(OSError, RuntimeError):
        chance.choice(actions)()


@full
@pytest.mark.parametrize("seed", range(2))
def test_rounds_of_a_volume_that_keeps_changing_end_in_an_exact_copy(move, seed):
    chance, is_done = random.Random(seed), threading.Event()

    def keep_changing():
        while not is_done.wait(0.002):
            change_at_random(move.here, chance)

    for _ in range(100):
        change_at_random(move.here, chance)
    move.settle()
    move.send()
    for _ in range(5):
        for _ in range(10):
            change_at_random(move.here, chance)
        move.finish()
    writer = start_thread(keep_changing)
    try:
        for _ in range(10):
            move.send()
    finally:
        is_done.set()
    writer.result()
    move.finish()


@full
def test_a_final_round_fails_if_the_source_changes_meanwhile(move, monkeypatch):
    (move.here / "log").write_text("one")

    def update_and_write(*arguments, update=rounds.Round._update):
        result = update(*arguments)
        (move.here / "log").write_text("one more")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(rounds.Round, "_update", update_and_write)
        with pytest.raises(RuntimeFailure, match="'log' changed during the final copy"):
            move.send(final=True)
    move.finish()


@full
def test_links_on_either_side_lead_nowhere(any_move, tmp_path, monkeypatch):
    move, outside = any_move, tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("secret")
    for name in ("swapped", "planted"):
        (move.here / name).mkdir()
        (move.here / name / "file").write_text("public")
    (move.there / "planted").symlink_to(outside)
    before = contents(outside)

    def swap_and_copy(*arguments, copy=rounds.Round._copy):
        shutil.rmtree(move.here / "swapped")
        (move.here / "swapped").symlink_to(outside)
        return copy(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rounds.Round, "_copy", swap_and_copy)
        move.send()
    assert (move.there / "swapped").is_symlink() or not (move.there / "swapped/file").exists()
    move.finish()
    assert contents(outside) == before


@full
def test_the_bandwidth_is_limited(move):
    for final in (False, True):
        (move.here / "file").write_bytes(noise(MIB, final))
        started = time.monotonic()
        assert move.send(final, bandwidth=MIB) > MIB
        assert time.monotonic() - started > 0.9


@full
def test_the_limit_of_a_running_round_can_be_changed(move):
    (move.here / "file").write_bytes(noise(8 * MIB, 1))
    sending = start_thread(lambda: move.send(bandwidth=20_000))
    until(lambda: move.received > 10_000)
    move.senders[-1].limit(0)
    assert sending.result(60) > 8 * MIB


@contextmanager
def mounted(folder, *arguments):
    subprocess.run(["mount", *arguments, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder, size="2m"):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={size}", "tmpfs")


@full
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("has_a_copy", [False, True])
def test_a_full_disk_is_named(move, has_a_copy):
    with small_disk(move.there):
        if has_a_copy:
            (move.here / "file").touch()
            move.send()
        (move.here / "file").write_bytes(noise(8 * MIB))
        with pytest.raises(RuntimeFailure, match=r"host b: .*file.*No space left on device"):
            move.send()
        os.truncate(move.here / "file", MIB)
        move.finish()


@full
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_data_that_never_reached_the_disk_is_not_taken_for_a_copy(move, tmp_path):
    """The target's file system is on a thin device, which runs out of room behind its back."""
    (pool := tmp_path / "pool").mkdir()
    with small_disk(pool, "28m"):
        subprocess.run(["mkfs.ext4", "-q", "-I256", pool / "disk", "64M"], check=True)
        # Only the files' data is to fail, so the journal and the tables get their room now.
        subprocess.run(["fallocate", "-l", "24M", pool / "disk"], check=True)
        with mounted(move.there, "-o", "loop", pool / "disk"):
            (move.here / "file").write_bytes(noise(40 * MIB))
            with pytest.raises(RuntimeFailure, match="host b: writing to the disk"):
                move.send(final=True)
            subprocess.run(["mount", "-o", "remount,size=80m", pool], check=True)
            with suppress(RuntimeFailure):  # It may fail again, but must not trust the cache.
                move.send(final=True)
                with (move.there / "file").open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                assert contents(move.there) == contents(move.here)


def start_slow_round(move):
    (move.here / "file").write_bytes(noise(4 * MIB))
    sending = start_thread(lambda: move.send(final=True, bandwidth=200_000))
    until((move.there / "file").exists)
    return sending


def helpers_of(folder):
    return [each for each, words in command_lines() if str(folder) in words]


@full
def test_a_session_ends_with_its_permission_and_the_next_one_goes_on(move):
    sending = start_slow_round(move)
    move.caller = None
    with pytest.raises(RuntimeFailure, match="host b has ended the copy: the move has ended"):
        sending.result(30)
    until(lambda: not helpers_of(move.there) + helpers_of(move.here))
    move.finish()


@full
def test_a_new_session_ends_every_earlier_writer(move):
    store, app, mount = move.target
    with closing(store.open(app, mount, writable=True)) as stray:
        waiting = stray.run(["tar", "-xf-"])
        move.finish()
        with pytest.raises(RuntimeFailure, match="was ended"):
            waiting.wait()


@full
def test_closing_ends_a_round(move):
    sending = start_slow_round(move)
    move.senders[0].close()
    with pytest.raises(RuntimeFailure, match="the copy was stopped"):
        sending.result(30)
    with pytest.raises(RuntimeFailure, match="the copy was stopped"):
        move.send()
    until(lambda: not helpers_of(move.there) + helpers_of(move.here))


@full
@pytest.mark.parametrize("side", ["here", "there"])
def test_a_helper_that_hangs_fails_a_final_round(move, monkeypatch, side):
    move.send()
    helper = helpers_of(getattr(move, side))[-1]
    helper.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(sender, "FINAL_STALL_SECONDS", 1.5)
        with pytest.raises(RuntimeFailure, match=r"to host b has made no progress for 1\.5 s"):
            move.send(final=True)
    until(lambda: not helper.is_running())
    move.finish()


@full
def test_a_silent_target_fails_any_round(move, monkeypatch):
    monkeypatch.setattr(target_link, "SILENCE_SECONDS", 1.5)
    move.send()
    is_back = threading.Event()
    # This blocks the target's event loop, so that it sends nothing, as if it were cut off.
    monkeypatch.setattr(type(move), "caller", property(lambda _: is_back.wait()), raising=False)
    try:
        with pytest.raises(RuntimeFailure, match=r"host b has been silent for 1\.5 s"):
            move.send()
    finally:
        is_back.set()


def test_a_wrong_or_missing_target_is_named(move):
    usual = move.destination
    move.destination = usual._replace(secret="guess")
    with pytest.raises(RuntimeFailure, match="expects no such data"):
        move.send()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        move.destination = usual._replace(contact=type(usual.contact)(url=url))
        with pytest.raises(RuntimeFailure, match=f"agent b does not answer at {url}"):
            move.send()


@pytest.mark.parametrize(
    ("caller", "known_callers", "is_admitted"),
    [
        ("a", ("id",), True),
        ("c", ("id",), False),
        ("", ("id",), False),
        ("c", (), False),
        ("", (), True),
    ],
)
def test_a_host_with_an_identity_needs_the_sources_certificate(
    monkeypatch, caller, known_callers, is_admitted
):
    """With no known callers, the ensemble is external, and the source may have no identity."""
    keyring, now, certificate = Keyring(("k" * 64,), "b"), time.time(), None
    if caller:
        request = certificates.signing_request(certificates.new_private_key())
        ca, host = certificates.new_ca("hosts", keyring, now), HostIdentity(caller, "1", "worker")
        issued = certificates.issue_host_certificate(ca, keyring, request, host, now, 60)
        certificate = ssl.PEM_cert_to_DER_cert(issued)
    connection = SimpleNamespace(
        state=SimpleNamespace(peer=Peer(certificate)),
        query_params={"move": "7", "volume": '["shop", "volume", "data"]'},
    )
    worker = SimpleNamespace(transfers=SimpleNamespace(admit=lambda *_: Incoming(None, "a", bool)))
    agent = SimpleNamespace(config=SimpleNamespace(name="b", identity=True), worker=worker)
    monkeypatch.setattr(transfers, "known_callers", lambda _: known_callers)
    with nullcontext() if is_admitted else pytest.raises(Denied):
        transfers._admit(agent, connection, "s")


def test_a_caller_cannot_choose_the_targets_command(move):
    url = move.destination.contact.url.replace("http", "ws") + protocol.ROUTE
    query, headers = '?move=7&volume=["shop","volume","data"]', {"Authorization": "Bearer s"}
    for wrong_query, given in ((query, {}), ("?move=x", headers), ("?move=7&volume=1", headers)):
        with pytest.raises(InvalidStatus):
            connect(url + wrong_query, additional_headers=given, proxy=None)
    with connect(url + query, additional_headers=headers, proxy=None) as connection:
        connection.send('{"type": "Run", "tool": "tar"}')
        answer = next(text for text in connection if "Ping" not in text)
    assert "Invalid enum value 'tar'" in protocol.FROM_TARGET.decode(answer).reason
