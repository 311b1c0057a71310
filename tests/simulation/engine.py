"""The engine's parts in this process, with workers whose calls can be slow, or fail."""

import asyncio
import contextlib
from pathlib import Path
from unittest import mock

from besgate.backend import BackendError
from besgate.config import JobsConfig, StagingConfig
from besgate.engine.active_jobs import ActiveJobs
from besgate.engine.backend_state import BackendState
from besgate.engine.steps.cancel import Canceller, cancel_strays
from besgate.engine.steps.control import Controller
from besgate.engine.steps.dispatch import Dispatcher
from besgate.engine.steps.poll import Poller
from besgate.engine.steps.stage import Stager
from besgate.engine.steps.unblock import Unblocker
from besgate.store import SecretKey
from besgate.store.attempts import submit_horizon
from besgate.worker.directories import tidy
from besgate.worker.staging.passes import stage_in, stage_out

BACKEND = "simulated"


class Workers:
    """It is the pool, and every worker in it."""

    broken = False

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.delays = (0, 0)
        """Before a call has its effect, and after."""
        self.deaths = {}
        """By task: whether its next call has its effect before the worker dies."""

    def user(self, _):
        return self

    of_backend = user

    def dedicated(self, *_):
        return contextlib.nullcontext(self)

    async def call(self, task, *arguments):
        before, after = self.delays
        has_effect = self.deaths.pop(task.__name__, None)
        await asyncio.sleep(before)
        is_transfer = task in (stage_in, stage_out, tidy)
        if arguments[0] == BACKEND:
            arguments = self._scheduler, *arguments[1:]
        result = None if is_transfer or has_effect is False else task(*arguments)
        await asyncio.sleep(after)
        if has_effect is not None:
            raise BackendError("the worker ended during the call")
        return result


class Engine:
    def __init__(self, loop, store, hooks, scheduler, workers, site_mode):
        self._wakeups, self.active = [], None
        self._loop = loop
        self._task = loop.create_task(self._run(store, hooks, scheduler, workers, site_mode))

    async def _run(self, store, hooks, scheduler, workers, site_mode):
        model, horizon = hooks.state_model("smoa"), submit_horizon(scheduler.settings)
        self.active = ActiveJobs(BACKEND, store, model, JobsConfig(), False, horizon)
        async with asyncio.TaskGroup() as group:
            backend = BackendState(
                BACKEND, scheduler, self.active, workers, group.create_task, mock.Mock(), site_mode
            )
            backend.hides_jobs = False  # as the inventory would find
            parts = [
                Canceller(backend),
                Controller(backend),
                Dispatcher(backend, SecretKey(Path())),
            ]
            parts += [Stager(backend, StagingConfig(), {}, None)]
            parts += [Unblocker(store, {BACKEND: backend}, hooks)]
            self._wakeups = [part.wakeup for part in parts]
            for part in (*parts, Poller(backend)):
                group.create_task(part.run())
            group.create_task(cancel_strays(backend))

    def wake(self):
        for wakeup in self._wakeups:
            wakeup.set()

    def run_for(self, seconds):
        """Raises what the engine has died of."""
        self._loop.run_until_complete(asyncio.wait([self._task], timeout=seconds))
        if self._task.done():
            self._task.result()

    def kill(self):
        while left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(left))
