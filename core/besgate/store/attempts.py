"""An attempt is one try at running a job. It has a number, a random tag, and a claim of its own."""

import re
import secrets
from pathlib import Path

from besgate.backend import Handle, Settings
from besgate.backend.attempts import index_in
from besgate.store.records import JobRecord, Stray

MAX_DOUBTS = 5
"""A job is rejected when so many of its submissions have failed in a way that nobody knows."""

MAX_LOSSES = 3
"""How often a job that its scheduler has lost is submitted again. Each adds to its `doubts`."""

TAG = re.compile(r"bg[0-9a-f]{16}(x[0-9]{1,9})?")
"""What `new_tag` gives, with the index that `tag_of` adds for a member of an array."""


def new_tag() -> str:
    return f"bg{secrets.token_hex(8)}"


def open_attempt(job: JobRecord) -> int:
    """The number of the attempt that the job has open, or else of the next."""
    return job.attempt if job.tag else job.attempt + 1


def handle_of(attempt: JobRecord | Stray, native_id: str | None) -> Handle:
    assert attempt.tag
    return Handle(
        tag=attempt.tag, native_id=native_id, account=attempt.account, directory=Path(attempt.home)
    )


def is_in_array(job: JobRecord) -> bool:
    """Whether its open attempt is a member of a native array."""
    return index_in(job.tag or "") is not None


def submit_horizon(settings: Settings) -> float:
    """For how long a submission that we have given up on may still reach the scheduler."""
    return 2 * settings.timeout
