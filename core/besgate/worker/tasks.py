"""What a worker can be asked to do: `await worker.call(tasks.poll, ...)` runs `poll` there.

A task is a function that is defined or imported here. It takes the worker's `TaskContext`, and
then, if it concerns a backend, that one's name. The other arguments and the result are plain
values. They are sent as JSON, and read back by their annotations.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from collections.abc import Mapping

import attrs

from besgate.backend import Booked, Booking
from besgate.jobdir import roots
from besgate.model import Node, Queue
from besgate.worker.context import TaskContext
from besgate.worker.control import cancel, control, control_as_operator, poll
from besgate.worker.directories import (
    leave_tombstones,
    mark_root,
    measure_directories,
    remove_directories,
    remove_variables,
    tidy,
    users_of,
)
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
    advertisement,
    far_output_size,
    forget,
    list_far_files,
    read_far_file,
    read_far_output,
)
from besgate.worker.inspect import find_last_attempts, inspect_attempts
from besgate.worker.staging.orders import Rules, StagingOrder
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


# In a user's worker that does nothing else. Only it needs the plugins, which are slow to load.


def stage_in(context: TaskContext, order: StagingOrder, rules: Rules) -> None:
    from besgate.worker.staging.passes import Pass

    with roots.waiting_on_failure(order.jobdir):
        Pass(order, rules, context.staged).stage_in(context.site_mode)


def stage_out(context: TaskContext, order: StagingOrder, rules: Rules) -> None:
    from besgate.worker.staging.passes import Pass

    with roots.waiting_on_failure(order.jobdir):
        Pass(order, rules, context.staged).stage_out()
