"""Serves ranges of the files in a folder on the loopback address, each after a delay.

python benchmarks/slow_server.py FOLDER SECONDS

It prints its port. /counts gives the requests and the bytes so far, and its own CPU seconds.
"""

import asyncio
import functools
import json
import os
import re
import sys
import time

FOLDER, DELAY = sys.argv[1], float(sys.argv[2])
REQUEST = re.compile(rb"GET /([\w.-]+) (?:.*?\nRange: bytes=(\d+)-(\d+))?", re.DOTALL)
counts = {"requests": 0, "bytes": 0}


@functools.cache
def opened(name):
    return os.open(os.path.join(FOLDER, name), os.O_RDONLY)


def answer(name, first, last):
    if name == b"counts":
        return "200 OK", json.dumps({**counts, "cpu": time.process_time()}).encode()
    file, first, last = opened(name.decode()), int(first), int(last)
    data = os.pread(file, last + 1 - first, first)
    counts["requests"] += 1
    counts["bytes"] += len(data)
    sent = f"{first}-{first + len(data) - 1}/{os.fstat(file).st_size}"
    return f"206 Partial Content\r\nContent-Range: bytes {sent}", data


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            request, self.received = REQUEST.match(self.received).groups(), b""
            asyncio.get_running_loop().call_later(DELAY, self.send, request)

    def send(self, request):
        if not self.transport.is_closing():
            head, body = answer(*request)
            head = f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)


async def serve():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)  # It ends with the process that started it.


asyncio.run(serve())
