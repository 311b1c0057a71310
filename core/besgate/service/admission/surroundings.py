"""Which jobs get their submitter's surroundings: those that could have come from that shell."""

from besgate.model import Surroundings
from besgate.service.access.callers import Caller
from besgate.service.admission.placement import Admission, Placement


def obstacle(
    surroundings: Surroundings,
    placement: Placement,
    account: str,
    caller: Caller,
    admission: Admission,
) -> str | None:
    """Why an admitted job must go without them."""
    if placement.forwarded:
        return "it goes to another service"
    if not admission.backends[placement.backend].target.shares_files:
        return "its nodes do not share the cluster's files"
    if surroundings.account != account or caller.on_behalf_of or caller.is_limited:
        return "it does not run as the account of that shell"
    if placement.launch.sandbox:
        return "it runs in a sandbox"
    return admission.confinement(caller.submitter, account)
