"""What is removed once a staged job has ended: drafts, and files with DeleteOnTermination."""

import contextlib
from pathlib import Path

from besgate.backend import Rejected
from besgate.worker import drafts
from besgate.worker.confinement import unfollowed
from besgate.worker.home import remove_tree
from besgate.worker.staging.journal import Journal
from besgate.worker.staging.orders import StagingOrder


def tidy(order: StagingOrder, *, ran: bool) -> None:
    """A file stays if it is not this job's doing. All stay if an output was not delivered."""
    journal = Journal(order.home)
    if not journal.in_use.exists():
        return
    for step in journal.steps:
        if step[0] == "draft" and drafts.is_draft((draft := Path(str(step[1]))).name):
            with contextlib.suppress(OSError):
                draft.unlink()
    entries = list(enumerate(order.job.staging))
    undelivered = ran and any(e.target and ("out", i) not in journal for i, e in entries)
    for index, entry in entries if not undelivered else ():
        fetched = ("in", index) in journal and ("by_plugin", index) not in journal
        ours = ("linked", index) in journal if entry.link else fetched if entry.source else ran
        if not (entry.delete and ours):
            continue
        with contextlib.suppress(OSError, Rejected):
            path = unfollowed(order.checked_base(index), entry.file)
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            else:
                path.unlink()
    journal.in_use.unlink(missing_ok=True)
