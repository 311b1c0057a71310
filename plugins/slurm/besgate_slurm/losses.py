"""Telling a waiting job that Slurm has lost from one that was cancelled.

The controller lists a cancelled job for `MinJobAge`, also across a restart. An array's member is
the exception: it leaves no record, but the rest of its array does.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping

from besgate.backend import Handle, Report, read_count, tag_of
from besgate.model import Phase

_CLOCKS_DIFFER_SECONDS = 2


def number(handle: Handle) -> str:
    """Of the job, or of its array."""
    return (handle.native_id or "").partition("_")[0]


def array_tag(tag: str) -> str:
    return tag.partition("x")[0]


def is_unended(accounted: Report) -> bool:
    """A job that the controller has lost stays in the accounts as it was. A cold start marks it as
    cancelled there, but by nobody."""
    is_flushed = accounted.reason == "Slurm says CANCELLED" and not accounted.hosts
    return accounted.phase is not Phase.DONE or is_flushed


def waiting_tags(accounted: Iterable[Report]) -> Iterator[str]:
    """The jobs that never left the queue. Members share a row, which may be cut short."""
    for report in accounted:
        if report.hosts or not is_unended(report):
            continue
        if not (members := report.native_id.partition("_[")[2]):
            yield report.tag
        for first, last, step in re.findall(
            r"(?:^|,)(\d+)(?:-(\d+))?(?::(\d+))?(?=[,%\]])", members
        ):
            indices = range(int(first), int(last or first) + 1, int(step or 1))
            yield from (tag_of(array_tag(report.tag), str(index)) for index in indices)


def by_restart(handle: Handle, unseen_for: float | None, config: Mapping[str, str]) -> bool:
    """Whether the controller has started since the job was seen, and cannot have purged it."""
    boot, kept, next_id = (
        read_count(config.get(name)) for name in ("BOOT_TIME", "MinJobAge", "NEXT_JOB_ID")
    )
    if unseen_for is None or not boot or boot < time.time() - unseen_for - _CLOCKS_DIFFER_SECONDS:
        return False
    is_unissued = next_id is not None and next_id <= (read_count(handle.native_id) or 0)
    return is_unissued or kept == 0 or unseen_for < (kept or 0) - _CLOCKS_DIFFER_SECONDS
