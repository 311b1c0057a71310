"""The tasks of a forwarder's own worker. There is no job script, and so no claim."""

from collections.abc import Sequence
from typing import Any

import attrs

from besgate.backend import BackendError, Forwarder, Handle, Parcel
from besgate.jobdir.attempt_files import AttemptFiles
from besgate.jobdir.orders import Order
from besgate.model import Action, FileList, Phase, UnknownFile, paths
from besgate.model.own_files import make_private
from besgate.process.channel import Failure, Missing
from besgate.process.login import resources_of
from besgate.worker.control import STARTED, Command, Effect, cancel, control, look, poll
from besgate.worker.inspect import Inspection, InspectionResult, inspect_attempts
from besgate.worker.submit import Receipt, receipt, submit


def _submit(backend: Forwarder[Any], orders: tuple[Order, ...]) -> tuple[Receipt, ...]:
    return tuple(map(receipt, backend.forward(list(map(_parcel, orders)))))


def _inspect(
    backend: Forwarder[Any], inspections: tuple[Inspection, ...]
) -> tuple[InspectionResult, ...]:
    """Either all are to be cancelled, or all taken back."""
    handles = [inspection.handle for inspection in inspections]
    if inspections[0].cancel:
        failures = cancel(backend, _named(backend, handles))
        return tuple(InspectionResult(not_cancelled=failures.get(h.tag)) for h in handles)
    # A job that is held there never runs, and is then cancelled as a stray.
    effects = control(backend, tuple(Command(handle=h) for h in handles), Action.HOLD)
    reports = (effect.report for effect in effects)
    return tuple(
        InspectionResult(files=AttemptFiles(revoked=bool(report and report.phase is Phase.HELD)))
        for report in reports
    )


def _named(backend: Forwarder[Any], handles: Sequence[Handle]) -> tuple[Handle, ...]:
    unnamed = tuple(handle for handle in handles if not handle.native_id)
    ids = {report.tag: report.native_id for report in poll(backend, unnamed)}
    found = (attrs.evolve(h, native_id=h.native_id or ids.get(h.tag)) for h in handles)
    return tuple(handle for handle in found if handle.native_id)


def _control(
    backend: Forwarder[Any], commands: tuple[Command, ...], action: Action, _: bool
) -> tuple[Effect, ...]:
    if action not in (Action.MODIFY, Action.REQUEUE):
        return control(backend, commands, action)
    effects = []
    reports = look(backend, [command.handle for command in commands])
    for command in commands:
        report = reports.get(command.handle)
        may_have_started = command.even_if_started or action is Action.REQUEUE
        effect = Effect(report=report)
        if report and (may_have_started or report.phase not in STARTED):
            changed = resources_of(dict(command.new.items() - command.old.items()))
            try:
                backend.change(action, command.handle, changed)
                effect = Effect(report=report, altered=True)
            except BackendError as error:
                effect = Effect(report=report, complaint=Failure.of(error))
        effects.append(effect)
    return tuple(effects)


REPLACEMENTS: dict[object, Any] = {submit: _submit, inspect_attempts: _inspect, control: _control}
"""What such a worker does in place of these tasks."""


def list_far_files(backend: Forwarder[Any], handle: Handle, path: str) -> FileList:
    try:
        return backend.list_files(handle, path)
    except UnknownFile as error:
        raise Missing(str(error)) from None


def _parcel(order: Order) -> Parcel:
    job, jobdir = order.load_job(), order.handle.directory
    make_private(jobdir)
    uploads = paths.uploads_of_group(jobdir) if order.in_sweep else jobdir / "work"
    has_uploads = job.await_uploads and uploads.is_dir()
    return Parcel(
        handle=order.handle,
        job=attrs.evolve(job, await_uploads=False),
        jsdl=order.jsdl,
        uploads=uploads if has_uploads else None,
    )
