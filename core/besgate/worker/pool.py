"""One process's workers: the service's own, and one for each account that has work."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial

from besgate.backend import Forwarder
from besgate.config import Config
from besgate.worker.child import Child
from besgate.worker.failures import Ineligible
from besgate.worker.forwarding import backend_of
from besgate.worker.launching import Bind, Launched, LauncherClient
from besgate.worker.login import Login
from besgate.worker.remote import Worker
from besgate.worker.tasks import Setup

# A worker that takes longer than its calls to a scheduler can explain is hung.
_CALLS_PER_TASK = 4
_START_UP_SECONDS = 30


def open_workers(config: Config) -> "Workers":
    return (SiteWorkers if config.site_mode else Workers)(config)


def _fields(account: str, job: int | None = None) -> Mapping[str, object]:
    return {"role": f"worker for {account}", "job": job}


async def _start(fields: Mapping[str, object], variables: Mapping[str, str] | None = None) -> Child:
    role = str(fields["role"])
    return await Child.start("besgate.worker", role, environment=variables, logged_with=fields)


class Workers:
    """A personal service's workers, which all run as the account that started it."""

    def __init__(self, config: Config) -> None:
        backends = {name: config.open_backend(name) for name in config.backends}
        patience = _CALLS_PER_TASK * max(each.settings.timeout for each in backends.values())
        own = {n: t for n, t in config.backends.items() if not isinstance(backends[n], Forwarder)}
        self._forwarding = {n: table for n, table in config.backends.items() if n not in own}
        self.traffic: Counter[str] = Counter()
        """The bytes of users' files that they have moved, by direction."""
        self._new = partial(
            Worker,
            setup=Setup(own, config.site_mode),
            patience=patience + _START_UP_SECONDS,
            traffic=self.traffic,
        )
        self._forwarders: dict[str, Worker] = {}
        self.on_wake: Callable[[str, str | None], None] = lambda backend, account: None
        """Called when a backend has news, with the account whose worker has brought it."""
        self.bind: Bind = lambda account, uid: 0
        self._own = Login.current()
        self._site_mode = config.site_mode
        self._users: dict[str, Worker] = {}
        # At a site it has no more of our environment than a user's does, so that both work alike.
        variables = self._own.environment if config.site_mode else None
        self.service: Worker = self._new(
            "service worker",
            partial(_start, {"role": "service worker"}, variables),
            on_wake=lambda backend: self.on_wake(backend, None),
        )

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
            self._forwarders[name] = Worker(
                role := f"forwarder for {name}",
                partial(_start, {"role": role}),
                Setup(tables, site_mode=False, forwards=True),
                patience=None,
                traffic=self.traffic,
                on_wake=lambda backend: self.on_wake(backend, None),
            )
        return self._forwarders[name]

    def user(self, account: str) -> Worker:
        if backend := backend_of(account):
            return self._forwarder(backend)
        if account not in self._users:
            self._users[account] = self._new(
                f"worker for {account}",
                partial(self._launch, account),
                on_wake=lambda backend: self.on_wake(backend, account),
                around_call=partial(self._in_use, account),
            )
        return self._users[account]

    @contextlib.asynccontextmanager
    async def dedicated(self, account: str, job: int) -> AsyncIterator[Worker]:
        """A worker for one long call, with no time limit or backends. It ends with the block."""
        await self.login(account)
        worker = Worker(
            f"worker for {account}",
            partial(self._launch_dedicated, account, job),
            Setup({}, self._site_mode),
            patience=None,
            traffic=self.traffic,
        )
        try:
            yield worker
        finally:
            worker.dismiss()

    async def _launch_dedicated(self, account: str, job: int) -> Child | Launched:
        return await _start(_fields(account, job))

    async def _launch(self, account: str) -> Child | Launched:
        return await _start(_fields(account))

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
    """At a site, each user's worker comes from the launcher. There are only so many seats, so a
    worker leaves when it has been idle for a while, or when another needs its seat."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._launcher = LauncherClient(
            config.site.recheck_interval, lambda account, uid: self.bind(account, uid)
        )
        self._idle_seconds = config.site.worker_idle_timeout
        self._seats = asyncio.Semaphore(config.site.max_workers)
        self._waiting_for_seats = 0
        self._calls: Counter[str] = Counter()
        self._idle: dict[str, asyncio.TimerHandle] = {}
        """The longest idle comes first."""

    async def login(self, account: str) -> Login:
        return await self._launcher.login(account)

    async def warm_up(self) -> None:
        await self.service.start()

    async def _launch_dedicated(self, account: str, job: int) -> Launched:
        return await self._launcher.start(account, _fields(account, job), on_end=lambda: None)

    async def _launch(self, account: str) -> Launched:
        if self._seats.locked() and (idle := [a for a in self._idle if self._users[a].running]):
            self._dismiss(idle[0])
        self._waiting_for_seats += 1
        try:
            await self._seats.acquire()
        finally:
            self._waiting_for_seats -= 1
        try:
            return await self._launcher.start(account, _fields(account), on_end=self._seats.release)
        except BaseException:
            self._seats.release()
            raise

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
                self._idle[account] = later(self._idle_seconds, self._dismiss, account)
                if self._waiting_for_seats:
                    self._dismiss(account)

    def _dismiss(self, account: str) -> None:
        self._idle.pop(account).cancel()
        self._users[account].dismiss()
