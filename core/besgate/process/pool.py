"""One process's workers: the service's own, and one for each account that has work."""

import asyncio
import contextlib
import itertools
import json
import logging
import typing
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, overload

from besgate.backend import BackendError, Forwarder, Unavailable
from besgate.config import Config
from besgate.model import InvalidRequest, codec
from besgate.process import channel
from besgate.process.channel import Failure, Ineligible, Setup
from besgate.process.child import Child
from besgate.process.launcher_client import Bind, Launched, LauncherClient
from besgate.process.login import Login, backend_of

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
OnBackend = Callable[Concatenate[Forwarder[Any], P], T]

_NONSENSE = (EOFError, ValueError, TypeError, LookupError, RecursionError)

_Replies = dict[int, asyncio.Future[dict[str, Any]]]
# A worker that takes longer than its calls to a scheduler can explain is hung.
_CALLS_PER_TASK = 4
_START_UP_SECONDS = 30
_types_of = cache(typing.get_type_hints)


def _storable(text: str) -> float | None:
    """A number that no column can hold becomes None, so one job's absurd usage spoils no poll. A
    whole one becomes an int, as a backend may have worked out a size or a time in floats."""
    number = int(text) if text.lstrip("-").isdecimal() else float(text)
    return None if not abs(number) < 2**63 else number if number % 1 else int(number)


_DECODER = json.JSONDecoder(parse_int=_storable, parse_float=_storable, parse_constant=_storable)


class Worker:
    def __init__(
        self,
        role: str,
        launch: Callable[[], Awaitable[Child | Launched]],
        setup: Setup,
        timeout: float | None,
        on_wake: Callable[[str], None] = lambda _: None,
        around_call: Callable[[], AbstractAsyncContextManager[None]] = contextlib.nullcontext,
        traffic: Counter[str] | None = None,
    ) -> None:
        """A call that takes longer than `timeout` ends the worker. `on_wake` gets the name of a
        backend whose jobs have changed, and `traffic` counts the bytes of users' files."""
        self._traffic = Counter[str]() if traffic is None else traffic
        self.broken = False
        """Since its last answer, it has failed to start or has ended during a call."""
        self._role, self._launch, self._setup = role, launch, setup
        self._timeout, self._on_wake, self._around_call = timeout, on_wake, around_call
        self._numbers = itertools.count()
        self._starting = asyncio.Lock()
        self._running: tuple[Child | Launched, _Replies, asyncio.Task[None]] | None = None

    @property
    def running(self) -> bool:
        return self._running is not None and not self._running[0].writer.is_closing()

    async def start(self) -> tuple[Child | Launched, _Replies]:
        async with self._starting:
            if self._running is None or not self.running:
                try:
                    child = await self._launch()
                except OSError as error:
                    raise Unavailable(f"cannot start the {self._role}: {error}") from None
                child.writer.write(channel.encode(self._setup))
                replies: _Replies = {}
                self._running = child, replies, asyncio.create_task(self._listen(child, replies))
            return self._running[:2]

    @overload
    async def call(
        self, task: OnBackend[P, T], backend: str, /, *arguments: P.args, **_: P.kwargs
    ) -> T: ...
    @overload
    async def call(self, task: Callable[P, T], /, *arguments: P.args, **_: P.kwargs) -> T: ...
    async def call(self, task: Callable[..., T], /, *arguments: object, **_: object) -> T:
        """Run a function, or a method of the named backend. Any failure is a `BackendError`."""
        try:
            async with self._around_call():
                reply = await self._exchange(task, *arguments)
        except Unavailable:  # from here or from the launcher: a scheduler's would be in a reply
            self.broken = True
            raise
        try:
            if "failure" in reply:
                raise codec.load(reply["failure"], Failure).error
            kind = _types_of(task)["return"]
            if "bytes" not in reply:
                return cast(T, b"" if kind is bytes else codec.load(reply.get("result"), kind))
            self._traffic["download"] += len(reply["bytes"]) if kind is bytes else 0
            return cast(T, channel.unpack(reply.pop("bytes"), kind, _DECODER.decode))
        except (InvalidRequest, *_NONSENSE) as error:
            raise BackendError(f"the {self._role} gave a malformed answer: {error}") from None

    async def _exchange(self, task: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        child, replies = await self.start()
        number, name = next(self._numbers), f"{task.__module__}:{task.__qualname__}"
        request = {"id": number, "task": name, "arguments": arguments}
        if (packed := channel.pack(arguments[-1]) if arguments else None) is not None:
            request |= {"arguments": arguments[:-1], "bytes": len(packed)}
            self._traffic["upload"] += len(packed) if packed is arguments[-1] else 0
        child.writer.write(channel.encode_briefly(request))
        child.writer.write(packed or b"")
        del packed  # which may be large, and is not to be kept until the reply
        replies[number] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._timeout):
                return await replies[number]
        except TimeoutError:
            child.kill()
            raise BackendError(f"the {self._role} did not answer, and was replaced") from None
        finally:
            del replies[number]

    async def _listen(self, child: Child | Launched, replies: _Replies) -> None:
        try:
            # A user can tamper with their own worker, so one that talks nonsense is simply ended.
            with contextlib.suppress(ConnectionError, *_NONSENSE):
                while line := await child.reader.readline():
                    message = _DECODER.decode(line.decode())
                    if "bytes" in message:
                        size = range(channel.MAX_LINE).index(message["bytes"])
                        message["bytes"] = await child.reader.readexactly(size)
                    if "wake" in message:
                        self._on_wake(str(message["wake"]))
                    elif "staged" in message:
                        way = "stage_in" if message["inward"] else "stage_out"
                        self._traffic[way] += max(int(message["staged"]), 0)
                    elif (reply := replies.get(message["id"])) and not reply.done():
                        self.broken = False
                        reply.set_result(message)
                    message = reply = None  # which would keep a large answer until the next
                    await asyncio.sleep(0)  # and one that never stops must not hold the loop
            if not child.writer.is_closing():
                log.warning("the %s has ended; another starts when it is needed", self._role)
        finally:
            child.kill()
            for reply in replies.values():
                if not reply.done():
                    self.broken = True
                    reply.set_exception(BackendError(f"the {self._role} ended during the call"))

    def kill(self) -> None:
        if self._running:
            self._running[0].kill()

    async def close(self) -> None:
        if self._running:
            child, _, listener = self._running
            listener.cancel()
            child.kill()
            await child.wait()


