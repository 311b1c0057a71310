"""The users' own server: it takes their webhooks, and gives their jobs' inputs."""

import contextlib
import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "let-me-read"


class Receiver(ThreadingHTTPServer):
    def __init__(self, evidence):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.evidence, self.failing = evidence, False
        self.highest = {}
        """The number of an event, by account."""

    @contextlib.contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever).start()
            try:
                yield self
            finally:
                self.shutdown()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # its sender was killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401)
        return self._reply(200, f"input of {self.path.rpartition('/')[2]}\n".encode())

    def do_POST(self):
        body = self.rfile.read(size := int(self.headers["Content-Length"] or 0))
        if self.server.failing or not 0 < len(body) == size:
            return self._reply(503)
        account, event = self.path.rpartition("/")[2], json.loads(body)["data"]
        notification = {"account": account, "event": event, "at": time.time()}
        self.server.evidence.note("notifications", notification)
        self.server.highest[account] = max(self.server.highest.get(account, 0), event["number"])
        return self._reply(200)

    def _reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
