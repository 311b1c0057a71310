"""Whether this service can do its work, and if not, whose fault that is."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping

from attrs import frozen

from besgate.config import Config
from besgate.engine.link import EngineProcess
from besgate.engine.meters import EngineMetrics
from besgate.model import BesgateError
from besgate.store import Store, Trouble

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 4.0

_Troubles = dict[str, Trouble | None]
"""By backend."""


@frozen(kw_only=True)
class Findings:
    own: Mapping[str, bool]
    """Whether each part of the service works, by the name of its check."""
    schedulers: Mapping[str, bool]
    """Whether each answered its last call. Empty if the database cannot say."""
    reading: EngineMetrics | None
    """If the engine runs here."""


class Health:
    def __init__(
        self,
        config: Config,
        store: Store,
        engine: EngineProcess,
        another_leads: Callable[[], bool],
    ) -> None:
        self._config, self._store = config, store
        self._engine, self._another_leads = engine, another_leads
        self._looking: asyncio.Task[_Troubles | None] | None = None

    async def examine(self) -> Findings:
        """Anyone may ask, so those who ask at once share the work. No scheduler is called."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(asyncio.to_thread(self._look_in_store))
        troubles, reading = await asyncio.gather(
            _in_time(self._looking), self._engine.read(_PATIENCE_SECONDS)
        )
        # The workers that call the schedulers are those of the replica that runs the engine.
        workers_fail = reading is not None and (
            any(trouble and trouble.is_ours for trouble in (troubles or {}).values())
            or any(backend.user_workers_fail for backend in reading.backends.values())
        )
        own = {
            "database": troubles is not None,
            "engine": reading is not None or self._another_leads(),
            "workers": not workers_fail,
        }
        # Nothing is known against a scheduler that our own worker has failed to call.
        known = {name: not trouble or trouble.is_ours for name, trouble in (troubles or {}).items()}
        return Findings(own=own, schedulers=known, reading=reading)

    def _look_in_store(self) -> _Troubles | None:
        store = self._store
        try:
            store.require_room()
            if store.last_write_failed:  # with no requests coming, nothing else would try again
                store.key_values.set("written at", time.time())
            return {name: store.backends.trouble(name) for name in self._config.backends}
        except BesgateError:
            return None
        except Exception:
            log.exception("the database cannot be read")
            return None


async def _in_time(look: asyncio.Task[_Troubles | None]) -> _Troubles | None:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.shield(look), _PATIENCE_SECONDS)
    return None
