"""The service's side of the launcher: asking about an account, and holding a worker as it."""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import attrs

from besgate.backend import Unavailable
from besgate.model import ServiceUnavailable, codec
from besgate.process.channel import Ineligible
from besgate.process.child import relay_output
from besgate.process.launcher import SOCKET
from besgate.process.login import Login

MAX_CHECKS = 16
"""How many accounts one process asks the launcher about at once."""

_VERDICT_SECONDS = 30
_MAX_REPLY = 32 * 1024 * 1024
_MAX_LOG_LINES = 200
_MAX_REMEMBERED = 10_000
_LOCAL_ACCOUNTS = (Path("/etc/passwd"), Path("/etc/group"))

Bind = Callable[[str, int], float | None]
"""Notes an account's uid, and gives its `Login.since`; or None until its former holder is gone."""


@attrs.frozen(eq=False)
class Launched:
    """A worker that runs as a user. The service cannot signal it, so the launcher does."""

    login: Login
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    relay: asyncio.Task[None]
    on_kill: contextlib.ExitStack = attrs.field(factory=contextlib.ExitStack)

    def kill(self) -> None:
        self.on_kill.close()

    async def wait(self) -> None:
        await self.relay


class LauncherClient:
    def __init__(self, recheck_interval: float, bind: Bind) -> None:
        os.set_inheritable(SOCKET, False)
        self._socket = socket.socket(fileno=os.dup(SOCKET))
        self._recheck_interval = recheck_interval
        self._checking = asyncio.Semaphore(MAX_CHECKS)
        self._verdicts: dict[str, tuple[float, asyncio.Task[Login | Exception]]] = {}
        self._bind, self._local_accounts = bind, list[int]()
        self._workers: set[Launched] = set()

    async def login(self, account: str) -> Login:
        """Raises `Ineligible`, or `Unavailable` if there is no telling."""
        # A change in these need not wait for the next check, as one in a name service must.
        if (local := [path.stat().st_ctime_ns for path in _LOCAL_ACCOUNTS]) != self._local_accounts:
            self._local_accounts = local
            self._verdicts.clear()
        until, check = self._verdicts.get(account, (0.0, None))
        if check is None or (check.done() and time.monotonic() > until):
            if len(self._verdicts) > _MAX_REMEMBERED:
                self._verdicts.clear()
            check = asyncio.create_task(self._check(account))
            self._verdicts[account] = time.monotonic() + self._recheck_interval, check
        verdict = check.result() if check.done() else await asyncio.shield(check)
        if isinstance(verdict, Exception):
            raise type(verdict)(*verdict.args)
        return verdict

    async def _check(self, account: str) -> Login | Exception:
        async with self._checking:
            try:
                with contextlib.ExitStack() as closing:
                    return (await self._ask(account, closing))[0]
            except (Ineligible, Unavailable) as error:
                return error

    async def start(self, account: str, job: int | None) -> Launched:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            login, output, tether = await self._ask(account, on_failure, theirs.fileno())
            reader, writer = await asyncio.open_connection(sock=ours, limit=_MAX_REPLY)
            on_failure.pop_all()
        fields = {"role": f"worker for {account}", "job": job}
        relay = relay_output(output, tether, fields, _MAX_LOG_LINES)
        self._workers.add(worker := Launched(login, reader, writer, relay))
        worker.on_kill.callback(self._workers.remove, worker)
        worker.on_kill.callback(asyncio.create_task(self._keep_checking(account)).cancel)
        worker.on_kill.callback(tether.transport.abort)
        worker.on_kill.callback(writer.transport.abort)
        return worker

    async def _keep_checking(self, account: str) -> None:
        while True:
            await asyncio.sleep(self._recheck_interval)
            with contextlib.suppress(Ineligible, Unavailable):
                await self.login(account)

    def _end_outdated(self, account: str, ids: tuple[int, ...]) -> None:
        """A process keeps the ids that it began with, whatever the account has lost since."""
        for worker in list(self._workers):
            if worker.login.user == account and worker.login.ids != ids:
                worker.kill()

    async def _bound(self, login: Login) -> Login:
        try:
            async with asyncio.timeout(_VERDICT_SECONDS):
                while (
                    since := await asyncio.to_thread(self._bind, login.user, login.ids[0])
                ) is None:
                    await asyncio.sleep(0.1)
        except ServiceUnavailable as error:
            raise Unavailable(str(error)) from None
        except TimeoutError:
            raise Unavailable(f"{login.user} has a new uid, which is still being seen to") from None
        return attrs.evolve(login, since=since)

    async def _ask(
        self, account: str, closing: contextlib.ExitStack, *channel: int
    ) -> tuple[Login, asyncio.StreamReader, asyncio.StreamWriter]:
        """The launcher's verdict, and the streams of the tether, which `closing` closes."""
        line = b""
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                output, tether = await asyncio.open_connection(sock=ours)
                closing.callback(tether.close)
                socket.send_fds(self._socket, [account.encode()], [theirs.fileno(), *channel])
            async with asyncio.timeout(_VERDICT_SECONDS):
                line = await output.readline()
            verdict = json.loads(line)
        except (OSError, ValueError) as error:
            cause = line.decode(errors="replace").strip() or type(error).__name__
            raise Unavailable(f"the launcher cannot check {account}: {cause}") from None
        self._end_outdated(account, tuple(verdict.get("ids", ())))
        if "refusal" in verdict:
            raise Ineligible(f"the account {account} may not run jobs: {verdict['refusal']}")
        return await self._bound(codec.load(verdict, Login)), output, tether
