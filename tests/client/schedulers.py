"""Schedulers that have enrolled themselves, in one process, with real sockets and TLS.

Clients reach each through a relay, which a test can cut or close. Agents call each other directly.
"""

import json
import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.identity.enrol import enrol_scheduler
from serviced_sched.agent.system import System
from serviced_sched.api.server import ApiServer
from serviced_sched.client import Client
from serviced_sched.client.pinning import split_certificates
from serviced_sched.model.identity import Authority
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import layout, records
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.builders import G
from tests.support.fake_runtime import FakeRuntime
from tests.support.relay import Relay
from tests.support.waiting import until


class FaultyStore:
    def __init__(self, store):
        self._store = store
        self.is_down = False
        self.after_commit = lambda _operations: None

    def read(self, keys):
        if self.is_down:
            raise StoreUnavailable("the store is down")
        return self._store.read(keys)

    def commit(self, operations):
        self._store.commit(operations)
        self.after_commit(operations)

    def __getattr__(self, name):
        return getattr(self._store, name)


class Scheduler(ExitStack):
    def __init__(self, cluster, name):
        super().__init__()
        listener = socket.create_server(("127.0.0.1", 0))  # The API server closes it.
        own_address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.relay = self.enter_context(Relay(own_address))
        self.address, self.url = self.relay.address, f"https://{self.relay.address}"
        self.own_url = f"https://{own_address}"
        self.folder = IdentityFolder(cluster.folder, name)
        self.store, self.runtime = FaultyStore(cluster.database.connect()), FakeRuntime(time.time)
        keyring, urls = Keyring([cluster.key], name), [self.url]
        enrol_scheduler(
            self.store, self.folder, keyring, name, ["127.0.0.1"], urls, manages_zookeeper=False
        )
        self.token = self.folder.token_file.read_text().strip()
        config = AgentConfig(
            name,
            cluster.folder,
            secret_keys=(cluster.key,),
            identity=self.folder,
            url=self.own_url,
            cpu=8000,
            memory=16 * G,
        )
        system = System(runtime=lambda *_: self.runtime, images=lambda: None)
        self.agent = Agent(config, self.store, "the store", system)
        for part in (self.agent, ApiServer(self.agent, listener)):
            part.start()
            self.callback(part.stop)
        until(lambda: self.agent.is_ready)


class Schedulers(ExitStack):
    def __init__(self, folder, count):
        super().__init__()
        self.folder, self.key, self.all = folder, new_key(), []
        self.database = SqliteDatabase(folder / "store.sqlite")
        self.callback(self.database.close)
        for _ in range(count):
            self.add()
        self.first = self.all[0]
        self.token = self.call(lambda admin: admin.create_token("ann", "operator"))["token"]

    def add(self):
        self.all.append(self.enter_context(Scheduler(self, f"s{len(self.all) + 1}")))
        until(lambda: all(each.folder.enrolment().schedulers == self.urls for each in self.all))
        return self.all[-1]

    def call(self, function):
        """Calls the first scheduler as an administrator, whatever has happened to its relay."""
        first = self.first
        with Client(first.own_url, first.token, ca_file=first.folder.ca_file) as admin:
            return function(admin)

    def rotate_ca(self):
        self.call(Client.rotate_ca)
        until(lambda: not self.call(Client.ca_status)["rotating"])
        until(lambda: all(len(fingerprints(each.folder.cas())) == 1 for each in self.all))

    def authority_and_keyring(self):
        key = records.AUTHORITIES.key("hosts")
        return layout.fetch(self.first.store, key, Authority, ""), self.first.agent.keyring

    @property
    def urls(self):
        return tuple(each.url for each in self.all)

    @property
    def fingerprint(self):
        return ",".join(fingerprints(self.first.folder.cas()))


def fingerprints(pem):
    return list(split_certificates(pem.encode()))


@contextmanager
def recording_server(pair, answer, status=200):
    """Gives the address of a TLS server with one answer, and the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(f"{self.requestline}\n{self.headers}")
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair.certificate, pair.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
