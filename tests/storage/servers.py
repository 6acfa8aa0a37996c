"""A web server that serves a folder on the loopback address, and fails when it is told to."""

import http.client
import re
import socket
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit


class WebServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, handler=None):
        handler = handler or Handler
        super().__init__(("127.0.0.1", 0), lambda *given: handler(*given, directory=folder))
        self.url = self.top = f"http://127.0.0.1:{self.server_port}"
        self.options = {}
        self.heard = []
        """The whole text of each request."""
        self.requests = []
        """Each one's path and query, its range, and its Authorization header."""
        self.fault = lambda path: None
        """Gives a status, one with headers, "reset", "short", "hang", "whole" or None."""
        self.hanging, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def asked_for(self, part):
        return [request for request in self.requests if part in request[0]]

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append((self.path, asked, self.headers["Authorization"]))
        server.heard.append(f"{self.path}\n{self.headers}")
        fault = server.fault(self.path)
        if fault == "hang":
            server.hanging.set()
            server.released.wait()
        if fault in ("reset", "hang"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif isinstance(fault, int):
            self.send_error(fault)
        elif isinstance(fault, tuple):
            self.reply(*fault)
        else:
            self.serve(fault)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def serve(self, fault):
        asked, file = self.headers["Range"], Path(self.translate_path(self.path))
        if fault == "whole" or not asked or not file.is_file():
            super().do_GET()
        else:
            self._send_range(file, *map(int, re.findall(r"\d+", asked)), fault == "short")

    def _send_range(self, file, first, last, short):
        status = file.stat()
        with file.open("rb") as opened:
            opened.seek(first)
            data = opened.read(last + 1 - first)
        sent = f"{first}-{first + len(data) - 1}" if data else "*"
        self.send_response(206 if data else 416)
        self.send_header("Content-Range", f"bytes {sent}/{status.st_size}")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if short else data)
        self.close_connection = short

    def log_message(self, *arguments):
        pass


class ProxyHandler(Handler):
    """It passes requests on to the loopback address alone."""

    def serve(self, fault):
        url = urlsplit(self.path)
        connection = http.client.HTTPConnection("127.0.0.1", url.port)
        connection.request("GET", self.path.partition(url.netloc)[2], headers=self.headers)
        answer = connection.getresponse()
        self.reply(answer.status, dict(answer.getheaders()), answer.read())
        connection.close()
