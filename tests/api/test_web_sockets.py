"""The server's end of a WebSocket."""

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol

import pytest
from fastapi import WebSocket

from serviced_sched.api.web_sockets import AcceptedSocket
from serviced_sched.client.debug_link import Disconnected


def test_a_connection_that_broke_while_reading_was_paused_is_a_disconnection():
    async def receive_as_uvicorn_does():
        context, loop = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), asyncio.get_running_loop()
        transport = SSLProtocol(loop, asyncio.Protocol(), context, None)._get_app_transport()
        transport.close()
        transport.close()
        transport.resume_reading()

    socket = WebSocket({"type": "websocket"}, receive_as_uvicorn_does, None)
    with pytest.raises(Disconnected):
        asyncio.run(AcceptedSocket(socket).receive())
