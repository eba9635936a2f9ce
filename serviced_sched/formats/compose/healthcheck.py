"""A service's health check, as Docker would run it."""

from serviced_sched.formats.compose.keys import check_keys, note, period
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic

_DOCKERS_PERIOD = "30s"


def healthcheck(check: Node, service: str) -> Node | None:
    check_keys(check, "test interval timeout retries start_period start_interval disable")
    if is_disabled(check):
        return check.holding({"disable": "true"})
    keys = given(**{key: check[key] for key in ("retries", "start_period", "start_interval")})
    if not check["test"].plain():  # it adjusts the image's own
        keys |= given(interval=check["interval"], timeout=check["timeout"])
        return check.holding(keys) if keys else None
    periods = {key: period(check[key]) or _DOCKERS_PERIOD for key in ("interval", "timeout")}
    return check.holding({"test": _test(check["test"], service)} | keys | periods)


def is_disabled(check: Node) -> bool:
    test = check["test"].plain()
    is_none = isinstance(test, list) and test[:1] == ["NONE"]
    return is_none or check["disable"].flag()


def _test(test: Node, service: str) -> Node:
    words = test.items() if isinstance(test.value, list) else []
    if len(words) < 3 or words[0].text() != "CMD-SHELL":
        return test
    # Docker hands them all to the shell, which runs the first and ignores the rest.
    note(test, Topic.SHELL_WORDS, service)
    return test.holding(["CMD", "/bin/sh", "-c", *words[1:]])
