"""An HTTP proxy on loopback that adds latency and injects faults."""

import http.client
import socket
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THROTTLING_BODY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, http.client.HTTPException):  # either peer may be killed, which closes the connection
            super().handle()

    def log_message(self, *_):
        pass

    def forward_request(self):
        proxy = self.server
        body_size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(body_size)
        proxy.requests.append((self.command, self.path))
        fault = proxy.choose_fault(self.command, self.path)
        time.sleep(proxy.latency)
        if fault == "stall":
            self.rfile.read(1)  # returns when the client disconnects
        if fault == "stall" or len(body) < body_size:
            raise ConnectionAbortedError
        if fault == "throttle":
            return self.write_response(503, [("Content-Length", len(THROTTLING_BODY))], THROTTLING_BODY)
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body or None, headers)
            response = upstream.getresponse()
            content = response.read()
        if fault == "cut" and content:
            self.write_response(response.status, [("Content-Length", len(content))], content[: len(content) // 2])
        if fault in ("cut", "drop-response"):
            raise ConnectionAbortedError
        headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
        self.write_response(response.status, headers + [("Content-Length", len(content))] * response.chunked, content)

    def write_response(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
            self.server.response_sizes.append(len(content))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


class FaultProxy(ThreadingHTTPServer):
    """Forwards to `upstream_port` while it is used as a context manager.

    Attributes:
        latency: The seconds added to each request.
        choose_fault: Maps a request's method and path to None, or to `throttle` (HTTP 503), `stall` (no response),
            `cut` (half of the response) or `drop-response` (the request takes effect, and the connection closes).
        requests: The method and path of each request.
        response_sizes: The bytes in each response body.
    """

    request_queue_size = socket.SOMAXCONN

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.upstream_port = upstream_port
        self.latency = 0.0
        self.choose_fault = lambda method, path: None
        self.requests, self.response_sizes = [], []
        self.endpoint_url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
