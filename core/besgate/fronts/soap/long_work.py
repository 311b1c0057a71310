"""Reading a large request and writing a long reply, on threads, so that nobody else waits."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

SMALL_REQUEST = 16 * 1024
"""Bytes that are read in a few milliseconds at worst, and mostly sooner than a thread answers."""
_BLOCK = 64 * 1024

# Not the loop's own threads, which commit jobs: a request is parsed before its caller is known.
_THREADS = ThreadPoolExecutor(3, "soap")


async def run(is_long: bool, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    if is_long:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
    return work(*arguments)


async def encode(pieces: Iterable[str], is_long: bool = False) -> list[bytes]:
    """The text as UTF-8, in blocks. It is long if there is more of it than one block."""
    rest = iter(pieces)
    blocks = [first := await run(is_long, _block, rest)]
    if len(first) >= _BLOCK:
        blocks += await run(True, lambda: list(iter(lambda: _block(rest), b"")))
    return blocks


def _block(pieces: Iterator[str]) -> bytes:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _BLOCK:
            break
    return "".join(taken).encode()
