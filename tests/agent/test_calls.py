"""One agent calls another, here a small server on loopback."""

import socket
import threading

import anyio
import pytest
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket

from serviced_sched import __version__
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent, ask_all
from serviced_sched.api import errors
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Blocked, Denied, NotFound, Unreachable

app = FastAPI()
errors.install(app)


@app.post("/echo")
async def echo(request: Request):
    assert request.headers["authorization"] == "Bearer secret"
    return Response(await request.body())


@app.get("/fail")
def fail(kind: str):
    raise {"blocked": Blocked, "denied": Denied, "bug": KeyError}[kind]("the reason")


@app.websocket("/socket")
async def greet(connection: WebSocket, name: str):
    await connection.accept()
    await connection.send_text(f"{name} {connection.headers['authorization']}")
    await connection.close()


def agent_at(listener, host="a", version=__version__):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    member = Member("", "", ("worker",), url, "secret", version, 10.0)
    return RemoteAgent(host, member, AgentVerifier(None, str))


@pytest.fixture(scope="module")
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="websockets-sansio")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener
        server.should_exit = True
        thread.join()


def test_every_kind_of_call_carries_the_secret_and_the_data(listener):
    agent = agent_at(listener)
    assert agent.call("/echo", list[int], body=[1, 2], timeout=30) == [1, 2]
    with agent.stream("/echo", content=iter([b"a", b"b"]), timeout=30) as chunks:
        assert b"".join(chunks) == b"ab"

    async def in_a_loop():
        async with agent.websocket("/socket", query={"name": "a b", "no": None}) as connection:
            return await connection.recv(), [c async for c in agent.relay("/echo", content=b"x")]

    assert anyio.run(in_a_loop) == ("a b Bearer secret", [b"", b"x"])


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        ("blocked", Blocked, "^the reason$"),
        ("denied", Unreachable, "is not agent a"),
        ("bug", Unreachable, "agent a refused: the agent failed"),
    ],
)
def test_an_error_keeps_its_class_unless_it_would_blame_the_users_token(
    listener, kind, error, message
):
    with pytest.raises(error, match=message):
        agent_at(listener).call("/fail", int, query={"kind": kind}, timeout=30)


def test_an_agent_that_lacks_a_route_is_named_with_its_version(listener):
    with pytest.raises(NotFound, match=r"agent a runs another version, 0\.0\.1"):
        agent_at(listener, version="0.0.1").call("/new", int, timeout=30)


def test_hosts_that_are_silent_or_down_do_not_hide_the_others(listener):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        agents = [agent_at(silent, "silent"), agent_at(down, "down"), agent_at(listener)]
        answers, failures = ask_all(
            agents, lambda agent: agent.call("/echo", str, body=agent.host, timeout=30), 1
        )
    assert answers == {"a": "a"}
    assert "within 1 s" in failures["silent"]
    assert failures["down"].startswith("agent down does not answer at http://127.0.0.1:")


def test_the_systems_cas_are_not_loaded_again_for_each_call():
    verifier, member = AgentVerifier(None, str), Member("", "", (), "https://a:1", "", "", 10.0)
    contexts = [verifier.context("a", member) for _ in range(10)]
    assert all(context.check_hostname for context in contexts)
    assert len(set(map(id, contexts))) <= 2  # They are loaded again when a minute begins.
