"""Who is on the cluster itself, and so which jobs get their submitter's surroundings."""

import socket
from fnmatch import fnmatchcase

from besgate.config import Config
from besgate.model import Job, NotAuthorized
from besgate.model.access import Shell, boot_id
from besgate.service.access.callers import Caller
from besgate.service.submit.admission import Admission, AdmittedJob, Inventories

_OTHER_ACCOUNT = "it does not run as the account of that shell"


def obstacle_for(caller: Caller, job: Job, admission: Admission) -> str | None:
    """Why none of this caller's jobs can have them."""
    assert job.surroundings
    account = job.surroundings.account
    if account not in caller.accounts:
        return _OTHER_ACCOUNT
    return admission.confinement(caller.submitter, account)


def obstacle_at(admitted: AdmittedJob, is_same_account: bool, admission: Admission) -> str | None:
    """Why an admitted job must go without them."""
    if admitted.forwarded:
        return "it goes to another service"
    if not admission.backends[admitted.backend].target.shares_files:
        return "its nodes do not share the cluster's files"
    if not is_same_account:
        return _OTHER_ACCOUNT
    if admitted.launch.sandbox:
        return "it runs in a sandbox"
    return None if admitted.job.surroundings else "the site leaves that out"


class Locality:
    def __init__(self, config: Config, admission: Admission, inventories: Inventories) -> None:
        self._config, self._admission, self._inventories = config, admission, inventories
        self._sharing = [
            name for name, backend in admission.backends.items() if backend.target.shares_files
        ]

    def is_on_cluster(
        self, caller: Caller, shell: Shell, user: str | None, backend: str | None
    ) -> bool:
        """For a job with this `user` and `backend`."""
        try:
            account = caller.login(user).user
        except NotAuthorized:  # which a submission will say
            return False
        backends = [backend] if backend else self._config.routed_backends
        return (
            account == shell.account
            and any(name in self._sharing for name in backends)
            and self._is_our_machine(shell)
            and not self._admission.confinement(caller.submitter, account)
        )

    def _is_our_machine(self, shell: Shell) -> bool:
        if shell.via == "personal":  # which may run on another login node
            return True
        # Ports and sockets can be forwarded, containers share a boot id, and names are not unique.
        host, own = shell.host.lower(), socket.gethostname().lower()
        if shell.boot_id == boot_id() and (host == own or shell.via == "socket"):
            return True
        if host == own or host.partition(".")[0] == "localhost":
            return False
        if any(fnmatchcase(host, pattern.lower()) for pattern in self._config.server.login_nodes):
            return True
        inventories = filter(None, map(self._inventories, self._sharing))
        return any(_is_same_host(host, n.name.lower()) for each in inventories for n in each.nodes)


def _is_same_host(one: str, other: str) -> bool:
    """Either may be without its domain."""
    return one in (other, other.partition(".")[0]) or other == one.partition(".")[0]
