"""Translates a service's `healthcheck`, so that it runs as it would under Docker."""

from serviced_sched.formats.compose.keys import check_keys, nonzero_duration, warn
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic

_DOCKER_DEFAULT_PERIOD = "30s"


def translate_healthcheck(check: Node, service: str) -> Node | None:
    check_keys(check, "test interval timeout retries start_period start_interval disable")
    if is_healthcheck_disabled(check):
        return check.with_value({"disable": "true"})
    keys = drop_empty(**{key: check[key] for key in ("retries", "start_period", "start_interval")})
    if not check["test"].plain():  # without a test, the keys adjust the image's check
        keys |= drop_empty(interval=check["interval"], timeout=check["timeout"])
        return check.with_value(keys) if keys else None
    periods = {
        key: nonzero_duration(check[key]) or _DOCKER_DEFAULT_PERIOD
        for key in ("interval", "timeout")
    }
    return check.with_value({"test": _translate_test(check["test"], service)} | keys | periods)


def is_healthcheck_disabled(check: Node) -> bool:
    test = check["test"].plain()
    is_none = isinstance(test, list) and test[:1] == ["NONE"]
    return is_none or check["disable"].flag()


def _translate_test(test: Node, service: str) -> Node:
    words = test.items() if isinstance(test.value, list) else []
    if len(words) < 3 or words[0].text() != "CMD-SHELL":
        return test
    # Docker passes all the words to the shell, which runs the first and ignores the rest.
    warn(test, Topic.SHELL_WORDS, service)
    return test.with_value(["CMD", "/bin/sh", "-c", *words[1:]])
