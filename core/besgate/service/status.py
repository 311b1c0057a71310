"""How the service is doing, as it tells its users, load balancers and monitors."""

import asyncio
import logging
import shutil
import time
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

from besgate.model import BackendInfo, BesgateError, NotAuthorized, ServiceInfo, ServiceUnavailable
from besgate.model.metrics import Health, Metrics
from besgate.service.access.callers import Caller
from besgate.store import BACKED_UP_AT, Trouble

if TYPE_CHECKING:
    from besgate.service.service import Service

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 4.0

_Troubles = dict[str, Trouble | None]
"""By backend."""


class Status:
    def __init__(self, service: "Service") -> None:
        self._service, self._store, self._engine = service, service.store, service.engine
        self._looking: asyncio.Task[_Troubles | None] | None = None
        self.version = version("besgate")

    def info(self) -> ServiceInfo:
        service, config = self._service, self._service.config
        return ServiceInfo(
            name=config.server.name,
            version=self.version,
            accepting=service.submitting.accepting,
            backends=tuple(map(self._backend_info, config.backends)),
            state_problem=self._state_problem(),
            keep_for=config.jobs.keep_for,
            staging=service.admission.staging.offer,
        )

    def _backend_info(self, name: str) -> BackendInfo:
        problem, at = self._store.backends.problem(name), self._store.backends.inventory_at(name)
        return BackendInfo(
            name=name,
            driver=self._service.config.driver(name),
            default=name in self._service.config.routed_backends,
            forwards=self._service.admission.backends[name].forwards,
            healthy=problem is None,
            problem=problem,
            inventory_at=datetime.fromtimestamp(at, UTC) if at else None,
        )

    def _state_problem(self) -> str | None:
        try:
            self._store.require_room()
        except ServiceUnavailable as error:
            return str(error)
        return "its last write to the database failed" if self._store.last_write_failed else None

    def is_alive(self) -> bool:
        return self._engine.running or self._engine.runs_elsewhere

    async def health(self) -> Health:
        """Anyone may ask, so those who ask at once share the work. No scheduler is called."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(asyncio.to_thread(self._look_in_store))
        (done, _), engine = await asyncio.gather(
            asyncio.wait([self._looking], timeout=_PATIENCE_SECONDS),
            self._engine.read(_PATIENCE_SECONDS),
        )
        troubles = done.pop().result() if done else None
        # The workers that call the schedulers are those of the replica that runs the engine.
        workers_fail = engine is not None and (
            any(trouble and trouble.is_ours for trouble in (troubles or {}).values())
            or any(backend.user_workers_fail for backend in engine.backends.values())
        )
        checks = {
            "database": troubles is not None,
            "engine": engine is not None or self._engine.runs_elsewhere,
            "workers": not workers_fail,
        }
        # Nothing is known against a scheduler that our own worker has failed to call.
        known = {name: not trouble or trouble.is_ours for name, trouble in (troubles or {}).items()}
        return Health(checks=checks, schedulers=known, engine=engine)

    def _look_in_store(self) -> _Troubles | None:
        store = self._store
        try:
            store.require_room()
            if store.last_write_failed:  # with no requests coming, nothing else would try again
                store.key_values.set("written at", time.time())
            return {name: store.backends.trouble(name) for name in self._service.config.backends}
        except BesgateError:
            return None
        except Exception:
            log.exception("the database cannot be read")
            return None

    async def metrics(self, caller: Caller) -> Metrics:
        if caller.visible_owner(self._service.config.jobs) is not None:
            raise NotAuthorized("the metrics count everyone's jobs, so they are for observers")
        health, traffic = await self.health(), dict(self._service.workers.traffic)
        return await asyncio.to_thread(self._count, health, traffic)

    def _count(self, health: Health, traffic: dict[str, int]) -> Metrics:
        service, store = self._service, self._store
        return Metrics(
            health=health,
            version=self.version,
            accepting=service.submitting.accepting,
            backends=list(service.config.backends),
            unfinished=store.counts.unfinished(),
            ended=store.counts.ended(),
            backed_up_at=store.key_values.get(BACKED_UP_AT, float),
            engine_starts=self._engine.starts,
            state_free_bytes=shutil.disk_usage(service.config.state).free,
            traffic=traffic,
        )
