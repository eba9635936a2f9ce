"""Made-up images, and a cluster in one process that keeps them, with real threads and sockets.

The runtimes are fake and load no image, unless a test passes a `system`.
"""

import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.system import System
from serviced_sched.api.server import ApiServer
from serviced_sched.client import Client
from serviced_sched.model.artifacts import ArtifactRef, Blob
from serviced_sched.model.builds import built_name
from serviced_sched.runtime.blob_folder import UNUSED_SECONDS
from serviced_sched.security.identity_folder import Enrolment
from serviced_sched.store import layout, records
from serviced_sched.store.remote.store import RemoteStore
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.builders import G
from tests.support.fake_runtime import FakeRuntime
from tests.support.gateways import write
from tests.support.identities import Issuer
from tests.support.waiting import until

TOKEN = "the-administrators-token"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Image(NamedTuple):
    layers: tuple[bytes, ...]
    app: str = "shop"

    @property
    def config(self):
        return json.dumps({"rootfs": {"diff_ids": list(map(digest, self.layers))}}).encode()

    @property
    def ref(self):
        return ArtifactRef(self.app, "image", digest(self.config))

    @property
    def build(self):
        return built_name(self.app, self.ref.digest)

    @property
    def blobs(self):
        return [Blob(self.app, digest(each)) for each in (*self.layers, self.config)]

    def send(self, client):
        for content in (*self.layers, self.config):
            client.upload_blob(self.app, digest(content), io.BytesIO(content))
        return self

    def apply(self, client, name="web", **fields):
        service = {"name": name, "image": "shop-web", "update_config": {"monitor": 0}} | fields
        document = {"app": self.app, "services": [service]}
        return client.apply(document, builds={f"{self.app}.{name}": self.build})


def stored_blobs(folder):
    """Returns the content of every file in a `BlobFolder`, with None for any that is not a blob."""
    files = (file for file in folder.path.rglob("*") if file.is_file())
    return {gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else None for f in files}


def make_old(folder):
    long_ago = time.time() - UNUSED_SECONDS - 1
    for file in folder.path.rglob("*"):
        os.utime(file, (long_ago, long_ago))


class ArtifactCluster(ExitStack):
    def __init__(self, folder, *, has_identities):
        super().__init__()
        self.folder, self.agents, self._servers, self._clients = folder, {}, {}, {}
        self._database = self.enter_context(closing(SqliteDatabase(folder / "store.sqlite")))
        self.store = self.enter_context(closing(self._database.connect()))
        self._issuer = Issuer() if has_identities else None
        if self._issuer:
            write(self.store, records.AUTHORITIES.key("hosts"), self._issuer.authority)
        self.callback(lambda: [self.lose(name) for name in reversed(list(self.agents))])

    def start(self, name, role="worker", system=None, **options):
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http{'s' if self._issuer else ''}://127.0.0.1:{listener.getsockname()[1]}"
        identity = self._enrol(name, role, url, options.get("pool", "default"))
        is_joined_worker = identity and role == "worker"
        config = AgentConfig(
            name,
            self.folder,
            (role,),
            token="" if is_joined_worker else TOKEN,
            secret_keys=(self._issuer.secret_key,) if identity and not is_joined_worker else (),
            identity=identity,
            url=url,
            cpu=8000,
            memory=16 * G,
            **options,
        )
        store = RemoteStore(identity, 30.0) if is_joined_worker else self._database.connect()
        runtime = FakeRuntime(time.time)
        system = system or System(runtime=lambda *_: runtime, images=lambda: None)
        agent = self.agents[name] = Agent(config, store, "the store", system)
        self._servers[name] = ApiServer(agent, listener)
        self._servers[name].start()
        agent.start()
        until(lambda: agent.is_ready)
        return agent

    def stop(self, name):
        self._servers.pop(name).stop()
        self.agents.pop(name).stop()

    def lose(self, name):
        """Stops an agent, and deletes its blobs."""
        folder = self.agents[name].artifacts.folder
        self.stop(name)
        shutil.rmtree(folder.path, ignore_errors=True)

    def client(self, name, token=TOKEN):
        config = self.agents[name].config
        ca_file = config.identity and config.identity.ca_file
        return self.enter_context(Client(config.url, token, ca_file=ca_file))

    def holders(self, image):
        """Returns the hosts whose folders have all of the image."""
        folders = {name: agent.artifacts.folder for name, agent in self.agents.items()}
        return {name for name, folder in folders.items() if all(folder.sizes(image.blobs))}

    def record(self, image):
        kind = records.ARTIFACTS
        return layout.fetch(self.store, kind.key(image.ref.name), kind.value_type, "")

    def _enrol(self, name, role, url, pool):
        if not self._issuer:
            return None
        folder, identity = self._issuer.enrol(self.folder, name, role)
        if role == "scheduler":
            folder.save_enrolment(replace(folder.enrolment(), urls=(url,)))
            identity = replace(identity, urls=(url,))
        else:
            schedulers = (a.config for a in self.agents.values() if "scheduler" in a.config.roles)
            folder.save_enrolment(Enrolment("worker", tuple(each.url for each in schedulers)))
        identity = replace(identity, pool=pool, receipt_key=f"key of {identity.id}")
        write(self.store, records.IDENTITIES.key(name), identity)
        return folder
