"""Stands between two services, where it counts requests and spoils them on demand."""

import contextlib
import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.service import free_port


class Proxy:
    def __init__(self, port):
        self.far_port, self._port = port, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.requests = []
        """Each one's method, path and body, as one piece of text."""
        self.lose_request = self.lose_reply = None
        """Text. The next request that holds it is cut off, before or after it has its effect."""
        self.meanwhile = lambda: None
        """What happens just before it is cut off."""
        self.busy = {}
        """Text, and how many more requests that hold it get a 503 in place of their effect."""
        self.rewrite = {}
        """Of replies: bytes, and what replaces them."""
        self.flowing = threading.Event()
        """Clear it, and requests hang."""
        self.flowing.set()
        self._listen()

    def _listen(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), _Handler)
        self._server.proxy = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    @contextlib.contextmanager
    def down(self):
        self.close()
        try:
            yield
        finally:
            self._listen()

    def count(self, text):
        return sum(text in request for request in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        pieces = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
        return b"".join(pieces)

    def _is_lost(self, fault, request):
        proxy = self.server.proxy
        if is_lost := (getattr(proxy, fault) or "\0") in request:
            setattr(proxy, fault, None)
            proxy.meanwhile()
            self.connection.shutdown(socket.SHUT_RDWR)
        return is_lost

    def _relay(self):
        proxy, body = self.server.proxy, self._body()
        proxy.requests.append(request := f"{self.command} {self.path} {body!r}")
        proxy.flowing.wait()
        if self._is_lost("lose_request", request):
            return
        for text, left in proxy.busy.items():
            if left and text in request:
                proxy.busy[text] -= 1
                self.send_response_only(503)
                self.end_headers()
                return
        headers = {k: v for k, v in self.headers.items() if k.lower() != "transfer-encoding"}
        far = http.client.HTTPConnection("127.0.0.1", proxy.far_port)
        with contextlib.closing(far), contextlib.suppress(OSError):
            far.request(self.command, self.path, body, headers)
            content = (reply := far.getresponse()).read()
            if self._is_lost("lose_reply", request):
                return
            for old, new in proxy.rewrite.items():
                content = content.replace(old, new)
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("content-length", len(content))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _relay  # noqa: N815
