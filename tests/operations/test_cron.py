"""Tests when schedules are due, especially when daylight saving time starts or ends."""

import random
from datetime import datetime
from itertools import islice, takewhile
from math import inf

import pytest
from msgspec.structs import replace

from serviced_sched.model.schedule import Schedule
from serviced_sched.operations.cron import (
    due_occurrence,
    format_local_time,
    next_occurrence,
    parse_time,
    upcoming_occurrences,
)

SPRING, AUTUMN = "2027-03-28T00:00+01:00", "2027-10-31T00:00+02:00"


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def cron_schedule(text, since, zone="Europe/Berlin"):
    return Schedule("s", "stop", cron=text, timezone=zone, handled=timestamp(since))


@pytest.mark.parametrize(
    ("text", "since", "expected"),
    [
        ("30 2 * * *", SPRING, ["28 03:00:00+02:00", "29 02:30:00+02:00"]),
        ("0,30 2,3 * * *", SPRING, ["28 03:00:00+02:00", "28 03:30:00+02:00"]),
        ("30 * * * *", SPRING, ["28 00:30:00+01:00", "28 01:30:00+01:00", "28 03:30:00+02:00"]),
        ("30 2 * * *", AUTUMN, ["31 02:30:00+02:00", "01 02:30:00+01:00"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", ["01 02:30:00+01:00"]),
        ("30 * * * *", "2027-10-31T02:00+02:00", ["31 02:30:00+02:00", "31 02:30:00+01:00"]),
    ],
)
def test_a_fixed_time_comes_once_and_a_wildcard_follows_real_time(text, since, expected):
    times = islice(
        upcoming_occurrences(cron_schedule(text, since), timestamp(since)), len(expected)
    )
    assert [format_local_time(time, "Europe/Berlin")[8:] for time in times] == expected


@pytest.mark.parametrize("text", ["30 2 * * *", "0,30 0-3 * * *", "*/20 * * * *", "*/30 2 * * *"])
@pytest.mark.parametrize(
    ("zone", "since"),
    [
        ("Europe/Berlin", SPRING),
        ("Europe/Berlin", AUTUMN),
        ("America/Santiago", "2027-09-04T20:00-04:00"),  # midnight is skipped
        ("America/Santiago", "2027-04-03T20:00-03:00"),
        ("Australia/Lord_Howe", "2027-04-04T00:00+11:00"),  # by half an hour
    ],
)
def test_only_the_latest_occurrence_is_due_and_only_until_it_is_handled(text, zone, since):
    schedule, rng = cron_schedule(text, since, zone), random.Random(1)
    start = schedule.handled
    occurrences = list(
        takewhile(lambda time: time < start + 2e5, upcoming_occurrences(schedule, start))
    )
    for now in (start + rng.uniform(0, span) for span in [8 * 3600, 1e5] * 10):
        latest = max((time for time in occurrences if time <= now), default=None)
        assert due_occurrence(schedule, now) == latest
        assert due_occurrence(replace(schedule, handled=latest or start), now) is None


def test_a_schedule_with_an_invalid_expression_or_zone_is_never_due():
    assert next_occurrence(cron_schedule("nonsense", SPRING), 0) == inf
    assert next_occurrence(cron_schedule("* * * * *", SPRING, "Mars/Olympus"), 0) == inf


def test_a_time_is_in_the_zone_unless_it_has_an_offset():
    assert parse_time("2030-01-01 09:00", "Asia/Tokyo", 0) == timestamp("2030-01-01T00:00Z")
    assert parse_time("2030-01-01T09:00Z", "Asia/Tokyo", 0) == timestamp("2030-01-01T09:00Z")
    assert parse_time("+1h30m", "Asia/Tokyo", 5) == 5405


@pytest.mark.parametrize("text", ["2027-03-28T02:30", "2027-10-31T02:30"])
def test_a_skipped_or_repeated_time_needs_its_offset(text):
    with pytest.raises(ValueError, match="give its offset"):
        parse_time(text, "Europe/Berlin", 0)
