"""The tasks that only ask a backend; and, by name, the others that the front and `doctor` call."""

# mypy: implicit-reexport
# ruff: noqa: F401

from collections.abc import Mapping

import attrs

from besgate.backend import Booked, Booking
from besgate.model import Node, Queue
from besgate.process.channel import TaskContext
from besgate.worker.control import cancel, poll
from besgate.worker.directories import mark_root, measure_directories, remove_directories
from besgate.worker.files import (
    commit_upload,
    describe_file,
    discard_upload,
    list_directory,
    list_files,
    make_directory,
    read_file,
    read_stream,
    remove_file,
    stream_size,
    write_upload,
)
from besgate.worker.forwarding import (
    far_output_size,
    list_far_files,
    read_far_file,
    read_far_output,
)
from besgate.worker.inspect import inspect_attempts
from besgate.worker.submit import submit


def hides_jobs(context: TaskContext, backend: str) -> str | None:
    """Why this account cannot see other users' jobs, if it cannot."""
    driver = context.backends[backend]
    if (by_user := driver.settings.poll_by_user) is not None:
        return "poll_by_user is set" if by_user else None
    return driver.hides_jobs()


def diagnose(context: TaskContext, backend: str) -> tuple[str, ...]:
    return tuple(context.backends[backend].diagnose())


def nodes(context: TaskContext, backend: str) -> tuple[Node, ...]:
    return tuple(attrs.evolve(n, backend=backend) for n in context.backends[backend].nodes())


def queues(context: TaskContext, backend: str) -> tuple[Queue, ...]:
    return tuple(attrs.evolve(q, backend=backend) for q in context.backends[backend].queues())


def access_rules(context: TaskContext, backend: str) -> Mapping[str, str]:
    return dict(context.backends[backend].access_rules())


def reserve(context: TaskContext, backend: str, booking: Booking) -> str:
    return context.backends[backend].reserve(booking)


def reservations(context: TaskContext, backend: str) -> tuple[Booked, ...]:
    return tuple(context.backends[backend].reservations())


def unreserve(context: TaskContext, backend: str, native_id: str) -> None:
    context.backends[backend].unreserve(native_id)
