"""A worker process: it runs each request in a thread, so that a slow call holds up no other."""

import contextlib
import json
import logging
import os
import pkgutil
import signal
import sys
import threading
import typing
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from besgate.backend import Backend, BackendError, Forwarder, Rejected
from besgate.backend.drivers import open_backend
from besgate.jobdir import roots
from besgate.model import Job, codec
from besgate.process import channel
from besgate.process.channel import Failure, Setup
from besgate.process.logs import become_child
from besgate.worker import directories, files, forwarding, staging  # noqa: F401 (preloaded)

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
            task = pkgutil.resolve_name(request["task"])
            task = forwarding.REPLACEMENTS.get(task, task) if setup.forwards else task
            if (packed := channel.pack(result := _perform(task, backends, request, raw))) is None:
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
    if backends:  # the first load takes as long as hundreds, and no submission should wait for it
        codec.load({"executable": "true"}, Job)
    roots.site_mode = setup.site_mode
    staging.on_staged = lambda size, inward: send({"staged": size, "inward": inward})
    with contextlib.suppress(ConnectionError):
        while (line := requests.readline()).endswith(b"\n"):
            request = json.loads(line)
            raw = [requests.read(request["bytes"])] if "bytes" in request else []
            threading.Thread(target=answer, args=[request, raw]).start()
    # Whatever is under way, the engine recovers from it as it would from a crash.
    os.killpg(os.getpid(), signal.SIGKILL)


def _perform(
    task: Callable[..., Any], backends: Mapping[str, Any], request: dict[str, Any], raw: list[bytes]
) -> object:
    def load(value: Any, kind: Any) -> Any:
        if kind == Forwarder[Any] and value not in backends:
            raise Rejected(f"the backend {value!r} that forwarded the job is not configured")
        is_backend = kind in (Backend[Any], Forwarder[Any])
        return backends[value] if is_backend else codec.load(value, kind)

    kinds, result_kind = _types(task)
    arguments = list(map(load, request["arguments"], kinds))
    if raw:  # it is taken out, so as not to be kept for as long as the task runs
        arguments.append(channel.unpack(raw.pop(), kinds[len(arguments)]))
    if task.__qualname__ != task.__name__:  # the driver has its own version of a method
        task = getattr(arguments.pop(0), task.__name__)
    result = task(*arguments)
    return tuple(result) if typing.get_origin(result_kind) in channel.BATCHES else result


@cache
def _types(task: Callable[..., Any]) -> tuple[list[Any], Any]:
    """Of its parameters, with a method's backend first, and of its result."""
    *kinds, result = typing.get_type_hints(task).values()
    owners: dict[str, list[Any]] = {"Backend": [Backend[Any]], "Forwarder": [Forwarder[Any]]}
    return [*owners.get(task.__qualname__.partition(".")[0], ()), *kinds], result


if __name__ == "__main__":
    main(sys.argv[1])
