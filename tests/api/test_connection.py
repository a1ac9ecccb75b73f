import socket
import threading

import pytest
import uvicorn
from starlette.responses import Response

from corral.api.connection import Connection
from tests.support import wait_for


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nhost: loc"])
def test_a_connection_that_makes_no_request_is_closed(sent):
    config = uvicorn.Config(
        Response(),
        http=Connection,
        timeout_keep_alive=0.1,
        lifespan="off",
        log_config=None,
        ws="none",
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            wait_for(lambda: server.started)
            with socket.create_connection(listener.getsockname(), timeout=5) as client:
                client.sendall(sent)
                assert client.recv(1) == b""
        finally:
            server.should_exit = True
            thread.join()
