"""Tokens."""

from collections.abc import Sequence
from typing import Any

from serviced_sched.client.connection import Connection, segment
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import check_name


class TokenCalls(Connection):
    def whoami(self) -> Any:
        return self._call("GET", "/v1/whoami")

    def tokens(self) -> Any:
        return self._call("GET", "/v1/tokens")

    def create_token(
        self, name: str, role: str, *, apps: Sequence[str] = (), expires: str | None = None
    ) -> Any:
        """`expires` is a duration like 30d, or an ISO 8601 time."""
        try:
            check_name(name)
        except ValueError as error:
            raise BadInput(str(error)) from None
        body = {"role": role, "apps": apps, "expires": expires}
        return self._call("POST", f"/v1/tokens/{name}", json=body)

    def revoke_token(self, name: str) -> Any:
        if "." in name:  # it must reach neither a URL nor a message
            raise BadInput("give the token's name, which is the part before its dot")
        return self._call("POST", f"/v1/tokens/{segment(name, 'token')}/revoke")
