"""A worker process: it runs each request in a thread, so that a slow call holds up no other."""

import contextlib
import json
import logging
import os
import sys
import threading
import typing
from typing import Any

from besgate.backend import BackendError
from besgate.model import codec
from besgate.worker import channel
from besgate.worker.channel import Failure
from besgate.worker.tasks import Setup, Tasks

log = logging.getLogger("besgate.worker")


def main(role: str) -> None:
    parent = channel.become_child(role)
    requests = parent.makefile("rb")
    sending = threading.Lock()

    def send(message: bytes) -> None:
        with sending, contextlib.suppress(OSError):
            parent.sendall(message)

    def answer(request: dict[str, Any]) -> None:
        try:
            reply = channel.encode({"id": request["id"], "result": _perform(tasks, request)})
        except Exception as error:
            if not isinstance(error, BackendError):
                log.exception("%s failed", request["task"])
            reply = channel.encode({"id": request["id"], "failure": Failure.of(error)})
        send(reply)

    setup = channel.read_settings(requests.readline(), Setup)
    tasks = Tasks(setup, wake=lambda backend: send(channel.encode({"wake": backend})))
    with contextlib.suppress(ConnectionError):
        while (line := requests.readline()).endswith(b"\n"):
            threading.Thread(target=answer, args=[json.loads(line)]).start()
    os._exit(0)  # whatever is under way, the engine recovers from it as it would from a crash


def _perform(tasks: Tasks, request: dict[str, Any]) -> object:
    task = getattr(tasks, request["task"])
    kinds = [kind for name, kind in typing.get_type_hints(task).items() if name != "return"]
    return task(*(codec.load(*pair) for pair in zip(request["arguments"], kinds, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1])
