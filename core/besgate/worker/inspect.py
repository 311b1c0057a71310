"""Looking into an attempt by its claim, its records and the scheduler; also after a restore."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Backend, Capability, Handle, Report
from besgate.jobdir import job_script, roots
from besgate.jobdir.attempt_files import ANONYMOUS, FENCE, WITHDRAWN, AttemptFiles, JobDirectory
from besgate.model import paths
from besgate.worker.control import cancel

log = logging.getLogger(__name__)


@frozen(kw_only=True)
class Inspection:
    """A look at what an attempt has left in its directory."""

    handle: Handle
    attempt: int
    take_claim: bool = False
    """First take its claim if that is free, so that it can never start."""
    withdraw: bool = False
    """The same, with another attempt to follow."""
    if_lost: bool = False
    """Withdraw it if the backend shows that the scheduler has lost it."""
    unseen_for: float | None = None
    """For `Backend.lost`."""
    seal: bool = False
    """Keep the scheduler from starting it again, as its result is about to be stored."""
    refuse: bool = False
    """Note that it is back in the queue unasked, if so. Its cancel there is then no verdict."""
    postmortem: bool = False
    """Also ask the backend how it ended."""
    was_killed: bool = False
    """It has not ended well, so the scheduler may have messages for its log."""
    cancel: bool = False
    """Then cancel the job, and the claim's holder if that is another."""


@frozen(kw_only=True)
class InspectionResult:
    files: AttemptFiles = AttemptFiles()
    is_original: bool = False
    """The directory is the one from which the attempt was submitted, and was not made anew."""
    is_running: bool = False
    """With `seal`: its job script still lives, whatever the scheduler says."""
    fences: int = 0
    """How many of the next attempts a restore has made unusable."""
    postmortem: Report | None = None
    reports_cancels: bool = False
    """The backend has `Capability.CANCELS`."""
    unreadable: str | None = None
    """Why the directory could not be looked at. The rest then means nothing."""
    not_cancelled: str | None = None
    """Why the cancel failed."""


def inspect_attempts(
    backend: Backend[Any], inspections: tuple[Inspection, ...]
) -> tuple[InspectionResult, ...]:
    missing = {each.handle: each.unseen_for for each in inspections if each.if_lost}
    lost = set[Handle]()
    try:
        lost.update(backend.lost(missing) if missing else ())
    except Exception:
        log.exception("the scheduler cannot say what it has lost, so nothing is submitted again")
    results = [_inspect(backend, each, each.handle in lost) for each in inspections]
    doomed = tuple(
        attrs.evolve(inspection.handle, native_id=native_id)
        for inspection, result in zip(inspections, results, strict=True)
        if inspection.cancel
        for native_id in {inspection.handle.native_id, result.files.holder} - {None}
    )
    failures = cancel(backend, doomed)
    return tuple(
        attrs.evolve(result, not_cancelled=failures.get(inspection.handle.tag))
        for inspection, result in zip(inspections, results, strict=True)
    )


def _inspect(backend: Backend[Any], inspection: Inspection, is_lost: bool) -> InspectionResult:
    jobdir = JobDirectory(inspection.handle.directory)
    script = job_script.script_of(inspection.handle, inspection.attempt)
    try:
        if not (is_original := script.exists()):
            roots.check_mounted(jobdir.path)
        roots.check_not_squatted(jobdir.path)
        if inspection.withdraw or (is_lost and is_original):
            jobdir.take_claim(inspection.attempt, WITHDRAWN)
        elif inspection.take_claim:
            jobdir.take_claim(inspection.attempt)
        is_running = inspection.seal and jobdir.is_running(inspection.attempt)  # before its record
        files = jobdir.files_of(inspection.attempt)
        if not backend.id_variable and (files.holder or "").startswith(ANONYMOUS):
            holder = inspection.handle.native_id or files.holder
            files = attrs.evolve(files, holder=holder, is_anonymous=True)
        if inspection.seal and files.holder == inspection.handle.native_id:
            jobdir.seal(inspection.attempt)
        if inspection.refuse and files.holder and not files.requeued:
            jobdir.refuse(inspection.attempt)
        fences = jobdir.fences_after(inspection.attempt) if files.holder else 0
        if inspection.handle.native_id and script.exists() != is_original:
            raise OSError(f"{jobdir.path} has just come or gone")
    except OSError as error:
        return InspectionResult(unreadable=str(error))
    try:
        if inspection.was_killed and (messages := backend.last_messages(inspection.handle)):
            jobdir.add_to_log(inspection.attempt, messages)
        postmortem = backend.postmortem(inspection.handle) if inspection.postmortem else None
    except Exception:
        log.exception("the postmortem of %s failed, and is done without", jobdir.path)
        postmortem = None
    return InspectionResult(
        files=files,
        is_original=is_original,
        is_running=is_running,
        fences=fences,
        postmortem=postmortem,
        reports_cancels=Capability.CANCELS in backend.capabilities,
    )


