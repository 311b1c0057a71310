"""What a worker can be asked to do: `await worker.call(Tasks.poll, ...)` runs `poll` there.

Arguments and results are plain values. They are sent as JSON, and read back by their annotations.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Booked, Booking, Handle, Report
from besgate.backend.drivers import open_backend
from besgate.jobdir import roots
from besgate.model import Action, Node, Queue
from besgate.process.channel import Failure
from besgate.worker import control, submit
from besgate.worker.control import Command, Effect
from besgate.worker.file_tasks import FileTasks
from besgate.worker.inspect import Evidence, Inquiry, Retraced, Trail, inquire, retrace_all
from besgate.worker.staging.orders import OnStaged
from besgate.worker.submit import Order, Receipt


@frozen
class Setup:
    """All that a worker is told of the configuration, since its user can read it."""

    backends: Mapping[str, Mapping[str, Any]]
    site_mode: bool
    forwards: bool = False


class Tasks(FileTasks):
    """Those that are defined here call a backend, whose name is their first argument."""

    def __init__(self, setup: Setup, wake: Callable[[str], None], staged: OnStaged) -> None:
        super().__init__(setup.site_mode, staged)
        self._backends = {
            name: open_backend(name, table, partial(wake, name))
            for name, table in setup.backends.items()
        }

    # In the service's worker. A user's polls too, for what the service's account cannot see.

    def poll(self, backend: str, handles: Iterable[Handle]) -> tuple[Report, ...]:
        driver = self._backends[backend]
        named: list[Handle] = []
        unnamed: list[Handle] = []
        for handle in handles:
            (named if handle.native_id else unnamed).append(handle)
        return (*(driver.poll(named) if named else ()), *(driver.find(unnamed) if unnamed else ()))

    def hides_jobs(self, backend: str) -> str | None:
        """Why this account cannot see other users' jobs, if it cannot."""
        driver = self._backends[backend]
        if (by_user := driver.settings.poll_by_user) is not None:
            return "poll_by_user is set" if by_user else None
        return driver.hides_jobs()

    def diagnose(self, backend: str) -> tuple[str, ...]:
        return tuple(self._backends[backend].diagnose())

    def nodes(self, backend: str) -> tuple[Node, ...]:
        return tuple(attrs.evolve(n, backend=backend) for n in self._backends[backend].nodes())

    def queues(self, backend: str) -> tuple[Queue, ...]:
        return tuple(attrs.evolve(q, backend=backend) for q in self._backends[backend].queues())

    def access_rules(self, backend: str) -> Mapping[str, str]:
        return dict(self._backends[backend].access_rules())

    def control_as_operator(
        self, backend: str, commands: tuple[Command, ...], action: Action
    ) -> tuple[Effect, ...]:
        return tuple(control.control(self._backends[backend], action, commands, as_operator=True))

    def reserve(self, backend: str, booking: Booking) -> str:
        return self._backends[backend].reserve(booking)

    def reservations(self, backend: str) -> tuple[Booked, ...]:
        return tuple(self._backends[backend].reservations())

    def unreserve(self, backend: str, native_id: str) -> None:
        self._backends[backend].unreserve(native_id)

    # In a user's worker.

    def mark_root(
        self, backend: str, root: Path, known: str | None, witnesses: tuple[Path, ...]
    ) -> str:
        return roots.mark(root, known, witnesses, self._site_mode)

    def submit(self, backend: str, orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
        return tuple(submit.submit(self._backends[backend], orders, self._site_mode))

    def control(
        self, backend: str, commands: tuple[Command, ...], action: Action
    ) -> tuple[Effect, ...]:
        return tuple(control.control(self._backends[backend], action, commands, as_operator=False))

    def inquire(self, backend: str, inquiries: tuple[Inquiry, ...]) -> tuple[Evidence, ...]:
        findings = inquire(self._backends[backend], inquiries, self._site_mode)
        doomed = tuple(
            attrs.evolve(inquiry.handle, native_id=native_id)
            for inquiry, evidence in zip(inquiries, findings, strict=True)
            if inquiry.cancel
            for native_id in {inquiry.handle.native_id, evidence.traces.holder} - {None}
        )
        failures = self.cancel(backend, doomed)
        return tuple(
            attrs.evolve(evidence, not_cancelled=failures.get(inquiry.handle.tag))
            for inquiry, evidence in zip(inquiries, findings, strict=True)
        )

    def retrace(self, backend: str, trails: tuple[Trail, ...]) -> tuple[Retraced, ...]:
        return tuple(retrace_all(trails, self._site_mode))

    def cancel(self, backend: str, handles: tuple[Handle, ...]) -> Mapping[str, str]:
        """Returns what went wrong, by tag."""
        try:
            errors = self._backends[backend].cancel(handles) if handles else ()
        except Exception as error:
            errors = [Failure.of(error).error] * len(handles)
        return {handle.tag: str(e) for handle, e in zip(handles, errors, strict=True) if e}
