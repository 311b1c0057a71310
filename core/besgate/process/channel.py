"""How the service's processes talk, by lines of JSON over a socket pair, and how that can fail.

The first line to a child is its settings. A line with the key `bytes` is followed by that many
bytes, which are a call's last argument or its result: a file's content as it is, or a batch as
lines that each hold a slice of it.
"""

import io
import itertools
import json
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from attrs import frozen

from besgate.backend import BackendError, Deferred, Rejected, Unavailable
from besgate.model import codec

T = TypeVar("T")

_MAX_MESSAGE = 4096
_SLICE = 1000
BATCHES = (tuple, Sequence, Iterable)
MAX_LINE = 256 * 1024 * 1024
_BRIEF = json.JSONEncoder(default=partial(codec.dump, defaults=False), separators=(",", ":"))


class Ineligible(Deferred):
    """The account gets no worker."""


class Missing(Rejected):
    """A file that was asked for is not there."""


_ERRORS = {kind.__name__: kind for kind in (Missing, Rejected, Deferred, Unavailable)}


@frozen
class Failure:
    """A `BackendError` on its way between processes."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = next(
            (name for name, known in _ERRORS.items() if isinstance(error, known)), "unknown"
        )
        return cls(kind, (str if isinstance(error, BackendError) else repr)(error)[:_MAX_MESSAGE])

    @property
    def in_doubt(self) -> bool:
        """Whether the call may have had its effect all the same."""
        return self.kind not in _ERRORS

    @property
    def error(self) -> BackendError:
        return _ERRORS.get(self.kind, BackendError)(self.message[:_MAX_MESSAGE])


@frozen
class Setup:
    """All that a worker is told of the configuration, since its user can read it."""

    backends: Mapping[str, Mapping[str, Any]]
    site_mode: bool
    forwards: bool = False


def encode(message: object) -> bytes:
    return json.dumps(codec.dump(message)).encode() + b"\n"


def encode_briefly(message: object) -> bytes:
    """As `encode`, but fields that have their default are left out."""
    return f"{_BRIEF.encode(message)}\n".encode()


def pack(value: object) -> bytes | None:
    """What follows the line, or None for a value that belongs in it.

    A poll can have a hundred thousand members, so a batch is never plain data all at once.
    """
    if isinstance(value, tuple | Iterator):
        members = iter(value)
        slices = iter(lambda: list(itertools.islice(members, _SLICE)), [])
        return b"".join(map(encode_briefly, slices))
    return value if isinstance(value, bytes) else None


def unpack(packed: bytes, kind: Any, decode: Callable[[str], Any] = json.loads) -> Any:
    if kind is bytes:
        return packed
    if typing.get_origin(kind) not in BATCHES:
        raise ValueError("a batch has come in place of one value")
    batch: Any = tuple[typing.get_args(kind)[0], ...]  # type: ignore[misc]
    load = partial(msgspec.convert, type=batch, dec_hook=lambda path, text: path(text))
    slices = (load(decode(line.decode())) for line in io.BytesIO(packed))
    return tuple(itertools.chain.from_iterable(slices))


def read_settings(line: bytes, kind: type[T]) -> T:
    if not line.endswith(b"\n"):
        sys.exit()  # the parent has gone already
    return codec.load(json.loads(line), kind)
