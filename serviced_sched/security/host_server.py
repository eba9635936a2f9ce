"""The TLS of the API on a host that has an identity.

Agents ask for a reserved name. They get the host's certificate, and are asked for their own. Nobody
else is asked, because a browser would then make its user choose a certificate.
"""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import is_reserved_name
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.tls import KeyPair, read_files, renewing_context, server_context

log = logging.getLogger(__name__)


def host_server_context(folder: IdentityFolder, public_pair: KeyPair | None) -> ssl.SSLContext:
    """Returns a context for an asyncio server. It follows the files as they are replaced.

    With `public_pair`, everyone but agents gets that certificate.
    """
    for_agents = _AgentContexts(folder)
    for_others = renewing_context(public_pair or folder.key_pair)
    context = _ChoosingContext(ssl.PROTOCOL_TLS_SERVER)
    context.choose = lambda name: for_agents.latest() if is_reserved_name(name) else for_others
    return context


class _AgentContexts:
    def __init__(self, folder: IdentityFolder) -> None:
        self._folder = folder
        self._paths: list[Path] = [folder.host_file, folder.ca_file]
        self._seen = read_files(self._paths)
        self._latest = server_context(folder.key_pair, folder.ca_file)

    def latest(self) -> ssl.SSLContext:
        if (contents := read_files(self._paths)) != self._seen:
            self._seen = contents
            try:
                self._latest = server_context(self._folder.key_pair, self._folder.ca_file)
            except BadInput as error:
                log.error("still serving the old certificate: %s", error)
        return self._latest


class _ChoosingContext(ssl.SSLContext):
    choose: Callable[[str], ssl.SSLContext]  # is given the name that the client asks for

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any) -> Any:
        return _LateConnection(self.choose, incoming, outgoing)


class _LateConnection:
    """An `SSLObject` that is made only when the client has said which name it wants.

    An `sni_callback` can change the certificate, but not whether the client is asked for one. So a
    handshake that is thrown away reads the name, and then the real one gets the same bytes.
    """

    def __init__(
        self,
        choose: Callable[[str], ssl.SSLContext],
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
    ) -> None:
        self._choose, self._incoming, self._outgoing = choose, incoming, outgoing
        self._received, self._names = bytearray(), list[str]()
        reader, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._names
        reader.sni_callback = lambda _connection, name, _context: names.append(name or "")
        self._trial_input = ssl.MemoryBIO()
        self._connection = reader.wrap_bio(self._trial_input, ssl.MemoryBIO(), server_side=True)
        self._is_chosen = False

    def do_handshake(self) -> None:
        if not self._is_chosen:
            context = self._choose(self._read_name())
            self._incoming.write(self._received)
            self._connection = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
            self._is_chosen = True
        self._connection.do_handshake()

    def _read_name(self) -> str:
        """Raises SSLWantReadError until the client's first message is complete."""
        self._received += (data := self._incoming.read())
        self._trial_input.write(data)
        try:
            self._connection.do_handshake()
        except ssl.SSLWantReadError:
            raise
        except ssl.SSLError:  # The trial has no certificate, so it always ends like this.
            pass
        return self._names[0] if self._names else ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)
