"""What is removed once a staged job has ended: drafts, and files with DeleteOnTermination."""

import contextlib
from pathlib import Path

from besgate.backend import Rejected
from besgate.worker import places
from besgate.worker.home import remove_tree
from besgate.worker.staging.journal import Journal
from besgate.worker.staging.orders import StagingOrder


def tidy(order: StagingOrder, *, ran: bool) -> None:
    """A file stays if it is not this job's doing, or if its target did not get it."""
    journal = Journal(order.home)
    if not journal.in_use.exists():
        return
    for step in journal.steps:
        if step[0] == "draft" and places.is_draft((draft := Path(str(step[1]))).name):
            with contextlib.suppress(OSError):
                draft.unlink()
    entries = list(enumerate(order.job.staging))
    undelivered = [
        order.base(entry) / entry.file
        for index, entry in entries
        if ran and entry.target and ("out", index) not in journal
    ]
    for index, entry in entries:
        if not (entry.delete and (("in", index) in journal if entry.source else ran)):
            continue
        named = (base := order.base(entry)) / entry.file
        if any(named.is_relative_to(kept) or kept.is_relative_to(named) for kept in undelivered):
            continue
        with contextlib.suppress(OSError, Rejected):
            path = places.confined(base, str(Path(entry.file).parent)) / named.name
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
    journal.in_use.unlink(missing_ok=True)
