"""The hooks: what a plugin in the entry-point group `besgate.plugins` can supply.

A plugin is a module whose functions are named after these hooks and marked with `@hookimpl`.
Schedulers themselves are drivers, not hooks: see `besgate.backend`.

The `parse_*` functions are for what a user has written, and raise an error that names the cause.
"""

from besgate.hookspecs.dialects import Dialect, ScriptDraft, parse_integer
from besgate.hookspecs.filters import (
    NODE_REQUIREMENTS,
    ActivationFilter,
    Applicant,
    Rewrite,
    Submitter,
    Target,
    Translation,
    keep_as_written,
    options_as_written,
    reads,
)
from besgate.hookspecs.hooks import hookimpl
from besgate.hookspecs.identities import Authenticator, Credential, Grant, Identity
from besgate.hookspecs.operations import (
    ActivityOption,
    Attachment,
    JobFiles,
    Parameter,
    Reply,
    RestCall,
    RestOperation,
    SoapCall,
    SoapFault,
    SoapOperation,
    SoapPackaging,
    SoapPort,
)
from besgate.hookspecs.posix_batch import PosixBatchDialect
from besgate.hookspecs.site import Calendar, Context, Site
from besgate.hookspecs.staging import (
    ForbiddenAddress,
    IsDirectory,
    NoSuchFile,
    Remote,
    StageIn,
    StagingProtocol,
    StagingSession,
    TransferError,
    allowed_addresses,
)
from besgate.hookspecs.states import StateModel, Status
from besgate.hookspecs.terms import FilterTerm, JobTerm, NodeTerm, ReportTerm, Selection
from besgate.jsdl import JobExtension, Sweep, read_job
from besgate.jsdl.forms import parse_limit
from besgate.jsdl.xml import Element, required_attribute
from besgate.jsdl.xml import add as add_element
from besgate.jsdl.xml import attribute as optional_attribute
from besgate.jsdl.xml import children as child_elements
from besgate.jsdl.xml import invalid as invalid_element
from besgate.jsdl.xml import moment as parse_time
from besgate.jsdl.xml import parse as parse_xml
from besgate.jsdl.xml import text as element_text
from besgate.jsdl.xml import token as parse_text
from besgate.service.session import Session

__all__ = [
    "NODE_REQUIREMENTS",
    "ActivationFilter",
    "ActivityOption",
    "Applicant",
    "Attachment",
    "Authenticator",
    "Calendar",
    "Context",
    "Credential",
    "Dialect",
    "Element",
    "FilterTerm",
    "ForbiddenAddress",
    "Grant",
    "Identity",
    "IsDirectory",
    "JobExtension",
    "JobFiles",
    "JobTerm",
    "NoSuchFile",
    "NodeTerm",
    "Parameter",
    "PosixBatchDialect",
    "Remote",
    "Reply",
    "ReportTerm",
    "RestCall",
    "RestOperation",
    "Rewrite",
    "ScriptDraft",
    "Selection",
    "Session",
    "Site",
    "SoapCall",
    "SoapFault",
    "SoapOperation",
    "SoapPackaging",
    "SoapPort",
    "StageIn",
    "StagingProtocol",
    "StagingSession",
    "StateModel",
    "Status",
    "Submitter",
    "Sweep",
    "Target",
    "TransferError",
    "Translation",
    "add_element",
    "allowed_addresses",
    "child_elements",
    "element_text",
    "hookimpl",
    "invalid_element",
    "keep_as_written",
    "optional_attribute",
    "options_as_written",
    "parse_integer",
    "parse_limit",
    "parse_text",
    "parse_time",
    "parse_xml",
    "read_job",
    "reads",
    "required_attribute",
]
