"""The connection alone, in front of an app that sends each body back."""

import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from corral.api.middleware import connection
from tests.support import wait_for

GET = b"GET / HTTP/1.1\r\nhost: a\r\n"
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;

class Client {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var sized = BodyPublishers.ofString("sized");
        var chunked = BodyPublishers.fromPublisher(BodyPublishers.ofString("chunked"));
        for (var body : java.util.List.of(sized, chunked)) {
            var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


async def echo(scope, receive, send):
    while scope["path"] == "/wait" and (await receive())["type"] != "http.disconnect":
        pass
    with suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/refuse" else await Request(scope, receive).body()
        await Response(body)(scope, receive, send)


@pytest.fixture(scope="module")
def server():
    options = {"lifespan": "off", "log_config": None, "ws": "none", "timeout_keep_alive": 60}
    server = uvicorn.Server(uvicorn.Config(echo, http=connection.Connection, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.address = listener.getsockname()
        server.url = "http://{}:{}/".format(*server.address)
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            wait_for(lambda: server.started)
            yield server
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def connect(server):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(server.address, timeout=9))
    wait_for(lambda: not server.server_state.connections)


def all_that_comes(client):
    received = b""
    with suppress(ConnectionResetError):
        while data := client.recv(2**16):
            received += data
    return received


def test_a_silent_connection_is_closed(server, connect, monkeypatch):
    monkeypatch.setattr(server.config, "timeout_keep_alive", 0.1)
    assert all_that_comes(connect()) == b""


@pytest.mark.parametrize(
    "start",
    [GET + b"slow: ", b"POST /refuse HTTP/1.1\r\nhost: a\r\ncontent-length: 999999\r\n\r\n"],
)
def test_trickling_does_not_put_the_deadline_off(connect, monkeypatch, start):
    monkeypatch.setattr(connection, "HEADER_SECONDS", 0.3)
    (client := connect()).sendall(start)
    with pytest.raises(ConnectionError):
        wait_for(lambda: client.sendall(b"a"), seconds=9)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (GET + b"long: " + b"a" * connection.MOST_HEADER_BYTES, b"32 KiB"),
        (GET + b"long: " + b"a" * connection.MOST_HEADER_BYTES + b"\r\n\r\n", b"32 KiB"),
        (GET + b"a: b\r\n" * (connection.MOST_HEADERS + 2), b"128 headers"),
        (GET + b"transfer-encoding: chunked\r\n\r\n0\r\n" + b"a: b\r\n" * 200, b"128 headers"),
        ((GET + b"\r\n") * 500, b"16 requests"),
        (b"CONNECT localhost:1 HTTP/1.1\r\nhost: a\r\n\r\n", b"not HTTP"),
        (b"GET / HTTP/1.1\r\n\r\n", b"Host header"),
    ],
    ids=["endless", "long", "many", "trailers", "pipelined", "tunnel", "no host"],
)
def test_what_is_over_a_limit_is_refused(connect, sent, cause):
    (client := connect()).sendall(sent)
    assert cause in all_that_comes(client)


def test_a_request_learns_that_its_client_left_though_another_is_behind_it(server, connect):
    (client := connect()).sendall(b"GET /wait HTTP/1.1\r\nhost: a\r\n\r\n" * 2)
    wait_for(lambda: server.server_state.tasks)
    client.close()
    wait_for(lambda: not server.server_state.tasks)


def test_the_oldest_idle_connection_makes_way(server, connect, monkeypatch):
    monkeypatch.setattr(connection, "MOST_IDLE_BYTES", 2**16)
    with closing(HTTPConnection(*server.address, timeout=9)) as busy:
        busy.request("POST", "/", headers={"content-length": 2})
        wait_for(lambda: server.server_state.tasks)
        oldest, *_, newest = [connect() for _ in range(9)]
        assert all_that_comes(oldest) == b""
        newest.sendall(GET + b"\r\n")
        assert newest.recv(12) == b"HTTP/1.1 200"
        busy.send(b"Hi")
        assert busy.getresponse().read() == b"Hi"


def test_a_client_that_reads_nothing_is_cut_off(server, connect, monkeypatch):
    monkeypatch.setattr(connection, "STALLED_SECONDS", 0.1)
    size = 2**25
    (client := connect()).sendall(
        b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % size
    )
    client.sendall(bytes(size))
    wait_for(lambda: not server.server_state.connections)
    assert 0 < len(all_that_comes(client)) < size


@pytest.mark.parametrize("framing", [(), ("-H", "transfer-encoding: chunked")], ids=str)
@pytest.mark.parametrize("size", [9, 2**21])
def test_curl_may_offer_http2(server, framing, size):
    body = b"a" * size
    command = ["curl", "-sS", "--http2", *framing, "--data-binary", "@-", server.url, server.url]
    assert subprocess.run(command, input=body, capture_output=True).stdout == 2 * body


@pytest.mark.skipif(not shutil.which("javac"), reason="It needs a JDK.")
def test_javas_default_client_can_post(server, tmp_path):
    (source := tmp_path / "Client.java").write_text(JAVA_CLIENT)
    assert subprocess.check_output(["java", source, server.url]).split() == [b"sized", b"chunked"]
