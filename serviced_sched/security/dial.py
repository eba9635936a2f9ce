"""Opens a WebSocket to an agent, with a token that must reach no one else."""

from typing import Any, Literal

from websockets.asyncio.client import connect


class Dial(connect):
    """Opens a WebSocket. It follows no redirect, which would send the token to another address."""

    def __init__(
        self, url: str, secret: str, proxy: Literal[True] | None = None, **options: Any
    ) -> None:
        super().__init__(
            "ws" + url.removeprefix("http"),
            additional_headers={"Authorization": f"Bearer {secret}"} if secret else {},
            compression=None,
            ping_interval=None,  # A pong would wait behind the data for a slow reader.
            close_timeout=2,
            proxy=proxy,
            **options,
        )

    def process_redirect(self, exc: Exception) -> Exception:
        return exc
