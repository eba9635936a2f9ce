"""Reads the addresses, tokens and files that say which agent to call."""

import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput

DEFAULT_PORT = 4980
DEFAULT_LISTEN = f"127.0.0.1:{DEFAULT_PORT}"
SERVER_VARIABLE = "SERVICED_SCHED_SERVER"
CONTEXT_VARIABLE = "SERVICED_SCHED_CONTEXT"
CA_VARIABLE = "SERVICED_SCHED_CA_FILE"
_TOKEN_VARIABLE = "SERVICED_SCHED_TOKEN"
_TOKEN_FILE_VARIABLE = "SERVICED_SCHED_TOKEN_FILE"
OVERRIDING_VARIABLES = (
    SERVER_VARIABLE,
    CONTEXT_VARIABLE,
    _TOKEN_VARIABLE,
    _TOKEN_FILE_VARIABLE,
    CA_VARIABLE,
)
HOST_PATTERN = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"

Servers = str | Sequence[str]  # A text may hold several addresses, with commas between them.

_MAX_SERVERS = 32
_XDG_DEFAULTS = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}
_SERVER = re.compile(
    rf"(?:(?P<scheme>https?)://)?(?P<host>{HOST_PATTERN}|\[[\da-f:.]+\])"
    r"(?::(?P<port>\d{1,5}))?(?P<path>/[\w.~%/-]*)?",
    re.ASCII | re.IGNORECASE,
)


class ServerAndToken(NamedTuple):
    server: str
    token: str


def read_text(path: Path, limit: limits.Limit = limits.SMALL_FILE_SIZE) -> str:
    """Reads a token, key or settings file, allowing a byte order mark and Windows line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(limit.most + 1)
        limit.check(len(data), str(path))
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except OSError as error:
        fix = "run as a user who may" if isinstance(error, PermissionError) else "check the path"
        raise BadInput(f"{path}: cannot be read: {error.strerror}; {fix}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: is not UTF-8 text; save it as UTF-8") from None


def read_token(path: Path) -> str:
    return check_token_text(read_text(path), str(path))


def check_token_text(token: str, where: str) -> str:
    token = token.strip()
    if not token or not token.isascii() or not token.isprintable():
        raise BadInput(
            f"{where}: a token is one line of printable ASCII; make one with `openssl rand -hex 24`"
        )
    return token


def xdg_folder(variable: str) -> Path:
    base = os.environ.get(variable) or Path.home() / _XDG_DEFAULTS[variable]
    return Path(base) / "serviced-sched"


def local_cluster_file() -> Path:
    """Returns the file in which a running `up` saves its address and token."""
    return xdg_folder("XDG_STATE_HOME") / "up.json"


def find_named_server(server: Servers | None) -> Servers | None:
    """Returns the addresses that the user gave as an argument or a variable, if any."""
    # An empty argument is probably a script's unset variable. It must cause an error, and must not
    # select a different cluster.
    if server is not None:
        return server
    return os.environ.get(SERVER_VARIABLE) or None


def server_urls(servers: Servers, scheme: str) -> tuple[str, ...]:
    """Returns the URL of each address. `scheme` is for those that have none."""
    addresses = servers.split(",") if isinstance(servers, str) else servers or [""]
    if len(addresses) > _MAX_SERVERS:
        raise BadInput(f"server: give at most {_MAX_SERVERS} addresses")
    return tuple(dict.fromkeys(_as_url(address, scheme) for address in addresses))


def find_ca_file(ca_file: str | os.PathLike[str] | None = None) -> Path | None:
    return Path(ca_file) if ca_file else _path_from_variable(CA_VARIABLE)


def token_in_environment() -> str:
    if path := token_file_in_environment():
        try:
            return read_token(path)
        except BadInput as error:
            raise BadInput(f"{_TOKEN_FILE_VARIABLE}: {error}") from None
    token = os.environ.get(_TOKEN_VARIABLE)
    return check_token_text(token, _TOKEN_VARIABLE) if token else ""


def token_file_in_environment() -> Path | None:
    """Returns the token file that the environment names, unless it holds a token too.

    The token wins because it is usually set for one command, while the file is exported for all.
    """
    return None if os.environ.get(_TOKEN_VARIABLE) else _path_from_variable(_TOKEN_FILE_VARIABLE)


def find_running_up() -> ServerAndToken | None:
    try:
        saved = json.loads(local_cluster_file().read_bytes())
        # A killed `up` leaves its file behind, and another program may now listen on its port.
        os.kill(saved["pid"], 0)
        return ServerAndToken(saved["server"], saved["token"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def bad_address_error(server: str) -> BadInput:
    return BadInput(f"server: {server!r} is not an address; write it like host:{DEFAULT_PORT}")


def _path_from_variable(variable: str) -> Path | None:
    """Reads a path as an agent does. An environment file may leave a CR or an unexpanded ~."""
    text = os.environ.get(variable)
    return Path(os.path.expanduser(text.strip())) if text else None  # noqa: PTH111


def _as_url(server: str, scheme: str) -> str:
    found = _SERVER.fullmatch(server.strip())
    if not found or not 0 < int(found["port"] or DEFAULT_PORT) < 65536:
        raise bad_address_error(server)
    port = found["port"] or ("" if found["scheme"] else DEFAULT_PORT)
    url = f"{found['scheme'] or scheme}://{found['host']}{f':{port}' if port else ''}"
    return url.lower() + (found["path"] or "").rstrip("/")