def open_workers(config: Config) -> "Workers":
    return (SiteWorkers if config.site_mode else Workers)(config)


async def _start(
    role: str, job: int | None = None, variables: Mapping[str, str] | None = None
) -> Child:
    fields = {"role": role, "job": job}
    return await Child.start("besgate.worker", role, environment=variables, logged_with=fields)


class Workers:
    """A personal service's workers, which all run as the account that started it."""

    def __init__(self, config: Config) -> None:
        backends = {name: config.open_backend(name) for name in config.backends}
        longest_call = max(each.settings.timeout for each in backends.values())
        self._timeout = _CALLS_PER_TASK * longest_call + _START_UP_SECONDS
        own = {n: t for n, t in config.backends.items() if not isinstance(backends[n], Forwarder)}
        self._forwarding = {n: table for n, table in config.backends.items() if n not in own}
        self.traffic: Counter[str] = Counter()
        """The bytes of users' files that they have moved, by direction."""
        self._forwarders: dict[str, Worker] = {}
        self.on_wake: Callable[[str, str | None], None] = lambda backend, account: None
        """Called when a backend's jobs have changed, with the account whose worker has said so."""
        self._new = partial(Worker, on_wake=lambda b: self.on_wake(b, None), traffic=self.traffic)
        self.bind: Bind = lambda account, uid: 0
        self._setup, self._own = Setup(own, config.site_mode), Login.current()
        self._users: dict[str, Worker] = {}
        # At a site it has no more of our environment than a user's does, so that both work alike.
        variables = self._own.environment if config.site_mode else None
        launch = partial(_start, "service worker", variables=variables)
        self.service: Worker = self._new("service worker", launch, self._setup, self._timeout)

    async def login(self, account: str) -> Login:
        """Raises `Ineligible` if the account can have no worker."""
        if account != self._own.user:
            raise Ineligible(
                f"your jobs must run as {account}, and this service runs jobs only as "
                f"{self._own.user}"
            )
        return self._own

    def of_backend(self, name: str) -> Worker:
        """The worker for what the service asks of a backend under its own account."""
        return self._forwarder(name) if name in self._forwarding else self.service

    def _forwarder(self, name: str) -> Worker:
        """It has no time limit, as it sends files, and its hanging would hold up nothing else."""
        if name not in self._forwarders:
            tables = {name: self._forwarding[name]} if name in self._forwarding else {}
            role, setup = f"forwarder for {name}", Setup(tables, site_mode=False, forwards=True)
            self._forwarders[name] = self._new(role, partial(_start, role), setup, None)
        return self._forwarders[name]

    def user(self, account: str) -> Worker:
        if backend := backend_of(account):
            return self._forwarder(backend)
        if account not in self._users:
            self._users[account] = self._new(
                f"worker for {account}",
                partial(self._launch, account),
                self._setup,
                self._timeout,
                on_wake=lambda name: self.on_wake(name, account),
                around_call=partial(self._in_use, account),
            )
        return self._users[account]

    @contextlib.asynccontextmanager
    async def dedicated(self, account: str, job: int) -> AsyncIterator[Worker]:
        """A worker for one long call, with no time limit or backends. It ends with the block."""
        await self.login(account)
        launch, setup = partial(self._launch, account, job), Setup({}, self._setup.site_mode)
        worker = Worker(f"worker for {account}", launch, setup, None, traffic=self.traffic)
        try:
            yield worker
        finally:
            worker.kill()

    async def _launch(self, account: str, job: int | None = None) -> Child | Launched:
        return await _start(f"worker for {account}", job)

    @contextlib.asynccontextmanager
    async def _in_use(self, account: str) -> AsyncIterator[None]:
        # Jobs that a site stored must not run as whoever starts a service on that state.
        await self.login(account)
        yield

    async def warm_up(self) -> None:
        await asyncio.gather(self.service.start(), self.user(self._own.user).start())

    async def close(self) -> None:
        for worker in (self.service, *self._users.values(), *self._forwarders.values()):
            await worker.close()


