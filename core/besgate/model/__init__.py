"""The values and errors that every part of besgate, and every plugin, shares."""

from besgate.model.access import CallerInfo, DeviceFlow, Permission, Role, Token
from besgate.model.checks import printable
from besgate.model.cluster import Allowance, BackendInfo, Node, Queue, ServiceInfo, Template
from besgate.model.codec import Bytes, Duration, Seconds, parse_duration
from besgate.model.conditions import Between, Condition, Equals, HasKey, HasLabel
from besgate.model.errors import (
    BesgateError,
    ConfigError,
    FileError,
    InvalidRequest,
    KeyConflict,
    NotAccepting,
    NotAuthenticated,
    NotAuthorized,
    NotYetDone,
    OverLimit,
    ServiceUnavailable,
    TooLarge,
    UnknownFile,
    UnknownJob,
    UnsupportedFeature,
    WrongState,
)
from besgate.model.job import Job, Launch, Trait
from besgate.model.listings import Directory, DirectoryEntry, FileInfo, FileList, Leftover
from besgate.model.own_files import check_trusted
from besgate.model.patterns import parts as pattern_parts
from besgate.model.resources import Limits, Resources
from besgate.model.staging import Creation, FileSystem, Staging, StagingCredential
from besgate.model.status import (
    Action,
    Change,
    Event,
    JobInfo,
    Outcome,
    Phase,
    Refusal,
    Result,
    State,
    Usage,
    UsageTotal,
)
from besgate.model.steady_clock import clock
from besgate.model.surroundings import Surroundings
from besgate.model.sweeps import Loop, Substitution

__all__ = [
    "Action",
    "Allowance",
    "BackendInfo",
    "BesgateError",
    "Between",
    "Bytes",
    "CallerInfo",
    "Change",
    "Condition",
    "ConfigError",
    "Creation",
    "DeviceFlow",
    "Directory",
    "DirectoryEntry",
    "Duration",
    "Equals",
    "Event",
    "FileError",
    "FileInfo",
    "FileList",
    "FileSystem",
    "HasKey",
    "HasLabel",
    "InvalidRequest",
    "Job",
    "JobInfo",
    "KeyConflict",
    "Launch",
    "Leftover",
    "Limits",
    "Loop",
    "Node",
    "NotAccepting",
    "NotAuthenticated",
    "NotAuthorized",
    "NotYetDone",
    "Outcome",
    "OverLimit",
    "Permission",
    "Phase",
    "Queue",
    "Refusal",
    "Resources",
    "Result",
    "Role",
    "Seconds",
    "ServiceInfo",
    "ServiceUnavailable",
    "Staging",
    "StagingCredential",
    "State",
    "Substitution",
    "Surroundings",
    "Template",
    "Token",
    "TooLarge",
    "Trait",
    "UnknownFile",
    "UnknownJob",
    "UnsupportedFeature",
    "Usage",
    "UsageTotal",
    "WrongState",
    "check_trusted",
    "clock",
    "parse_duration",
    "pattern_parts",
    "printable",
]
