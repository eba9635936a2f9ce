"""What every runtime must do so that a removed container's output can be kept."""

import time
from contextlib import closing

import pytest

from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.process.output import read_timed_log
from serviced_sched.runtime.process.supervisor import _Log, log_numbers, log_path, times_path
from tests.runtime.benches import WEB
from tests.support.waiting import until


def parts(bench, tail=None):
    return [part for batch in bench.runtime.timed_logs(WEB, tail, False, None) for part in batch]


def test_output_has_the_time_at_which_it_was_written(bench):
    before = time.time_ns()
    bench.start(bench.exiting(0, "hello"))
    bench.exited()
    [part] = parts(bench)
    assert part.data == b"hello\n"
    assert before <= part.time <= time.time_ns()
    bench.runtime.remove(WEB)
    bench.runtime.stop(WEB)
    with pytest.raises(RuntimeFailure, match="does not exist"):
        parts(bench)


def test_a_stopped_copy_keeps_its_last_words(real):
    real.run("trap 'echo bye; exit' TERM; echo up; while :; do sleep 0.05; done")
    real.printed("up")
    with closing(real.runtime.timed_logs(WEB, None, True, None)) as followed:
        assert until(lambda: next(followed))[0].data == b"up\n"
    real.runtime.stop(WEB)
    assert real.seen().state == "exited"
    first, *_, last = parts(real)
    assert (first.data, last.data[-4:]) == (b"up\n", b"bye\n")
    assert first.time < last.time
    assert b"".join(part.data for part in parts(real, tail=1)) == b"bye\n"


LONG_LINES = "for n in 1 2; do head -c 40000 /dev/zero | tr '\\0' x; echo; done; printf end"


def test_long_lines_come_out_as_they_were_written(real):
    expected = real.output_of(LONG_LINES).encode()
    assert b"".join(part.data for part in parts(real)) == expected
    assert len(expected) == 80005


@pytest.mark.full
def test_so_do_those_of_a_terminal(in_docker):
    in_docker.run(LONG_LINES, container=ContainerOptions(tty=True))
    in_docker.exited()
    assert b"".join(part.data for part in parts(in_docker)) == (b"x" * 40000 + b"\r\n") * 2 + b"end"


def read(folder):
    return [part for batch in read_timed_log(folder, None, lambda: False) for part in batch]


def test_a_processs_times_rotate_with_its_log(tmp_path, monkeypatch):
    clock = iter(range(10**9, 10**12, 10**9))
    monkeypatch.setattr(time, "time_ns", lambda: next(clock))
    log = _Log(tmp_path, file_bytes=64, files=2)
    for number in range(20):
        log.write(b"%d\n" % number)
    found = read(tmp_path)
    assert [int(part.data) for part in found] == list(range(12, 20))  # The times fill a file first.
    assert sorted({part.time for part in found}) == [part.time for part in found]
    kept = {path(tmp_path, n) for n in log_numbers(tmp_path) for path in (log_path, times_path)}
    assert set(tmp_path.iterdir()) == kept


def test_output_of_a_supervisor_that_records_no_times_has_the_time_of_its_file(tmp_path):
    log_path(tmp_path, 0).write_bytes(b"old\n")
    assert read(tmp_path) == [(log_path(tmp_path, 0).stat().st_mtime_ns, b"old\n")]
