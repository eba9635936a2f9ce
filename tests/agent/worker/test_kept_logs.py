import threading

import pytest

from serviced_sched.agent.worker import logs
from serviced_sched.agent.worker.kept_logs import KeptLogs, find_surplus
from serviced_sched.agent.worker.logs import LogKeeper, LogOptions, read_live, select_kept_lines
from serviced_sched.agent.worker.secrets import MaskedLogs
from serviced_sched.model.logs import KeptLog
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from tests.support.fake_runtime import FakeRuntime

K, M = 1024, 1024**2
WEB = CopyRef("shop.web", 0, 1)
SECRET = b"first line\nab\nlast line"


class Host:
    def __init__(self, folder, limit=8 * M):
        self.now, self.folder = 100.0, folder / "a.logs"
        self.runtime = FakeRuntime(lambda: self.now)
        self.kept = KeptLogs(self.folder, "own", limit)
        self.source = MaskedLogs(self.runtime, None)

    def start(self, *outputs, ref=WEB):
        self.runtime.start(ref, Task(revealed={"key": SECRET}))
        for output in outputs:
            self.now += 1
            self.runtime.write_log(ref, output)

    def remove(self, ref=WEB):
        [seen] = (each for each in self.runtime.observe() if each.ref == ref)
        LogKeeper(self.kept, lambda: self.now).remove(self.runtime, self.source, seen)

    def output(self, **options):
        return select_kept_lines(self.kept.read(self.kept.find(bool)[-1]), LogOptions(**options))


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, b"one\ntwo\rtwo ***\nthree"),
        ({"tail": 0}, b""),
        ({"tail": 1}, b"three"),
        ({"since": 102}, b"two\rtwo ***\nthree"),
        ({"since": 103, "timestamps": True}, b"1970-01-01T00:01:44.000000000Z three"),
    ],
)
def test_kept_output_reads_as_it_did_before_with_its_secrets_masked(host, options, expected):
    host.start(b"one\n", b"two\rtwo " + SECRET[:13], SECRET[13:] + b"\n", b"three")
    assert b"".join(read_live(host.source, WEB, LogOptions(**options))) == expected
    host.remove()
    assert host.output(**options) == expected
    assert b"line" not in b"".join(path.read_bytes() for path in host.folder.iterdir())


def test_the_files_are_private_and_outlast_the_agent(host):
    host.start(b"one\n")
    host.remove()
    assert [p.stat().st_mode & 0o777 for p in (host.folder, *host.folder.iterdir())] == [
        0o700,
        0o600,
    ]
    host.kept = KeptLogs(host.folder, "own", M)
    assert host.output() == b"one\n"


@pytest.mark.parametrize(("cluster", "limit"), [("other", M), ("own", 0)])
def test_another_clusters_logs_are_deleted_and_so_are_all_if_none_are_wanted(host, cluster, limit):
    host.start(b"one\n")
    host.remove()
    KeptLogs(host.folder, cluster, limit).load()
    assert list(host.folder.iterdir()) == []


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-2], lambda d: b"\xff" + d])
def test_a_damaged_file_costs_only_its_own_log(host, damage):
    for serial in (1, 2):
        host.start(b"one\n", ref=(ref := WEB._replace(serial=serial)))
        host.remove(ref)
    (path := host.folder / "1.1.log").write_bytes(damage(path.read_bytes()))
    assert [each.serial for each in KeptLogs(host.folder, "own", M).find(bool)] == [2]


@pytest.mark.parametrize(
    ("lines", "width", "is_complete"),
    [(199, 9, True), (4999, 9, True), (6000, 9, False), (300, 9000, False), (1, 2 * M, False)],
)
def test_the_end_of_a_large_log_is_kept(host, lines, width, is_complete):
    output = b"".join(b"%*d\n" % (width, n) for n in range(lines))
    host.start(output)
    host.remove()
    [kept] = host.kept.find(bool)
    assert (kept.is_complete, host.output() == output) == (is_complete, is_complete)
    assert output.endswith(host.output())
    assert min(len(output), 40 * K) <= kept.size <= M


