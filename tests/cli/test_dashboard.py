import os
import pty
import signal

import httpx
import pytest

from tests.support.terminal import shown


def test_the_link_signs_in_only_on_a_terminal_or_when_asked(live):
    bare, signed = f"{live.server}/\n", f"{live.server}/#token={live.token}\n"
    command = ("dashboard", "--server", live.server)
    assert shown(live, "terminal", *command) == (0, signed)
    assert shown(live, "terminal", *command, "--no-token") == (0, bare)
    assert shown(live, "pipe", *command) == (0, bare)
    assert shown(live, "pipe", *command, "--with-token") == (0, signed)


def test_a_wrong_token_gets_no_link(live):
    result = live.run("dashboard", "--server", live.server, status=3, SERVICED_SCHED_TOKEN="wrong")
    assert not result.out
    assert "the token was refused" in result.err


def test_any_agent_serves_the_page_and_the_overview(live):
    headers = {"Authorization": f"Bearer {live.token}"}
    with httpx.Client(trust_env=False) as http:
        for agent in live.client.status()["agents"]:
            assert "<title>serviced-sched</title>" in http.get(agent["url"]).text
            assert (
                len(http.get(f"{agent['url']}/v1/overview", headers=headers).json()["hosts"]) == 3
            )


@pytest.mark.full
def test_up_on_a_terminal_prints_a_link_that_signs_in(machine):
    ours, theirs = pty.openpty()
    up = machine.spawn("up", stdout=theirs, stderr=theirs)
    os.close(theirs)
    with os.fdopen(ours) as terminal:
        line = next(line for line in terminal if line.startswith("Dashboard: "))
        token = (machine.folder / "data" / "serviced-sched" / "up" / "token").read_text()
        assert line.endswith(f"/#token={token}\n")
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 0
