"""The hooks: what a plugin in the entry-point group `besgate.plugins` can supply.

A plugin is a module whose functions are named after these hooks and marked with `@hookimpl`.
Schedulers themselves are drivers, not hooks: see `besgate.backend`.
"""

from besgate.hookspecs.filters import NODE_REQUIREMENTS, Target, Translation
from besgate.hookspecs.hooks import hookimpl
from besgate.hookspecs.identities import Authenticator, Credential, Grant, Identity
from besgate.hookspecs.operations import RestOperation, SoapCall, SoapFault, SoapOperation
from besgate.hookspecs.site import Site
from besgate.hookspecs.states import StateModel, Status
from besgate.hookspecs.terms import FilterTerm, JobTerm, NodeTerm, ReportTerm, Selection
from besgate.jsdl import JobExtension
from besgate.jsdl.ranges import read_limit
from besgate.jsdl.xml import Element, add, invalid, required_attribute

__all__ = [
    "NODE_REQUIREMENTS",
    "Authenticator",
    "Credential",
    "Element",
    "FilterTerm",
    "Grant",
    "Identity",
    "JobExtension",
    "JobTerm",
    "NodeTerm",
    "ReportTerm",
    "RestOperation",
    "Selection",
    "Site",
    "SoapCall",
    "SoapFault",
    "SoapOperation",
    "StateModel",
    "Status",
    "Target",
    "Translation",
    "add",
    "hookimpl",
    "invalid",
    "read_limit",
    "required_attribute",
]