def test_each_container_of_one_assignment_has_its_own_log_and_the_last_five_stay(host):
    for number in range(7):
        host.start(b"%d\n" % number)
        host.remove()
    assert [each.number for each in host.kept.find(bool)] == [3, 4, 5, 6, 7]
    assert (host.output(), len(list(host.folder.iterdir()))) == (b"6\n", 5)


def test_a_removal_that_is_tried_again_keeps_one_log(host, monkeypatch):
    host.start(b"one\n")
    with monkeypatch.context() as patch:
        patch.setattr(host.runtime, "remove", lambda _: None)
        host.remove()
    monkeypatch.setattr(host.runtime, "timed_logs", None)
    host.remove()
    assert (len(host.kept.find(bool)), host.output()) == (1, b"one\n")


@pytest.mark.parametrize("fault", ["disk", "driver", "hung disk", "hung driver", "hung secrets"])
def test_nothing_that_goes_wrong_with_a_log_holds_up_the_removal(host, monkeypatch, fault):
    released = threading.Event()

    def fail(*_):
        if "hung" not in fault:
            raise OSError("full") if fault == "disk" else RuntimeFailure("no logs")
        released.wait()
        raise RuntimeFailure("too late")

    monkeypatch.setattr(logs, "_READS", ((200, 0.02), (5000, 0.02)))
    host.start(SECRET)
    part, method = {"disk": (host.kept, "_write"), "secrets": (host.runtime, "secrets")}.get(
        fault.split()[-1], (host.runtime, "timed_logs")
    )
    monkeypatch.setattr(part, method, fail)
    try:
        host.remove()
        assert host.runtime.observe() == []
    finally:
        released.set()


def test_a_slow_log_still_gives_its_last_lines(host, monkeypatch):
    released, read = threading.Event(), host.runtime.timed_logs

    def slow_for_many_lines(ref, tail, *rest):
        batches = list(read(ref, tail, *rest))
        yield from batches[:-1]
        if tail <= 200 or not released.wait():
            yield batches[-1]

    monkeypatch.setattr(logs, "_READS", ((200, 30), (5000, 0.02)))
    monkeypatch.setattr(host.runtime, "timed_logs", slow_for_many_lines)
    host.start(b"".join(b"%d\n" % n for n in range(1000)))
    host.remove()
    released.set()
    for thread in threading.enumerate():
        if thread.name == "keep-log":
            thread.join()
    assert host.output().split() == [b"%d" % n for n in range(800, 1000)]


def keep_all(entries, limit):
    kept = []
    for serial, (service, index, size) in enumerate(entries):
        kept.append(KeptLog(service, index, serial, serial, size=size))
        surplus = find_surplus(kept, limit)
        kept = [each for each in kept if each not in surplus]
        assert sum(each.size for each in kept) <= limit
    return kept


@pytest.mark.parametrize(
    "flood",
    [
        [("shop.chatty", n, M) for n in range(100)],
        [("shop.batch.run-1", n, 100) for n in range(1000)],
        [(f"shop.cron.run-{n}", 0, 40 * K) for n in range(300)],
        [(f"big.service-{n}", 0, 40 * K) for n in range(300)],
    ],
    ids=["chatty", "batch", "cron", "many services"],
)
def test_no_service_and_no_app_pushes_out_the_others(flood):
    quiet = [("shop.web", 0, 200 * K), ("shop.web", 0, 200 * K), ("bank.db", 0, M)]
    kept = keep_all(quiet + flood, 6 * M)
    serials = [each.serial for each in kept]
    assert serials[:3] == [0, 1, 2]
    assert serials[3:] == list(range(len(flood) + 6 - len(kept), len(flood) + 3))  # the newest
    assert sum(max(each.size, 16 * K) for each in kept) > 5 * M


def test_every_attempt_of_a_task_is_kept_while_there_is_room():
    assert len(keep_all([("shop.batch.run-1", 0, 100)] * 20, M)) == 20
