"""What a scheduler's plugin implements, and help for writing it and its JSDL filter.

The `read_*` functions are for what a scheduler prints, and give None for what they cannot read.
"""

from besgate.backend.attempts import Accepted, Handle, Report, Submission, reports_about, tag_of
from besgate.backend.command_backend import CommandBackend, CommandSettings
from besgate.backend.commands import (
    CommandOutput,
    in_batches,
    run_command,
    submit_each,
    submitted_id,
)
from besgate.backend.drivers import open_driver
from besgate.backend.errors import BackendError, Deferred, Rejected, Unavailable
from besgate.backend.forwarder import Forwarder, Parcel
from besgate.backend.interface import Backend, Capability
from besgate.backend.jobs import Inheritance, JobLines
from besgate.backend.layout import Layout, round_up
from besgate.backend.options import (
    NativeOptions,
    as_options,
    changed_options,
    check_forms,
    check_licences,
)
from besgate.backend.posix_batch import PosixBatchBackend, PosixBatchSettings
from besgate.backend.reading import (
    read_count,
    read_number,
    read_seconds,
    read_size,
    read_stanzas,
    read_tail,
)
from besgate.backend.reservations import Booked, Booking
from besgate.backend.settings import Settings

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
