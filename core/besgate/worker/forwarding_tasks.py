"""The tasks of a forwarder's own worker. There is no job script, and so no claim."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs

from besgate.backend import BackendError, Forwarder, Handle, Parcel, Rejected
from besgate.jobdir import paths
from besgate.jobdir.attempt_files import Traces, make_private_directory
from besgate.model import Action, FileInfo, FileList, Phase, UnknownFile
from besgate.process.channel import Failure, Missing
from besgate.process.login import resources_of
from besgate.worker.control import STARTED, Command, Effect, look
from besgate.worker.inspect import Evidence, Inquiry
from besgate.worker.submit import Order, Receipt, receipt
from besgate.worker.tasks import Tasks

log = logging.getLogger(__name__)


class ForwardingTasks(Tasks):
    def _forwarder(self, backend: str) -> Forwarder[Any]:
        if not isinstance(driver := self._backends.get(backend), Forwarder):
            raise Rejected(f"the backend {backend!r} that forwarded the job is not configured")
        return driver

    def advertisement(self, backend: str) -> str:
        return self._forwarder(backend).advertisement()

    def submit(self, backend: str, orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
        return tuple(map(receipt, self._forwarder(backend).forward(list(map(_parcel, orders)))))

    def inquire(self, backend: str, inquiries: tuple[Inquiry, ...]) -> tuple[Evidence, ...]:
        """Either all are to be cancelled, or all taken back."""
        handles = [inquiry.handle for inquiry in inquiries]
        if inquiries[0].cancel:
            failures = self.cancel(backend, self._named(backend, handles))
            return tuple(Evidence(not_cancelled=failures.get(h.tag)) for h in handles)
        # A job that is held there never runs, and is then cancelled as a stray.
        effects = self.control(backend, tuple(Command(handle=h) for h in handles), Action.HOLD)
        reports = (effect.report for effect in effects)
        return tuple(
            Evidence(traces=Traces(revoked=bool(report and report.phase is Phase.HELD)))
            for report in reports
        )

    def _named(self, backend: str, handles: Sequence[Handle]) -> tuple[Handle, ...]:
        unnamed = tuple(handle for handle in handles if not handle.native_id)
        ids = {report.tag: report.native_id for report in self.poll(backend, unnamed)}
        found = (attrs.evolve(h, native_id=h.native_id or ids.get(h.tag)) for h in handles)
        return tuple(handle for handle in found if handle.native_id)

    def control(
        self, backend: str, commands: tuple[Command, ...], action: Action
    ) -> tuple[Effect, ...]:
        if action not in (Action.MODIFY, Action.REQUEUE):
            return super().control(backend, commands, action)
        forwarder, effects = self._forwarder(backend), []
        reports = look(forwarder, [command.handle for command in commands])
        for command in commands:
            report = reports.get(command.handle)
            may_have_started = command.even_if_started or action is Action.REQUEUE
            effect = Effect(report=report)
            if report and (may_have_started or report.phase not in STARTED):
                changed = resources_of(dict(command.new.items() - command.old.items()))
                try:
                    forwarder.change(action, command.handle, changed)
                    effect = Effect(report=report, altered=True)
                except BackendError as error:
                    effect = Effect(report=report, complaint=Failure.of(error))
            effects.append(effect)
        return tuple(effects)

    def forget(self, backend: str, handles: tuple[Handle, ...]) -> None:
        try:
            self._forwarder(backend).forget(handles)
        except BackendError as error:
            log.warning("%d expired jobs stay at the far side: %s", len(handles), error)

    def far_output_size(self, backend: str, handle: Handle, stream: str) -> int:
        return self._forwarder(backend).output_size(handle, stream)

    def read_far_output(
        self, backend: str, handle: Handle, stream: str, offset: int, limit: int
    ) -> bytes:
        return self._forwarder(backend).read_output(handle, stream, offset, limit)

    def list_far_files(self, backend: str, handle: Handle, path: str) -> FileList:
        try:
            return self._forwarder(backend).list_files(handle, path)
        except UnknownFile as error:
            raise Missing(str(error)) from None

    def read_far_file(
        self, backend: str, handle: Handle, file: FileInfo, offset: int, limit: int
    ) -> bytes:
        return self._forwarder(backend).read_file(handle, file, offset, limit)


def _parcel(order: Order) -> Parcel:
    job, home = order.load_job(), order.handle.directory
    make_private_directory(home)
    uploads = paths.uploads_of_group(home) if order.in_sweep else home / "work"
    has_uploads = job.await_uploads and uploads.is_dir()
    return Parcel(
        handle=order.handle,
        job=attrs.evolve(job, await_uploads=False),
        jsdl=order.jsdl,
        uploads=uploads if has_uploads else None,
    )
