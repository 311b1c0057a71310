"""Asking a scheduler about its nodes and jobs, and cancelling, holding or altering jobs.

Schedulers say yes to what they then do not do, so the effect is judged by polling again.
"""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from attrs import field, frozen

from besgate.backend import Backend, BackendError, Handle, Report
from besgate.jobdir.attempt_files import JobDirectory
from besgate.model import Action, Node, Phase, Queue
from besgate.process.channel import Failure

STARTED = (Phase.EXECUTING, Phase.SUSPENDED)
STARTS_FROM = {
    Action.HOLD: Phase.QUEUED,
    Action.RELEASE: Phase.HELD,
    Action.SUSPEND: Phase.EXECUTING,
    Action.RESUME: Phase.SUSPENDED,
}
"""The phase that each action takes a job out of."""
_PAUSES = (0, 0.1, 0.4, 1.0, 2.0, 4.0)


@frozen(kw_only=True)
class Command:
    """The job that an action is for. All but `handle` are for a change to it."""

    handle: Handle
    old: Mapping[str, str] = field(factory=dict)
    """The native options that the job has."""
    new: Mapping[str, str] = field(factory=dict)
    even_if_started: bool = False
    attempt: int = 0
    wall_time: int | None = None
    """The new one, for the job's warning signal."""


@frozen(kw_only=True)
class Effect:
    report: Report | None = None
    """The latest report. None if the scheduler does not list the job."""
    complaint: Failure | None = None
    altered: bool = False
    let_go: bool = False
    """The scheduler released or resumed it. By the latest report it may have ended already."""


def hides_jobs(backend: Backend[Any]) -> str | None:
    """Why this account cannot see other users' jobs, if it cannot."""
    if (by_user := backend.settings.poll_by_user) is not None:
        return "poll_by_user is set" if by_user else None
    return backend.hides_jobs()


def nodes(backend: Backend[Any], its_name: str = "") -> tuple[Node, ...]:
    return tuple(attrs.evolve(n, backend=its_name) for n in backend.nodes())


def queues(backend: Backend[Any], its_name: str) -> tuple[Queue, ...]:
    return tuple(attrs.evolve(q, backend=its_name) for q in backend.queues())


def poll(backend: Backend[Any], handles: Iterable[Handle]) -> tuple[Report, ...]:
    """In the service's worker. A user's polls too, for what the service's account cannot see."""
    named: list[Handle] = []
    unnamed: list[Handle] = []
    for handle in handles:
        (named if handle.native_id else unnamed).append(handle)
    return (*(backend.poll(named) if named else ()), *(backend.find(unnamed) if unnamed else ()))


def cancel(backend: Backend[Any], handles: tuple[Handle, ...]) -> Mapping[str, str]:
    """Returns what went wrong, by tag."""
    try:
        errors = backend.cancel(handles) if handles else ()
    except Exception as error:
        errors = [Failure.of(error).error] * len(handles)
    return {handle.tag: str(e) for handle, e in zip(handles, errors, strict=True) if e}


def control(
    backend: Backend[Any], commands: tuple[Command, ...], action: Action, as_operator: bool = False
) -> tuple[Effect, ...]:
    handles = [command.handle for command in commands]
    reports = look(backend, handles, as_operator)
    if action is Action.MODIFY:
        return tuple(_alter(backend, command, reports.get(command.handle)) for command in commands)

    def in_phase(among: Sequence[Handle], *phases: Phase) -> list[Handle]:
        return [handle for handle in among if handle in reports and reports[handle].phase in phases]

    complaint, asked = None, in_phase(handles, STARTS_FROM[action])
    try:
        if asked:
            backend.control(action, asked)
    except BackendError as error:
        complaint = Failure.of(error)
    for pause in _PAUSES[:2] if complaint else _PAUSES:
        if in_phase(asked, STARTS_FROM[action]):
            time.sleep(pause)
            reports = look(backend, handles, as_operator)
    if action is Action.HOLD and (too_late := in_phase(asked, *STARTED)):
        with contextlib.suppress(BackendError):
            backend.control(Action.RELEASE, too_late)
    let_go = set[Handle]()
    if action in (Action.RELEASE, Action.RESUME) and not complaint:
        let_go = set(asked).difference(in_phase(asked, STARTS_FROM[action]))
    return tuple(
        Effect(report=reports.get(h), complaint=complaint, let_go=h in let_go) for h in handles
    )


def look(
    backend: Backend[Any], handles: Sequence[Handle], as_operator: bool = False
) -> dict[Handle, Report]:
    """Each job's report. An operator searches by tag, as it must not trust an id from a user."""
    if as_operator:
        reports = backend.find([attrs.evolve(handle, native_id=None) for handle in handles])
    else:
        reports = backend.poll(handles)
    listed = {(report.tag, report.native_id): report for report in reports}
    return {h: listed[key] for h in handles if (key := (h.tag, h.native_id or "")) in listed}


def _alter(backend: Backend[Any], command: Command, report: Report | None) -> Effect:
    allowed = (Phase.QUEUED, Phase.HELD, *(STARTED if command.even_if_started else ()))
    if report is None or report.phase not in allowed:
        return Effect(report=report)
    try:
        same = command.old == command.new
        altered = same or backend.alter(command.handle, command.old, command.new)
    except BackendError as error:
        return Effect(report=report, complaint=Failure.of(error))
    if altered and command.wall_time:
        with contextlib.suppress(OSError):
            JobDirectory(command.handle.directory).set_wall_time(command.attempt, command.wall_time)
    return Effect(report=report, altered=altered)
