"""The base of a backend that hands whole jobs to another job service."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from besgate.backend.attempts import BackendError, Handle, Rejected, Submission
from besgate.backend.interface import Backend, SettingsT
from besgate.model import Action, FileInfo, FileList, Job, Resources


@frozen(kw_only=True)
class Parcel:
    """A job to forward, less what this service has seen to, such as its dependencies."""

    handle: Handle
    job: Job
    """The job, with its staging credentials."""
    jsdl: str
    """The same job as a JSDL document, without its labels."""
    uploads: Path | None
    """A directory whose files must be in the job's working directory when it starts."""


class Forwarder(Backend[SettingsT]):
    """A backend that hands whole jobs to another job service, the far side. That stages each job
    and runs it, and its word on the result is final.

    Every method runs as the service's account, in a worker that this backend has to itself, so its
    settings can name the site's secrets. No JSDL filter is asked: refuse what the far side could
    not take in `besgate_route`.

    Report a job that has only partly arrived in the phase SUBMITTING, and one that cannot be asked
    about just now with no phase.
    """

    shares_files = False

    @staticmethod
    def owner(handle: Handle) -> str:
        """The name that the job is owned under. A forwarded job has no Unix account here, so its
        handle's `account` is BACKEND:OWNER."""
        return handle.account.partition(":")[2]

    def submit(self, submissions: Sequence[Submission]) -> Sequence[str | BackendError | None]:
        return [Rejected("a forwarder takes no job script")] * len(submissions)

    @abstractmethod
    def forward(self, parcels: Sequence[Parcel]) -> Sequence[str | BackendError | None]:
        """Send the jobs. Return for each its id on the far side, its error, or None if it was not
        tried."""

    @abstractmethod
    def advertisement(self) -> str:
        """Fetch the far side's FactoryResourceAttributesDocument, without its lists of activities
        and resources. It is read along with the nodes, and plugins see it as
        `Target.advertisement`."""

    def is_idempotent(self, advertisement: str) -> bool:
        """Whether a tag that is forwarded twice makes one job. If not, a job that may or may not
        have arrived is never sent again, and is lost unless `find` shows it."""
        return False

    def change(self, action: Action, handle: Handle, resources: Resources) -> None:
        """With MODIFY: modify or requeue a job where it is, and replace these of its resources."""
        raise Rejected(f"the far side cannot {action} a job")

    def forget(self, handles: Sequence[Handle]) -> None:
        """These jobs have been removed here, so remove what the far side keeps of them."""

    def output_size(self, handle: Handle, stream: str) -> int:
        """The size in bytes of the job's "stdout" or "stderr"."""
        raise _no_files()

    def read_output(self, handle: Handle, stream: str, offset: int, limit: int) -> bytes:
        """At most `limit` bytes of that stream, from `offset` on."""
        raise _no_files()

    def list_files(self, handle: Handle, path: str) -> FileList:
        """The regular files at or under a path. Raises `UnknownFile` if nothing is there."""
        raise _no_files()

    def read_file(self, handle: Handle, file: FileInfo, offset: int, limit: int) -> bytes:
        """A piece of a file that was listed. Raises `Rejected` if that has been replaced."""
        raise _no_files()


def _no_files() -> Rejected:
    return Rejected("the service that the job was forwarded to gives no files; stage them out")
