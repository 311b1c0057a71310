"""How a tunnel begins: the relay says that it is there, hears a request, and replies.

Whatever comes before its first line is the noise of a login. Each message is a line of JSON, and
after them the pipes belong to the `multiplexer`.
"""

import json

from attrs import frozen

from besgate.model import codec

VERSION = 1
HELLO = b"besgate relay is listening\n"


@frozen(kw_only=True)
class RelayRequest:
    version: int = VERSION
    backend: str | None = None
    """A driver to use from now on."""
    stop: bool = False
    """Stop the service unless it has unfinished jobs, instead of reaching it."""
    may_hop: bool = True
    """Whether to go on by ssh, if the service is on another host."""


@frozen(kw_only=True)
class RelayReply:
    error: str | None = None
    unfinished: int = 0
    """After `stop`: how many jobs the service runs on for."""
    first_unfinished: tuple[int, ...] = ()


def encode(message: RelayRequest | RelayReply) -> bytes:
    return json.dumps(codec.dump(message)).encode() + b"\n"
