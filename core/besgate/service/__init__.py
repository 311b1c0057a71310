"""The operations, and who may use them. Nothing here knows HTTP or SOAP."""

from besgate.service.access import Origin
from besgate.service.admission import Admission
from besgate.service.audit import Audit
from besgate.service.callers import Caller
from besgate.service.jobs import JobOperations, Output, parse_job_id, unknown_job
from besgate.service.queries import Query
from besgate.service.service import Service
from besgate.service.users import UserRegistry

__all__ = [
    "Admission",
    "Audit",
    "Caller",
    "JobOperations",
    "Origin",
    "Output",
    "Query",
    "Service",
    "UserRegistry",
    "parse_job_id",
    "unknown_job",
]
