"""Secrets. No call returns a value."""

from base64 import b64encode
from typing import Any

from serviced_sched.client.connection import Connection, segment


class SecretCalls(Connection):
    def secrets(self) -> Any:
        return self._call("GET", "/v1/secrets")

    def set_secret(self, app: str, name: str, value: str | bytes, *, force: bool = False) -> Any:
        return self._call("POST", _path(app, name), json={**_body(value), "force": force})

    def compare_secret(self, app: str, name: str, value: str | bytes) -> Any:
        return self._call("POST", f"{_path(app, name)}/compare", json=_body(value))

    def remove_secret(self, app: str, name: str) -> Any:
        return self._call("POST", f"{_path(app, name)}/remove")

    def rekey_secrets(self) -> Any:
        return self._call("POST", "/v1/secrets/rekey")


def _body(value: str | bytes) -> dict[str, str]:
    return {"value": value} if isinstance(value, str) else {"base64": b64encode(value).decode()}


def _path(app: str, name: str) -> str:
    return f"/v1/secrets/{segment(app, 'app')}/{segment(name, 'secret')}"
