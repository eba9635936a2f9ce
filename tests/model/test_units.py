import pytest
from hypothesis import given
from hypothesis import strategies as st

from serviced_sched.model.names import check_host_name, check_name
from serviced_sched.model.units import (
    MAX_CORES,
    MILLICORES,
    format_duration,
    format_list,
    format_size,
    parse_cpu,
    parse_duration,
    parse_size,
    to_cores,
)

M, G = 1024**2, 1024**3


@pytest.mark.parametrize("text", ["512M", "512m", "512Mi", "512 MB", "512MiB", "0.5G", ".5g"])
def test_every_spelling_of_a_size_is_a_power_of_1024(text):
    assert parse_size(text) == 512 * M


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (parse_size, 1000, 1000),
        (parse_size, "1e9", 10**9),
        (parse_size, 1024.0, 1024),
        (parse_size, "0.1K", 103),
        (parse_cpu, "500m", 500),
        (parse_cpu, 0.1 + 0.2, 300),
        (parse_cpu, 1e-05, 1),
        (parse_cpu, "2", 2000),
        (parse_duration, "1m30s", 90),
        (parse_duration, "1h 30m", 5400),
        (parse_duration, "500ms", 0.5),
        (parse_duration, 2.5, 2.5),
    ],
)
def test_amounts_are_read_in_bytes_millicores_and_seconds(parse, value, expected):
    assert parse(value) == expected


@pytest.mark.parametrize(
    ("parse", "text", "fix"),
    [
        (parse_size, "1.5", "did you mean 1.5G"),
        (parse_size, "1,5G", "like 512M"),
        (parse_size, "-1G", "like 512M"),
        (parse_size, "1\N{KELVIN SIGN}", "like 512M"),
        (parse_size, "1e99", "limit"),
        (parse_cpu, "500M", "like 0.5"),
        (parse_cpu, "nan", "like 0.5"),
        (parse_cpu, "9" * 20, "limit"),
        (parse_duration, "", "like 30s"),
        (parse_duration, "1m30", "like 30s"),
        (parse_duration, "400d", "limit"),
        (check_name, "a.b", "letters, digits"),
        (check_name, "web\n", "letters, digits"),
        (check_name, "a" * 64, "up to 63"),
        (check_host_name, "..", "starting with"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(parse, text, fix):
    with pytest.raises(ValueError, match=fix):
        parse(text)


@given(st.integers(0, MAX_CORES * MILLICORES))
def test_cores_read_back_as_the_same_millicores(millicores):
    assert parse_cpu(to_cores(millicores)) == millicores


def test_amounts_are_shown_in_a_unit_that_suits_them():
    assert [format_size(n) for n in (0, 10, 512 * M, 3 * G // 2)] == ["0", "10B", "512M", "1.5G"]
    assert [format_duration(n) for n in (-1, 90, 180, 3 * 86400)] == ["0s", "90s", "3m", "3d"]


@pytest.mark.parametrize(
    ("items", "limit", "text"),
    [
        ("", 3, ""),
        ("cba", 3, "c, b, a"),
        ("abcd", 3, "a, b, c and 1 more"),
        ("abc", 1, "a and 2 more"),
    ],
)
def test_a_list_keeps_its_order_and_counts_the_items_over_the_limit(items, limit, text):
    assert format_list(list(items), limit) == text
