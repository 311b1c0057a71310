"""Writing a long reply on a thread, so that nobody else waits."""

from collections.abc import Iterable, Iterator

from besgate.fronts.serving import run
from besgate.hookspecs import RestCall

_BLOCK = 64 * 1024


async def encode(call: RestCall, pieces: Iterable[str], is_long: bool = False) -> list[bytes]:
    """The text as UTF-8, in blocks. It is long if there is more of it than one block."""
    rest = iter(pieces)
    blocks = [first := await run(call, is_long, _block, rest)]
    if len(first) >= _BLOCK:
        blocks += await call.in_thread(lambda: list(iter(lambda: _block(rest), b"")))
    return blocks


def _block(pieces: Iterator[str]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _BLOCK:
            break
    return "".join(taken).encode()