class SiteWorkers(Workers):
    """At a site, each user's worker comes from the launcher. Their number is limited, so a
    worker is ended when it has been idle for a while, or when another needs its slot."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._launcher = LauncherClient(
            config.site.recheck_interval, lambda account, uid: self.bind(account, uid)
        )
        self._idle_seconds = config.site.worker_idle_timeout
        self._slots = asyncio.Semaphore(config.site.max_workers)
        self._waiting_for_slots = 0
        self._calls: Counter[str] = Counter()
        self._idle: dict[str, asyncio.TimerHandle] = {}
        """The longest idle comes first."""

    async def login(self, account: str) -> Login:
        return await self._launcher.login(account)

    async def warm_up(self) -> None:
        await self.service.start()

    async def _launch(self, account: str, job: int | None = None) -> Launched:
        if job is not None:  # a dedicated worker takes no slot
            return await self._launcher.start(account, job)
        if self._slots.locked() and (idle := [a for a in self._idle if self._users[a].running]):
            self._end_idle(idle[0])
        self._waiting_for_slots += 1
        try:
            await self._slots.acquire()
        finally:
            self._waiting_for_slots -= 1
        with contextlib.ExitStack() as slot:
            slot.callback(self._slots.release)
            worker = await self._launcher.start(account, job)
            worker.on_kill.push(slot.pop_all())
        return worker

    @contextlib.asynccontextmanager
    async def _in_use(self, account: str) -> AsyncIterator[None]:
        await self.login(account)
        if timer := self._idle.pop(account, None):
            timer.cancel()
        self._calls[account] += 1
        try:
            yield
        finally:
            self._calls[account] -= 1
            if not self._calls[account]:
                later = asyncio.get_running_loop().call_later
                self._idle[account] = later(self._idle_seconds, self._end_idle, account)
                if self._waiting_for_slots:
                    self._end_idle(account)

    def _end_idle(self, account: str) -> None:
        self._idle.pop(account).cancel()
        self._users[account].kill()
