"""A load generator that is cheap enough to share two cores with what it measures."""

import asyncio
import os
import pwd
import random
import re
import socket
import time
from typing import NamedTuple

import uvloop

CLIENTS = 16


class Target(NamedTuple):
    address: tuple[str, int] | str
    user: str | None = None
    """Whom to connect as: slurmrestd serves only the user that it runs as."""

    async def connect(self):
        if self.user is None:
            return await asyncio.open_connection(*self.address)
        account = pwd.getpwnam(self.user)
        with socket.socket(socket.AF_UNIX) as connection:
            os.setegid(account.pw_gid)
            os.seteuid(account.pw_uid)
            try:
                connection.connect(self.address)
            finally:
                os.seteuid(0)
                os.setegid(0)
            return await asyncio.open_unix_connection(sock=connection.dup())


def request(method, path, headers, body=""):
    headers = {"Host": "localhost", "Content-Length": len(body.encode()), **headers}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", body]).encode()


async def exchange(reader, writer, message, expected):
    """The reply must succeed, and have `expected`."""
    writer.write(message)
    head = await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
    assert head.split()[1].startswith(b"2"), head + body
    assert expected in body, body[:1000]


def measure(target, messages, expected, clients=CLIENTS):
    """Requests a second over kept connections, and how many there were."""
    messages, count = iter(messages), 0

    async def client():
        nonlocal count
        reader, writer = await target.connect()
        for message in messages:
            await exchange(reader, writer, message, expected)
            count += 1
        writer.close()

    async def all_clients():
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return count / (time.perf_counter() - began), count

    return uvloop.run(all_clients())


def at_random(messages, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield random.choice(messages)


async def poll(target, messages, clients, seconds):
    """Each client pauses for a tenth of a second between requests. Returns how many were made."""
    deadline = time.monotonic() + seconds

    async def client():
        (reader, writer), count = await target.connect(), 0
        while time.monotonic() < deadline:
            await exchange(reader, writer, next(messages), b'"state"')
            count += 1
            await asyncio.sleep(0.1)
        writer.close()
        return count

    return sum(await asyncio.gather(*(client() for _ in range(clients))))
