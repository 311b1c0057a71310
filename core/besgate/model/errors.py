"""Why a request fails. Each front translates these once, and the client raises them again."""

import re
from collections.abc import Iterable
from typing import ClassVar

PROBLEM_TYPE = "urn:besgate:problem:"
"""With an error's `code` after it, the `type` of a REST problem document."""

_BY_TYPE: "dict[str, type[BesgateError]]" = {}


class BesgateError(Exception):
    """The base of every error. Its message is complete by itself, and is meant for people."""

    code: ClassVar[str] = "internal-error"
    """For each error here, its name as in `not-yet-done`. Any other has its base's."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.code = re.sub(r"\B(?=[A-Z])", "-", cls.__name__).lower()
            _BY_TYPE[PROBLEM_TYPE + cls.code] = cls

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)
        """The elements, fields or features at fault."""


class ConfigError(BesgateError):
    """The configuration, the plugins or the state directory cannot be used as they are."""


class ServiceUnavailable(BesgateError):
    """The service cannot be reached, or cannot do this just now. It is worth trying again."""


class NotYetDone(ServiceUnavailable):
    """The request is stored, and will be carried out as soon as the scheduler allows."""


class Superseded(ServiceUnavailable):
    """Another service has taken over the state. `Client` asks again by itself."""


class DatabaseUnavailable(ServiceUnavailable):
    """The service's PostgreSQL does not answer, as while it restarts. `Client` asks again."""


class NotAuthenticated(BesgateError):
    """The credential is missing or wrong."""


class NotAuthorized(BesgateError):
    """The caller is known, but may not do this."""


class NotAccepting(BesgateError):
    """An administrator has stopped the service from accepting new jobs."""


class OverLimit(BesgateError):
    """The caller is over one of the site's limits, such as on requests or on active jobs."""

    def __init__(self, message: str, names: Iterable[str] = (), *, retry_after: float = 1) -> None:
        super().__init__(message, names)
        self.retry_after = retry_after
        """How many seconds to wait before trying again."""


class UnsupportedFeature(BesgateError):
    """The request is legal, but asks for something that is not offered here."""


class InvalidRequest(BesgateError, ValueError):
    """The request is malformed, or contradicts itself."""


class TooLarge(InvalidRequest):
    """The request is over one of the stated limits."""


class KeyConflict(InvalidRequest):
    """The idempotency key was used before, for a different job."""


class UnknownJob(BesgateError):
    """The caller has no such job: it never existed, has expired, or is someone else's."""


class UnknownFile(BesgateError):
    """There is no such file."""


class FileError(BesgateError):
    """A file cannot be read or written, as when the disk is full."""


class WrongState(BesgateError):
    """The operation does not apply to a job in this state."""


def from_problem(problem_type: str, message: str, names: Iterable[str]) -> BesgateError:
    """The error that a REST problem document stands for."""
    return _BY_TYPE.get(problem_type, BesgateError)(message, names)


def unknown_job(job_id: object) -> UnknownJob:
    return UnknownJob(f"you have no job {job_id!r:.80}; it may have expired")
