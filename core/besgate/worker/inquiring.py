"""Looking into an attempt: its claim, its records, and what the scheduler remembers of it."""

import logging
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from besgate.backend import Backend, Handle, Report
from besgate.worker import job_script, roots
from besgate.worker.home import Home, Traces, check_not_squatted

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


def inquire(backend: Backend[Any], inquiries: Sequence[Inquiry], site_mode: bool) -> list[Evidence]:
    missing = {each.handle: each.unseen_for for each in inquiries if each.if_lost}
    lost = set[Handle]()
    try:
        lost.update(backend.lost(missing) if missing else ())
    except Exception:
        log.exception("the scheduler cannot say what it has lost, so nothing is submitted again")
    return [_inquire(backend, each, each.handle in lost, site_mode) for each in inquiries]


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
