"""Passes connections on to a port of this machine, and cuts one of them."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, listener: socket.socket, port: int, cut_after: int) -> None:
        self._listener, self._port, self._cut_after = listener, port, cut_after
        self.has_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        copied = 0
        with source, contextlib.suppress(OSError):
            while piece := source.recv(65536):
                if (copied := copied + len(piece)) > self._cut_after and not self.has_cut:
                    self.has_cut = True
                    break
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_RDWR)
