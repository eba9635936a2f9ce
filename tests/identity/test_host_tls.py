"""The API of a host that has an identity, on a real socket."""

import socket
import ssl
import time
from contextlib import closing

import httpx
import pytest
from fastapi import Request, WebSocket
from websockets.sync.client import connect

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.config import AgentConfig
from serviced_sched.api import server
from serviced_sched.api.auth import presented_certificate
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.security.tls import client_context, named_context
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.identities import Issuer


class Site:
    """Scheduler `s`, whose loops do not run. It has two more routes, which name their caller."""

    def __init__(self, path, store, monkeypatch, **options):
        self.path, self.store, self.issuer = path, store, Issuer()
        self.folder = self.enrol("s", "scheduler")
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"https://127.0.0.1:{self.port}"
        config = AgentConfig(
            "s", path, ("scheduler",), identity=self.folder, url=self.url, **options
        )
        self.agent = Agent(config, store, "SQLite")
        app = server.make_app(self.agent)

        @app.get("/who")
        def who(request: Request):
            return presented_certificate(request).name

        @app.websocket("/who")
        async def who_streams(websocket: WebSocket):
            await websocket.accept()
            await websocket.send_text(presented_certificate(websocket).name)
            await websocket.close()

        monkeypatch.setattr(server, "make_app", lambda _: app)
        self.server = server.ApiServer(self.agent, listener)
        self.server.start()

    def enrol(self, name, role="worker", **options):
        folder, identity = self.issuer.enrol(self.path, name, role, **options)
        key = f"identities/{name}"
        old = self.store.read([key]).get(key)
        data = layout.encode(identity)
        self.store.commit([Put(key, data, old and old.version)])
        return folder

    def who(self, context):
        return httpx.get(f"{self.url}/who", verify=context, trust_env=False, timeout=30)

    def close(self):
        self.server.stop()
        self.agent.stop()


@pytest.fixture
def open_site(tmp_path, monkeypatch):
    with closing(SqliteDatabase(tmp_path / "store.sqlite")) as database:
        yield lambda **options: closing(Site(tmp_path, database.connect(), monkeypatch, **options))


@pytest.fixture
def site(open_site):
    with open_site() as site:
        yield site


def test_a_host_is_known_by_its_certificate_over_http_and_websocket(site):
    folder = site.enrol("w")
    assert site.who(folder.scheduler_context()).json() == "w"
    url = f"wss://127.0.0.1:{site.port}/who"
    with connect(url, ssl=folder.scheduler_context(), proxy=None) as websocket:
        assert websocket.recv() == "w"


def test_only_a_current_certificate_of_this_cluster_is_accepted(site, tmp_path):
    cas = site.folder.cas()
    assert site.who(named_context(SCHEDULER_NAME, cas)).status_code == 401
    expired = site.enrol("expired", now=time.time() - 100, life=10)
    stranger, _ = Issuer().enrol(tmp_path, "stranger")
    for folder in (expired, stranger):
        with pytest.raises(httpx.TransportError):
            site.who(named_context(SCHEDULER_NAME, cas, folder.key_pair))


def test_a_client_that_uses_an_address_is_not_asked_for_a_certificate(site):
    assert (
        site.who(client_context(site.folder.ca_file, site.enrol("w").key_pair)).status_code == 401
    )


def test_a_new_certificate_and_new_cas_are_used_without_a_restart(site):
    old = site.enrol("old").scheduler_context()
    assert site.who(old).is_success
    site.issuer = Issuer()
    site.enrol("s", "scheduler")
    assert site.who(site.enrol("new").scheduler_context()).json() == "new"
    assert site.who(client_context(site.folder.ca_file)).status_code == 401
    with pytest.raises(httpx.TransportError):
        site.who(old)


def test_the_operators_certificate_is_for_everyone_but_agents(open_site, tmp_path):
    public, _ = Issuer().enrol(tmp_path, "public")
    with open_site(key_pair=public.key_pair) as site:
        assert site.who(client_context(public.ca_file)).status_code == 401
        assert site.who(site.enrol("w").scheduler_context()).json() == "w"


def test_an_agent_is_verified_by_its_hosts_name_and_not_by_its_address(site):
    verifier = AgentVerifier.of_agent(site.agent.config, site.store)
    assert site.who(verifier.context("s", site.agent.member)).json() == "s"
    with pytest.raises(httpx.ConnectError, match="Hostname mismatch"):
        site.who(verifier.context("another", site.agent.member))


def test_a_first_message_may_arrive_in_pieces(site):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = site.enrol("w").scheduler_context().wrap_bio(incoming, outgoing)
    with socket.create_connection(("127.0.0.1", site.port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def complete(step):
            while True:
                try:
                    return step()
                except ssl.SSLWantReadError:
                    for byte in outgoing.read():
                        connection.sendall(bytes([byte]))
                    incoming.write(connection.recv(65536))

        complete(tls.do_handshake)
        tls.write(b"GET /who HTTP/1.1\r\nHost: s\r\n\r\n")
        assert complete(tls.read).startswith(b"HTTP/1.1 200")


def test_plain_http_gets_no_answer(site):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{site.port}/healthz", trust_env=False)
