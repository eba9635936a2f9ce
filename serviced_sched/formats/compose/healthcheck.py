"""A service's health check, as Docker would run it."""

from serviced_sched.formats.compose.keys import check_keys, ignore, note, period
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic

_DOCKERS_PERIOD = "30s"


def healthcheck(check: Node, service: str) -> Node | None:
    check_keys(check, "test interval timeout retries start_period disable", "start_interval")
    if not runs(check):
        if not (check["disable"].flag() or check["test"].value):  # it adjusts the image's own
            ignore(check, value="no test")
        return None
    keys = given(retries=check["retries"], start_period=check["start_period"])
    periods = {key: period(check[key]) or _DOCKERS_PERIOD for key in ("interval", "timeout")}
    return check.holding({"test": _test(check["test"], service)} | keys | periods)


def runs(check: Node) -> bool:
    test = check["test"].plain()
    is_none = isinstance(test, list) and test[:1] == ["NONE"]
    return bool(test) and not is_none and not check["disable"].flag()


def _test(test: Node, service: str) -> Node:
    words = test.items() if isinstance(test.value, list) else []
    if len(words) < 3 or words[0].text() != "CMD-SHELL":
        return test
    # Docker hands them all to the shell, which runs the first and ignores the rest.
    note(test, Topic.SHELL_WORDS, service)
    return test.holding(["CMD", "/bin/sh", "-c", *words[1:]])
