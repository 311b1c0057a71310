"""Looking into an attempt: its claim, its records, and what the scheduler remembers of it."""

import logging
from typing import Any

from attrs import frozen

from besgate.backend import Backend, Handle, Report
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
    fences: int = 0
    """How many of the next attempts a restore has made unusable."""
    postmortem: Report | None = None
    unreadable: str | None = None
    """Why the directory could not be looked at. The rest then means nothing."""
    not_cancelled: str | None = None
    """Why the cancel failed."""


def inquire(backend: Backend[Any], inquiry: Inquiry, site_mode: bool) -> Evidence:
    home = Home(inquiry.handle.directory)
    try:
        if site_mode:
            check_not_squatted(home.path)
        if inquiry.withdraw:
            home.withdraw(inquiry.attempt)
        elif inquiry.take_claim:
            home.take_claim(inquiry.attempt)
        traces = home.traces(inquiry.attempt)
        if inquiry.seal and traces.holder == inquiry.handle.native_id:
            home.seal(inquiry.attempt)
        fences = home.fences_after(inquiry.attempt) if traces.holder else 0
    except OSError as error:
        return Evidence(unreadable=str(error))
    try:
        if inquiry.was_killed and (messages := backend.last_messages(inquiry.handle)):
            home.add_to_log(inquiry.attempt, messages)
        postmortem = backend.postmortem(inquiry.handle) if inquiry.postmortem else None
    except Exception:
        log.exception("the postmortem of %s failed, and is done without", home.path)
        postmortem = None
    return Evidence(traces=traces, fences=fences, postmortem=postmortem)
