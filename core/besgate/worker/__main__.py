"""A worker process: it runs each request in a thread, so that a slow call holds up no other."""

import contextlib
import importlib
import json
import logging
import os
import signal
import sys
import threading
import typing
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from besgate.backend import BackendError
from besgate.backend.drivers import open_backend
from besgate.model import codec
from besgate.process import channel
from besgate.process.channel import Failure, Setup, TaskContext
from besgate.process.logs import become_child
from besgate.worker import forwarding, tasks  # noqa: F401 (so that no first call waits for it)

log = logging.getLogger("besgate.worker")


def main(role: str) -> None:
    parent = become_child(role)
    requests = parent.makefile("rb")
    sending = threading.Lock()

    def send(message: dict[str, Any], raw: bytes = b"") -> None:
        line = channel.encode_briefly(message)
        with sending, contextlib.suppress(OSError):
            parent.sendall(line)
            parent.sendall(raw)

    def answer(request: dict[str, Any], raw: list[bytes]) -> None:
        try:
            task = getattr(importlib.import_module(request["module"], __package__), request["task"])
            task = forwarding.REPLACEMENTS.get(task, task) if setup.forwards else task
            if (packed := channel.pack(result := _perform(task, context, request, raw))) is None:
                send({"id": request["id"], "result": result})
            else:
                send({"id": request["id"], "bytes": len(packed)}, packed)
        except Exception as error:
            if not isinstance(error, BackendError):
                log.exception("%s failed", request["task"])
            send({"id": request["id"], "failure": Failure.of(error)})

    setup = channel.read_settings(requests.readline(), Setup)
    backends = {
        name: open_backend(name, table, partial(send, {"wake": name}))
        for name, table in setup.backends.items()
    }
    context = TaskContext(
        backends, setup.site_mode, lambda size, inward: send({"staged": size, "inward": inward})
    )
    with contextlib.suppress(ConnectionError):
        while (line := requests.readline()).endswith(b"\n"):
            request = json.loads(line)
            raw = [requests.read(request["bytes"])] if "bytes" in request else []
            threading.Thread(target=answer, args=[request, raw]).start()
    # Whatever is under way, the engine recovers from it as it would from a crash.
    os.killpg(os.getpid(), signal.SIGKILL)


def _perform(
    task: Callable[..., Any], context: TaskContext, request: dict[str, Any], raw: list[bytes]
) -> object:
    kinds = _parameter_types(task)
    arguments = list(map(codec.load, request["arguments"], kinds))
    if raw:  # it is taken out, so as not to be kept for as long as the task runs
        arguments.append(channel.unpack(raw.pop(), kinds[len(arguments)]))
    return task(context, *arguments)


@cache
def _parameter_types(task: Callable[..., Any]) -> list[Any]:
    hints = typing.get_type_hints(task)
    return [kind for name, kind in hints.items() if name != "return"][1:]  # less the context


if __name__ == "__main__":
    main(sys.argv[1])
