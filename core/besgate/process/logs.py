"""The log of all the service's processes, and what a child process does first.

What a call passes as `extra` becomes fields. Messages may hold anyone's text, so the format
itself keeps an entry to its line, and no caller has to.
"""

import ctypes
import gc
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

_MAX_TEXT = 4000
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "time", "level"}
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Formatter(logging.Formatter):
    """JSON, or text on a terminal."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role, self._as_text = role, sys.stderr.isatty()

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        entry = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage()[:_MAX_TEXT],
            **{k: v for k, v in vars(record).items() if k not in _NOT_EXTRA and v is not None},
        }
        if record.exc_info:
            whole, half = self.formatException(record.exc_info), _MAX_TEXT
            cut = whole if len(whole) <= 2 * half else f"{whole[:half]}\n...\n{whole[-half:]}"
            entry["traceback"] = cut
        return _text(entry) if self._as_text else json.dumps(entry, default=str)


def _text(entry: dict[str, Any]) -> str:
    head = "{} {} {}: {}".format(*map(entry.pop, ("time", "level", "role", "message")))
    traceback = str(entry.pop("traceback", "")).splitlines()
    fields = (f"{name}={json.dumps(value, default=str)}" for name, value in entry.items())
    return "\n    | ".join(map(_escaped, (" ".join((head, *fields)), *traceback)))


def _escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def handler_for(role: str) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role))
    return handler


def log_as(role: str, level: str = "info") -> None:
    """For the whole process, with the warnings and crashes that Python would print by itself."""
    logging.basicConfig(level=logging.WARNING, handlers=[handler_for(role)], force=True)
    logging.getLogger("besgate").setLevel(_LEVELS[level])
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: log.error("the process has failed", exc_info=error)
    threading.excepthook = lambda it: log.error("a thread has failed", exc_info=it.exc_value)
    sys.unraisablehook = lambda it: log.error("a clean-up has failed", exc_info=it.exc_value)


def pass_on(line: bytes, fields: Mapping[str, object]) -> None:
    """Log a line of a worker's output. It may be its user's text, and so can set no field."""
    text = line.decode(errors="replace").removesuffix("\n")
    try:
        entry = json.loads(text)
        level, text = _LEVELS[entry["level"]], str(entry["message"])
        if "traceback" in entry:
            fields = {**fields, "traceback": str(entry["traceback"])[: 3 * _MAX_TEXT]}
    except (ValueError, TypeError, LookupError, RecursionError):
        level = logging.WARNING
    log.log(level, "%s", text, extra=fields)


def become_child(role: str) -> socket.socket:
    """Set up the log and the memory, and take over standard input as the socket to the parent.

    A child exits the moment that closes, so no process outlives the one that started it.
    """
    log_as(role)
    gc.set_threshold(50_000)
    gc.freeze()  # what the imports made will stay, so no collection need look at it
    _give_large_buffers_back()
    parent = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return parent


def _give_large_buffers_back() -> None:
    """By itself glibc keeps what a large poll has freed, which is a sixth of all our memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            mallopt(option, 4 * 1024 * 1024)