@frozen(kw_only=True)
class AttemptSearch:
    """Where to begin looking for what a job has done since the backup."""

    jobdir: Path
    in_sweep: bool
    attempt: int
    """The first attempt that was not over when the backup was made."""
    is_known: bool
    """The backup has that attempt's id in the scheduler, so it can be left to start."""
    is_new: bool = False
    """It was accepted after the backup. It cannot be submitted again, so it too is left."""


@frozen(kw_only=True)
class LastAttempt:
    attempt: int = 0
    """The last attempt that has a claim, other than a fence. 0 if none has."""
    holder: str | None = None
    """The native id that holds its claim."""
    tag: str | None = None
    """With no holder, it is that of a new job that may be queued. Without either, nothing that was
    submitted can run any more."""
    reruns: int = 0
    """An upper bound on how often the job was run again before that attempt."""
    doubtful: bool = False
    """The job may have been cancelled since. If it `is_known`: its directory is gone."""
    unreadable: str | None = None


_Tags = Callable[[Path, str], Mapping[tuple[str, int], str]]
"""`_submitted_tags`, which one search remembers for the next."""


def find_last_attempts(
    _: Backend[Any], searches: tuple[AttemptSearch, ...]
) -> tuple[LastAttempt, ...]:
    tags = cache(_submitted_tags)
    return tuple(_last_attempt(search, tags) for search in searches)


def _submitted_tags(folder: Path, pattern: str) -> Mapping[tuple[str, int], str]:
    """By directory name and attempt. One that is put off gets a new script, so the last counts."""
    scripts = sorted(folder.glob(pattern), key=lambda script: script.stat().st_mtime_ns)
    return {(n, attempt): tag for each in scripts for n, attempt, tag in job_script.tags_in(each)}


def _queued_tag(jobdir: JobDirectory, attempt: int, tags: _Tags) -> str | None:
    key = jobdir.path.name, attempt
    tag = jobdir.tag(attempt) or tags(jobdir.path, "job.*.sh").get(key)
    if tag or not paths.group_of(str(jobdir.path)):
        return tag
    return tags(jobdir.path.parent, f"bg*/{job_script.ARRAY_SCRIPT}").get(key)


def _last_attempt(search: AttemptSearch, tags: _Tags) -> LastAttempt:
    """An attempt is only made once the one before has its claim, so the claims have no gap."""
    jobdir, attempt, reruns = JobDirectory(search.jobdir), search.attempt, 0
    try:
        roots.check_mounted(jobdir.path)
        roots.check_not_squatted(jobdir.path)
        files = jobdir.files_of(attempt)
        if search.is_known and not files.is_claimed:
            return LastAttempt(
                doubtful=not (jobdir.path.parent if search.in_sweep else jobdir.path).exists()
            )
        while files.is_claimed:
            following = attempt + 1 + (jobdir.fences_after(attempt) if files.holder else 0)
            if not (later := jobdir.files_of(following)).is_claimed:
                if files.holder:  # it may be over, and have been queued again
                    jobdir.take_claim(following, FENCE)
                if not (later := jobdir.files_of(following)).holder:
                    break
            reruns += bool(files.holder) + files.restarts
            attempt, files = following, later
        was_revoked = files.revoked
        if not files.holder:  # the next may be in the scheduler's queue, under a tag that is lost
            attempt += was_revoked
            if search.is_new and (tag := _queued_tag(jobdir, attempt, tags)):
                return LastAttempt(attempt=attempt, tag=tag)
            jobdir.take_claim(attempt)
            files = jobdir.files_of(attempt)
        return LastAttempt(
            attempt=attempt,
            holder=files.holder,
            tag=files.holder and _queued_tag(jobdir, attempt, tags),
            reruns=reruns,
            doubtful=was_revoked,
        )
    except OSError as error:
        return LastAttempt(unreadable=str(error))
