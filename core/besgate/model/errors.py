"""Why a request fails. Each front translates these once, and the client raises them again."""

from collections.abc import Iterable
from typing import ClassVar

PROBLEM_TYPE = "urn:besgate:problem:"
"""With an error's `code` after it, the `type` of a REST problem document."""


class BesgateError(Exception):
    """The base of every error. Its message is complete by itself, and is meant for people."""

    code: ClassVar[str] = "internal-error"

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)
        """The elements, fields or features at fault."""


class ConfigError(BesgateError):
    """The configuration, the plugins or the state directory cannot be used as they are."""

    code = "config-error"


class ServiceUnavailable(BesgateError):
    """The service cannot be reached, or cannot do this just now. It is worth trying again."""

    code = "service-unavailable"


class NotYetDone(ServiceUnavailable):
    """The request is stored, and will be carried out as soon as the scheduler allows."""

    code = "not-yet-done"


class Superseded(ServiceUnavailable):
    """Another service has taken over the state. `Client` asks again by itself."""

    code = "superseded"


class DatabaseUnavailable(ServiceUnavailable):
    """The service's PostgreSQL does not answer, as while it restarts. `Client` asks again."""

    code = "database-unavailable"


class NotAuthenticated(BesgateError):
    """The credential is missing or wrong."""

    code = "not-authenticated"


class NotAuthorized(BesgateError):
    """The caller is known, but may not do this."""

    code = "not-authorized"


class NotAccepting(BesgateError):
    """An administrator has stopped the service from accepting new jobs."""

    code = "not-accepting"


class OverLimit(BesgateError):
    """The caller is over one of the site's limits, such as on requests or on active jobs."""

    code = "over-limit"

    def __init__(self, message: str, names: Iterable[str] = (), *, retry_after: float = 1) -> None:
        super().__init__(message, names)
        self.retry_after = retry_after
        """How many seconds to wait before trying again."""


class UnsupportedFeature(BesgateError):
    """The request is legal, but asks for something that is not offered here."""

    code = "unsupported-feature"


class InvalidRequest(BesgateError, ValueError):
    """The request is malformed, or contradicts itself."""

    code = "invalid-request"


class TooLarge(InvalidRequest):
    """The request is over one of the stated limits."""

    code = "too-large"


class KeyConflict(InvalidRequest):
    """The idempotency key was used before, for a different job."""

    code = "key-conflict"


class UnknownJob(BesgateError):
    """The caller has no such job: it never existed, has expired, or is someone else's."""

    code = "unknown-job"


class UnknownFile(BesgateError):
    """There is no such file."""

    code = "unknown-file"


class FileError(BesgateError):
    """A file cannot be read or written, as when the disk is full."""

    code = "file-error"


class WrongState(BesgateError):
    """The operation does not apply to a job in this state."""

    code = "wrong-state"


def from_problem(problem_type: str, message: str, names: Iterable[str]) -> BesgateError:
    """The error that a REST problem document stands for."""
    kinds = (
        kind for base in BesgateError.__subclasses__() for kind in (base, *base.__subclasses__())
    )
    ours = {PROBLEM_TYPE + kind.code: kind for kind in kinds if kind.__module__ == __name__}
    return ours.get(problem_type, BesgateError)(message, names)


def unknown_job(job_id: object) -> UnknownJob:
    return UnknownJob(f"you have no job {job_id!r:.80}; it may have expired")
