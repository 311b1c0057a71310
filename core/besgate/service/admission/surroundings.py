"""Which jobs get their submitter's surroundings: those that could have come from that shell."""

from besgate.model import Job
from besgate.service.access.callers import Caller
from besgate.service.admission.placement import Admission, Placement

_OTHER_ACCOUNT = "it does not run as the account of that shell"


def obstacle_for(caller: Caller, job: Job, admission: Admission) -> str | None:
    """Why none of this caller's jobs can have them."""
    assert job.surroundings
    account = job.surroundings.account
    if account not in caller.accounts:
        return _OTHER_ACCOUNT
    return admission.confinement(caller.submitter, account)


def obstacle_at(placement: Placement, is_same_account: bool, admission: Admission) -> str | None:
    """Why an admitted job must go without them."""
    if placement.forwarded:
        return "it goes to another service"
    if not admission.backends[placement.backend].target.shares_files:
        return "its nodes do not share the cluster's files"
    if not is_same_account:
        return _OTHER_ACCOUNT
    if placement.launch.sandbox:
        return "it runs in a sandbox"
    return None if placement.job.surroundings else "the site leaves that out"
