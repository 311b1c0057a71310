"""The far end of a tunnel: it joins each of the client's connections to the personal service.

One runs for every command, so it loads none of the service's own code.
"""

import asyncio
import json
import os
import signal
import socket
import sys
from typing import NoReturn

from besgate.client import handshake
from besgate.client.handshake import RelayReply, RelayRequest
from besgate.client.multiplexer import Multiplexer
from besgate.model import BesgateError, ConfigError, codec
from besgate.personal.locate import Locator, check_settings

_MAX_NAMED = 10


def main() -> NoReturn:
    sys.stdout.buffer.write(handshake.HELLO)
    sys.stdout.buffer.flush()
    try:
        finder, reply = _obey(sys.stdin.buffer.readline())
    except (BesgateError, OSError) as error:
        _reply(RelayReply(error=f"on {socket.gethostname()}: {error}"))
        sys.exit(1)
    _reply(reply)
    asyncio.run(_relay(finder))


def _obey(line: bytes) -> tuple[Locator, RelayReply]:
    if not line:
        sys.exit()  # the client has gone already
    request = codec.load(json.loads(line), RelayRequest, ignore_unknown=True)
    if request.version != handshake.VERSION:
        raise ConfigError("besgate is too far from the client's version; install the same on both")
    finder = Locator(may_hop=request.may_hop)
    if request.backend:
        from besgate.personal.config import choose_driver

        if choose_driver(request.backend):
            check_settings()
            finder.stop()
    if request.stop:
        jobs = finder.disconnect()
        return finder, RelayReply(unfinished=len(jobs), first_unfinished=jobs[:_MAX_NAMED])
    finder.dial().close()
    return finder, RelayReply()


def _reply(reply: RelayReply) -> None:
    sys.stdout.buffer.write(handshake.encode(reply))
    sys.stdout.buffer.flush()


async def _relay(finder: Locator) -> NoReturn:
    async def dial() -> socket.socket:
        try:
            return await asyncio.to_thread(finder.dial)
        except Exception:
            os._exit(1)  # the client starts another relay, whose reply gives the reason

    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    await Multiplexer(reader, pipe).run(dial)
    os._exit(0)  # without waiting for a thread that is still looking for the service


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the client needs us to cancel its job
    main()
