"""The rules for names. Names are used unchanged in store keys, paths and container names."""

import re
from hashlib import sha256
from ipaddress import ip_address

DEFAULT_APP = "default"
DEFAULT_POOL = "default"
MAX_NAME_LENGTH = 63
# Host labels that Swarm's constraints test, and that no host needs to have.
SWARM_ROLE = "node.role"
SWARM_SYSTEM = "node.platform.os"

_DIGEST_LENGTH = 6
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_RUN_SUFFIX = re.compile(r"\.run-[1-9][0-9]{0,14}\Z")
_DNS_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def is_dns_name(text: str) -> bool:
    return _DNS_NAME.fullmatch(text) is not None


def is_host_address(text: str) -> bool:
    """Returns whether the text is a DNS name, or an IP address with no zone."""
    try:
        return ip_address(text) is not None and "%" not in text
    except ValueError:
        return is_dns_name(text)


def check_name(name: str) -> str:
    """Returns the name of an app, service, pool or volume. Raises ValueError if it is invalid."""
    return _check_against(name, _NAME, "letters, digits, - and _")


def check_host_name(name: str) -> str:
    return _check_against(name, _HOST_NAME, "letters, digits, dots, - and _")


def _check_against(name: str, pattern: re.Pattern[str], allowed: str) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a valid name; use up to {MAX_NAME_LENGTH} {allowed}, "
            "starting with a letter or digit"
        )
    return name


def service_key(app: str, name: str) -> str:
    return f"{app}.{name}"


def split_key(key: str) -> tuple[str, str]:
    app, _, name = key.partition(".")
    return app, name


# A run is stored as a service named NAME.run-N. No other service's name holds a dot.


def run_name(service: str, number: int) -> str:
    """Returns the name of a run, or its key if `service` is a key."""
    return f"{service}.run-{number}"


def is_run_key(key: str) -> bool:
    return key.count(".") == 2


def run_number(key: str) -> int:
    return int(key.rpartition("-")[2])


def parent_key(key: str) -> str:
    """Returns the key of the service that a run belongs to. Any other key is returned as it is."""
    return key.rpartition(".")[0] if is_run_key(key) else key


def parent_name(name: str) -> str:
    """Like `parent_key`, for a name within an app."""
    return name.partition(".")[0]


def split_run_name(text: str) -> tuple[str, int | None]:
    """Splits what a user typed, like `backup.run-3` or `shop.backup`, into a service and a run."""
    found = _RUN_SUFFIX.search(text)
    return (text[: found.start()], run_number(text)) if found else (text, None)


def check_stored_name(name: str) -> str:
    """Like `check_name`, but it also allows the name of a run."""
    check_name(_RUN_SUFFIX.sub("", name, count=1))
    return name


def valid_name(text: str, dots: bool = False) -> str:
    """Converts any text to a valid name. Only the names of hosts and tags may hold dots."""
    name = _replace_invalid(text, dots)
    return name if 0 < len(name) <= MAX_NAME_LENGTH else _with_digest(name, text)


def volume_name(path: str) -> str:
    """Returns a volume name for a path.

    Different paths get different names. The name depends only on this path, because a volume whose
    name changed would lose its data.
    """
    return path if valid_name(path) == path else _with_digest(_replace_invalid(path), path)


def _replace_invalid(text: str, dots: bool = False) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]" if dots else r"[^A-Za-z0-9_-]", "-", text).lstrip("-_.")


def _with_digest(name: str, original: str) -> str:
    digest = sha256(original.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH]
    stem = name[: MAX_NAME_LENGTH - _DIGEST_LENGTH - 1].rstrip("-")
    return f"{stem}-{digest}" if stem else digest
