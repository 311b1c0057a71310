"""What clients see of a change. Whatever a state model says, only BES's transitions show."""

import logging
import re

from besgate.hookspecs import StateModel, Status
from besgate.model import Phase, State
from besgate.store.records import JobRecord

log = logging.getLogger(__name__)

_ELEMENT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def visible_status(model: StateModel, phase: Phase, previous: State) -> Status:
    """The model's answer for a job that has not ended, unless that answer is illegal."""
    try:
        status = model.status(phase, previous)
        if status.state not in (previous, State.RUNNING):
            raise ValueError(f"{previous} cannot become {status.state}")
        if status.substate is not None and not _ELEMENT_NAME.fullmatch(status.substate):
            raise ValueError(f"{status.substate!r} cannot name an XML element")
    except Exception as error:
        log.warning("the state model %r is overruled for phase %s: %r", model.name, phase, error)
        return Status(State.RUNNING if phase is Phase.EXECUTING else previous)
    return status


def first_status(model: StateModel, phase: Phase) -> Status:
    status = visible_status(model, phase, State.PENDING)
    return status if status.state is State.PENDING else Status(State.PENDING)


def steps(model: StateModel, job: JobRecord) -> list[JobRecord]:
    """The visible steps from the state that a job still shows to the one that it is in."""
    if job.outcome is None:
        status = visible_status(model, job.shown_phase, job.state)
        if status == Status(job.state, job.substate):
            return []
        step = job.changed(state=status.state, substate=status.substate)
        unseen_run = (
            job.phase is Phase.STAGING_OUT and job.state is State.PENDING and job.started_at
        )
        return [_running(model, job), step] if unseen_run else [step]
    last = job.changed(state=job.outcome.state, substate=None)
    if job.state is State.RUNNING or last.state is State.CANCELLED:
        return [last]
    # BES leads from Pending to Failed or Finished only by way of Running.
    return [_running(model, job), last]


def _running(model: StateModel, job: JobRecord) -> JobRecord:
    ran = visible_status(model, Phase.EXECUTING, State.RUNNING).substate if job.started_at else None
    return job.changed(state=State.RUNNING, substate=ran, reason=None, outcome=None, exit_code=None)
