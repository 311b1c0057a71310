"""What a scheduler's plugin implements, and help for writing it and its JSDL filter.

The `read_*` functions are for what a scheduler prints, and give None for what they cannot read.
"""

from besgate.backend.attempts import (
    Accepted,
    BackendError,
    Deferred,
    Handle,
    Inheritance,
    JobLines,
    Rejected,
    Report,
    Submission,
    Unavailable,
    reports_about,
    tag_of,
)
from besgate.backend.command_backend import (
    CommandBackend,
    CommandOutput,
    CommandSettings,
    in_batches,
    read_count,
    read_number,
    read_seconds,
    read_size,
    read_stanzas,
    read_tail,
    run_command,
    submit_each,
    submitted_id,
)
from besgate.backend.drivers import open_driver
from besgate.backend.forwarder import Forwarder, Parcel
from besgate.backend.interface import Backend, Booked, Booking, Capability, Settings
from besgate.backend.options import (
    Layout,
    NativeOptions,
    as_options,
    changed_options,
    check_forms,
    check_licences,
    round_up,
)
from besgate.backend.posix_batch import PosixBatchBackend, PosixBatchSettings

__all__ = [
    "Accepted",
    "Backend",
    "BackendError",
    "Booked",
    "Booking",
    "Capability",
    "CommandBackend",
    "CommandOutput",
    "CommandSettings",
    "Deferred",
    "Forwarder",
    "Handle",
    "Inheritance",
    "JobLines",
    "Layout",
    "NativeOptions",
    "Parcel",
    "PosixBatchBackend",
    "PosixBatchSettings",
    "Rejected",
    "Report",
    "Settings",
    "Submission",
    "Unavailable",
    "as_options",
    "changed_options",
    "check_forms",
    "check_licences",
    "in_batches",
    "open_driver",
    "read_count",
    "read_number",
    "read_seconds",
    "read_size",
    "read_stanzas",
    "read_tail",
    "reports_about",
    "round_up",
    "run_command",
    "submit_each",
    "submitted_id",
    "tag_of",
]
