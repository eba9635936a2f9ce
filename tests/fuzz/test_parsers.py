"""Each parser of a single value gives a value, or an error that is meant for the user."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from serviced_sched.cli.launch.config import parse_devices
from serviced_sched.cli.launch.process import split_address
from serviced_sched.client.config import server_urls
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.source import Source
from serviced_sched.formats.native.task import TaskEntry
from serviced_sched.model import cron_text, job, placeholders, units
from serviced_sched.model.access import check_pattern, covers
from serviced_sched.model.cluster import DEFAULT_SETTINGS
from serviced_sched.model.errors import BadInput
from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.expressions.facts import Texts
from serviced_sched.model.names import check_host_name
from serviced_sched.model.schedule import Schedule
from serviced_sched.operations import cron, setting_values
from serviced_sched.planning.queue import filters
from serviced_sched.security.keyring import parse_keys
from serviced_sched.store.zookeeper.config import EnsembleAddress
from tests.fuzz.mutations import quick_and_deep, text_mutants

NOW = 1767225600.0


class Hosts:
    def __len__(self):
        return 3

    def column(self, name):
        labels = Texts(["a", "1e999", None]) if name == "zone" else None
        return np.array([0, 0.5, 2.0**50]) if name in ("memory", "cpu") else labels


def require(requirement):
    for row, holds in enumerate(requirement.holds(Hosts())):
        assert bool(requirement.why_not(Hosts(), row)) != holds


def rank(ranking):
    assert np.isfinite(ranking.value(Hosts())).all()


def within(most):
    def check(amount):
        assert 0 <= amount <= most

    return check


def match(pattern):
    assert covers([pattern], "web-1") in (True, False)


def fill(text):
    placeholders.fill(text, 3)
    assert placeholders.fill(placeholders.literal(text), 3) == text


def recur(expression):
    schedule = Schedule("s", "stop", cron=expression, timezone="Australia/Lord_Howe", handled=NOW)
    assert next(cron.upcoming_occurrences(schedule, NOW), NOW + 1) > NOW


def show_time(time):
    assert time > NOW
    assert cron.format_local_time(time, "Pacific/Kiritimati")


def task_key(key):
    return lambda text: TaskEntry.read(Source({"image": "i", key: [text]}), Context()).to_task()


def configure(text):
    name, _, value = text.partition("=")
    return setting_values.update_settings(DEFAULT_SETTINGS, {name: value})


# Each row has a parser, a function that uses its value, and valid texts.
PARSERS = {
    "size": (units.parse_size, within(units.MAX_BYTES), "1.5G", "512 MiB", "1e3"),
    "cpu": (units.parse_cpu, within(units.MAX_CORES * 1000), "0.5", "500m", "1e-3"),
    "duration": (units.parse_duration, within(units.MAX_SECONDS), "1m30s", "2 d", "0.5"),
    "name": (check_host_name, str.encode, "web-1.example"),
    "port": (task_key("ports"), repr, "80", "[::1]:8000-8002:80-82/udp", "10.0.0.1::80"),
    "mount": (task_key("volumes"), repr, "data:/data:ro", "/srv/a:/b"),
    "device file": (task_key("host_devices"), repr, "/dev/a:/dev/b:rw"),
    "secret": (task_key("secrets"), repr, "password"),
    "requirement": (
        parse_requirement,
        require,
        "zone in [a, b*] and not (memory >= 8G || cpu < 500m)",
        "'zone' != \"a[1-3]\" or zone @> a or zone not in (a, 1) or cpu == 0.5",
    ),
    "ranking": (parse_ranking, rank, "-(memory / 1G) * 2e3 + 'zone' - cpu / (0.5 - cpu)"),
    "pattern": (check_pattern, match, "web-[!a-c]*?", "[z-a]"),
    "placeholder": (str, fill, "@{index+1} @{case 0}a@{else}@{}@{index-2}@{end}"),
    "cron": (
        lambda text: cron_text.parse_cron(text, NOW),
        recur,
        *("30 2 * * mon-fri", "*/5 1-3,7 L jan-mar/2 *", "0 0 LW 2 5#3", "0 0 29 2 5L"),
    ),
    "time": (
        lambda text: cron.parse_time(text, "Europe/Berlin", NOW),
        show_time,
        *("2030-03-31T02:30:00.5+02:00", "+1h30m", "0001-01-01 00:00", "2999-W52-7T23:59Z"),
    ),
    "zone": (
        cron_text.parse_zone,
        lambda zone: cron.format_local_time(NOW, zone),
        "Europe/Berlin",
        "Etc/GMT+1",
    ),
    "priority": (job.parse_priority, repr, "high", "-20"),
    "dependency": (job.parse_dependency, repr, "12:done,failed", "a3"),
    "reason": (job.check_reason, repr, "rate-limit:2:drains; patching"),
    "filter": (filters.check_condition, repr, "kind in [drain, rollout] and priority < 0"),
    "setting": (
        configure,
        setting_values.settings_by_name,
        "rebalance-gain=0.5",
        "max_running_jobs=3",
    ),
    "listen": (split_address, repr, "localhost:80", "[::1]:7", "127.0.0.1", ":0"),
    "server": (lambda text: server_urls(text, "http"), repr, "https://[::1]:7/a", "localhost:80"),
    "ensemble": (
        lambda text: EnsembleAddress.parse(text, "/r"),
        repr,
        "zk1:2181,[::1]:2181/chroot",
    ),
    "device": (lambda text: parse_devices([text]), repr, "kind=gpu,count=2,model=T4, big"),
    "key": (lambda text: parse_keys(text, "file"), repr, "ab12" * 16),
}


@quick_and_deep(30, 1000)
@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_gives_a_usable_value_or_a_refusal(name, examples):
    parse, use, *samples = PARSERS[name]
    use(parse(samples[0]))

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(text_mutants(*samples) | text_mutants(*samples[:1]) | st.text())
    def check(text):
        try:
            value = parse(text)
        except (ValueError, BadInput) as error:
            refusal = error
        else:
            use(value)
            return
        # Python's own wording, as of a failed int(), would name no fix.
        assert not any(words in str(refusal) for words in ("invalid literal", "Exceeds the limit"))

    check()
