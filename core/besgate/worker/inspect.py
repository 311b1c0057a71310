"""Looking into an attempt by its claim, its records and the scheduler; also after a restore."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from besgate.backend import Backend, Handle, Report
from besgate.jobdir import job_script, paths, roots
from besgate.jobdir.attempt_files import Home, Traces, check_not_squatted
from besgate.worker.context import Context
from besgate.worker.control import cancel

log = logging.getLogger(__name__)


@frozen(kw_only=True)
class Inquiry:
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
    postmortem: bool = False
    """Also ask the backend how it ended."""
    was_killed: bool = False
    """It has not ended well, so the scheduler may have messages for its log."""
    cancel: bool = False
    """Then cancel the job, and the claim's holder if that is another."""


@frozen(kw_only=True)
class Evidence:
    traces: Traces = Traces()
    is_original: bool = False
    """The directory is the one from which the attempt was submitted, and was not made anew."""
    fences: int = 0
    """How many of the next attempts a restore has made unusable."""
    postmortem: Report | None = None
    unreadable: str | None = None
    """Why the directory could not be looked at. The rest then means nothing."""
    not_cancelled: str | None = None
    """Why the cancel failed."""


def inquire(context: Context, name: str, inquiries: tuple[Inquiry, ...]) -> tuple[Evidence, ...]:
    backend, site_mode = context.backends[name], context.site_mode
    missing = {each.handle: each.unseen_for for each in inquiries if each.if_lost}
    lost = set[Handle]()
    try:
        lost.update(backend.lost(missing) if missing else ())
    except Exception:
        log.exception("the scheduler cannot say what it has lost, so nothing is submitted again")
    findings = [_inquire(backend, each, each.handle in lost, site_mode) for each in inquiries]
    doomed = tuple(
        attrs.evolve(inquiry.handle, native_id=native_id)
        for inquiry, evidence in zip(inquiries, findings, strict=True)
        if inquiry.cancel
        for native_id in {inquiry.handle.native_id, evidence.traces.holder} - {None}
    )
    failures = cancel(context, name, doomed)
    return tuple(
        attrs.evolve(evidence, not_cancelled=failures.get(inquiry.handle.tag))
        for inquiry, evidence in zip(inquiries, findings, strict=True)
    )


def _inquire(backend: Backend[Any], inquiry: Inquiry, is_lost: bool, site_mode: bool) -> Evidence:
    home = Home(inquiry.handle.directory)
    script = job_script.script_of(inquiry.handle, inquiry.attempt)
    try:
        if not (is_original := script.exists()):
            roots.check_not_away(home.path)
        if site_mode:
            check_not_squatted(home.path)
        if inquiry.withdraw or (is_lost and is_original):
            home.withdraw(inquiry.attempt)
        elif inquiry.take_claim:
            home.take_claim(inquiry.attempt)
        traces = home.traces(inquiry.attempt)
        if inquiry.seal and traces.holder == inquiry.handle.native_id:
            home.seal(inquiry.attempt)
        fences = home.fences_after(inquiry.attempt) if traces.holder else 0
        if inquiry.handle.native_id and script.exists() != is_original:
            raise OSError(f"{home.path} has just come or gone")
    except OSError as error:
        return Evidence(unreadable=str(error))
    try:
        if inquiry.was_killed and (messages := backend.last_messages(inquiry.handle)):
            home.add_to_log(inquiry.attempt, messages)
        postmortem = backend.postmortem(inquiry.handle) if inquiry.postmortem else None
    except Exception:
        log.exception("the postmortem of %s failed, and is done without", home.path)
        postmortem = None
    return Evidence(traces=traces, is_original=is_original, fences=fences, postmortem=postmortem)


@frozen(kw_only=True)
class Trail:
    """Where to begin looking."""

    home: Path
    in_sweep: bool
    attempt: int
    """The first attempt that was not over when the backup was made."""
    is_known: bool
    """The backup has that attempt's id in the scheduler, so it can be left to start."""
    is_new: bool = False
    """It was accepted after the backup. It cannot be submitted again, so it too is left."""


@frozen(kw_only=True)
class Retraced:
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
    """The job may have been cancelled since. For a trail that `is_known`: its home is gone."""
    unreadable: str | None = None


_Tags = Mapping[tuple[str, int], str]
"""By the name of a home, and an attempt."""


def retrace(context: Context, _: str, trails: tuple[Trail, ...]) -> tuple[Retraced, ...]:
    tags = cache(_submitted_tags)
    return tuple(_retrace(trail, context.site_mode, tags) for trail in trails)


def _submitted_tags(folder: Path, pattern: str) -> _Tags:
    """An attempt that the scheduler has put off gets a new script, so the last counts."""
    scripts = sorted(folder.glob(pattern), key=lambda script: script.stat().st_mtime_ns)
    return {(n, attempt): tag for each in scripts for n, attempt, tag in job_script.tags_in(each)}


def _queued_tag(home: Home, attempt: int, tags: Callable[[Path, str], _Tags]) -> str | None:
    key = home.path.name, attempt
    tag = home.tag(attempt) or tags(home.path, "job.*.sh").get(key)
    if tag or not paths.group_of(str(home.path)):
        return tag
    return tags(home.path.parent, f"bg*/{job_script.ARRAY_SCRIPT}").get(key)


def _retrace(trail: Trail, site_mode: bool, tags: Callable[[Path, str], _Tags]) -> Retraced:
    """An attempt is only made once the one before has its claim, so the claims have no gap."""
    home, attempt, reruns = Home(trail.home), trail.attempt, 0
    try:
        roots.check_not_away(home.path)
        if site_mode:
            check_not_squatted(home.path)
        traces = home.traces(attempt)
        if trail.is_known and not traces.is_claimed:
            return Retraced(
                doubtful=not (home.path.parent if trail.in_sweep else home.path).exists()
            )
        while traces.is_claimed:
            following = attempt + 1 + (home.fences_after(attempt) if traces.holder else 0)
            if not (later := home.traces(following)).is_claimed:
                if traces.holder:  # it may be over, and have been queued again
                    home.fence(following)
                if not (later := home.traces(following)).holder:
                    break
            reruns += bool(traces.holder) + traces.restarts
            attempt, traces = following, later
        was_revoked = traces.revoked
        if not traces.holder:  # the next may be in the scheduler's queue, under a tag that is lost
            attempt += was_revoked
            if trail.is_new and (tag := _queued_tag(home, attempt, tags)):
                return Retraced(attempt=attempt, tag=tag)
            home.take_claim(attempt)
            traces = home.traces(attempt)
        return Retraced(
            attempt=attempt,
            holder=traces.holder,
            tag=traces.holder and _queued_tag(home, attempt, tags),
            reruns=reruns,
            doubtful=was_revoked,
        )
    except OSError as error:
        return Retraced(unreadable=str(error))
