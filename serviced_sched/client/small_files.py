"""Reading a file that holds a token, a key or settings, as any editor may have saved it."""

import io
from pathlib import Path

from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput


def read_text(path: Path, limit: limits.Limit = limits.SMALL_FILE_SIZE) -> str:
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
    return checked_token(read_text(path), str(path))


def checked_token(token: str, where: str) -> str:
    token = token.strip()
    if not token or not token.isascii() or not token.isprintable():
        raise BadInput(
            f"{where}: a token is one line of printable ASCII; make one with `openssl rand -hex 24`"
        )
    return token
