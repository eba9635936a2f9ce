"""Which agent to call, and with what token."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from serviced_sched.model.errors import BadInput

DEFAULT_LISTEN = "127.0.0.1:4980"
_XDG_DEFAULTS = {"XDG_STATE_HOME": ".local/state", "XDG_DATA_HOME": ".local/share"}


class Target(NamedTuple):
    server: str
    token: str


def xdg_folder(variable: str) -> Path:
    base = os.environ.get(variable) or Path.home() / _XDG_DEFAULTS[variable]
    return Path(base) / "serviced-sched"


def local_cluster_file() -> Path:
    """Where a running `up` leaves its address and token."""
    return xdg_folder("XDG_STATE_HOME") / "up.json"


def locate(server: str | None, token: str | None) -> Target:
    """Arguments, then the environment, then a running `up`, then an agent's default address."""
    server = server or os.environ.get("SERVICED_SCHED_SERVER")
    token = token or os.environ.get("SERVICED_SCHED_TOKEN")
    local = _local_cluster()
    url = _as_url(server or (local.server if local else DEFAULT_LISTEN))
    # `up`'s token goes to `up` alone.
    if not token and local and url == local.server:
        token = local.token
    return Target(url, checked_token(token) if token else "")


def checked_token(token: str) -> str:
    token = token.strip()
    if not token or not token.isascii() or not token.isprintable():
        raise BadInput(
            "a token is one line of printable ASCII; make one with `openssl rand -hex 24`"
        )
    return token


def _local_cluster() -> Target | None:
    try:
        saved = json.loads(local_cluster_file().read_bytes())
        return Target(saved["server"], saved["token"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _as_url(server: str) -> str:
    server = server.strip().rstrip("/")
    return server if "://" in server else f"http://{server}"
