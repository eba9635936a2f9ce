"""Past each limit a real agent answers 400, stores nothing, and stays within 2 GiB."""

import json
import socket
from contextlib import suppress
from select import select

import httpx
import pytest

from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput
from tests.limits.memory_cap import SAME_ON_ANY_MACHINE, memory_cap
from tests.support.local import Machine
from tests.support.waiting import until


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with memory_cap(), Machine(tmp_path_factory.mktemp("limits")) as machine:
        up = machine.up(**SAME_ON_ANY_MACHINE)
        yield machine
        assert machine.client.status()["leader"]
        assert "Traceback" not in up.err


def stopped_services(number, instances, app="big"):
    keys = {"command": "true", "instances": instances, "launch": "manual"}
    return {"app": app, "services": [{"name": f"s{n}", **keys} for n in range(number)]}


def send_raw(machine, head, endless=b""):
    """Sends a request that no client library would send, and returns the answer."""
    address = httpx.URL(machine.server)
    with socket.create_connection((address.host, address.port), timeout=60) as connection:
        with suppress(ConnectionError):
            token = f"Authorization: Bearer {machine.token}"
            connection.sendall(f"{head}\r\nHost: agent\r\n{token}\r\n\r\n".encode())
            while endless and not select([connection], [], [], 0)[0]:
                connection.sendall(endless)
        answer = b""
        while not answer.endswith((b"}", b"received.", b"too long.")):
            answer += (part := connection.recv(65536))
            assert part, answer
    assert answer.startswith(b"HTTP/1.1 400 "), answer
    return answer.decode()


def test_a_body_that_is_announced_as_too_large_is_not_waited_for(machine):
    head = f"POST /v1/apply HTTP/1.1\r\nContent-Length: {10**12}"
    assert limits.REQUEST_SIZE.refusal in send_raw(machine, head)


def test_an_endless_chunked_body_is_cut_off(machine):
    head = "POST /v1/apply HTTP/1.1\r\nTransfer-Encoding: chunked"
    chunk = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    assert limits.REQUEST_SIZE.refusal in send_raw(machine, head, chunk)


def test_a_long_query_is_refused(machine):
    answer = send_raw(machine, f"GET /v1/services?{'service=a&' * 7000} HTTP/1.1")
    # The HTTP server has the same limit, and is first if the request arrives in pieces.
    assert limits.QUERY_SIZE.refusal in answer or "Invalid HTTP request" in answer


def test_the_client_is_told_why_its_body_was_refused(machine):
    with pytest.raises(BadInput, match="limit of 64M"):
        machine.client.apply({"x-padding": "a" * limits.REQUEST_SIZE.most})


SUGGESTION = {"service": "a.b", "index": 0, "host": "a", "claims": ["a" * 1000] * 1000}
BODIES = {
    "values": ("apply", limits.VALUES, lambda: '{"a": [' + "1," * 5_000_000 + "1]}"),
    "containers": ("apply", limits.CONTAINERS, lambda: '{"a": [' + "[]," * 2_000_000 + "1]}"),
    "nesting": ("plan", limits.DEPTH, lambda: '{"a": ' + "[" * 100 + "]" * 100 + "}"),
    "keys": ("rebalance", limits.BODY_KEYS, lambda: dict.fromkeys(range(100_000))),
    "items": ("commands/stop", limits.BODY_ITEMS, lambda: {"services": [1] * 1_000_000}),
    "text": ("commands/stop", "at most 1000000", lambda: {"app": "a" * 2_000_000}),
    "product": ("apply", limits.INSTANCES, lambda: {"definitions": stopped_services(100, 100_000)}),
    "planned product": (
        "plan",
        limits.INSTANCES,
        lambda: {"definitions": stopped_services(100, 100_000)},
    ),
    "proposal": ("apply", limits.PROPOSAL_SIZE, lambda: {"proposal": [SUGGESTION]}),
    "reason": ("rebalance", "at most 200", lambda: {"job": {"reason": "a" * 201}}),
    "after": ("rebalance", "at most 100", lambda: {"job": {"after": ["1"] * 101}}),
    "grant": ("grants/a", "at most 1000", lambda: {"hosts": ["a"] * 1001}),
    "pattern": ("grants/a", "not one name or glob", lambda: {"hosts": ["a" * 900_000]}),
    "filter": ("filters", "to 4096", lambda: {"action": "pause", "when": "kind = " + "a" * 5000}),
    "secret": ("secrets/a/b", "64K", lambda: {"value": "a" * 70_000}),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_body_past_a_limit_is_refused(machine, case):
    path, expected, make = BODIES[case]
    body = make()
    answer = httpx.post(
        f"{machine.server}/v1/{path}",
        content=body if isinstance(body, str) else json.dumps(body),
        headers={"Authorization": f"Bearer {machine.token}"},
        timeout=60,
        trust_env=False,
    )
    assert answer.status_code == 400
    assert getattr(expected, "refusal", expected) in answer.json()["error"]
    assert len(answer.content) < 100_000
    assert "big" not in {row["app"] for row in machine.client.services()}


def test_the_total_holds_over_several_commands_and_schedules(machine):
    client = machine.client
    client.apply(stopped_services(11, 100_000, app="first"))
    client.apply(stopped_services(1, 0, app="second"))
    with pytest.raises(BadInput, match="1,100,001"):
        client.apply(stopped_services(1, 1, app="third"))
    with pytest.raises(BadInput, match="1,100,001"):
        client.scale("second.s0", 1)

    machine.run("schedule", "add", "grow", "scale", "second.s0", "--instances", 1, "--at", "+1s")
    assert until(lambda: client.schedules()[0]["outcome"]) == "failed"
    assert limits.INSTANCES.refusal in client.schedules()[0]["message"]

    client.scale("first.s0", 99_999)
    assert client.scale("second.s0", 1)["changes"][0]["change"] == "changed"


@pytest.mark.parametrize("start", ["GET /", "GET / HTTP/1.1\r\nA: "])
def test_an_endless_unauthenticated_request_head_is_cut_off(machine, start):
    address = httpx.URL(machine.server)
    with socket.create_connection((address.host, address.port), timeout=60) as connection:
        connection.sendall(start.encode())
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 64 * 1024**2)
