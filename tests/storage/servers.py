"""A web server that serves a folder on the loopback address, and fails when it is told to."""

import re
import socket
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WebServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *given: _Handler(*given, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """Each one's path and query, its range, and its Authorization header."""
        self.fault = lambda path: None
        """Gives a status, "reset", "short", "hang", "whole" or None."""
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


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        server.requests.append((self.path, asked, self.headers["Authorization"]))
        fault, file = server.fault(self.path), Path(self.translate_path(self.path))
        if fault == "hang":
            server.hanging.set()
            server.released.wait()
        if fault in ("reset", "hang"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault == "whole" or not asked or not file.is_file():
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
