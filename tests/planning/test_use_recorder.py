import random

from serviced_sched.model.samples import Sample
from serviced_sched.model.use_history import DAY, HOUR, MAX_SPANS, NO_HISTORY, Level, Span
from serviced_sched.planning.use_recorder import UseRecorder
from serviced_sched.store import layout, records

M = 1024**2
STEADY = {0: Sample(0.2, 100 * M)}


def feed(recorder, start, end, samples=STEADY, step=10):
    """Returns the times at which the history was stored."""
    stored = []
    for now in range(start, end, step):
        recorder.read(samples, now)
        if recorder.is_due:
            recorder.mark_stored()
            stored.append(now)
    return stored


def test_a_steady_service_is_stored_soon_and_then_once_an_hour():
    stored = feed(UseRecorder(), 0, 12 * HOUR)
    assert stored[0] == 10
    assert len([now for now in stored if now < HOUR]) <= 8
    assert [now // HOUR for now in stored if now >= 2 * HOUR] == list(range(2, 12))


def test_a_new_peak_and_a_first_kill_are_stored_without_waiting_for_the_hour():
    recorder = UseRecorder()
    feed(recorder, 0, 3 * HOUR + 600)
    assert len(feed(recorder, 3 * HOUR + 600, 3 * HOUR + 1500, {0: Sample(0.2, 150 * M)})) == 1
    recorder.note_kill(0, 3 * HOUR + 1500)
    assert recorder.is_due
    recorder.mark_stored()
    recorder.note_kill(0, 3 * HOUR + 1510)
    assert not recorder.is_due
    assert (recorder.history.total.kills, recorder.history.total.killed_at) == (2, 150 * M)


def test_it_follows_the_busiest_instance_and_averages_only_cpu():
    recorder = UseRecorder()
    feed(recorder, 0, HOUR)
    for now in range(HOUR, 2 * HOUR, 10):
        is_burst = now % 300 == 0
        busy = Sample(3.0 if is_burst else 0.3, (900 if is_burst else 50) * M)
        recorder.read({0: Sample(0.1, 200 * M), 1: busy}, now)
    total = recorder.history.total
    assert (total.cpu.peak, total.memory.peak) == (390, 900 * M)


def test_time_without_samples_does_not_count_and_the_rest_is_stored():
    recorder = UseRecorder()
    feed(recorder, 0, 1000)
    assert feed(recorder, 1000, DAY, {0: Sample()}, step=100) == [HOUR]
    feed(recorder, DAY, DAY + 300)
    assert recorder.history.seconds == 1300


def test_the_history_is_bounded_and_forgets_after_a_week():
    history = NO_HISTORY.with_span(Span(0, HOUR, None, Level(9000 * M, 9000 * M), 1, M))
    for hour in range(1, 10 * 24):
        history = history.with_span(Span(hour * HOUR, HOUR, Level(9, 9), Level(M, M), 0, 0))
        assert len(history.spans) <= MAX_SPANS
        assert history.total.kills == (hour < 8 * 24)
        assert history.seconds >= min(hour * HOUR, 7 * DAY)
    assert history.total.memory == Level(M, M)


def test_any_clock_leaves_a_small_readable_record():
    chance, history, now = random.Random(1), NO_HISTORY, 1_800_000_000
    level = Level(2**36, 2**36)
    for _ in range(1000):
        now += chance.choice((HOUR,) * 40 + (300, -HOUR, -3 * DAY, DAY, 2 * DAY))
        history = history.with_span(Span(now, 300, Level(64000, 64000), level, 0, 0))
        data = layout.encode(history)
        assert len(data) < 2048
        assert layout.decode_checked("use/a.b", data, records.USE) == history
